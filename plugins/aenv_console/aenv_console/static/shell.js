// A shell in a sandbox: its output is one stream, and its input is posted in order.

import { call } from "./api.js";

const MAX_POST_BYTES = 32 << 10;

// Gives all the events that have come at once.
async function* batches(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield lines.map((line) => JSON.parse(line));
  }
}

function outputOf(events) {
  const text = events.map(({ output = "" }) => atob(output)).join("");
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

export class Shell {
  #path;
  #ending = new AbortController();
  #signal;
  #size;
  #pid = null;
  #newSize = null;
  #typed = [];
  #isPosting = false;
  #failure = null;

  constructor(sandboxId, size, signal) {
    this.#path = `terminals/${encodeURIComponent(sandboxId)}`;
    this.#size = size;
    this.#signal = AbortSignal.any([signal, this.#ending.signal]);
  }

  // Gives why it ended. It awaits `onOutput`, so a slow screen slows the program down.
  async run(onStart, onOutput) {
    try {
      const reply = await this.#post("", JSON.stringify(this.#size));
      for await (const events of batches(reply.body)) {
        if (events[0]?.pid) {
          this.#pid = events[0].pid;
          onStart();
          this.#flush();
        }
        const output = outputOf(events);
        if (output.length) await onOutput(output);
        const { exit, error } = events.at(-1) ?? {};
        if (exit)
          return exit.signal ? `ended by signal ${exit.signal}` : `exited with ${exit.code}`;
        if (error) return error;
      }
      return this.#failure ?? "the connection was lost";
    } catch (error) {
      return error.message;
    } finally {
      this.#ending.abort();
    }
  }

  type(data) {
    for (const byte of data) this.#typed.push(byte);
    this.#flush();
  }

  resize(size) {
    this.#newSize = size;
    this.#flush();
  }

  #post(path, body) {
    return call(this.#path + path, { method: "POST", body, signal: this.#signal });
  }

  async #flush() {
    if (this.#isPosting || !this.#pid) return;
    this.#isPosting = true;
    try {
      while (this.#newSize || this.#typed.length) {
        const size = this.#newSize;
        this.#newSize = null;
        if (size) await this.#post(`/${this.#pid}/size`, JSON.stringify(size));
        else
          await this.#post(
            `/${this.#pid}/input`,
            new Uint8Array(this.#typed.splice(0, MAX_POST_BYTES)),
          );
      }
      this.#isPosting = false;
    } catch (error) {
      // Typing on after a gap could run another command than was meant. If the shell is gone,
      // its stream says why.
      if (error.status === 404) return;
      this.#failure = error.message;
      this.#ending.abort();
    }
  }
}
