// The form for changing jobs, and the change that its answers ask for.

import { newSecret } from "./api.js";
import { h } from "./dom.js";
import { span, when } from "./format.js";

/** @type {Record<string, number>} */
const UNIT_MS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 };

/** A number alone is minutes, as in `--time`. @param {string} text */
function durationIn(text) {
  const parts = text.toLowerCase().replaceAll(" ", "").replace(/^[\d.]+$/, "$&m");
  if (!/^(\d+(\.\d+)?[dhms])+$/.test(parts)) throw new Error(`The time limit “${text}” is not a duration. Write it like 90m, 12h or 1d 12h, or +2h for more.`);
  return Math.round([...parts.matchAll(/([\d.]+)([dhms])/g)].reduce((sum, [, amount, unit]) => sum + Number(amount) * UNIT_MS[unit], 0));
}

/** The fields are empty, and show the values of a single job as hints. @param {Target[]} targets */
export function updateFields(targets) {
  const { request: asked, job, queue } = targets[0].lease;
  /** @type {(name: string, label: string, now: string | number | undefined, props?: object) => Tag} */
  const field = (name, label, now, props) => h("label", null, label, h("input", { name, placeholder: targets.length === 1 && now, autocomplete: "off", ...props }));
  const [whole, part] = [{ type: "number", min: 0 }, { type: "number", min: 0, step: "any" }];
  const someWait = targets.some(({ counts }) => counts.queued || counts.paused);
  return [
    field("name", "Name", asked.name),
    h("div.fields", null,
      field("time", "Time limit", asked.time_limit_ms ? span(asked.time_limit_ms) : "none"), field("priority", "Priority", asked.priority - asked.nice, { type: "number" }),
      field("queue", "Queue", queue), targets.every(({ array }) => array) && field("throttle", "At once; 0 for any", job?.array_throttle, whole)),
    someWait && [
      h("p.dim", null, "Only for jobs that are queued or paused:"),
      h("div.fields", null,
        field("gpus", "GPUs on each node", asked.gpus, part), field("nodes", "Nodes", asked.nodes ?? 1, whole),
        field("cpus", "CPUs", asked.cpu_milli && asked.cpu_milli / 1000, part), field("memory", "Memory in GiB", asked.memory_mib && asked.memory_mib / 1024, part)),
      field("begin", "Begin no sooner than", undefined, { type: "datetime-local" }),
      targets.some(({ lease }) => lease.job?.begin_unix_ms) && h("label.check", null, h("input", { type: "checkbox", name: "now" }),
        `Do not wait for ${targets.length === 1 && job?.begin_unix_ms ? when(job.begin_unix_ms) : "the begin time"}`),
    ],
  ];
}

/** The fields of UpdateJob. @param {FormData} answers */
export function changeIn(answers) {
  /** @type {<T>(name: string, read: (text: string) => T) => T | undefined} */
  const given = (name, read) => {
    const text = String(answers.get(name) ?? "").trim();
    return text ? read(text) : undefined;
  };
  const addsTime = given("time", (text) => text.startsWith("+"));
  const change = {
    name: given("name", String), request_id: newSecret(), [addsTime ? "add_time_ms" : "time_limit_ms"]: given("time", (text) => durationIn(text.replace("+", ""))),
    priority: given("priority", Number), queue: given("queue", String),
    array_throttle: given("throttle", Number), gpus: given("gpus", Number), nodes: given("nodes", Number),
    cpu_milli: given("cpus", (cpus) => Math.round(Number(cpus) * 1000)), memory_mib: given("memory", (gib) => Math.round(Number(gib) * 1024)),
    begin_unix_ms: answers.has("now") ? 0 : given("begin", Date.parse),
  };
  if (Object.values(change).every((value) => value === undefined)) throw new Error("Fill in what is to change.");
  return change;
}
