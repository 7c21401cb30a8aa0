// Joins a shell to the screen, which is a frame that cannot reach this page or its key.

import { h } from "../dom.js";
import { heading, sandboxLink } from "../parts.js";
import { Shell } from "../shell.js";

const SCREEN_MILLISECONDS = 10000;

export async function terminal(visit) {
  const id = visit.parts[1];
  const back = sandboxLink(id);
  const status = h("span", { role: "status", class: "muted" }, "Connecting");
  const again = h("button", { hidden: true, onclick: connect }, "New shell");
  const frame = h("iframe", {
    title: "Terminal",
    sandbox: "allow-scripts",
    src: "/console/screen/index.html",
  });
  const tell = (message) => frame.contentWindow?.postMessage(message, "*");
  let shell = null;
  let size = null;
  let onShown = () => {};

  function show(output) {
    tell({ output });
    return new Promise((resolve) => (onShown = resolve));
  }

  function showAnswer(hasAnswered) {
    const text = hasAnswered ? "Connected" : "Reconnecting: the server does not answer";
    if (status.textContent !== text) status.textContent = text;
  }

  async function explain(error) {
    if (error.status !== 404) return error.message;
    const { record } = await visit.read(["sandboxes", id]).catch(() => ({}));
    return record?.ended_at ? `the sandbox has ended: ${record.cause}` : error.message;
  }

  // A frame cannot tell that one of its files did not load.
  function reloadIfSilent(milliseconds) {
    setTimeout(() => {
      if (size || visit.signal.aborted) return;
      frame.contentWindow.location.replace(frame.src);
      reloadIfSilent(milliseconds * 2);
    }, milliseconds);
  }

  async function connect() {
    again.hidden = true;
    status.textContent = "Connecting";
    shell = new Shell(id, size, visit.signal);
    tell({ begins: true });
    const ending = await shell.run(showAnswer, show).catch(explain);
    status.textContent = `Closed: ${ending}`;
    again.hidden = false;
    shell = null;
  }

  function hear({ source, data }) {
    if (source !== frame.contentWindow) return;
    if (data.isShown) onShown();
    if (data.leaves) back.focus();
    if (data.input) shell?.type(data.input);
    if (data.size) {
      const isFirst = !size;
      size = data.size;
      if (isFirst) connect();
      else shell?.resize(size);
    }
  }

  addEventListener("message", hear, { signal: visit.signal });
  reloadIfSilent(SCREEN_MILLISECONDS);
  const hint = "Shift+Tab leaves the terminal. Leaving this page ends the shell.";
  return [heading("Terminal", back, status, again), frame, h("p", { class: "muted" }, hint)];
}
