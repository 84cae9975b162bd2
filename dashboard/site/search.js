// One page of a search among jobs. In a long history that can take many calls, so it is made in rounds.

import { call } from "./api.js";

/** A round ends after this long, so that the page shows what has been found so far. */
const ROUND_MS = 1000;
/** A search that took several rounds is repeated only after so many times as long as it took. */
const REST_TIMES = 20;

/** @typedef {Answers["SearchJobs"]} Found */

export class Search {
  /** The last search that was finished. @type {Found | undefined} */
  finished;
  /** @type {{found: Found, began: number} | undefined} */
  underWay;
  repeatAt = 0;

  /** @param {object} message @param {string} from The token of the page. @param {number} size */
  constructor(message, from, size) {
    this.message = message;
    this.from = from;
    this.size = size;
  }

  /** @returns {Found} */
  get shown() {
    return this.finished ?? this.underWay?.found ?? { rows: [], next_page: "", is_partial: false };
  }

  /** After a change to some jobs, what was found is out of date. */
  repeatNow() {
    [this.underWay, this.repeatAt] = [undefined, 0];
  }

  async round() {
    const now = Date.now();
    if (!this.underWay && now < this.repeatAt) return;
    const own = (this.underWay ??= { found: { rows: [], next_page: this.from, is_partial: false }, began: now });
    do {
      const { rows, next_page: token } = own.found;
      const answer = await call("SearchJobs", { ...this.message, page: { size: this.size - rows.length, token } });
      if (own !== this.underWay) return;
      own.found = { ...answer, rows: [...rows, ...answer.rows] };
      if (!answer.next_page || own.found.rows.length >= this.size) {
        [this.finished, this.underWay] = [own.found, undefined];
        this.repeatAt = own.began === now ? 0 : Date.now() + REST_TIMES * (Date.now() - own.began);
        return;
      }
    } while (Date.now() < now + ROUND_MS);
  }
}
