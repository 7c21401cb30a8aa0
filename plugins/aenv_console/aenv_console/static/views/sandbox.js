// One sandbox, live or ended: its problems, its use and its log.

import { link } from "../address.js";
import { h, redraw } from "../dom.js";
import { bytes, duration, moment, size, words } from "../format.js";
import { badge, facts, heading, logLine, toneOf } from "../parts.js";
import { MEASURES, plot } from "../plots.js";

const VERDICTS = {
  platform: "The platform was at fault. Do not train on this episode.",
  sandbox: "The sandbox met a limit or a rule of its own.",
};

function problems({ fault, problems }) {
  const item = (problem) => h("li", {}, badge(problem.name, problem.fault), " ", problem.text);
  const list = h("ul", { "aria-label": "Problems" }, problems.map(item));
  return h(
    "section",
    { class: `card verdict ${toneOf(fault)}` },
    h("strong", {}, VERDICTS[fault]),
    list,
  );
}

function details(record, live) {
  const { account } = record;
  return facts([
    ["Task", record.task],
    ["Template", record.template_name],
    ["Node", record.node],
    ["Size", size(record.resources)],
    ["Started", moment(record.started_at)],
    ["Start took", `${duration(account.start_seconds)}, by ${record.started_by}`],
    record.ended_at && ["Ended", moment(record.ended_at)],
    record.ended_at && ["Ending", record.cause ?? words(record.ending)],
    live?.deadline && ["Times out", moment(live.deadline)],
    ["CPU time", duration(account.cpu_seconds)],
    ["Peak memory", bytes(account.peak_memory_bytes)],
    ["Peak disk", bytes(account.peak_disk_bytes)],
    account.paused_seconds > 0 && ["Paused for", duration(account.paused_seconds)],
  ]);
}

function labels(record) {
  const section = record.ended_at ? "failures" : "sandboxes";
  const chip = (label) => h("a", { class: "chip", href: link([section], { label }) }, label);
  const all = Object.entries(record.labels).map((pair) => chip(pair.join("=")));
  return all.length > 0 && [h("h2", {}, "Labels"), h("p", { class: "badges" }, all)];
}

export async function sandbox(visit) {
  const id = visit.parts[1];
  const page = h("div");
  await visit.poll(page, async () => {
    const { record, live, log } = await visit.read(["sandboxes", id]);
    const state = record.ended_at ? "ended" : (live?.state ?? "out_of_reach");
    const { peak_memory_bytes, peak_disk_bytes } = record.account;
    const peaks = { Memory: peak_memory_bytes, Disk: peak_disk_bytes };
    const shell = h(
      "a",
      { class: "button primary", href: link(["sandboxes", id, "terminal"]) },
      "Terminal",
    );
    redraw(
      page,
      heading(id, badge(state), state === "running" && shell),
      record.problems.length > 0 && problems(record),
      live?.samples.length > 0 &&
        h(
          "div",
          { class: "tiles" },
          MEASURES.map((each) => plot(each, live.samples, peaks[each.name])),
        ),
      details(record, live),
      labels(record),
      h("h2", {}, "Log"),
      h("ol", { class: "card log", "aria-label": "Log" }, log.map(logLine)),
    );
    return !record.ended_at;
  });
  return [page];
}
