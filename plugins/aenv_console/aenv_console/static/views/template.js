// A template's builds, and the log of one, which is followed while it runs.

import { link } from "../address.js";
import { h, redraw } from "../dom.js";
import { duration, moment, size } from "../format.js";
import { badge, heading, logLine, table } from "../parts.js";

const MAX_LINES = 5000;

function failure({ step, message }) {
  const where = { base: "its base", finalize: "its end" }[step] ?? `step ${step}`;
  const title = h("strong", {}, `The build failed at ${where}.`);
  return h("section", { class: "card verdict bad" }, title, h("p", {}, message));
}

export async function template(visit) {
  const [, id, named] = visit.parts;
  const top = h("div");
  const log = h("ol", { class: "card log", "aria-label": "Build log" });
  const note = h("p", { class: "muted" });
  let chosen = named;
  let build = null;
  let offset = 0;

  function name(build) {
    const href = link(["templates", id, build.id]);
    return h("a", { class: "id", href, "aria-current": build.id === chosen }, build.id);
  }

  const columns = [
    ["Build", name],
    ["State", (build) => badge(build.state)],
    ["Tags", (build) => build.tags.join(", "), "name"],
    ["Size", (build) => size(build.resources)],
    ["Begun", (build) => moment(build.created_at)],
    ["Took", (b) => (b.finished_at ? duration(b.finished_at - b.created_at) : "–"), "figure"],
  ];

  async function readLog() {
    for (;;) {
      const build = await visit.read(["builds", chosen], { offset });
      if (!build.lines.length) return build;
      offset += build.lines.length;
      log.append(...build.lines.map(logLine));
      while (log.childElementCount > MAX_LINES) log.firstChild.remove();
      if (offset > MAX_LINES) note.textContent = `The last ${MAX_LINES} of ${offset} lines.`;
    }
  }

  await visit.poll(top, async () => {
    chosen ??= (await visit.read(["templates", id])).builds[0].id;
    if (!build || ["waiting", "building"].includes(build.state)) build = await readLog();
    const { name, builds } = await visit.read(["templates", id]);
    redraw(
      top,
      heading(name),
      table("Builds", columns, builds),
      build.failure && failure(build.failure),
    );
  });
  return [top, h("h2", {}, "Build log"), note, log];
}
