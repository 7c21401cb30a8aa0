// The terminal's screen. It knows no key and no sandbox, only its parent's messages.

import { openEmulator } from "./emulator.js";

const OPTIONS = {
  cols: 80,
  rows: 24,
  fontFamily: 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace',
  fontSize: 14,
  minimumContrastRatio: 4.5,
  scrollback: 5000,
  theme: { background: "#0d1017", foreground: "#dfe3ec" },
};

const tell = (message) => parent.postMessage(message, location.origin);
let size = { columns: OPTIONS.cols, rows: OPTIONS.rows };
let isOpen = false;

const emulator = await openEmulator(document.querySelector("#screen"), OPTIONS, {
  input: (text) => tell({ input: new TextEncoder().encode(text) }),
  binary: (text) => tell({ input: Uint8Array.from(text, (each) => each.charCodeAt(0)) }),
  resize({ cols, rows }) {
    size = { columns: cols, rows };
    if (isOpen) tell({ size });
  },
});

// Otherwise the keyboard could never leave.
emulator.attachCustomKeyEventHandler((event) => {
  if (event.key !== "Tab" || !event.shiftKey) return true;
  event.preventDefault();
  if (event.type === "keydown") tell({ leaves: true });
  return false;
});
addEventListener("focusin", () => emulator.focus());

addEventListener("message", ({ source, data }) => {
  if (source !== parent) return;
  if (data.output) emulator.write(data.output, () => tell({ isShown: true }));
  if (data.begins) {
    emulator.reset();
    emulator.focus();
  }
});

emulator.fit();
isOpen = true;
tell({ size });
