// Places merged short waits in a range, by the rules of `collect/collector/waits.rs`.
//
// A merged sample says how long a stack waited within a span, and the switches say exactly when the
// thread waited. So a range gets its exact total, divided as the samples divide it.

import { EventFlag, Role, firstAbove, waitsOf } from "prec/data.js";

/** @import { Data, Span } from "prec/data.js" */
/** @import { Weights } from "prec/weigh.js" */

/** Less than this is left over by rounding alone. */
const ROUNDING = 1000;

/**
 * One row's switches, with the sums of those before each.
 * @typedef {Record<"starts" | "ends" | "amounts" | "counts", number[]>} Log
 */

/** @type {Map<number, Map<number, Log>>} By track and row. */
const knownLogs = new Map();

/**
 * @param {Data} data
 * @param {number} track
 */
function logsOf(data, track) {
  const known = knownLogs.get(track);
  if (known) return known;
  /** @type {Map<number, Log>} */
  const logs = new Map();
  for (let event = data.trackStart[track]; event < data.trackStart[track + 1]; event++) {
    const row = data.eventRow[event];
    if (data.rowRole[row] !== Role.SWITCHED) continue;
    const log = logs.get(row) ?? { starts: [], ends: [], amounts: [0], counts: [0] };
    logs.set(row, log);
    log.amounts.push(log.amounts[log.starts.length] + data.eventAmount[event]);
    log.counts.push(log.counts[log.starts.length] + data.eventCount[event]);
    log.starts.push(data.eventStart[event]);
    log.ends.push(data.eventStart[event] + data.eventLength[event]);
  }
  knownLogs.set(track, logs);
  return logs;
}

/**
 * The waiting and the number of waits between two times.
 * @param {Log | undefined} log
 * @param {number} from
 * @param {number} to
 */
function within(log, from, to) {
  if (!log) return [0, 0];
  const [first, last] = [from, to].map((time) => {
    const low = firstAbove(log.ends, time);
    const part = log.starts[low] < time ? (time - log.starts[low]) / (log.ends[low] - log.starts[low]) : 0;
    return {
      at: low,
      begun: low + Number(part > 0),
      amount: log.amounts[low] + (part && part * (log.amounts[low + 1] - log.amounts[low])),
    };
  });
  return [last.amount - first.amount, log.counts[last.begun] - log.counts[first.at]];
}

/**
 * For each stack that was seen in the range or near it: from when until when.
 * @param {Data} data
 * @param {number} track
 * @param {Span} range
 */
function sightings(data, track, [from, to]) {
  /** @type {Map<number, Span>} */
  const seen = new Map();
  for (const event of waitsOf(data, track)) {
    const [row, flags] = [data.eventRow[event], data.eventFlags[event]];
    if (flags & EventFlag.BORROWED || data.rowSight[row] < 0) continue;
    let [start, end] = [data.eventStart[event], data.eventStart[event] + data.eventLength[event]];
    if (flags & EventFlag.MERGED) {
      const margin = data.margins[flags & EventFlag.ESTIMATED ? 1 : 0];
      if (start + margin < from || end - margin > to) continue;
    } else {
      [start, end] = [Math.max(start, from), Math.min(end, to)];
      if (start >= end) continue;
    }
    const stack = data.rowSight[row];
    const known = seen.get(stack) ?? [start, end];
    seen.set(stack, [Math.min(start, known[0]), Math.max(end, known[1])]);
  }
  return seen;
}

/**
 * Adds the `merged` events of a track to `weights`, whose rows of switches then keep only what no
 * sample accounts for.
 * @param {Data} data
 * @param {number} track
 * @param {Span | null} range
 * @param {number[]} merged
 * @param {Weights} weights
 */
export function placeMerged(data, track, range, merged, { weight, count, estimated }) {
  const groups = new Map(
    [...logsOf(data, track)].map(([row, log]) => {
      const group = { log, time: range ? weight[row] : 0, count: count[row], inside: 0, crossing: 0, given: 0 };
      weight[row] = count[row] = 0;
      return [row, group];
    }),
  );
  if (!range) return;
  const shares = merged.flatMap((event) => {
    const [row, start] = [data.eventRow[event], data.eventStart[event]];
    const end = start + data.eventLength[event];
    const [from, to] = [Math.max(start, range[0]), Math.min(end, range[1])];
    if (from >= to) return [];
    const [group, crosses] = [groups.get(data.rowGroup[row]), from > start || to < end];
    let [amount, waits] = [data.eventAmount[event], data.eventCount[event]];
    let isEstimated = Boolean(data.eventFlags[event] & EventFlag.ESTIMATED);
    if (crosses) {
      const [part, whole] = [within(group?.log, from, to), within(group?.log, start, end)];
      const ratio = whole[0] > 0 ? part[0] / whole[0] : (to - from) / (end - start);
      // Which of a span's stacks waited on which side of the end is not recorded.
      isEstimated ||= ratio < 1 && amount !== whole[0];
      [amount, waits] = [amount * ratio, Math.round(waits * (whole[1] > 0 ? part[1] / whole[1] : ratio))];
    }
    if (group) {
      group[crosses ? "crossing" : "inside"] += amount;
      group.given += waits;
    }
    return [{ event, row, start, end, group, crosses, amount, waits, isEstimated }];
  });

  const seen = shares.length > 0 ? sightings(data, track, range) : null;
  for (const { event, row: own, start, end, group, crosses, amount, waits, isEstimated } of shares) {
    const room =
      group && crosses && group.time > 0
        ? Math.min(Math.max(group.time - group.inside, 0) / group.crossing || 0, 1)
        : 1;
    const near = seen?.get(data.rowSight[own]);
    const isFar = !near || Boolean(data.eventFlags[event] & EventFlag.BORROWED && (end <= near[0] || near[1] <= start));
    const row = isFar && group ? unknownRow(data, own) : own;
    weight[row] += amount * room;
    count[row] += Math.round(waits * room);
    if (isEstimated && data.isFrame[data.label[data.rowCounted[row]] >> 1]) estimated[row] += amount * room;
  }
  if (!data.sides[data.lanes[track % data.lanes.length].side].hasAllCpus) return;
  for (const [row, group] of groups) {
    const rest = group.time - group.inside - group.crossing;
    if (rest < ROUNDING) continue;
    weight[row] += rest;
    count[row] += Math.max(group.count - group.given, 0);
  }
}

/**
 * Where the time of a row goes whose stack was taken too far from the range.
 * @param {Data} data
 * @param {number} row
 */
function unknownRow(data, row) {
  const switched = data.rowGroup[row];
  const runnable = data.rowGroup[switched];
  return runnable >= 0 && data.label[data.rowLeaf[runnable]] === data.label[data.rowLeaf[row]] ? runnable : switched;
}
