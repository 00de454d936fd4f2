// Sums of rows, in flat arrays with several numbers for each node, name or key.

import { Role, RowFlag } from "prec/data.js";
import { zeros } from "prec/weigh.js";

/** @import { Data } from "prec/data.js" */
/** @import { Weights } from "prec/weigh.js" */

/** The numbers of one sum. A comparison adds a `Sum` of `compare/noise.rs` for each side. */
export const Part = { WEIGHT: 0, WAITING: 1, INFERRED: 2, ESTIMATED: 3, SIDES: 4 };
export const SIDE_SIZE = 6;
/** As in `compare/noise.rs`. */
const ESTIMATE_ERROR = 0.1;

/** @param {Data} data */
export const sizeOf = (data) => Part.SIDES + (data.isComparison ? 2 * SIDE_SIZE : 0);

/**
 * @param {Float64Array} to
 * @param {number} toIndex
 * @param {Float64Array} from
 * @param {number} fromIndex
 * @param {number} size
 */
export function add(to, toIndex, from, fromIndex, size) {
  for (let part = 0; part < size; part++) to[toIndex * size + part] += from[fromIndex * size + part];
}

/**
 * Adds each row to the sum that `indices` gives it, unless that is negative.
 * @param {Data} data
 * @param {Weights} weights
 * @param {Float64Array} sums
 * @param {Int32Array} indices
 */
export function addRows(data, { weight, count, estimated }, sums, indices) {
  const { rowRole, rowFlags, rowTrack, rowKey, rowTypicalWait, lanes, keys, isComparison } = data;
  const size = sizeOf(data);
  for (let row = 0; row < weight.length; row++) {
    const own = weight[row];
    if (own === 0) continue;
    const at = indices[row] * size;
    if (at < 0) continue;
    const isWaiting = rowRole[row] >= Role.WAIT;
    sums[at] += own;
    if (rowFlags[row] & RowFlag.INFERRED) sums[at + Part.INFERRED] += own;
    if (isWaiting) {
      sums[at + Part.WAITING] += own;
      sums[at + Part.ESTIMATED] += estimated[row];
    }
    if (!isComparison) continue;
    const side = at + Part.SIDES + SIDE_SIZE * lanes[rowTrack[row]].side;
    sums[side + (isWaiting ? 2 : 0)] += own;
    sums[side + (isWaiting ? 3 : 1)] += count[row];
    if (!isWaiting) continue;
    sums[side + 4] += own * rowTypicalWait[row];
    sums[side + 5] += own * (keys[rowKey[row]].slack ?? 0) + estimated[row] * ESTIMATE_ERROR;
  }
  return sums;
}

/**
 * For each node, the stacks that end there and those that go through it.
 * @typedef {{ own: Float64Array, all: Float64Array }} NodeSums
 */

/**
 * @param {Data} data
 * @param {Weights} weights
 * @param {"leaf" | "counted"} end In tables, a wait ends at its innermost user frame.
 * @returns {NodeSums}
 */
export function sumNodes(data, weights, end) {
  const { parent, rowLeaf, rowCounted } = data;
  const size = sizeOf(data);
  const [own, all] = ["own", "all"].map((it) => zeros(`${it} ${end}`, parent.length * size));
  all.set(addRows(data, weights, own, end === "leaf" ? rowLeaf : rowCounted));
  for (let node = parent.length - 1; node > 0; node--) {
    if (all[node * size] > 0) add(all, parent[node], all, node, size);
  }
  return { own, all };
}
