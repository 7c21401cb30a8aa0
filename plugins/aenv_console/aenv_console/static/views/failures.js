// Ended sandboxes, by task and by cause.

import { link } from "../address.js";
import { h, redraw } from "../dom.js";
import { filters } from "../filters.js";
import { count, percent, words } from "../format.js";
import { empty, heading, table, toneOf } from "../parts.js";

const MAX_TASKS = 1000;

export async function failures(visit) {
  const { query, controls } = filters(visit, ["label", "task", "fault", "problem", "since"]);
  const box = h("div");
  await visit.poll(box, async () => {
    redraw(box, summary(query, await visit.read(["summary"], query)));
  });
  return [heading("Failures", visit.updated), controls, box];
}

function summary(query, { tasks, fault_of }) {
  if (!tasks.length) return empty("No sandbox that matches ended in this time.");

  const records = (changes) => link(["records"], query, changes);
  const sum = (figure) => tasks.reduce((total, task) => total + (figure(task) ?? 0), 0);
  const ended = sum((task) => task.sandboxes);

  function tile(title, fault, note) {
    const figure = fault ? sum((task) => task.faults[fault]) : ended;
    return h(
      "a",
      { class: `card tile ${figure ? toneOf(fault) : ""}`, href: records({ fault }) },
      h("span", {}, title),
      h("strong", {}, count(figure), fault && h("small", {}, ` ${percent(figure / ended)}`)),
      h("span", { class: "muted" }, note),
    );
  }

  function causes({ task, problems }) {
    const cause = (problem) =>
      h(
        "a",
        { class: `badge ${toneOf(fault_of[problem])}`, href: records({ task, problem }) },
        `${words(problem)} `,
        h("b", {}, count(problems[problem])),
      );
    return h(
      "span",
      { class: "badges" },
      Object.keys(fault_of)
        .filter((name) => problems[name])
        .map(cause),
    );
  }

  const faulty = (fault) => (row) =>
    row.faults[fault]
      ? h(
          "a",
          { class: toneOf(fault), href: records({ task: row.task, fault }) },
          count(row.faults[fault]),
        )
      : h("span", { class: "muted" }, "0");

  const columns = [
    ["Task", ({ task }) => h("a", { href: records({ task }) }, task), "name"],
    ["Ended", (row) => count(row.sandboxes), "figure"],
    ["Platform", faulty("platform"), "figure"],
    ["Sandbox", faulty("sandbox"), "figure"],
    ["Share", shares],
    ["Causes", causes],
  ];
  return [
    h(
      "div",
      { class: "tiles" },
      tile("Platform faults", "platform", "Do not train on these"),
      tile("Sandbox faults", "sandbox", "Met a limit or a rule of their own"),
      tile("Ended", null, `In ${count(tasks.length)} ${tasks.length === 1 ? "task" : "tasks"}`),
    ),
    table("Tasks", columns, tasks, (row) => row.task),
    tasks.length >= MAX_TASKS &&
      h("p", { class: "muted" }, "Only the worst 1,000 tasks are counted."),
  ];
}

function shares({ sandboxes, faults: { platform = 0, sandbox = 0 } }) {
  const part = (fault, figure) => {
    const element = h("i", { class: toneOf(fault) });
    element.style.width = `${(100 * figure) / sandboxes}%`;
    return element;
  };
  const bar = h("span", { class: "bar" }, part("platform", platform), part("sandbox", sandbox));
  return h("span", { class: "gauge" }, bar, percent((platform + sandbox) / sandboxes));
}
