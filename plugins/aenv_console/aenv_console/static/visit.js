// One showing of a view. Its calls and its polling end when the next begins.

import { here } from "./address.js";
import { isPassing, read } from "./api.js";
import { h, redraw } from "./dom.js";
import { clock } from "./format.js";

// Milliseconds.
const SHORTEST_REST = 3000;
const LONGEST_REST = 30000;
const SILENCE = 5000;
// A view that is slow to compute rests this many times as long as it took.
const REST_FACTOR = 5;

export class Visit {
  #ending = new AbortController();
  #report;

  // Says when the view was last read.
  updated = h("span", { class: "muted updated" });

  // `report` takes an error, or null once all is well again.
  constructor(report) {
    Object.assign(this, here());
    this.signal = this.#ending.signal;
    this.#report = (error) => this.signal.aborted || report(error);
  }

  end() {
    this.#ending.abort();
  }

  read(parts, query = {}) {
    return read(parts, query, this.signal);
  }

  // Runs `step`, which draws in `box`, now and again while the tab is visible, until it gives
  // false. One that fails is tried again.
  async poll(box, step) {
    const rest = await this.#attempt(box, step);
    this.#repeat(box, step, rest);
  }

  async #repeat(box, step, rest) {
    while (rest) {
      await this.#sleep(rest);
      if (this.signal.aborted) return;
      if (!document.hidden) rest = await this.#attempt(box, step);
    }
  }

  // Ends early when the tab is shown again.
  #sleep(milliseconds) {
    const signal = AbortSignal.timeout(milliseconds);
    return new Promise((resolve) => {
      signal.addEventListener("abort", resolve);
      document.addEventListener("visibilitychange", resolve, { signal });
    });
  }

  // Gives how long to rest before the next attempt, or 0 if there is to be none.
  async #attempt(box, step) {
    const began = performance.now();
    const silence = setTimeout(this.#report, SILENCE, new Error("the server is slow to answer"));
    try {
      const goesOn = await step();
      this.updated.textContent = `Updated ${clock(Date.now() / 1000)}`;
      this.#report(null);
      const rest = Math.max(REST_FACTOR * (performance.now() - began), SHORTEST_REST);
      return goesOn === false ? 0 : Math.min(rest, LONGEST_REST);
    } catch (error) {
      this.#report(error);
      if (!this.updated.textContent) {
        const text = isPassing(error) ? "Not loaded. Trying again…" : "There is nothing to show.";
        redraw(box, h("p", { class: "card empty" }, text));
      }
      return SHORTEST_REST;
    } finally {
      clearTimeout(silence);
    }
  }
}
