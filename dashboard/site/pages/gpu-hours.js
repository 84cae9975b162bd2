// On the page of usage: GPU-hours over a range of dates. The cluster sums them, so every total is whole.

import { Refusal, call } from "../api.js";
import { saveCsv } from "../csv.js";
import { h } from "../dom.js";
import { count, percent } from "../format.js";
import { bar, card, choice, chosenOf, facts, filter, table } from "../parts.js";

/** @type {UsageColumn[]} */
const COLUMNS = ["user", "queue", "project", "model", "day", "month"];
/** In the cluster's own words for dates, since they follow the policy's time zone. @type {Record<string, object>} */
const RANGES = {
  "this month": { month: "this" }, "last month": { month: "last" }, "this week": { since: "this week" }, today: { since: "today" },
  yesterday: { since: "yesterday", until: "today" }, "all time": {},
};
const ROWS = 100;
/** A sum reads every record in its range, so it is repeated less often than the page, and less still if it is slow. */
const [REST_MS, REST_TIMES] = [2000, 50];
const HOURS = new Intl.NumberFormat(undefined, { minimumFractionDigits: 2, maximumFractionDigits: 2 });

/** What is not a date is left for the cluster to refuse. @param {string} day Such as 2027-01-31. */
function dayAfter(day) {
  const next = new Date(Date.parse(`${day}T00:00Z`) + 86_400_000);
  return Number.isNaN(next.getTime()) ? day : next.toISOString().slice(0, 10);
}

/** The range as the cluster has understood it. @param {Answers["SumUsage"]} sums */
function rangeOf({ since_unix_ms: since, until_unix_ms: until, time_zone: timeZone }) {
  /** @param {number} unixMs */
  function day(unixMs) {
    try {
      return new Date(unixMs).toLocaleDateString("sv-SE", { timeZone });
    } catch {
      // The browser may not know a zone that the cluster does.
      return new Date(unixMs).toISOString();
    }
  }
  return { first: since === undefined ? "the first record" : day(since), last: until === undefined ? "now" : day(until - 1) };
}

export class GpuHours {
  /** @type {{all: Answers["SumUsage"], own: number} | undefined} */
  sums;
  /** What is wrong with the dates or the names. It is shown below the fields, which must stay. */
  fault = "";
  repeatAt = 0;
  showsAll = false;

  /** @param {Place} place */
  constructor(place) {
    const given = (/** @type {string} */ key) => place.query.get(key) || undefined;
    const [since, through] = [given("from"), given("through")];
    this.place = place;
    this.by = /** @type {UsageColumn} */ (chosenOf(place, "by", COLUMNS));
    this.hasDates = Boolean(since || through);
    const range = this.hasDates ? { since, until: through && dayAfter(through) } : RANGES[chosenOf(place, "range", Object.keys(RANGES))];
    this.message = { ...range, user: given("user"), queue: given("queue"), project: given("project") };
  }

  async load() {
    const began = Date.now();
    if (began < this.repeatAt) return;
    try {
      const all = await call("SumUsage", { ...this.message, by: [this.by] });
      const { user } = this.place.me;
      const hasOwnRow = this.by === "user" && (this.message.user ?? user) === user;
      const own = hasOwnRow ? all.rows.find((row) => row.user === user) : await call("SumUsage", { ...this.message, user });
      [this.sums, this.fault] = [{ all, own: own?.gpu_hours ?? 0 }, ""];
    } catch (error) {
      if (!(error instanceof Refusal) || !["invalid", "conflict"].includes(error.kind)) throw error;
      [this.sums, this.fault] = [undefined, error.message];
    }
    this.repeatAt = began + Math.max(REST_MS, REST_TIMES * (Date.now() - began));
  }

  /** @param {Answers["SumUsage"]} sums */
  rows({ rows: unsorted, gpu_hours: total }) {
    const { place, by } = this;
    const isDated = by === "day" || by === "month";
    const all = isDated ? unsorted : unsorted.toSorted((a, b) => b.gpu_hours - a.gpu_hours);
    const shown = this.showsAll ? all : all.slice(0, ROWS);
    const largest = all.reduce((most, row) => Math.max(most, row.gpu_hours), 0);
    /** A user, queue or project leads to what it is made of. @param {string | undefined} name */
    const label = (name) => (name === undefined ? h("span.dim", null, "none")
      : isDated || by === "model" ? h("span.name", null, name) : h("a.name", { href: place.with({ [by]: name, by: by === "user" ? "project" : "user" }) }, name));
    const figures = (/** @type {number} */ hours) => [HOURS.format(hours), percent(hours / total)];
    const rows = shown.map((row) => [label(row[by]), ...figures(row.gpu_hours), h("div.wide", null, bar([[row.gpu_hours, "accent"]], largest))]);
    const rest = all.slice(shown.length);
    const onclick = () => ((this.showsAll = true), place.redraw());
    const restRow = [h("button.small", { onclick }, `Show ${count(rest.length, `more ${by}`)}`), ...figures(rest.reduce((sum, row) => sum + row.gpu_hours, 0)), ""];
    return table([by[0].toUpperCase() + by.slice(1), "#GPU-hours", "#Part", ""], rest.length ? [...rows, restRow] : rows, "Nothing ran in this range.");
  }

  /** @param {{all: Answers["SumUsage"], own: number}} sums */
  result({ all, own }) {
    const { first, last } = rangeOf(all);
    return [
      all.missing.map((why) => h("p.problem", { role: "alert" }, `These figures may be too low: ${why}.`)),
      h("div.sums", null, facts([
        ["Total", h("strong", null, HOURS.format(all.gpu_hours))], ["Yours", h("strong", null, HOURS.format(own))],
        ["Of work that still runs", all.running_gpu_hours > 0 && HOURS.format(all.running_gpu_hours)], ["Range", `${first} through ${last} (${all.time_zone})`],
      ])),
      this.rows(all),
    ];
  }

  draw() {
    const { place, by, sums } = this;
    const isMine = this.message.user === place.me.user;
    /** @param {Answers["SumUsage"]} all */
    const save = (all) => {
      const name = `gpu-hours by ${by} ${Object.values(rangeOf(all)).join(" to ")}.csv`.replaceAll(" ", "-");
      saveCsv(name, [[by, "gpu_hours"], ...all.rows.map((row) => [row[by], row.gpu_hours])]);
    };
    const tools = h("div.tools", null, h("a", { href: place.with({ user: isMine ? "" : place.me.user }) }, isMine ? "Everyone's" : "Only mine"),
      sums && h("button", { onclick: () => save(sums.all) }, "Download CSV"));
    const date = (/** @type {string} */ key, /** @type {string} */ label) => h("label.check.dim", null, label, filter(place, key, label, "", "date"));
    return card("GPU-hours", tools,
      h("div.selectors", null, choice(place, "range", Object.keys(RANGES), { from: "", through: "" }, !this.hasDates), date("from", "From"), date("through", "Through")),
      h("div.selectors", null, h("span.dim", null, "By"), choice(place, "by", COLUMNS), h("span.dim", null, "Only"), filter(place, "user", "User"), filter(place, "queue", "Queue"), filter(place, "project", "Project")),
      sums ? this.result(sums) : h("p.problem", { role: "alert" }, this.fault));
  }
}
