// The fleet as a map of GPUs, on a canvas, so that 100,000 are drawn as readily as eight.

import { bytesOf } from "./api.js";
import { coloursOf, palette } from "./colours.js";
import { h } from "./dom.js";
import { count, number, when } from "./format.js";
import { empty, key } from "./parts.js";

/** @type {Record<string, string>} */
const STATES = {
  x: "sick", o: "offline or drained", u: "unreachable", n: "under notice", i: "leased and idle", l: "leased",
  a: "without an agent", r: "reserved", k: "kept for a pending job, or as a spare", s: "stranded", f: "free",
};
/** Of a GPU that nobody has, or of the mark on one that somebody has. @type {Record<string, string>} */
const TONES = { x: "bad", o: "out", u: "out", n: "warn", a: "no-agent", r: "reserved", k: "kept", s: "stranded", f: "free" };
const USES = ["under 10%", "10 to 40%", "40 to 70%", "70 to 90%", "over 90%"];
const UNMEASURED = 255;
/** The largest side of a GPU at which the fleet fits the height is taken. Nodes are named from `NAMED` on. */
const [LARGEST, NAMED, HEIGHT] = [44, 14, 520];
const SMALL = [11, 9, 7, 5, 4, 3];

/** The sides at which nodes of eight fill the width, and then the small ones. @param {number} width */
function sidesFor(width) {
  const filling = Array.from({ length: 16 }, (_, at) => Math.floor(width / (8.7 * (at + 1) - 0.7)));
  return [...filling.filter((side) => side <= LARGEST && side >= NAMED), ...SMALL];
}

/** @typedef {{node: number, first: number, gpus: number, x: number, y: number, wide: number}} Block */
/** @typedef {{colour: string, part: number}} Share */

/** `name`, without as much of its middle as it takes to fit. Nodes mostly differ at the end. @param {CanvasRenderingContext2D} pen @param {string} name @param {number} width */
function shortened(pen, name, width) {
  const letters = [...name];
  for (let kept = letters.length; kept > 0; kept--) {
    const head = Math.floor(kept / 3);
    const text = kept === letters.length ? name : [...letters.slice(0, head), "…", ...letters.slice(head - kept)].join("");
    if (pen.measureText(text).width <= width) return text;
  }
  return "";
}

/** For each reserved node, the reservation that starts first. @param {FleetMap} map */
const reservationsByNode = (map) => new Map(map.reservations.toReversed().flatMap((reservation) => reservation.nodes.map((node) => [node, reservation])));

/** @param {FleetMap} map @param {string} wanted @param {number} width @param {number} cell */
function layOut(map, wanted, width, cell) {
  const [label, gap] = [cell >= NAMED ? 17 : 0, Math.max(1, Math.round(cell / (cell >= NAMED ? 1.6 : 2.5)))];
  const line = cell + label + (label ? 9 : Math.floor(gap / 2));
  /** @type {Block[]} */
  const blocks = [];
  let [x, y, first, fits] = [0, label, 0, true];
  map.gpu_counts.forEach((gpus, node) => {
    if (gpus && (!wanted || map.nodes[node].toLowerCase().includes(wanted))) {
      const wide = label ? Math.max(gpus * cell, 4 * cell - gap / 2) : gpus * cell;
      if (x && x + wide > width) [x, y] = [0, y + line];
      blocks.push({ node, first, gpus, x, y, wide });
      fits &&= wide <= width;
      x += wide + gap;
    }
    first += gpus;
  });
  return { blocks, cell, label, height: y + cell + 5, fits };
}

export class GpuMap {
  /** The place of a GPU in the map's columns, or -1. */
  chosen = -1;
  /** @type {ReturnType<typeof layOut>} */
  layout = { blocks: [], cell: 1, label: 0, height: 0, fits: true };
  /** What the canvas shows. @type {unknown[]} */
  painted = [];

  /** @param {() => void} redraw */
  constructor(redraw) {
    this.redraw = redraw;
  }

  /** @param {Overview} overview @param {string} by @param {string} wanted */
  draw({ map, unix_ms: now }, by, wanted) {
    if (wanted && !map.nodes.some((name, node) => map.gpu_counts[node] && name.toLowerCase().includes(wanted.toLowerCase()))) {
      return empty(`No node with GPUs has “${wanted}” in its name.`);
    }
    const [leased, used] = [bytesOf(map.leased_percent), bytesOf(map.use_percent)];
    const { sharesOf, legend } = colouring(map, used, by);
    /** @param {HTMLCanvasElement} canvas */
    const drawn = (canvas) => {
      const inputs = [map, by, wanted, canvas, canvas.clientWidth, getComputedStyle(document.body).color];
      if (inputs.every((it, at) => it === this.painted[at])) return;
      this.painted = inputs;
      for (const cell of sidesFor(canvas.clientWidth)) {
        this.layout = layOut(map, wanted.toLowerCase(), canvas.clientWidth, cell);
        if (this.layout.fits && this.layout.height <= HEIGHT) break;
      }
      this.paint(canvas, map, leased, sharesOf);
      // Its marks are plain colours then, and the legend follows.
      canvas.parentElement?.classList.toggle("small", this.layout.cell < 7);
    };
    const open = () => {
      const block = this.blockOf(this.chosen);
      if (block) location.hash = `#/node/${encodeURIComponent(map.nodes[block.node])}`;
    };
    /** @param {MouseEvent} event */
    const onmousemove = (event) => this.choose(this.gpuAt(event.offsetX, event.offsetY));
    /** @param {KeyboardEvent} event */
    const onkeydown = (event) => (event.key === "Enter" ? open() : this.move(event));
    const [block, { cell }] = [this.blockOf(this.chosen), this.layout];
    const cursor = block && { left: `${block.x + (this.chosen - block.first) * cell}px`, top: `${block.y}px`, "--cell": `${cell}px` };
    return [
      h("div.map", null,
        h("canvas", {
          tabindex: 0, role: "application", "aria-label": "Map of GPUs. Arrow keys move, and Enter opens the node.", drawn, onmousemove, onkeydown,
          onclick: (/** @type {MouseEvent} */ event) => (onmousemove(event), open()), onmouseleave: () => this.choose(-1),
        }),
        cursor && h("div.cursor", { style: cursor })),
      h("p.readout", { "aria-live": "polite" }, block ? describe(map, block, this.chosen, leased, used, now) : h("span.dim", null, "Point at a GPU, or use the arrow keys on the map.")),
      h("ul.legend", null, legend),
      h("ul.legend.marks", null, ["idle", "notice"].map((mark) => h("li", null, h(`span.swatch.${mark}`), STATES[mark[0]])),
        map.shared.length > 0 && h("li", null, h("span.swatch.shared"), "shared"),
        map.reservations.length > 0 && h("li", null, h("span.swatch.reservation"), "node in a reservation"),
        [..."fkrasox"].filter((state) => !"ra".includes(state) || map.states.includes(state)).map((state) => key(`var(--${TONES[state]})`, state === "o" ? "offline or unreachable" : STATES[state]))),
    ];
  }

  /** @param {HTMLCanvasElement} canvas @param {FleetMap} map @param {Uint8Array} leased @param {(gpu: number) => Share[]} sharesOf */
  paint(canvas, map, leased, sharesOf) {
    const { blocks, cell, label, height } = this.layout;
    const [colour, scale, pen] = [palette(canvas), Math.min(devicePixelRatio, 16000 / height), canvas.getContext("2d")];
    if (!pen) return;
    [canvas.width, canvas.height, canvas.style.height] = [canvas.clientWidth * scale, height * scale, `${height}px`];
    pen.scale(scale, scale);
    pen.font = `12px ${getComputedStyle(canvas).fontFamily}`;
    const side = cell - (cell > 20 ? 3 : cell > 10 ? 2 : cell > 3 ? 1 : 0);
    let last = "";
    const use = (/** @type {string} */ name) => name === last || (pen.fillStyle = colour((last = name)));
    /** The lowest `part` of a square. @type {(name: string, x: number, y: number, size: number, part?: number) => void} */
    const fill = (name, x, y, size, part = 1) => {
      use(name);
      if (!label) return pen.fillRect(x, y + size * (1 - part), size, size * part);
      const [top, foot] = [part < 1 ? 0 : size / 6, size / 6];
      pen.beginPath();
      pen.roundRect(x, y + size * (1 - part), size, size * part, [top, top, foot, foot]);
      pen.fill();
    };
    /** The lowest `part` of a square, in a band for each share. @type {(gpu: number, x: number, y: number, size: number, part: number) => void} */
    const fillShares = (gpu, x, y, size, part) => {
      const shares = sharesOf(gpu);
      let top = part;
      // Each band is painted from the foot up, over those above it.
      shares.toReversed().forEach((share, at) => {
        fill(share.colour, x, y, size, top);
        if (at > 0 && size >= 9) {
          use("card");
          pen.fillRect(x, y + size * (1 - top) - 0.5, size, 1);
        }
        top -= part * share.part;
      });
    };
    const reserved = reservationsByNode(map);
    for (const { node, first, gpus, x: left, y, wide } of blocks) {
      if (label) {
        use("dim");
        pen.fillText(shortened(pen, map.nodes[node], wide), left, y - 5);
      }
      for (let gpu = first, x = left; gpu < first + gpus; gpu++, x += cell) {
        const [state, part, edge] = [map.states[gpu], leased[gpu] / 100, Math.max(1, Math.round(side / 7))];
        if (part < 1) fill(TONES[state] ?? "free", x, y, side);
        if (!part) continue;
        if (state !== "l" && side < 6) fill(TONES[state] ?? "idle", x, y, side);
        else if (state in TONES) {
          fill(TONES[state], x, y, side);
          fill("card", x + edge, y + edge, side - 2 * edge);
          fillShares(gpu, x + 1.5 * edge, y + 1.5 * edge, side - 3 * edge, part);
        } else {
          fillShares(gpu, x, y, side, state === "i" ? 1 : part);
          if (state === "i") fill("card", x + edge, y + edge, side - 2 * edge);
        }
      }
      if (reserved.has(node)) {
        use("reservation");
        pen.fillRect(left, label ? y + side + 2 : y + side - 1, gpus * cell - (cell - side), label ? 3 : 2);
      }
    }
  }

  /** @param {number} gpu */
  blockOf(gpu) {
    return gpu < 0 ? undefined : this.layout.blocks.find(({ first, gpus }) => gpu >= first && gpu < first + gpus);
  }

  /** @param {number} x @param {number} y */
  gpuAt(x, y) {
    const { blocks, cell, label } = this.layout;
    const block = blocks.find((it) => y >= it.y - label && y < it.y + cell && x >= it.x && x < it.x + it.gpus * cell);
    return block ? block.first + Math.floor((x - block.x) / cell) : -1;
  }

  /** @param {number} gpu */
  choose(gpu) {
    if (gpu === this.chosen) return;
    this.chosen = gpu;
    this.redraw();
  }

  /** @param {KeyboardEvent} event */
  move(event) {
    const { blocks, cell } = this.layout;
    if (!event.key.startsWith("Arrow") || event.altKey || !blocks.length) return;
    event.preventDefault();
    const from = this.blockOf(this.chosen);
    if (!from) return this.choose(blocks[0].first);
    const step = ["ArrowRight", "ArrowDown"].includes(event.key) ? 1 : -1;
    const onward = step > 0 ? blocks.slice(blocks.indexOf(from) + 1) : blocks.slice(0, blocks.indexOf(from)).reverse();
    if (["ArrowLeft", "ArrowRight"].includes(event.key)) {
      const [next] = onward;
      if (this.blockOf(this.chosen + step) === from) this.choose(this.chosen + step);
      else if (next) this.choose(next.first + (step > 0 ? 0 : next.gpus - 1));
      return;
    }
    const [x, y] = [from.x + (this.chosen - from.first) * cell, onward.find((it) => it.y !== from.y)?.y];
    const to = blocks.findLast((it) => it.y === y && it.x <= x);
    if (to) this.choose(to.first + Math.min(to.gpus - 1, Math.floor((x - to.x) / cell)));
  }
}

/** The shares of each leased GPU, as parts of what is leased of it, and the legend. @param {FleetMap} map @param {Uint8Array} used @param {string} by */
function colouring(map, used, by) {
  const { colourOf, legend } = coloursBy(map, used, by);
  const shared = new Map(map.shared.map((sharers) => [sharers.gpu, sharers]));
  /** @param {number} gpu @returns {Share[]} */
  const sharesOf = (gpu) => {
    const sharers = shared.get(gpu);
    if (!sharers) return [{ colour: colourOf(gpu, map.holders[gpu]), part: 1 }];
    const percents = [...bytesOf(sharers.percents)].map((percent) => Math.max(1, percent));
    const sum = percents.reduce((all, percent) => all + percent);
    const shares = sharers.holders.map((holder, at) => ({ colour: colourOf(gpu, holder), part: percents[at] / sum }));
    // The jobs of one owner get two bands, so that the GPU still looks shared.
    return shares.length > 1 ? shares : [0, 1].map(() => ({ ...shares[0], part: 0.5 }));
  };
  return { sharesOf, legend };
}

/** @param {FleetMap} map @param {Uint8Array} used @param {string} by @returns {{colourOf: (gpu: number, holder: number) => string, legend: Child}} */
function coloursBy(map, used, by) {
  if (by === "health") return { colourOf: () => "well", legend: [key("var(--well)", "leased")] };
  if (by === "use") {
    /** @param {number} gpu */
    const colourOf = (gpu) => (map.states[gpu] === "i" ? "accent" : used[gpu] === UNMEASURED ? "other" : `use-${[10, 40, 70, 90, 101].findIndex((top) => used[gpu] < top)}`);
    return { colourOf, legend: [USES.map((text, at) => key(`var(--use-${at})`, text)), key("var(--other)", "not measured")] };
  }
  const names = map.owners.map((owner) => (by === "queue" ? owner.queue : owner.user));
  /** @type {Map<string, number>} */
  const held = new Map();
  names.forEach((name, at) => held.set(name, (held.get(name) ?? 0) + map.owners[at].gpus));
  const colours = coloursOf([...held].sort((a, b) => b[1] - a[1]).map(([name]) => name));
  const ofOwner = names.map((name) => colours.get(name) ?? "other");
  const legend = [...colours].map(([name, colour]) => key(`var(--${colour})`, name, h("span.dim", null, number(held.get(name) ?? 0))));
  return {
    colourOf: (_, holder) => ofOwner[holder - 1],
    legend: [legend, held.size > colours.size && key("var(--other)", `${number(held.size - colours.size)} more`)],
  };
}

/** @param {FleetMap} map @param {Block} block @param {number} gpu @param {Uint8Array} leased @param {Uint8Array} used @param {number} now */
function describe(map, block, gpu, leased, used, now) {
  const nameOf = (/** @type {number} */ holder) => `${map.owners[holder - 1].user} in ${map.owners[holder - 1].queue}`;
  const sharers = map.shared.find((other) => other.gpu === gpu);
  const parts = sharers?.holders.map((holder, at) => `${nameOf(holder)} ${bytesOf(sharers.percents)[at]}%`);
  const reservation = map.reservations.find(({ nodes }) => nodes.includes(block.node));
  const words = [
    STATES[map.states[gpu]], sharers ? `shared by ${count(sharers.leases, "job")}: ${parts?.join(", ")}` : map.holders[gpu] > 0 && nameOf(map.holders[gpu]),
    leased[gpu] % 100 > 0 && `${leased[gpu]}% leased`, used[gpu] !== UNMEASURED && `${used[gpu]}% busy`,
    reservation && `reservation ${reservation.name}${reservation.start_unix_ms > now ? ` from ${when(reservation.start_unix_ms)}` : ""} until ${when(reservation.end_unix_ms)}`,
  ];
  return [h("strong", null, `${map.nodes[block.node]}/${map.indexes[gpu]}`), ` ${words.filter(Boolean).join(" · ")}`];
}
