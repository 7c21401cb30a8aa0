// The form that narrows a view by label and time.

import { go, link } from "./address.js";
import { h } from "./dom.js";
import { duration, words } from "./format.js";

const PERIODS = new Map([
  ["3600", "Last hour"],
  ["86400", "Last 24 hours"],
  ["604800", "Last 7 days"],
  ["0", "All time"],
]);

// With the period that applies if the address names none.
export function withPeriod(query) {
  const full = new URLSearchParams(query);
  if (!full.has("since")) full.set("since", "86400");
  return full;
}

function periods(chosen) {
  const all = [...PERIODS];
  if (!PERIODS.has(chosen)) all.push([chosen, `Last ${duration(Number(chosen))}`]);
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { id: "since", "aria-label": "Ended in" }, all.map(option));
}

export function filters({ parts }, query) {
  const changed = (changes) => link(parts, query, { offset: null, token: null, ...changes });
  const label = h("input", {
    id: "label",
    "aria-label": "Label",
    placeholder: "Label, as name=value",
    pattern: ".*=.*",
    title: "name=value",
    autocomplete: "off",
    spellcheck: "false",
  });
  const period = query.has("since") && periods(query.get("since"));

  function apply(event) {
    event.preventDefault();
    const name = `${label.value.split("=")[0]}=`;
    const others = query.getAll("label").filter((each) => !label.value || !each.startsWith(name));
    go(
      changed({
        label: [...others, label.value].filter(Boolean),
        since: period ? period.value : null,
      }),
    );
  }

  function chip(name, value) {
    const text = name === "label" ? value : `${name}: ${name === "task" ? value : words(value)}`;
    const href = changed({ [name]: query.getAll(name).filter((each) => each !== value) });
    return h("a", { class: "chip removes", href, "aria-label": `Remove ${text}` }, text);
  }

  if (period) period.addEventListener("change", () => period.form.requestSubmit());
  const chips = ["task", "fault", "problem", "label"].map((name) =>
    query.getAll(name).map((value) => chip(name, value)),
  );
  const button = h("button", { id: "apply" }, "Apply");
  return h(
    "form",
    { class: "filters", role: "search", onsubmit: apply },
    label,
    period,
    button,
    chips,
  );
}
