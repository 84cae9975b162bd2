// Numbers, times and leases in words.

const NUMBER = new Intl.NumberFormat(undefined, { maximumFractionDigits: 2 });
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @param {number} value */
export const number = (value) => NUMBER.format(value >= 100 ? Math.round(value) : value);
/** @param {number} amount @param {string} noun */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
/** @param {number} [part] */
export const percent = (part) => (part === undefined ? "–" : `${Math.round(part * 100)}%`);
/** @param {number} mib */
export const size = (mib) => (mib < 1024 ? `${number(mib)} MiB` : `${number(Math.round(mib / 102.4) / 10)} GiB`);

/** With the day, unless that is today. @param {number} unixMs */
export function when(unixMs) {
  const day = DAY.format(unixMs);
  return (day === DAY.format(Date.now()) ? "" : `${day} `) + TIME.format(unixMs);
}

/** In its two largest units. @param {number} ms */
export function span(ms) {
  const seconds = Math.max(0, Math.ceil(ms / 1000));
  const parts = [Math.floor(seconds / 86400), Math.floor(seconds / 3600) % 24, Math.floor(seconds / 60) % 60, seconds % 60];
  const first = seconds ? parts.findIndex(Boolean) : 3;
  return parts.map((part, at) => `${part}${"dhms"[at]}`).slice(first, parts[first + 1] ? first + 2 : first + 1).join(" ");
}

/** Its outcome once it has one, and else its status. @param {Lease} lease */
export function stateOf({ status, outcome }) {
  return (status.endsWith("ENDED") ? outcome : status).replace(/^(LEASE_STATUS|OUTCOME)_/, "").toLowerCase();
}

const STATES = ["running", "stopping", "queued", "paused", "succeeded"];

/** The states that some jobs are in: the live ones first, and the failures last. @param {Amounts} counts */
export const statesIn = (counts) => [...new Set([...STATES, ...Object.keys(counts)])].filter((state) => counts[state]);

/** Such as "3 running, 1 failed". @param {Amounts} counts */
export function countsInWords(counts) {
  const isOne = Object.values(counts).reduce((sum, jobs) => sum + jobs, 0) === 1;
  return statesIn(counts).map((state) => `${isOne ? "" : `${number(counts[state])} `}${state.replace("_", " ")}`).join(", ");
}

/** Its id, or for a member of an array the array's and its index, as the commands take them. @param {Lease} lease */
export const idOf = ({ id, job }) => (job?.array === undefined ? String(id) : `${job.array}_${job.array_index}`);

/** @param {Lease} lease */
export const isHeld = (lease) => ["running", "stopping"].includes(stateOf(lease));

/** @param {Asked} asked */
export function gpusOf({ gpus, gpu_memory_mib: memory, mig, nodes = 1, models }) {
  const each = mig ? `MIG ${mig}` : memory ? size(memory) : count(gpus ?? 1, "GPU");
  return `${nodes > 1 ? `${nodes} × ` : ""}${each}${models.length ? ` (${models.join(", ")})` : ""}`;
}
