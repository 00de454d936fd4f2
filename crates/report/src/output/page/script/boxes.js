// Lays out a flame graph. Only boxes that are wide enough to see are opened.

import { add } from "prec/sums.js";

/** @import { Selection } from "prec/selection.js" */

/**
 * @typedef {object} Box
 * @property {number} label As the nodes have it; -1 for the root.
 * @property {number} depth
 * @property {number} start The weight to its left.
 * @property {Float64Array} sum
 * @property {Box | null} parent
 * @property {Box[] | null} children Null until it is opened.
 * @property {Int32Array} nodes Those that it stands for: one for each line and path.
 * @property {Int32Array} origins The node whose sum each of those carries. Inverted, its stacks end there.
 */

export class Boxes {
  /** Scratch space, by label. */
  #weights;
  #counts;
  #slots;

  /**
   * @param {Selection} selection
   * @param {boolean} isInverted
   * @param {number[]} path The labels down to the box that is to fill the width.
   * @param {number} width In pixels.
   */
  constructor(selection, isInverted, path, width) {
    this.selection = selection;
    this.isInverted = isInverted;
    this.sums = isInverted ? selection.nodes("counted").own : selection.nodes("leaf").all;
    this.#weights = new Float64Array(2 * selection.data.names.length);
    this.#counts = new Int32Array(this.#weights.length);
    this.#slots = new Int32Array(this.#weights.length).fill(-1);
    /** @type {Box} */
    this.root = {
      label: -1,
      depth: 0,
      start: 0,
      sum: selection.total,
      parent: null,
      children: null,
      nodes: Int32Array.of(0),
      origins: Int32Array.of(0),
    };
    this.zoomed = this.root;
    for (const label of path) {
      const [child] = this.#children(this.zoomed, (it) => it === label);
      if (!child) break;
      this.zoomed.children = [child];
      this.zoomed = child;
    }
    this.minWeight = this.zoomed.sum[0] / width;
    /** @type {Box[][]} By depth. */
    this.levels = [[this.root]];
  }

  /**
   * Opens boxes until there are so many levels, or no more.
   * @param {number} count
   */
  openTo(count) {
    while (this.levels.length < count) {
      const isWide = (/** @type {number} */ label) => this.#weights[label] >= this.minWeight;
      const next = this.levels[this.levels.length - 1].flatMap((box) => (box.children ??= this.#children(box, isWide)));
      if (next.length === 0) return;
      this.levels.push(next);
    }
  }

  /**
   * @param {Box} box
   * @param {(label: number) => boolean} isWanted
   * @returns {Box[]}
   */
  #children(box, isWanted) {
    const { data, size } = this.selection;
    const { label, names } = data;
    const { nodes, origins } = this.#next(box);
    const [weights, counts, slots, sums] = [this.#weights, this.#counts, this.#slots, this.sums];
    /** @type {number[]} */
    const labels = [];
    for (let at = 0; at < nodes.length; at++) {
      const own = label[nodes[at]];
      if (counts[own]++ === 0) labels.push(own);
    }
    // An only caller has all that its callee has, and most frames have one.
    const isSame = this.isInverted && box.depth > 0 && labels.length === 1 && nodes.length === box.nodes.length;
    if (isSame) weights[labels[0]] = box.sum[0];
    for (let at = 0; at < nodes.length && !isSame; at++) weights[label[nodes[at]]] += sums[origins[at] * size];
    // Top-down, names keep their places as the range changes. Inverted, the order is the answer.
    const byName = (/** @type {number} */ a, /** @type {number} */ b) => (names[a >> 1][0] < names[b >> 1][0] ? -1 : 1);
    const wanted = labels
      .filter(isWanted)
      .sort(this.isInverted ? (a, b) => weights[b] - weights[a] || byName(a, b) : byName);
    let start = box.start;
    const children = wanted.map((own, slot) => {
      /** @type {Box} */
      const child = {
        label: own,
        depth: box.depth + 1,
        start,
        sum: box.sum,
        parent: box,
        children: null,
        nodes,
        origins,
      };
      if (!isSame)
        Object.assign(child, {
          sum: new Float64Array(size),
          nodes: new Int32Array(counts[own]),
          origins: new Int32Array(counts[own]),
        });
      slots[own] = slot;
      start += weights[own];
      return child;
    });
    for (let at = 0; at < nodes.length && !isSame; at++) {
      const own = label[nodes[at]];
      if (slots[own] < 0) continue;
      const child = children[slots[own]];
      const place = --counts[own];
      add(child.sum, 0, sums, origins[at], size);
      child.nodes[place] = nodes[at];
      child.origins[place] = origins[at];
    }
    for (const own of labels) {
      weights[own] = counts[own] = 0;
      slots[own] = -1;
    }
    return children;
  }

  /**
   * The nodes one level further, and those whose sums they carry.
   * @param {Box} box
   * @returns {Pick<Box, "nodes" | "origins">}
   */
  #next(box) {
    const { data, size } = this.selection;
    const { after, parent } = data;
    const { sums } = this;
    if (this.isInverted && box.depth > 0) {
      const nodes = box.nodes.slice();
      for (let at = 0; at < nodes.length; at++) nodes[at] = parent[nodes[at]];
      if (!nodes.includes(0)) return { nodes, origins: box.origins };
      return { nodes: nodes.filter((it) => it > 0), origins: box.origins.filter((_, at) => nodes[at] > 0) };
    }
    const found = [];
    if (this.isInverted) {
      for (let node = 1; node < parent.length; node++) if (sums[node * size] > 0) found.push(node);
    } else {
      for (const node of box.nodes) {
        for (let child = node + 1; child < after[node]; child = after[child])
          if (sums[child * size] > 0) found.push(child);
      }
    }
    const nodes = new Int32Array(found);
    return { nodes, origins: nodes };
  }
}

/**
 * The labels from the root down to a box.
 * @param {Box} box
 */
export function pathOf(box) {
  const path = [];
  for (let it = box; it.parent; it = it.parent) path.push(it.label);
  return path.reverse();
}
