// Use over time, and GPU-hours.

import { call } from "../api.js";
import { chart } from "../chart.js";
import { coloursOf } from "../colours.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { card, choice, chosenOf } from "../parts.js";
import { GpuHours } from "./gpu-hours.js";

const SPANS = ["hour", "week"];

/** @param {FleetSample[]} samples */
function plots(samples) {
  const times = samples.map((it) => it.unix_ms);
  const totalOf = (/** @type {string} */ name) => samples.reduce((sum, it) => sum + (it.queues[name] ?? 0), 0);
  const names = [...new Set(samples.flatMap((it) => Object.keys(it.queues)))].map((name) => ({ name, total: totalOf(name) }));
  const colours = coloursOf(names.sort((a, b) => b.total - a.total).map((it) => it.name));
  const areas = [...colours].map(([name, colour]) => ({ name, colour, isArea: true, values: samples.map((it) => it.queues[name] ?? 0) }));
  const rest = samples.map((it, at) => areas.reduce((left, area) => left - area.values[at], it.leased));
  if (rest.some((it) => it > 0.01)) areas.push({ name: "others", colour: "other", isArea: true, values: rest.map((it) => Math.max(0, it)) });
  const options = { unit: number, ifNone: "There are not enough samples yet." };
  return {
    leased: chart(times, [...areas, { name: "busy, as measured", colour: "text", values: samples.map((it) => it.busy) }, { name: "fleet", colour: "out", values: samples.map((it) => it.gpus) }],
      { ...options, label: "GPUs leased, by queue", top: Math.max(0, ...samples.map((it) => it.gpus)) }),
    waiting: chart(times, [{ name: "waited for", colour: "series-4", isArea: true, values: samples.map((it) => it.waiting) }], { ...options, label: "GPUs waited for" }),
  };
}

/** @param {Place} place @returns {Page} */
export function usage(place) {
  const hours = new GpuHours(place);
  /** @type {FleetSample[]} */
  let samples;
  return {
    title: "Usage",
    async load() {
      [{ fleet: samples }] = await Promise.all([call("GetTrend", { week: chosenOf(place, "span", SPANS) === "week" }), hours.load()]);
    },
    draw() {
      const { leased, waiting } = plots(samples);
      return [
        h("h1.hidden", null, "Usage"),
        h("div.pair", null, card("GPUs leased, by queue", choice(place, "span", SPANS), leased), card("GPUs waited for", null, waiting)),
        hours.draw(),
      ];
    },
  };
}
