// Gives each row its weight in a range of time, by the rules of `collect/weigh.rs`.

import { EventFlag, Role, RowFlag } from "prec/data.js";
import { placeMerged } from "prec/merged.js";

/** @import { Data, Side, Span, View } from "prec/data.js" */

/**
 * Each by row.
 * @typedef {Record<"weight" | "count" | "estimated", Float64Array>} Weights
 */

/** @type {Map<string, Float64Array>} */
const buffers = new Map();

/**
 * Zeros, in the memory of the last ones of that name. Fresh pages would cost more than the sums.
 * @param {string} name
 * @param {number} length
 */
export function zeros(name, length) {
  const buffer = buffers.get(name)?.fill(0) ?? new Float64Array(length);
  buffers.set(name, buffer);
  return buffer;
}

/**
 * The result is good until the next call.
 * @param {Data} data
 * @param {View} view
 * @param {number[]} tracks
 * @param {Span | null} range
 * @returns {Weights}
 */
export function weigh(data, view, tracks, range) {
  const { rowRole, rowFlags, rowTrack, lanes } = data;
  const [weight, count, estimated] = ["weight", "count", "estimated"].map((it) => zeros(it, rowRole.length));
  const weights = { weight, count, estimated };
  for (const track of tracks) {
    const merged = addEvents(data, track, range, weights);
    if (view !== "cpu") placeMerged(data, track, range, merged, weights);
  }
  if (view === "wall" || view === "path") weighRunning(data, weights);
  const isIdleTask = Uint8Array.from([...lanes, ...lanes], (it) => Number(view !== "cpu" && it.tid === 0));
  const countsSamples = view === "cpu" && data.cpuUnit === "sample";
  const waits = (1 << Role.WAIT) | (1 << Role.SWITCHED);
  const roles =
    view === "cpu" ? 1 << Role.SAMPLE : view === "waits" ? waits : waits | (1 << Role.SAMPLE) | (1 << Role.RAN);
  for (let row = 0; row < weight.length; row++) {
    if (!(roles & (1 << rowRole[row])) || !(rowFlags[row] & RowFlag.KEPT) || isIdleTask[rowTrack[row]] === 1) {
      weight[row] = count[row] = 0;
    } else if (countsSamples) {
      weight[row] = count[row];
    }
  }
  return weights;
}

/**
 * Sums a track's events. Returns those of merged waits, if there is a range to place them in.
 * @param {Data} data
 * @param {number} track
 * @param {Span | null} range
 * @param {Weights} weights
 */
function addEvents(data, track, range, { weight, count, estimated }) {
  const { eventStart, eventLength, eventAmount, eventCount, eventFlags, eventRow, trackStart } = data;
  const from = range ? range[0] : -Number.MAX_VALUE;
  const to = range ? range[1] : Number.MAX_VALUE;
  const skipped = range ? EventFlag.MERGED | EventFlag.TIMELESS : 0;
  const merged = [];
  for (let event = trackStart[track], end = trackStart[track + 1]; event < end; event++) {
    const flags = eventFlags[event];
    if (flags & skipped) {
      if (flags & EventFlag.MERGED) merged.push(event);
      continue;
    }
    const start = eventStart[event];
    if (start >= to) break;
    const length = eventLength[event];
    let amount = eventAmount[event];
    if (start < from || start + length >= to) {
      const overlap = Math.min(start + length, to) - Math.max(start, from);
      if (overlap <= 0) continue;
      amount = (amount * overlap) / length;
    }
    const row = eventRow[event];
    weight[row] += amount;
    count[row] += eventCount[event];
    if (flags & EventFlag.ESTIMATED) estimated[row] += amount;
  }
  return merged;
}

/**
 * Divides the time that a thread ran among its samples. What they do not cover stays in its own row.
 * @param {Data} data
 * @param {Weights} weights
 */
function weighRunning({ rowRole, rowGroup, rowTrack, lanes, sides }, { weight, count }) {
  const [periods, samples] = ["periods", "samples"].map((it) => zeros(it, weight.length));
  for (let row = 0; row < weight.length; row++) {
    if (rowRole[row] !== Role.SAMPLE || count[row] === 0) continue;
    const group = rowGroup[row] < 0 ? row : rowGroup[row];
    periods[group] += weight[row];
    samples[group] += count[row];
  }
  const scales = samples;
  for (let row = 0; row < weight.length; row++) {
    const isMeasured = rowRole[row] === Role.RAN && weight[row] > 0;
    if (samples[row] > 0) {
      const side = sides[lanes[rowTrack[row] % lanes.length].side];
      let time = sampledTime(side, periods[row], samples[row], isMeasured ? weight[row] : null);
      if (rowTrack[row] >= lanes.length) time = Math.min(time, weight[row]);
      if (isMeasured) weight[row] = Math.max(weight[row] - time, 0);
      scales[row] = time / Math.max(periods[row], 1);
    }
    if (rowRole[row] === Role.RAN) count[row] = 0;
  }
  for (let row = 0; row < weight.length; row++) {
    if (rowRole[row] === Role.SAMPLE && count[row] > 0) weight[row] *= scales[rowGroup[row] < 0 ? row : rowGroup[row]];
  }
}

/**
 * As `RunningTime::sampled`.
 * @param {Side} side
 * @param {number} period
 * @param {number} count
 * @param {number | null} measured
 */
function sampledTime(side, period, count, measured) {
  const byRate = side.interval === null ? null : side.interval * count;
  const estimate = (side.isLossless && side.seesAll ? (measured ?? byRate) : (byRate ?? measured)) ?? 0;
  const claimed = side.isClock || period === 0 ? period : estimate;
  return side.isLossless && measured !== null ? Math.min(claimed, measured) : claimed;
}
