// One job or lease: its attempts, its grace, its use and its output.

import { actionButtons, rightsOf, targetOf } from "../actions.js";
import { Refusal, call } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { count, gpusOf, idOf, isHeld, number, percent, size, span, stateOf, when } from "../format.js";
import { Log } from "../log.js";
import { badge, bar, card, countdown, empty, eventList, facts, filter, jobsLink, key, nodeLink, startOf, table } from "../parts.js";
import { lastList } from "./jobs.js";
import { goodputCard, recoveryCard } from "./recovery.js";

/** What a job is doing from each kind of event on. One that has ended may be requeued. @type {Record<string, string>} */
const PHASES = {
  submitted: "waiting", requeued: "waiting", resumed: "waiting", granted: "running", notice: "under notice", hung: "under notice", paused: "paused",
  succeeded: "ended", failed: "ended", cancelled: "ended", timed_out: "ended", preempted: "ended",
};
/** @type {Record<string, string>} */
const COLOURS = { waiting: "kept", running: "accent", "under notice": "warn", paused: "out", ended: "free" };
const [EVENTS, NODES, GPUS] = [40, 16, 64];
/** An explanation takes time from the leader's loop, so it is asked for less often, and less still if it is slow. */
const [EXPLAIN_MS, EXPLAIN_TIMES] = [5000, 50];
const GPUS_MS = 5000;

/** @param {unknown} error */
const isForgotten = (error) => error instanceof Refusal && error.kind === "not_found";

/** @param {Lease} lease @param {Happening[]} events */
function timeline(lease, events) {
  const turns = events.filter((it) => it.kind in PHASES);
  if (PHASES[turns.at(-1)?.kind ?? ""] === "ended") turns.pop();
  if (!turns.length) return empty("The cluster no longer has its events.");
  const end = lease.status.endsWith("ENDED") ? events[events.length - 1].unix_ms : Math.max(Date.now(), turns[turns.length - 1].unix_ms);
  const phases = turns.map((it, at) => ({ name: PHASES[it.kind], ms: (turns[at + 1]?.unix_ms ?? end) - it.unix_ms }));
  const totalOf = (/** @type {string} */ name) => phases.reduce((sum, it) => sum + (it.name === name ? it.ms : 0), 0);
  return h("div.timeline", null,
    bar(phases.map((it) => [it.ms, COLOURS[it.name]]), end - turns[0].unix_ms),
    h("div.times", null, h("span", null, when(turns[0].unix_ms)), h("span", null, when(end))),
    h("ul.legend", null, Object.entries(COLOURS).filter(([name]) => totalOf(name)).map(([name, colour]) => key(`var(--${colour})`, name, h("span.dim", null, span(totalOf(name)))))));
}

/** @param {Lease} lease */
function attempts(lease) {
  /** @param {string[]} nodes */
  const links = (nodes) => [nodes.slice(0, NODES).map((name) => [nodeLink(name), " "]), nodes.length > NODES && `and ${nodes.length - NODES} more`];
  /** @type {Child[][]} */
  const rows = lease.job?.past.map((it) => [it.number, it.token, links(it.nodes), it.exit_code ?? "–", h("span.reason", null, it.reason)]) ?? [];
  if (isHeld(lease)) rows.push([lease.attempt, lease.token, links(lease.slices.map((it) => it.node)), "–", badge(stateOf(lease))]);
  return rows.length > 0 && table(["#Attempt", "#Token", "Nodes", "#Exit code", "End"], rows, "");
}

/** @param {Lease} lease @param {JobSample[]} samples */
function plots(lease, samples) {
  const [times, runs] = [samples.map((it) => it.unix_ms), samples.map((it) => it.attempt)];
  const leased = lease.slices.flatMap((it) => it.devices).reduce((sum, it) => sum + it.memory_mib, 0);
  /** @type {(label: string, colour: string, values: (number | undefined)[], unit: (value: number) => string, top: number) => Tag} */
  const plot = (label, colour, values, unit, top) =>
    card(label, null, chart(times, [{ name: "latest", colour, values, isArea: true }], { label, unit, top, runs, ifNone: "Nothing has measured it yet." }));
  return h("div.pair", null,
    plot("GPU use", "accent", samples.map((it) => it.gpu_utilization), percent, 1),
    plot("GPU memory", "series-1", samples.map((it) => it.gpu_memory_used_mib), size, leased));
}

/** Each figure stands beside what the job had. @param {Lease} lease @param {Used} used */
function usedCard({ request: asked, slices: [slice], slices, run_ms: ran, gpu_hours: gpuHours }, used) {
  /** @type {(value: number | undefined, words: (value: number) => string, beside: string | number | undefined) => Child} */
  const figure = (value, words, beside) => value !== undefined && [words(value), beside ? h("span.dim", null, ` ${beside}`) : ""];
  const [memory, cpus] = [slice?.memory_mib ?? asked.memory_mib, ((slice?.cpu_milli ?? asked.cpu_milli ?? 0) * (slices.length || 1)) / 1000];
  const gpuMemory = slice?.devices.reduce((sum, device) => sum + device.memory_mib, 0);
  return card("What it used", null, facts([
    ["GPU-hours", figure(gpuHours, number, "")], ["Most memory", figure(used.max_memory_mib, size, memory && `of ${size(memory)}`)],
    ["CPU time", figure(used.cpu_seconds, (seconds) => span(seconds * 1000), ran && cpus && `of ${span(ran * cpus)} on ${count(cpus, "CPU")}`)],
    ["Most GPU memory", figure(used.max_gpu_memory_mib, size, gpuMemory && `of ${size(gpuMemory)}`)],
    ["Mean GPU use", figure(used.mean_gpu_utilization, percent, "")],
  ]));
}

/** The GPUs that it holds, or that it ended with. @param {Lease} lease @param {Map<string, Gpu>} known By UUID. */
function gpuCard(lease, known) {
  const all = lease.slices.flatMap(({ node, devices }) => devices.map((device) => ({ node, ...device })));
  const rows = all.slice(0, GPUS).map(({ node, index, uuid, fraction, memory_mib: memory, mig, mps }) => [
    nodeLink(node), index, known.get(uuid)?.model ?? "–", mig ? `MIG ${mig.profile}` : fraction < 1 ? `${percent(fraction)}${mps ? ", under MPS" : ""}` : "whole",
    size(memory), percent(isHeld(lease) ? known.get(uuid)?.utilization : undefined), h("code", null, uuid),
  ]);
  return all.length > 0 && card("GPUs", all.length > GPUS && h("span.dim", null, `the first ${GPUS} of ${number(all.length)}`),
    table(["Node", "#GPU", "Model", "Part", "#Memory", "#GPU's use", "UUID"], rows, ""));
}

/** The GPUs of its first nodes. @param {Lease} lease */
async function gpusAround({ slices }) {
  const asked = slices.filter((slice) => slice.devices.length).slice(0, GPUS / 8).map(({ node }) => call("ListNodes", { name: node }));
  const gpus = (await Promise.all(asked)).flatMap(({ nodes }) => nodes).flatMap((node) => node.gpus);
  return new Map(gpus.map((gpu) => [gpu.uuid, gpu]));
}

/** @param {Explanation} why */
function explanation(why) {
  return card("Why it waits", null,
    facts([["Starts", startOf(why, Date.now())], ["Ahead of it", count(why.ahead, "job")], ...why.ruled_out.map((it) => /** @type {[string, Child]} */ ([it.constraint, count(it.nodes, "node")]))]),
    why.changes.length > 0 && [h("h3", null, "What would start it now"), h("ul", null, why.changes.map((it) => h("li", null, it)))]);
}

/** @param {Place} place @returns {Page} */
export function job(place) {
  const [id, log] = [Number(place.subject), new Log(Number(place.query.get("rank")) || 0, place.redraw)];
  /** @type {Lease} */
  let lease;
  /** @type {{events: Happening[], after?: number, samples: JobSample[], why?: Explanation, explainAt: number, gpus: Map<string, Gpu>, gpusAt: number}} */
  const known = { events: [], samples: [], explainAt: 0, gpus: new Map(), gpusAt: 0 };
  /** @type {Rights} */
  let rights;
  const mayRead = () => lease.job && rights.owns(lease);

  async function follow() {
    try {
      const lines = await call("Watch", { lease: id, after: known.after });
      known.events = [...known.events.filter(() => known.after !== undefined), ...lines.flatMap((it) => it.events)];
      known.after = lines.at(-1)?.index;
    } catch (error) {
      if (!isForgotten(error)) throw error;
      known.after = undefined;
    }
  }

  return {
    title: `Job ${place.subject}`,
    async load() {
      if (!Number.isSafeInteger(id) || id < 1) throw new Refusal({ kind: "not_found", message: `There is no job ${place.subject}.` });
      try {
        [lease, { job: known.samples }] = await Promise.all([call("GetLease", { id }), call("GetTrend", { id })]);
      } catch (error) {
        const [ended] = isForgotten(error) ? (await call("ListHistory", { id })).jobs : [];
        if (!ended) throw error;
        lease = ended;
      }
      await follow();
      rights ??= await rightsOf(place.me);
      if (lease.slices.length && Date.now() >= known.gpusAt) [known.gpus, known.gpusAt] = [await gpusAround(lease), Date.now() + GPUS_MS];
      if (stateOf(lease) !== "queued") known.why = undefined;
      else if (Date.now() >= known.explainAt) {
        const began = Date.now();
        known.why = await call("Explain", { id });
        known.explainAt = began + Math.max(EXPLAIN_MS, EXPLAIN_TIMES * (Date.now() - began));
      }
      if (mayRead()) log.read(lease);
    },
    draw() {
      const { request: asked, job: details } = lease;
      const [state, reason] = [stateOf(lease), known.why?.lease.reason ?? lease.reason];
      return [
        h("p", null, h("a", { href: lastList }, "← Jobs")),
        h("div.title", null, h("h1", null, h("span.id", null, idOf(lease)), " ", asked.name ?? "lease"), badge(state), lease.quiet && badge("quiet"), lease.idle && badge("idle"), lease.simulated && badge("simulated"),
          h("div.tools", null, actionButtons(place, rights, [targetOf({ lease })]))),
        state === "stopping" && h("section.card.alarm", { "aria-label": "Grace" }, h("h2", null, "Time left to checkpoint"), countdown(lease)),
        h("section.card", null, reason && h("p.lead", null, reason), facts([
          ["User", jobsLink({ user: lease.user }, lease.user)], ["Queue", jobsLink({ queue: lease.queue }, lease.queue)], ["Class", asked.class],
          ["Project", asked.project && jobsLink({ project: asked.project }, asked.project)],
          ["Array", details?.array !== undefined && [jobsLink({ array: String(details.array) }, `${details.array}, of ${count(details.array_size ?? 0, "job")}`)]],
          ["Id", details?.array !== undefined && id],
          ["Asks for", gpusOf(asked)], ["CPUs", asked.cpu_milli ? number(asked.cpu_milli / 1000) : ""], ["Memory", asked.memory_mib ? size(asked.memory_mib) : ""],
          ["Priority", lease.effective_priority - asked.nice], ["Submitted", when(lease.submitted_unix_ms)], ["Has run", lease.run_ms && span(lease.run_ms)],
          ["Started", lease.started_unix_ms && when(lease.started_unix_ms)], ["Ended", lease.ended_unix_ms && when(lease.ended_unix_ms)],
          ["Begins", details?.begin_unix_ms && `no sooner than ${when(details.begin_unix_ms)}`],
          ["Can be requeued until", details?.requeue_until_unix_ms && when(details.requeue_until_unix_ms)],
          ["Time left", lease.time_left_ms && span(lease.time_left_ms)],
          ["Time limit", asked.time_limit_ms && span(asked.time_limit_ms)], ["Grace", asked.grace_ms && span(asked.grace_ms)],
          ["Last checkpoint", details?.checkpointed_unix_ms && when(details.checkpointed_unix_ms)],
        ]), details?.command && facts([["Command", h("code.command", null, details.command)], ["Directory", details.directory && h("code", null, details.directory)]])),
        h("div.split", null,
          h("div", null, known.why && explanation(known.why), goodputCard(lease), recoveryCard(lease), gpuCard(lease, known.gpus), card("Attempts", null, timeline(lease, known.events), attempts(lease)),
            details && lease.attempt > 0 && plots(lease, known.samples),
            details && card("Output", (asked.nodes ?? 1) > 1 && filter(place, "rank", "Rank, from 0"), mayRead() ? log.draw() : empty("Only its owner and admins can read it."))),
          h("div", null, lease.run_ms !== undefined && usedCard(lease, details?.used ?? {}), card("Events", null, eventList(known.events.slice(-EVENTS).reverse(), false)))),
      ];
    },
  };
}
