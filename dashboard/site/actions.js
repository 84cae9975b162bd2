// What can be done to jobs and to whole arrays: the buttons, their questions, and the calls.

import { Refusal, allQueues, call, newSecret } from "./api.js";
import { h } from "./dom.js";
import { count, countsInWords, stateOf } from "./format.js";
import { changeIn, updateFields } from "./update.js";

const LIVE = ["queued", "running", "stopping", "paused"];
const FAILED = ["failed", "timed_out", "preempted", "expired"];
/** How many jobs a question names, and how many refusals its answer does. */
const NAMED = 5;

/**
 * @typedef {object} Action
 * @property {string} button
 * @property {string[]} states It is offered if some job is in one of these.
 * @property {string} text
 * @property {boolean} [isForLeases] It is also for a lease that a client holds.
 * @property {(target: Target, rights: Rights) => boolean} [fits] What else must hold.
 * @property {(targets: Target[]) => Child} [fields]
 * @property {(target: Target, answers: FormData) => Promise<unknown>} change
 */

/** @param {Target} target */
const named = ({ id, array }) => ({ id, with_array: array !== undefined });

/** Only owners and admins run a job that has ended again, and only while its command is kept. @param {Target} target @param {Rights} rights */
function mayRequeue({ lease, array }, rights) {
  if (array) return rights.owns(lease);
  return stateOf(lease) === "running" || (rights.owns(lease) && (lease.job?.requeue_until_unix_ms ?? 0) > Date.now());
}

/** @type {Action[]} */
const ACTIONS = [
  {
    button: "Update", states: LIVE, text: "What you leave empty stays as it is. A job keeps its place in the queue.", fields: updateFields,
    change: (target, answers) => call("UpdateJob", { ...named(target), ...changeIn(answers) }),
  },
  {
    button: "Pause", states: ["queued", "running", "stopping"], text: "A running job gets its signal and its grace. A paused job holds nothing until it is resumed.",
    change: (target) => call("Pause", named(target)),
  },
  { button: "Resume", states: ["paused"], text: "A paused job goes back to the queue.", change: (target) => call("Resume", named(target)) },
  {
    button: "Requeue failed", states: FAILED, fits: (target, rights) => target.array !== undefined && mayRequeue(target, rights),
    text: "They run again, with the same command and environment. The others are left as they are.",
    change: (target) => call("Requeue", { ...named(target), only_failed: true, request_id: newSecret() }),
  },
  {
    button: "Requeue", states: ["running", "succeeded", "cancelled", ...FAILED], fits: mayRequeue,
    text: "A job runs again, with the same command and environment. A running job gets its signal and its grace first.",
    change: (target) => call("Requeue", { ...named(target), request_id: newSecret() }),
  },
  {
    button: "Cancel", states: LIVE, isForLeases: true, text: "A running job gets its signal and its grace first.",
    change: (target) => call("Cancel", named(target)),
  },
];

/** @param {JobRow} row @returns {Target} */
export const targetOf = ({ lease, array }) => ({ id: array?.id ?? lease.id, lease, array, counts: array?.counts ?? { [stateOf(lease)]: 1 } });

/** @param {Target} target */
const labelOf = ({ id, lease, array }) => `${array ? "array" : lease.job ? "job" : "lease"} ${id}`;

/** The cluster decides; this only keeps the buttons from those whom it would refuse. @param {Me} me @returns {Promise<Rights>} */
export async function rightsOf(me) {
  const queues = ["queue-admin", "operator"].includes(me.role) ? await allQueues() : [];
  const own = new Set(queues.filter((queue) => queue.settings.admins.includes(me.user)).map((queue) => queue.name));
  const below = new Set(queues.filter((queue) => queue.path.some((name) => own.has(name))).map((queue) => queue.name));
  const owns = (/** @type {Lease} */ lease) => me.role === "admin" || (me.role !== "viewer" && me.user === lease.user);
  return { owns, mayStop: (/** @type {Lease} */ lease) => owns(lease) || below.has(lease.queue) };
}

/** @param {Place} place @param {Action} action @param {Target[]} targets @param {() => void} after */
function ask(place, action, targets, after) {
  const [verb, ...rest] = action.button.split(" ");
  const jobs = targets.reduce((sum, target) => sum + action.states.reduce((own, state) => own + (target.counts[state] ?? 0), 0), 0);
  const [only] = targets.length === 1 ? targets : [];
  const subject = only ? labelOf(only) : count(jobs, "job");
  const listed = targets.slice(0, NAMED).map((target) => h("li", null, labelOf(target), " ", target.lease.request.name, h("span.dim", null, ` ${countsInWords(target.counts)}`)));
  const question = {
    title: `${verb} ${rest.length ? `the ${rest.join(" ")} jobs of ` : ""}${subject}?`, text: action.text,
    verb: `${verb} ${jobs === 1 ? `the ${targets[0].lease.job ? "job" : "lease"}` : count(jobs, "job")}`,
    fields: [h("ul.targets", null, listed, targets.length > NAMED && h("li", null, `and ${targets.length - NAMED} more`)), action.fields?.(targets)],
  };
  let left = targets;
  place.act(question, async (answers) => {
    /** One refusal does not keep the change from the other jobs. @type {[Target, string][]} */
    const refused = [];
    try {
      for (const target of [...left]) {
        try {
          await action.change(target, answers);
          left = left.filter((other) => other !== target);
        } catch (error) {
          if (!(error instanceof Refusal) || error.kind === "unauthenticated" || only) throw error;
          refused.push([target, error.message]);
        }
      }
    } finally {
      after();
    }
    const causes = refused.slice(0, NAMED).map(([target, cause]) => `${labelOf(target)}: ${cause}`);
    if (refused.length) throw new Error(`${refused.length} of ${targets.length} were refused. ${causes.join(". ")}`);
  });
}

/**
 * A button for each action that fits some of `targets`. It acts on those only.
 * @param {Place} place @param {Rights} rights @param {Target[]} targets
 */
export function actionButtons(place, rights, targets, after = () => {}) {
  return ACTIONS.map((action) => {
    const fitting = targets.filter(({ lease, counts }) =>
      (lease.job || action.isForLeases) && rights.mayStop(lease) && action.states.some((state) => counts[state]))
      .filter((target) => action.fits?.(target, rights) ?? true);
    return fitting.length > 0 && h("button", { onclick: () => ask(place, action, fitting, after) }, action.button);
  });
}
