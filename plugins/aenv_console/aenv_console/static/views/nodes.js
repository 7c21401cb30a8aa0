// The nodes and their room.

import { h, redraw } from "../dom.js";
import { MIB, bytes, count, moment } from "../format.js";
import { badge, empty, heading, table } from "../parts.js";

function gauge(used, total, text) {
  const share = total ? Math.min(used / total, 1) : 0;
  const filled = h("i", { class: share > 0.9 && "warn" });
  filled.style.width = `${Math.round(100 * share)}%`;
  return h("span", { class: "gauge stacked" }, text, h("span", { class: "bar" }, filled));
}

const room = (free, total) => gauge(total - free, total, `${bytes(Math.max(free, 0) * MIB)} free`);
const below = (text) => text && h("div", { class: "muted" }, text);

const COLUMNS = [
  ["Node", (n) => [n.id, below(`${n.vmm} · ${n.version}`), below(n.address)]],
  ["State", (n) => [badge(n.state), below(n.problem)], "name"],
  ["Sandboxes", (n) => gauge(n.sandboxes, n.max_sandboxes, `${n.sandboxes} of ${n.max_sandboxes}`)],
  ["CPUs", (n) => gauge(n.busy_cpus, n.cpus, `${n.busy_cpus.toFixed(1)} of ${n.cpus} busy`)],
  ["Memory", (n) => room(n.free_memory_mb, n.memory_mb)],
  ["Disk", (n) => room(n.free_disk_mb, n.disk_mb)],
  ["Paused", (n) => count(n.paused), "figure"],
  ["Builds", (n) => count(n.builds), "figure"],
  ["Seen", (n) => moment(n.seen_at)],
];

export async function nodes(visit) {
  const list = h("div");
  await visit.poll(list, async () => {
    const { nodes } = await visit.read(["nodes"]);
    redraw(list, nodes.length ? table("Nodes", COLUMNS, nodes) : empty("No node has joined."));
  });
  return [heading("Nodes", visit.updated), list];
}
