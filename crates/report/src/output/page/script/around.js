// One function's callers, callees and lines, by the rules of `query/around.rs`.

import { add } from "prec/sums.js";

/** @import { Data } from "prec/data.js" */
/** @import { Selection } from "prec/selection.js" */

/**
 * Marks the nodes of a function and all below them.
 * @param {Data} data
 * @param {number} name
 */
export function nodesUnder({ label, after }, name) {
  const marks = new Uint8Array(label.length);
  for (let node = 1; node < label.length; node = marks[node] ? after[node] : node + 1) {
    if (label[node] >> 1 === name) marks.fill(1, node, after[node]);
  }
  return marks;
}

/**
 * @typedef {{ file: number, line: number, self: number, total: number, until: number }} Line
 *
 * @typedef {object} Open A node of the function, while its descendants go by.
 * @property {number} node
 * @property {number} caller A name, or -1.
 * @property {Line} line
 */

/**
 * @param {Selection} selection
 * @param {number} name
 */
export function around(selection, name) {
  const { data, size } = selection;
  const { label, parent, after, isFrame, nodeSite, siteFile, siteLine } = data;
  const { own, all } = selection.nodes(data.names[name][3] === "kernel" ? "leaf" : "counted");
  const [total, self, inlined] = [0, 1, 2].map(() => new Float64Array(size));
  /** @type {Map<number, Float64Array>[]} By name. */
  const [callers, entries, callees, inlinees] = [new Map(), new Map(), new Map(), new Map()];
  /** @type {Map<string, Line>} */
  const lines = new Map();
  const sumOf = (/** @type {Map<number, Float64Array>} */ sums, /** @type {number} */ key) => {
    const sum = sums.get(key) ?? new Float64Array(size);
    sums.set(key, sum);
    return sum;
  };
  const counts = (/** @type {number} */ node) =>
    label[node] >> 1 === name || (isFrame[label[node] >> 1] && !(label[node] & 1));

  /** @type {Open[]} */
  const open = [];
  /** For the nodes below one of the function's: the first function that it calls on their way, or -1. */
  const calleeAt = new Int32Array(label.length);
  /** Likewise the function that is inlined into it there. */
  const inlineeAt = new Int32Array(label.length);
  for (let node = 1; node < label.length; node = all[node * size] > 0 ? node + 1 : after[node]) {
    if (all[node * size] === 0) continue;
    while (open.length > 0 && after[open[open.length - 1].node] <= node) open.pop();
    if (label[node] >> 1 === name) {
      let above = parent[node];
      while (above > 0 && !counts(above) && data.names[label[above] >> 1][3] !== "missing") above = parent[above];
      const caller = above === 0 ? -1 : label[above] >> 1 === name ? open[open.length - 1].caller : label[above] >> 1;
      const [file, number] = [siteFile[nodeSite[node]], siteLine[nodeSite[node]]];
      const line = lines.get(`${file}:${number}`) ?? { file, line: number, self: 0, total: 0, until: 0 };
      lines.set(`${file}:${number}`, line);
      if (node >= line.until) [line.total, line.until] = [line.total + all[node * size], after[node]];
      open.push({ node, caller, line });
      calleeAt[node] = inlineeAt[node] = -1;
    } else if (open.length > 0) {
      calleeAt[node] = calleeAt[parent[node]] < 0 && counts(node) ? label[node] >> 1 : calleeAt[parent[node]];
      inlineeAt[node] =
        label[parent[node]] >> 1 === name && label[node] & 1 ? label[node] >> 1 : inlineeAt[parent[node]];
    }
    if (open.length === 0 || own[node * size] === 0) continue;
    const innermost = open[open.length - 1];
    add(total, 0, own, node, size);
    add(sumOf(callers, innermost.caller), 0, own, node, size);
    if (open[0].caller !== innermost.caller) add(sumOf(entries, open[0].caller), 0, own, node, size);
    add(calleeAt[node] < 0 ? self : sumOf(callees, calleeAt[node]), 0, own, node, size);
    if (calleeAt[node] < 0) innermost.line.self += own[node * size];
    if (inlineeAt[node] >= 0) add(sumOf(inlinees, inlineeAt[node]), 0, own, node, size);
    if (label[innermost.node] & 1) add(inlined, 0, own, node, size);
  }
  return { total, self, inlined, callers, entries, callees, inlinees, lines: [...lines.values()] };
}
