// One node, its GPUs, and what an operator can do to them.

import { Refusal, call } from "../api.js";
import { h } from "../dom.js";
import { number, percent, size } from "../format.js";
import { badge, bar, card, facts, leaseTable, mayOperate, table } from "../parts.js";
import { ownerOf } from "./recovery.js";

const REASON = h("label", null, "Reason", h("input", { name: "reason", maxlength: 500, autocomplete: "off" }));
/** @param {string} text */
const evictField = (text) => h("label.check", null, h("input", { type: "checkbox", name: "evict" }), text);
/** @param {FormData} answers */
const reasonIn = (answers) => String(answers.get("reason") ?? "").trim() || undefined;

/** @param {Place} place @param {Machine} machine */
function drainButton(place, { name, drain }) {
  const question = drain
    ? { title: `Resume ${name}?`, text: "It takes work again. Offline and sick GPUs stay out.", verb: "Resume" }
    : { title: `Drain ${name}?`, text: "It gets no more work.", verb: "Drain", fields: [REASON, evictField("Give its jobs notice now")] };
  const onclick = () => place.act(question, (answers) =>
    call("DrainNode", { name, drain: !drain, reason: reasonIn(answers), deadline_ms: answers.has("evict") ? 0 : undefined }));
  return h("button", { onclick }, question.verb);
}

/** @param {Place} place @param {string} name @param {Gpu} gpu */
function offlineButton(place, name, { uuid, offline }) {
  const question = offline
    ? { title: `Put ${name} online?`, text: "It takes work again, unless it is sick.", verb: "Put online" }
    : { title: `Take ${name} offline?`, text: "The node's other GPUs go on working.", verb: "Take offline", fields: [REASON, evictField("Give its jobs notice now")] };
  const onclick = () => place.act(question, (answers) =>
    call("SetGpuOffline", { gpu: uuid, offline: !offline, reason: reasonIn(answers), evict: answers.has("evict") }));
  return h("button.small", { onclick, "aria-label": question.title.replace("?", "") }, question.verb);
}

/** @param {Place} place @returns {Page} */
export function node(place) {
  const name = place.subject;
  /** @type {Machine} */
  let machine;
  /** @type {Lease[]} */
  let leases;
  return {
    title: name,
    async load() {
      const [{ nodes }, listed] = await Promise.all([call("ListNodes", { name }), call("ListLeases", { node: name })]);
      if (!nodes.length) throw new Refusal({ kind: "not_found", message: `There is no node ${name}.` });
      [machine, leases] = [nodes[0], listed.leases];
    },
    draw() {
      const { drain, verdict, spare } = machine;
      const rows = machine.gpus.map((gpu) => [
        gpu.index, h("span", { title: gpu.uuid }, gpu.model), gpu.mode,
        [bar([[gpu.leased_mib, "accent"], [gpu.memory_mib - gpu.leased_mib - gpu.free_mib, "out"]], gpu.memory_mib), h("span.dim", null, `${size(gpu.free_mib)} of ${size(gpu.memory_mib)} free`)],
        percent(gpu.utilization), gpu.used_mib === undefined ? "–" : size(gpu.used_mib), gpu.leases.map((id) => [h("a", { href: `#/job/${id}` }, id), " "]),
        gpu.out_of_service ? h("span.warning", null, gpu.out_of_service) : badge(gpu.state), mayOperate(place.me) && offlineButton(place, `${name}/${gpu.index}`, gpu),
      ]);
      return [
        h("div.title", null, h("h1", null, name), badge(machine.state), machine.drain_state && badge(machine.drain_state), verdict && badge(verdict.is_out ? "sick" : "suspected"), spare && badge("spare"), machine.simulated && badge("simulated"),
          h("div.tools", null, mayOperate(place.me) && drainButton(place, machine))),
        h("section.card", null, facts([
          ["CPUs free", `${number(machine.free_cpu_milli / 1000)} of ${number(machine.cpu_milli / 1000)}`],
          ["Memory free", `${size(machine.free_memory_mib)} of ${size(machine.memory_mib)}`],
          ["Labels", Object.entries(machine.labels).map((pair) => pair.join("=")).join(", ")],
          ["Spare of", spare && [ownerOf(spare), !spare.is_ready && [" ", badge("not_ready")]]],
          ["Drain ordered by", drain && [drain.by, drain.reason].filter(Boolean).join(": ")], ["Sick", verdict?.reason], ["Blocked", machine.problem],
        ])),
        card("GPUs", null, table(["#GPU", "Model", "Mode", "Memory", "#Use", "#In use", "Jobs", "State", ""], rows, "It has none.")),
        card("Jobs", null, leaseTable(leases, "Nothing runs here.")),
      ];
    },
  };
}
