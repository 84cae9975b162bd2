// On the fleet's page: why GPUs are not leased while jobs wait.

import { h } from "../dom.js";
import { count, number } from "../format.js";
import { card } from "../parts.js";

const GROUPS = 5;

/** What stands between backticks is a setting or a command. @param {string} text */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", null, part) : part));

/** @param {string} name @param {Child[]} items */
const row = (name, items) => items.length > 0 && [h("dt", null, name), h("dd", null, h("ul", null, items.map((item) => h("li", null, item))))];

/** @param {PendingGroup} group */
function group({ jobs, gpus, users, first, reason, ruled_out: ruledOut, in_the_way: blockers, more_in_the_way: more, remedies }) {
  const inTheWay = blockers.map(({ id, name, user, detail }) => [h("a", { href: `#/job/${id}` }, h("span.id", null, id), " ", name), ` of ${user} ${detail}`]);
  return h("div.group", null,
    h("p", null, h("a", { href: `#/job/${first}` }, count(jobs, "job")), ` of ${users.join(", ")} for ${count(gpus, "GPU")}: `, h("span.reason", null, reason)),
    h("dl", null,
      row("Ruled out", ruledOut.map(({ nodes, constraint }) => `${count(nodes, "idle node")}: ${constraint}`)),
      row("In the way", more ? [...inTheWay, `and ${number(more)} more`] : inTheWay), row("An admin can", remedies.map(withCode))));
}

/** @param {FleetExplanation} why */
export function whyIdle({ totals, held_back: heldBack, groups, unexamined, not_ready: notReady }) {
  const others = groups.slice(GROUPS).reduce((sum, other) => sum + other.jobs, unexamined);
  return card("Why GPUs are idle while jobs wait", h("span.dim", null, `${number(totals.gpus - totals.leased)} of ${count(totals.gpus, "GPU")} not leased`),
    heldBack && h("p.problem", null, `Nothing is granted, since every node is ${heldBack}.`),
    groups.slice(0, GROUPS).map(group),
    notReady > 0 && h("p.group.dim", null, `${count(notReady, "job")} not ready to start, such as after another job.`),
    others > 0 && h("p.group.dim", null, `${count(others, "other job")} not shown. A job's own page says why it waits.`));
}
