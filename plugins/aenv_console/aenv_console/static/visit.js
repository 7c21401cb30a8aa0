// One showing of a view. Its calls and its polling end when the next begins.

import { here } from "./address.js";
import { read } from "./api.js";

const POLL_MILLISECONDS = 3000;

export class Visit {
  #ending = new AbortController();
  #report;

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

  // Runs `step` now, and again while the tab is visible, until it gives false.
  async poll(step) {
    if ((await step()) !== false) this.#repeat(step);
  }

  async #repeat(step) {
    for (let goesOn = true; goesOn !== false;) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      if (this.signal.aborted) return;
      if (document.hidden) continue;
      try {
        goesOn = await step();
        this.#report(null);
      } catch (error) {
        this.#report(error);
      }
    }
  }
}
