// What several pages are made of.

import { h } from "./dom.js";
import { gpusOf, idOf, percent, span, stateOf, when } from "./format.js";

/** @type {Record<string, string>} */
const TONES = {
  running: "good", succeeded: "good", granted: "good", up: "good", leader: "good", well: "good",
  stopping: "warn", notice: "warn", idle: "warn", paused: "warn", requeued: "warn", preempted: "warn", drained: "warn", draining: "warn", suspected: "warn",
  offline: "warn", quiet: "warn", slow_node: "warn", not_ready: "warn",
  failed: "bad", hung: "bad", timed_out: "bad", expired: "bad", sick: "bad", node_down: "bad", silent: "bad", blocked: "bad", unreachable: "bad", diverged: "bad",
  queued: "calm", submitted: "calm", claimed: "calm", follower: "calm",
};

/** Typing goes into the address once it has paused for this long. */
const TYPING_MS = 150;

/** @param {string} word */
export const toneOf = (word) => TONES[word] ?? "plain";
/** @param {string} word */
export const badge = (word, before = "") => h(`span.badge.${toneOf(word)}`, null, before + word.replace("_", " "));
/** Its state, or the flag that says more. @param {Lease} lease */
export const stateBadge = (lease) => badge(lease.quiet ? "quiet" : lease.idle ? "idle" : stateOf(lease));
/** @param {string} name */
export const nodeLink = (name) => h("a", { href: `#/node/${encodeURIComponent(name)}` }, name);
/** @param {Record<string, string>} filter @param {Child} text */
export const jobsLink = (filter, text) => h("a.name", { href: `#/jobs?${new URLSearchParams(filter)}` }, text);
/** @param {Lease} lease */
export const leaseLink = (lease) => h("a.lease", { href: `#/job/${lease.id}` }, h("span.id", null, idOf(lease)), " ", lease.request.name);
/** @param {Child} text */
export const empty = (text) => h("p.empty", null, text);
/** @param {Me} me */
export const mayOperate = (me) => ["operator", "admin"].includes(me.role);

/** @param {string} title @param {Child} tools @param {Child[]} body */
export function card(title, tools, ...body) {
  return h("section.card", { "aria-label": title }, h("header", null, h("h2", null, title), tools), body);
}

/**
 * A heading that starts with # is that of a column of numbers.
 * @param {Child[]} headings @param {Child[][]} rows @param {string} ifNone
 */
export function table(headings, rows, ifNone) {
  if (!rows.length) return empty(ifNone);
  const kinds = headings.map((heading) => (typeof heading === "string" && heading.startsWith("#") ? ".number" : ""));
  return h("div.scroll", null, h("table", null,
    h("thead", null, h("tr", null, headings.map((text, at) => h(`th${kinds[at]}`, { scope: "col" }, kinds[at] ? String(text).slice(1) : text)))),
    h("tbody", null, rows.map((row) => h("tr", null, row.map((cell, at) => h(`td${kinds[at]}`, null, cell)))))));
}

/** Those without a value are left out. @param {[string, Child][]} rows */
export function facts(rows) {
  return h("dl.facts", null, rows.filter(([, value]) => value || value === 0).map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}

/** Links that set one thing in the address; the first is the default. @param {Place} place @param {string} key @param {string[]} values */
export function choice(place, key, values, changes = {}, isInForce = true) {
  const chosen = isInForce && chosenOf(place, key, values);
  return h("nav.choice", { "aria-label": key }, values.map((value) =>
    h("a", { href: place.with({ ...changes, [key]: value }), "aria-current": value === chosen && "true" }, value)));
}

/** @param {Place} place @param {string} key @param {string[]} values */
export const chosenOf = (place, key, values) => values.find((it) => it === place.query.get(key)) ?? values[0];

/** The timers of fields whose text is not in the address yet. @type {Map<string, number>} */
const typing = new Map();

/** A field that sets one thing in the address, as it is typed in. @param {Place} place @param {string} key @param {string} label */
export function filter(place, key, label, placeholder = label, type = "search") {
  /** @param {{target: HTMLInputElement}} event */
  const oninput = ({ target }) => {
    const [path] = location.hash.split("?");
    clearTimeout(typing.get(key));
    typing.set(key, setTimeout(() => {
      typing.delete(key);
      // The address is replaced, so that Back does not go through every letter.
      if (location.hash.split("?")[0] === path) location.replace(place.with({ [key]: target.value.trim(), page: "" }));
    }, TYPING_MS));
  };
  /** @param {HTMLInputElement} input */
  const drawn = (input) => {
    const value = new URLSearchParams(location.hash.split("?")[1]).get(key) ?? "";
    const isBeingTyped = typing.has(key) || (input === document.activeElement && input.value.trim() === value);
    if (!isBeingTyped && input.value !== value) input.value = value;
  };
  return h("input", { type, id: `filter-${key}`, placeholder, "aria-label": label, autocomplete: "off", oninput, drawn });
}

/** A menu that sets one thing in the address, or none. @param {Place} place @param {string} key @param {string} label @param {string[]} values */
export function menu(place, key, label, values, changes = {}) {
  /** @param {{target: HTMLSelectElement}} event */
  const onchange = ({ target }) => (location.hash = place.with({ ...changes, [key]: target.value, page: "" }));
  const chosen = chosenOf(place, key, ["", ...values]);
  /** Setting it while its list is open would move the choice there. @param {HTMLSelectElement} select */
  const drawn = (select) => select.dataset.shown === chosen || (select.value = select.dataset.shown = chosen);
  return h("select", { "aria-label": label, onchange, drawn },
    h("option", { value: "" }, `Any ${label.toLowerCase()}`), values.map((value) => h("option", { value }, value.replace("_", " "))));
}

/** Parts of `whole`, each with the name of its colour. @param {[number, string][]} parts @param {number} whole @param {Child[]} marks */
export function bar(parts, whole, ...marks) {
  return h("div.bar", { "aria-hidden": "true" }, parts.map(([amount, colour]) =>
    h("span", { style: { width: `${(100 * amount) / (whole || 1)}%`, background: `var(--${colour})` } })), marks);
}

/** @param {string} background @param {Child[]} text */
export const key = (background, ...text) => h("li", null, h("span.swatch", { style: { background } }), text);

/** @param {Lease} lease */
function placeOf({ slices }) {
  if (!slices.length) return "";
  const [{ node, devices }, more] = [slices[0], slices.length - 1];
  return [nodeLink(node), more ? ` and ${more} more` : devices.length > 0 && ` / ${devices.map((it) => it.index).join(",")}`];
}

/** @param {Lease} lease */
export const whereOrWhy = (lease) => (lease.reason ? h("span.reason", null, lease.reason) : placeOf(lease));

/** @param {Lease[]} leases @param {string} ifNone */
export function leaseTable(leases, ifNone) {
  return table(["Job", "Status", "User", "Queue", "Asks for", "#Time", "#Use", "Where, or why"], leases.map((lease) => [
    leaseLink(lease), stateBadge(lease), jobsLink({ user: lease.user }, lease.user),
    jobsLink({ queue: lease.queue }, lease.queue), gpusOf(lease.request), lease.run_ms === undefined ? "–" : span(lease.run_ms),
    percent(lease.job?.gpu_utilization), whereOrWhy(lease),
  ]), ifNone);
}

/** @param {Explanation} why @param {number} now */
export function startOf({ start_unix_ms: start }, now) {
  return start === undefined ? h("span.dim", { title: "Neither past jobs nor time limits say when, or it is far down the queue" }, "unknown") : `in ${span(start - now)}`;
}

/** The grace that is left. @param {Lease} lease */
export function countdown({ evicted_in_ms: left = 0, request }) {
  return h("div.countdown", { role: "timer" }, h("strong", null, span(left)), bar([[left, "warn"]], request.grace_ms ?? left));
}

/** @param {Happening[]} events @param {boolean} namesLeases */
export function eventList(events, namesLeases) {
  return h("ol.events", null, events.map(({ unix_ms: at, kind, lease, user, detail }) => h("li", null,
    h("time", null, when(at)), h("div", null, badge(kind), " ",
      namesLeases && [lease !== undefined && h("a", { href: `#/job/${lease}` }, lease), " ", user, " "], h("span.reason", null, detail)))));
}
