// A sandbox's use over time, against its limits.

import { h, svg } from "./dom.js";
import { bytes, clock, percent } from "./format.js";

export const MEASURES = [
  { name: "CPU", used: (s) => s.cpu_share, limit: () => 1, text: percent },
  { name: "Memory", used: (s) => s.memory_bytes, limit: (s) => s.memory_total_bytes, text: bytes },
  { name: "Disk", used: (s) => s.disk_bytes, limit: (s) => s.disk_total_bytes, text: bytes },
];

function curve({ used, limit }, samples) {
  const start = samples[0].at;
  const span = samples.at(-1).at - start;
  const top = Math.max(...samples.map(limit), 1);
  const y = (sample) => (100 - 100 * Math.min(used(sample) / top, 1)).toFixed(1);
  const points = span
    ? samples.map((sample) => `${((100 * (sample.at - start)) / span).toFixed(2)},${y(sample)}`)
    : [`0,${y(samples[0])}`, `100,${y(samples[0])}`];
  return svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { points: `0,100 ${points.join(" ")} 100,100` }),
    svg("polyline", { points: points.join(" ") }),
  );
}

export function sparkline(measure, samples) {
  if (!samples.length) return "–";
  const now = measure.text(measure.used(samples.at(-1)));
  return h("span", { class: "sparkline" }, curve(measure, samples), now);
}

// `highest` is the peak in the record, which may lie between two samples or before the first.
export function plot(measure, samples, highest = 0) {
  const { name, used, limit, text } = measure;
  const last = samples.at(-1);
  const peak = text(Math.max(highest, ...samples.map(used)));
  return h(
    "figure",
    { class: "card plot", "aria-label": name },
    h(
      "figcaption",
      {},
      h("span", {}, `${name} `, h("strong", {}, text(used(last)))),
      h("span", { class: "muted" }, `peak ${peak} of ${text(limit(last))}`),
    ),
    curve(measure, samples),
    h("div", { class: "axis" }, h("span", {}, clock(samples[0].at)), h("span", {}, clock(last.at))),
  );
}
