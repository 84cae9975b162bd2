// Jobs and leases: the search, an array as one row, the members of one array, and actions on those that are ticked.

import { actionButtons, rightsOf, targetOf } from "../actions.js";
import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { count, gpusOf, number, percent, span, stateOf, statesIn, when } from "../format.js";
import { badge, bar, card, choice, empty, filter, jobsLink, leaseLink, menu, stateBadge, table, toneOf, whereOrWhy } from "../parts.js";
import { Search } from "../search.js";

const LIVE = ["running", "stopping", "queued", "paused"];
const STATUSES = ["all", "live", ...LIVE, "ended"];
const OUTCOMES = ["succeeded", "failed", "cancelled", "timed_out", "preempted"];
const [ROWS, MEMBERS] = [100, 200];
/** @type {Record<string, string>} */
const COLOURS = { good: "well", calm: "kept", plain: "other" };

/** The address of the list that was last on show, for the way back from a job. */
export let lastList = "#/jobs";

/** The search that an address asks for. @param {Place} place */
function messageOf(place) {
  const listed = (/** @type {string} */ key) => (place.query.get(key) ?? "").split(",").map((word) => word.trim().toLowerCase());
  const statuses = listed("status").flatMap((word) => (word === "live" ? LIVE : [...LIVE, "ended"].filter((known) => known === word)));
  const outcomes = listed("outcome").filter((word) => [...OUTCOMES, "expired", "released"].includes(word));
  const given = (/** @type {string} */ key) => place.query.get(key) || undefined;
  return {
    text: given("q"), name: given("name"), user: given("user"), queue: given("queue"), project: given("project"), array: given("array"),
    statuses: outcomes.length ? [] : statuses.map((word) => `LEASE_STATUS_${word.toUpperCase()}`), outcomes: outcomes.map((word) => `OUTCOME_${word.toUpperCase()}`),
  };
}

/** Each count leads to those members. @param {ArraySummary} array */
function countLinks({ id, size, counts }) {
  const lost = size - Object.values(counts).reduce((sum, jobs) => sum + jobs, 0);
  const links = statesIn(counts).map((state) =>
    jobsLink({ array: String(id), [LIVE.includes(state) ? "status" : "outcome"]: state }, badge(state, `${number(counts[state])} `)));
  return h("span.counts", null, links, lost > 0 && h("span.dim", null, `${number(lost)} no longer on record`));
}

/** @param {Place} place @param {JobRow} row @returns {Child[]} */
function cells(place, { lease, array }) {
  const owner = [lease.user, lease.queue].map((name, at) => h("a.name", { href: place.with({ [["user", "queue"][at]]: name, page: "" }) }, name));
  const time = (/** @type {number | undefined} */ unixMs) => (unixMs ? when(unixMs) : "–");
  if (!array) {
    return [
      leaseLink(lease), stateBadge(lease), ...owner, gpusOf(lease.request), time(lease.started_unix_ms), time(lease.ended_unix_ms),
      lease.run_ms === undefined ? "–" : span(lease.run_ms), percent(lease.job?.gpu_utilization ?? lease.job?.used?.mean_gpu_utilization), whereOrWhy(lease),
    ];
  }
  const part = array.matching < array.size ? `${number(array.matching)} of an array of ${number(array.size)}` : `array of ${number(array.size)}`;
  return [
    h("a.lease", { href: place.with({ array: String(array.id), page: "" }) }, h("span.id", null, array.id), " ", lease.request.name, " ", h("span.id", null, `(${part})`)),
    countLinks(array), ...owner, `${gpusOf(lease.request)} each`, "–", time(LIVE.some((state) => array.counts[state]) ? undefined : array.last_ended_unix_ms), "–", "–",
    ["queued", "paused"].includes(stateOf(lease)) && whereOrWhy(lease),
  ];
}

/** @param {Place} place @returns {Page} */
export function jobs(place) {
  const message = messageOf(place);
  /** The token of each page after the first, up to this one. */
  const trail = place.query.get("page")?.split(",") ?? [];
  const search = new Search(message, trail.at(-1) ?? "", message.array ? MEMBERS : ROWS);
  /** @type {Set<string>} */
  const ticked = new Set();
  /** @type {Rights} */
  let rights;
  /** What is wrong with the search. It is shown below the fields, which must stay. */
  let fault = "";
  const keyOf = (/** @type {JobRow} */ row) => (row.array ? `array ${row.array.id}` : `job ${row.lease.id}`);
  const afterChange = () => (ticked.clear(), search.repeatNow());

  /** An action on an array is for all of it, so a row that stands for only some of its members cannot be ticked. @param {JobRow} row */
  function mayTick({ lease, array }) {
    const isWhole = !array || array.matching === Object.values(array.counts).reduce((sum, jobs) => sum + jobs, 0);
    return isWhole && rights.mayStop(lease);
  }

  /** @param {JobRow[]} rows @param {string} label */
  function tickBox(rows, label) {
    /** @param {{target: HTMLInputElement}} event */
    const onchange = ({ target }) => (rows.forEach((row) => ticked[target.checked ? "add" : "delete"](keyOf(row))), place.redraw());
    /** @param {HTMLInputElement} box */
    const drawn = (box) => (box.checked = rows.every((row) => ticked.has(keyOf(row))));
    return rows.length > 0 && h("input", { type: "checkbox", "aria-label": label, onchange, drawn });
  }

  /** @param {JobRow} whole @param {ArraySummary} array */
  function arrayCard(whole, array) {
    const parts = statesIn(array.counts).map((state) => /** @type {[number, string]} */ ([array.counts[state], COLOURS[toneOf(state)] ?? toneOf(state)]));
    return card(`Array ${array.id}`, h("div.tools", null, actionButtons(place, rights, [targetOf(whole)], afterChange)),
      h("p.lead", null, whole.lease.request.name, h("span.dim", null, ` · ${count(array.size, "job")} of ${whole.lease.user}, for ${gpusOf(whole.lease.request)} each`)),
      bar(parts, array.size), h("p.summary", null, countLinks(array)));
  }

  function selectors() {
    return h("div.selectors", null,
      h("div.grow", null, filter(place, "q", "Search by name, user or id", "Search by name, user or id, or 12_[3-9]")),
      filter(place, "user", "User"), filter(place, "queue", "Queue"), filter(place, "project", "Project"), filter(place, "name", "Name pattern", "Name: train-*"),
      menu(place, "outcome", "Outcome", OUTCOMES, { status: "" }), choice(place, "status", STATUSES, { page: "", outcome: "" }));
  }

  /** @param {string} next */
  function pager(next) {
    const link = (/** @type {string[]} */ tokens, /** @type {string} */ text) => h("a", { href: place.with({ page: tokens.join(",") }) }, text);
    return h("footer", null, trail.length > 1 && link([], "First page"), trail.length > 0 && link(trail.slice(0, -1), "Previous page"),
      next !== "" && search.finished && link([...trail, next], "Next page"));
  }

  return {
    title: message.array ? `Array ${message.array}` : "Jobs",
    isUnfinished: () => search.underWay !== undefined,
    async load() {
      rights ??= await rightsOf(place.me);
      try {
        await search.round();
      } catch (error) {
        if (!(error instanceof Refusal && error.kind === "invalid")) throw error;
        fault = error.message;
        search.repeatNow();
      }
    },
    draw() {
      lastList = place.with({});
      const { rows, next_page: next, array: whole, is_partial: isPartial } = search.shown;
      const tickable = rows.filter(mayTick);
      const chosen = tickable.filter((row) => ticked.has(keyOf(row)));
      const isMine = message.user === place.me.user;
      const tools = h("div.tools", null,
        chosen.length > 0 && [h("span.dim", null, `${number(chosen.length)} ticked`), actionButtons(place, rights, chosen.map(targetOf), afterChange)],
        h("a", { href: place.with({ user: isMine ? "" : place.me.user, page: "" }) }, isMine ? "Everyone's" : "Only mine"));
      const headings = [tickBox(tickable, "Tick all"), "Job", "Status", "User", "Queue", "Asks for", "Started", "Ended", "#Time", "#Use", "Where, or why"];
      const body = rows.map((row) => [mayTick(row) && tickBox([row], `Tick ${keyOf(row)}`), ...cells(place, row)]);
      return [
        h("h1.hidden", null, "Jobs"),
        message.array && h("p", null, h("a", { href: place.with({ array: "", page: "" }) }, "← All jobs")),
        whole?.array && arrayCard(whole, whole.array),
        card(message.array ? "Its jobs" : "Jobs and leases", tools, selectors(),
          isPartial && h("p.warning", null, "Part of the history is still being copied from other coordinators."),
          fault ? h("p.problem", { role: "alert" }, fault) : table(headings, body, search.finished ? "No job matches." : ""),
          !fault && !search.finished && empty("Searching further back…"), pager(next)),
      ];
    },
  };
}
