// The templates, each with its last build.

import { link } from "../address.js";
import { h, redraw } from "../dom.js";
import { count, moment, size } from "../format.js";
import { badge, empty, heading, pager, table } from "../parts.js";
import { applicable } from "../query.js";

const COLUMNS = [
  ["Template", ({ id, name }) => h("a", { href: link(["templates", id]) }, name), "name"],
  ["Last build", ({ builds }) => badge(builds[0].state)],
  ["Begun", ({ builds }) => moment(builds[0].created_at)],
  ["Size", ({ builds }) => size(builds[0].resources)],
  ["Starts", ({ starts }) => count(starts), "figure"],
  ["Last start", ({ last_started_at }) => moment(last_started_at)],
];

export async function templates(visit) {
  const { query, note } = applicable(visit.query, ["offset"]);
  const list = h("div");
  await visit.poll(list, async () => {
    const page = await visit.read(["templates"], query);
    const rows = page.templates;
    const shown = rows.length ? table("Templates", COLUMNS, rows) : empty("There is no template.");
    redraw(list, shown, pager(visit.parts, query, page));
  });
  return [heading("Templates", visit.updated), note, list];
}
