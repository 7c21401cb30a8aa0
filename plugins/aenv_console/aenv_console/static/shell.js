// A shell in a sandbox. Short calls take turns to carry its input and output, since a stream would
// hold one of the six connections that a browser has for all its tabs.

import { call, isPassing } from "./api.js";

const MAX_INPUT_BYTES = 32 << 10;
// Milliseconds. The rest between calls grows while nothing happens.
const SHORTEST_REST = 15;
const LONGEST_REST = 500;
const SILENCE = 3000;
const PATIENCE = 20000;

export class Shell {
  #path;
  #signal;
  #size;
  #newSize = null;
  #input = [];
  #typed = 0;
  #shown = 0;
  #rest = 0;
  #wake = () => {};

  constructor(sandboxId, size, signal) {
    this.#path = `terminals/${encodeURIComponent(sandboxId)}`;
    this.#size = size;
    this.#signal = signal;
  }

  // Gives why the shell ended, or throws a refusal. `onAnswer` is told whether the server answers.
  // `onOutput` is awaited, so a slow screen slows the program down.
  async run(onAnswer, onOutput) {
    // Not aborted, since only its reply names what is to be closed.
    const { name } = await call(this.#path, { method: "POST", body: JSON.stringify(this.#size) });
    this.#path += `/${name}`;
    const ending = new AbortController();
    const signal = AbortSignal.any([this.#signal, ending.signal]);
    // If this call is lost, the server ends the shell once the page has been silent for a while.
    const close = () => call(this.#path, { method: "DELETE", keepalive: true }).catch(() => {});
    if (signal.aborted) close();
    this.#signal.addEventListener("abort", close, { signal: ending.signal });
    document.addEventListener("visibilitychange", () => this.#hurry(), { signal });
    try {
      return await this.#converse(onAnswer, onOutput);
    } finally {
      ending.abort();
      if (!this.#signal.aborted) close();
    }
  }

  type(data) {
    for (const byte of data) this.#input.push(byte);
    this.#hurry();
  }

  resize(size) {
    this.#newSize = size;
    this.#hurry();
  }

  #hurry() {
    this.#rest = 0;
    this.#wake();
  }

  async #converse(onAnswer, onOutput) {
    while (!this.#signal.aborted) {
      this.#rest = Math.min(Math.max(this.#rest * 1.5, SHORTEST_REST), LONGEST_REST);
      const { output, ending } = await this.#exchange(onAnswer);
      if (output) {
        const bytes = Uint8Array.from(atob(output), (each) => each.charCodeAt(0));
        this.#shown += bytes.length;
        this.#rest = Math.min(this.#rest, SHORTEST_REST);
        // The server must go on hearing from a page whose screen is stuck.
        await Promise.race([onOutput(bytes), new Promise((go) => setTimeout(go, PATIENCE))]);
      }
      if (ending) return ending;
      if (!this.#rest) continue;
      await new Promise((resolve) => setTimeout((this.#wake = resolve), this.#rest));
    }
  }

  // One that fails can be repeated: the offsets tell the server what has arrived.
  async #exchange(onAnswer) {
    const size = this.#newSize;
    const body = JSON.stringify({
      shown: this.#shown,
      typed: this.#typed,
      input: btoa(String.fromCharCode(...this.#input.slice(0, MAX_INPUT_BYTES))),
      size,
      is_hidden: document.hidden,
    });
    const silence = setTimeout(onAnswer, SILENCE, false);
    try {
      const signal = AbortSignal.any([this.#signal, AbortSignal.timeout(PATIENCE)]);
      const reply = await call(this.#path, { method: "POST", body, signal });
      this.#input.splice(0, reply.typed - this.#typed);
      if (reply.typed > this.#typed) this.#rest = Math.min(this.#rest, SHORTEST_REST);
      this.#typed = reply.typed;
      if (this.#newSize === size) this.#newSize = null;
      onAnswer(true);
      return reply;
    } catch (error) {
      if (!isPassing(error)) throw error;
      onAnswer(false);
      return {};
    } finally {
      clearTimeout(silence);
    }
  }
}
