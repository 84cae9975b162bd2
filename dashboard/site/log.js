// A job's output on one of its nodes, attempt after attempt.

import { Refusal, bytesOf, call } from "./api.js";
import { h } from "./dom.js";
import { isHeld } from "./format.js";
import { empty } from "./parts.js";

const KEPT_CHARACTERS = 200_000;
const ATTEMPTS = 5;
/** Of up to 256 KiB each, in one refresh. */
const READS = 3;

/** Without colours and redrawn lines, and with every other control character spelled out. @param {string} text */
function tame(text) {
  /* eslint-disable no-control-regex */
  const lines = text.replace(/\x1b\[[0-9;]*[mK]/g, "").split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "");
  return lines.join("\n").replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (it) => `\\u{${it.charCodeAt(0).toString(16)}}`);
}

/** @param {Answers["Relay"]} result */
const keptBecause = ({ kept_because: cause }) => cause && `only its end, which the coordinators have kept, since ${cause}`;

export class Log {
  /** @type {Map<number, {text: string, offset: number, isOver: boolean, problem?: string, decoder: TextDecoder}>} */
  parts = new Map();
  follows = true;
  isReading = false;

  /** @param {number} rank @param {() => void} redraw */
  constructor(rank, redraw) {
    this.rank = rank;
    this.redraw = redraw;
  }

  /** Not to be waited for: a node may be slow, and the rest of the page must not be. @param {Lease} lease */
  async read(lease) {
    if (this.isReading) return;
    this.isReading = true;
    const attempts = [...(lease.job?.past.map((it) => it.number) ?? []), ...(isHeld(lease) ? [lease.attempt] : [])].slice(-ATTEMPTS);
    this.parts = new Map(attempts.map((attempt) => [attempt, this.parts.get(attempt) ?? { text: "", offset: 0, isOver: false, decoder: new TextDecoder() }]));
    for (const [attempt, part] of this.parts) {
      try {
        for (let reads = 0; reads < READS && !part.isOver; reads++) {
          const result = await call("Relay", { id: lease.id, attempt, rank: this.rank, errand: { read: { offset: part.offset, tail: reads === 0 } } });
          const text = result.output.map(({ data }) => part.decoder.decode(bytesOf(data), { stream: true })).join("");
          const gap = result.dropped ? "\n[…]\n" : "";
          part.text = (part.text + gap + text).slice(-KEPT_CHARACTERS);
          [part.offset, part.isOver, part.problem] = [Math.max(part.offset, result.offset), result.is_over, result.problem ?? keptBecause(result)];
          if (!result.output.length) break;
        }
      } catch (error) {
        part.problem = /** @type {Error} */ (error).message;
        part.isOver = error instanceof Refusal && error.kind !== "conflict";
      }
    }
    this.isReading = false;
    this.redraw();
  }

  draw() {
    if (!this.parts.size) return empty("It has not started.");
    /** @param {{target: HTMLElement}} event */
    const onscroll = ({ target }) => (this.follows = target.scrollTop + target.clientHeight > target.scrollHeight - 24);
    /** @param {HTMLElement} element */
    const drawn = (element) => this.follows && (element.scrollTop = element.scrollHeight);
    return h("pre.log", { tabindex: 0, "aria-label": "Output", onscroll, drawn }, [...this.parts].map(([attempt, { text, problem }]) => [
      h("b", null, `attempt ${attempt}${text.length === KEPT_CHARACTERS ? ", the end of it" : ""}${problem ? `: ${problem}` : ""}`), tame(text),
    ]));
  }
}
