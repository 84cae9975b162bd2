// The first page: totals, the map, and what is going on.

import { call } from "../api.js";
import { h } from "../dom.js";
import { count, gpusOf, number, percent, span, when } from "../format.js";
import { GpuMap } from "../map.js";
import { bar, card, choice, chosenOf, countdown, empty, eventList, filter, jobsLink, leaseLink, nodeLink, startOf, table } from "../parts.js";
import { sparesCard } from "./recovery.js";
import { whyIdle } from "./why-idle.js";

const COLOURINGS = ["owner", "queue", "use", "health"];
const [NOTICES, WAITERS, EVENTS] = [4, 12, 10];
/** Why the fleet is idle takes time from the leader's loop, so it is asked less often. */
const EXPLAIN_MS = 5000;

/** @param {Totals} it */
function totals(it) {
  /** @type {(colour: string, name: string, value: number, note: string, title?: string) => Tag} */
  const tile = (colour, name, value, note, title) =>
    h("div", { title }, h("dt", null, h("span.swatch", { style: { background: `var(--${colour})` } }), name), h("dd", null, h("strong", null, number(value)), h("span.dim", null, note)));
  const share = (/** @type {number} */ gpus) => percent(gpus / (it.gpus || 1));
  /** These are shown only if there are any. @type {[number, string, string, string][]} */
  const seldom = [
    [it.leftover, "leftover", "Left over", "The rest of GPUs that are partly leased, which only a share can have"],
    [it.kept, "kept", "Kept", "Kept for a pending job, or as a spare"],
    [it.reserved, "reserved", "Reserved", "Set aside by a reservation"],
    [it.no_agent, "no-agent", "No agent", "Clients can lease these, and no job can run on them"],
  ];
  return h("section.card.totals", { "aria-label": "Totals" },
    h("dl", null,
      tile("accent", "Leased", it.leased, `${share(it.leased)}, to ${count(it.running, "job")}`),
      tile("idle", "Leased and idle", it.idle, share(it.idle), "Flagged as idle, or idle when last measured"),
      tile("free", "Free", it.free, share(it.free), "Whole GPUs that a new job could have now"),
      seldom.filter(([gpus]) => gpus > 0).map(([gpus, colour, name, title]) => tile(colour, name, gpus, share(gpus), title)),
      tile("stranded", "Stranded", it.stranded, share(it.stranded), "Outside processes use it, or its node lacks the CPUs or memory for another job"),
      tile("out", "Out of service", it.out, share(it.out)),
      tile("warn", "Wanted", it.waiting_gpus, `by ${count(it.waiting, "job")}${it.paused ? `; ${number(it.paused)} paused` : ""}`)),
    bar([
      [it.leased - it.idle, "accent"], [it.idle, "idle"], [it.free, "free"],
      ...seldom.map(([gpus, colour]) => /** @type {[number, string]} */ ([gpus, colour])), [it.stranded, "stranded"], [it.out, "out"],
    ], it.gpus));
}

/** @param {Overview} overview */
function waiting({ waiters, totals, unix_ms: now }) {
  const arrayOf = (/** @type {Explanation | undefined} */ why) => why?.lease.job?.array;
  // An array is one row: that of its first member that waits.
  const firsts = waiters.filter((why, at) => arrayOf(why) === undefined || arrayOf(why) !== arrayOf(waiters[at - 1]));
  const ofArray = (/** @type {Lease} */ { job }) => job?.array !== undefined && [" ", jobsLink({ array: String(job.array) }, `(array of ${number(job.array_size ?? 0)})`)];
  const rows = firsts.slice(0, WAITERS).map((why) => [
    [leaseLink(why.lease), ofArray(why.lease)], why.lease.user, gpusOf(why.lease.request), span(now - why.lease.submitted_unix_ms), startOf(why, now),
    h("span.reason", null, why.lease.reason),
  ]);
  return card("Waiting", totals.waiting > rows.length && jobsLink({ status: "queued" }, `All ${number(totals.waiting)}`),
    table(["Job", "User", "Asks for", "#Age", "#Starts", "Why"], rows, "Nothing waits."));
}

/** @param {Overview} overview */
function reservations({ map, unix_ms: now }) {
  const rows = map.reservations.map(({ name, nodes, users, user_count: userCount, queue, start_unix_ms: start, end_unix_ms: end }) => {
    const [first, ...others] = nodes.map((node) => map.nodes[node]);
    const whom = [queue && `queue ${queue}`, ...users, userCount > users.length && `${userCount - users.length} more`].filter(Boolean);
    return [
      h("span.name", null, name), first ? [nodeLink(first), others.length > 0 && ` and ${number(others.length)} more`] : "none",
      start > now ? when(start) : "in force", when(end), h("span.reason", null, whom.join(", ") || "nobody"),
    ];
  });
  return rows.length > 0 && card("Reservations", null, table(["Name", "Nodes", "From", "Until", "For"], rows, ""));
}

/** @param {Place} place @returns {Page} */
export function fleet(place) {
  const map = new GpuMap(place.redraw);
  /** @type {Overview} */
  let overview;
  /** @type {FleetExplanation | undefined} */
  let why;
  let explainAt = 0;
  return {
    title: "Fleet",
    async load() {
      overview = await call("GetOverview", { with_map: true });
      const { gpus, leased, waiting: pending } = overview.totals;
      if (!pending || gpus - leased < 1) why = undefined;
      else if (!why || Date.now() >= explainAt) [why, explainAt] = [await call("ExplainFleet"), Date.now() + EXPLAIN_MS];
    },
    draw() {
      const { totals: all, stopping, events } = overview;
      const tools = h("div.tools", null, filter(place, "node", "Find nodes"), choice(place, "colour", COLOURINGS));
      return [
        h("h1.hidden", null, "Fleet"),
        totals(all),
        h("div.split", null,
          h("div", null,
            card(`${count(all.gpus, "GPU")} on ${count(all.nodes, "node")}`, tools,
              all.gpus ? map.draw(overview, chosenOf(place, "colour", COLOURINGS), place.query.get("node") ?? "") : empty("There are no GPUs yet. Start an agent, or import nodes.")),
            reservations(overview), sparesCard(overview.map.spares), why && whyIdle(why), waiting(overview)),
          h("div", null,
            stopping.length > 0 && card("Under notice", all.stopping > NOTICES && jobsLink({ status: "stopping" }, `All ${number(all.stopping)}`),
              stopping.slice(0, NOTICES).map((lease) => h("div.notice", null, h("p", null, leaseLink(lease), " ", h("span.dim", null, lease.user)), countdown(lease), h("p.reason", null, lease.reason)))),
            card("Events", null, eventList(events.slice(0, EVENTS), true)))),
      ];
    },
  };
}
