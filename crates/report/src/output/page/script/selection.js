// The stacks of the chosen view, range and threads, which every panel shows.

import { seconds } from "prec/format.js";
import { Judge } from "prec/noise.js";
import { addRows, sizeOf, sumNodes } from "prec/sums.js";
import { weigh } from "prec/weigh.js";

/** @import { Data, Unit, View } from "prec/data.js" */
/** @import { Go, State } from "prec/state.js" */
/** @import { NodeSums } from "prec/sums.js" */

/**
 * What a panel is made from.
 * @typedef {{ data: Data, state: State, selection: Selection, go: Go }} Context
 */

/**
 * As the text report has it.
 * @param {Data} data
 * @param {View} view
 */
function defaultLanes({ lanes }, view) {
  const all = [...lanes.keys()];
  if (view !== "path") return all.filter((it) => view === "cpu" || !lanes[it].isIdle);
  const withPath = all.filter((it) => lanes[it].hasPath);
  return withPath.some((it) => lanes[it].isMain) ? withPath.filter((it) => lanes[it].isMain) : withPath.slice(0, 1);
}

export class Selection {
  /** @type {Selection | null} */
  static #last = null;
  /** @type {Map<string, NodeSums>} */
  #sums = new Map();
  /** @type {Float64Array | null} */
  #keys = null;

  /**
   * @param {Data} data
   * @param {State} state
   */
  static of(data, state) {
    const key = JSON.stringify([state.view, state.range, state.lanes]);
    if (Selection.#last?.key !== key) Selection.#last = new Selection(data, state, key);
    return Selection.#last;
  }

  /**
   * @param {Data} data
   * @param {State} state
   * @param {string} key
   */
  constructor(data, { view, range, lanes, tab }, key) {
    this.data = data;
    this.key = key;
    this.view = view;
    this.range = range;
    this.lanes = lanes ?? defaultLanes(data, view);
    /** @type {Unit} */
    this.unit = view === "cpu" ? data.cpuUnit : "ns";
    this.size = sizeOf(data);
    const tracks = this.lanes.map((it) => it + (view === "path" ? data.lanes.length : 0));
    this.weights = weigh(data, view, tracks, range);
    // From the sums that the tab is about to need.
    this.total = this.nodes(tab === "flame" ? "leaf" : "counted").all.slice(0, this.size);
  }

  /** @param {"leaf" | "counted"} end */
  nodes(end) {
    const sums = this.#sums.get(end) ?? sumNodes(this.data, this.weights, end);
    this.#sums.set(end, sums);
    return sums;
  }

  /** The sums by key. */
  keys() {
    const { keys, rowKey } = this.data;
    return (this.#keys ??= addRows(this.data, this.weights, new Float64Array(keys.length * this.size), rowKey));
  }

  /**
   * @param {Float64Array} sums
   * @param {number} index
   */
  at(sums, index) {
    return sums.subarray(index * this.size, (index + 1) * this.size);
  }

  /**
   * In a comparison, the judge of these sums.
   * @param {Float64Array} parts
   */
  judge(parts) {
    return this.data.isComparison ? new Judge(this.total, parts, this.data.byShare, this.unit) : null;
  }

  /** Why there is nothing in it, if so. */
  whyEmpty() {
    const { lanes, event } = this.data;
    if (this.total[0] > 0) return null;
    if (lanes.length === 0)
      return "The recording has no samples. A command that runs for under a millisecond gets none.";
    if (this.lanes.length === 0) return "No thread is chosen. Tick one in the timeline.";
    if (this.view === "path" && !this.lanes.some((it) => lanes[it].hasPath)) {
      return `The page has no room for this critical path. \`prec report --view critical-path --tid ${lanes[this.lanes[0]].tid}\` shows it.`;
    }
    const { extent, sides, filters } = this.data;
    const [from, to] = this.range ?? extent;
    if (to <= extent[0] || from >= extent[1])
      return `The page has only the time from ${seconds(Math.max(extent[0], 0))} to ${seconds(extent[1])} s.`;
    if (sides.every(({ pauses }) => pauses.some((it) => it[0] <= from && to <= it[1])))
      return "The recording was paused throughout this range.";
    const who = this.lanes.length === 1 ? "The chosen thread has" : "The chosen threads have";
    const what = {
      cpu: `no samples of ${event}`,
      waits: "no waits",
      wall: "no time on record",
      path: "no time on record",
    }[this.view];
    const hint =
      this.view === "cpu" && this.data.views.includes("waits") ? " The Waits view shows what went on instead." : "";
    return `${who} ${what}${this.range ? " in this range" : ""}${filters && ` that ${filters} keeps`}.${hint}`;
  }

  /** The command that prints the same numbers, if there is one. */
  command() {
    const { arguments: given, lanes } = this.data;
    const view = { cpu: "cpu", wall: "wall", waits: "off-cpu", path: "critical-path" }[this.view];
    const isAll =
      this.lanes.length === lanes.length &&
      this.view !== "path" &&
      (this.view === "cpu" || (!this.range && !lanes.some((it) => it.isIdle)));
    const words = [
      `prec report ${given} --view ${view}`,
      this.range && `--from ${seconds(this.range[0])} --to ${seconds(this.range[1])}`,
      !isAll && `--tid ${[...new Set(this.lanes.map((it) => lanes[it].tid >>> 0))].join(",")}`,
    ];
    return given === null || this.lanes.length === 0 ? null : words.filter(Boolean).join(" ");
  }
}
