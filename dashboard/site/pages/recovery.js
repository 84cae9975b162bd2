// The cards of a job's page on its goodput, its hangs and its spares.

import { h } from "../dom.js";
import { count, number, span, when } from "../format.js";
import { badge, card, facts, key, nodeLink, table } from "../parts.js";

/** Each phase of a timeline: its name, and what it means. Each has a pattern as well as a colour. @type {[Phase, string, string][]} */
const PHASES = [
  ["kept", "Kept work", "Work that the job has kept, or has not lost so far"],
  ["redone", "Lost work", "Work after the last checkpoint of an attempt that was cut short"],
  ["detection", "Detection", "From a hang, or the loss of a node, until that was noticed"],
  ["restart", "Restarting", "Stopping, and starting up to the first step"],
  ["waiting", "Waiting", "From the end of one attempt to the start of the next"],
];
const NODES = 16;

/** @param {Phase} phase */
const nameOf = (phase) => PHASES.find(([known]) => known === phase)?.[1] ?? phase;
/** Rounded down, so that only a job that has lost nothing has 100%. @param {number} part */
const precisely = (part) => `${(Math.floor(part * 1000 + 1e-6) / 10).toFixed(1)}%`;
/** @param {Child[]} items */
const someOf = (items) => [items.slice(0, NODES).map((item, at) => [at > 0 && ", ", item]), items.length > NODES && ` and ${number(items.length - NODES)} more`];

/** For a job on one node that has lost no time, it would say nothing. @param {Lease} lease */
export function goodputCard({ goodput, job }) {
  const timeline = job?.timeline;
  if (goodput === undefined || !timeline?.stretches.length || (goodput === 1 && !job?.recovery)) return false;
  const { stretches } = timeline;
  const totals = PHASES.map(([phase, name, meaning]) => ({ phase, name, meaning, ms: timeline[`${phase}_ms`] }));
  const [whole, drawn] = [totals.reduce((sum, it) => sum + it.ms, 0), stretches.reduce((sum, it) => sum + it.length_ms, 0)];
  const start = stretches[0].from_unix_ms;
  const label = `Timeline: ${totals.filter((it) => it.ms).map((it) => `${it.name.toLowerCase()} ${span(it.ms)}`).join(", ")}`;
  return card("Goodput", drawn < whole && h("span.dim", null, `the last ${span(drawn)} are drawn`),
    h("p.goodput", null, h("strong", null, precisely(goodput)), h("span.dim", null, ` of the ${span(whole)} since its first start went into work that it kept`)),
    h("div.phases", { role: "img", "aria-label": label }, stretches.map(({ phase, from_unix_ms: from, length_ms: ms }) =>
      h("span", { title: `${nameOf(phase)}: ${span(ms)} from ${when(from)}`, style: { "flex-grow": String((1000 * ms) / drawn), background: `var(--phase-${phase})` } }))),
    h("div.times", null, h("span", null, when(start)), h("span", null, when(start + drawn))),
    h("ul.legend", null, totals.map(({ phase, name, meaning, ms }) => key(`var(--phase-${phase})`, h("span", { title: meaning }, name), h("span.dim", null, span(ms))))),
    stretches.length > 1 && h("details", null, h("summary", null, "As a table"),
      table(["From", "Phase", "#Length"], stretches.toReversed().map((it) => [when(it.from_unix_ms), nameOf(it.phase), span(it.length_ms)]), "")));
}

/** @param {Hang} hang */
function lastHang({ attempt, diagnosis, ranks }) {
  const rows = ranks.map((it) => [
    it.rank, nodeLink(it.node), it.state, it.step ?? "–", it.collective ?? "–", it.quiet_ms === undefined ? "–" : span(it.quiet_ms), it.frame ? h("code.reason", null, it.frame) : "–",
  ]);
  return [h("h3", null, `The hang of attempt ${attempt}`), h("p.reason", null, diagnosis),
    rows.length > 0 && table(["#Rank", "Node", "State", "#Step", "#Collective", "#Quiet for", "In"], rows, "")];
}

/** @param {Spare} spare */
export const spareLink = ({ node, is_ready: isReady }) => [nodeLink(node), !isReady && [" ", badge("not_ready")]];
/** @param {Spare} spare */
export const ownerOf = ({ job, pool }) => (job === undefined ? `pool ${pool}` : h("a", { href: `#/job/${job}` }, `job ${job}`));

/** The spares of the whole fleet, with one row for each owner. @param {Spare[]} spares */
export function sparesCard(spares) {
  const owners = [...new Set(spares.map((spare) => spare.job ?? spare.pool))];
  const rows = owners.map((owner) => spares.filter((spare) => (spare.job ?? spare.pool) === owner)).map((own) => [ownerOf(own[0]), `${own.filter((it) => it.is_ready).length} of ${own.length}`, h("span.reason", null, someOf(own.map(spareLink)))]);
  return rows.length > 0 && card("Spares", null, table(["Of", "#Ready", "Nodes"], rows, ""));
}

/** @param {Lease} lease */
export function recoveryCard({ job }) {
  if (!job?.recovery) return false;
  const { stall, recovery: it } = job;
  const ready = it.spares.filter((spare) => spare.is_ready).length;
  return card("Hangs and restarts", null, facts([
    ["Counts as hung", stall ? `after ${stall.limit_ms ? span(stall.limit_ms) : "a learned time"} without progress` : "never; it has no --stall"],
    ["Last progress", it.quiet_since_unix_ms && h("span.warning", null, when(it.quiet_since_unix_ms))],
    ["Hangs", it.hangs], ["Restarts in place", it.restarts_in_place], ["Replaced nodes", it.replaced_nodes],
    ["Spares", it.wanted_spares > 0 && [`${ready} of ${it.wanted_spares} ready`, it.spares.length > 0 && [": ", someOf(it.spares.map(spareLink))]]],
    ["Keeps", it.kept && [someOf(it.kept.nodes.map(nodeLink)), h("span.dim", null, ` for ${span(it.kept.left_ms)} at most, and lacks ${count(it.kept.missing, "node")}`)]],
    ["Slow node", it.slow_node && [nodeLink(it.slow_node.node), h("span.dim", null, ` ${number(it.slow_node.step_ms / 1000)} s for a step, against ${number(it.slow_node.usual_step_ms / 1000)} s`)]],
    ["Avoids", it.avoided.length > 0 && someOf(it.avoided.map(({ node, left_ms: left }) => [nodeLink(node), ` for ${span(left)}`]))],
  ]), it.last_hang && lastHang(it.last_hang));
}
