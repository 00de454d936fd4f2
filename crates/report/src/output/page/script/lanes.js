// Divides threads' time among the timeline's pixels, by what they did.

import { EventFlag, Role, RowFlag, isSingleWait, waitsOf } from "prec/data.js";

/** @import { Data, Span } from "prec/data.js" */

/** A pixel has a number for each, which is 1 for one thread that is so throughout. */
export const Doing = { RUNNING: 0, RUNNABLE: 1, BLOCKED: 2, COUNT: 3 };

/**
 * Adds a lane to `pixels`, which cover `span`.
 * @param {Data} data
 * @param {number} lane
 * @param {Span} span
 * @param {Float64Array} pixels
 * @param {Uint8Array} [nodes] With this, only the samples and waits whose leaves it marks are added.
 */
export function addLane(data, lane, [from, to], pixels, nodes) {
  const { eventStart, eventLength, eventAmount, eventCount, eventFlags, eventRow, rowRole, rowFlags, rowLeaf } = data;
  const width = pixels.length / Doing.COUNT;
  const scale = width / (to - from);
  const side = data.lanes[lane].side;
  const running = nodes || !data.hasSwitches[side] ? Role.SAMPLE : Role.RAN;
  // An event that follows no clock still has to show.
  const interval = data.sides[side].interval ?? 1 / scale;
  for (let event = data.trackStart[lane]; event < data.trackStart[lane + 1]; event++) {
    let start = eventStart[event];
    let length = eventLength[event];
    if (start - interval >= to) break;
    const row = eventRow[event];
    const role = rowRole[row];
    if (start + length <= from || (role < Role.WAIT && role !== running) || eventFlags[event] & EventFlag.TIMELESS)
      continue;
    if (nodes ? !nodes[rowLeaf[row]] || role > Role.WAIT : eventFlags[event] & EventFlag.MERGED) continue;
    const time = role === Role.SAMPLE ? interval * eventCount[event] : eventAmount[event];
    if (role === Role.SAMPLE && length === 0) {
      start -= interval;
      length = interval;
    }
    const doing = role < Role.WAIT ? Doing.RUNNING : rowFlags[row] & RowFlag.QUEUED ? Doing.RUNNABLE : Doing.BLOCKED;
    const left = Math.max((start - from) * scale, 0);
    const right = Math.min((start + length - from) * scale, width);
    for (let x = Math.floor(left); x < right && length > 0; x++) {
      pixels[x * Doing.COUNT + doing] += ((Math.min(x + 1, right) - Math.max(x, left)) * time) / length;
    }
  }
  return pixels;
}

/**
 * The single wait that has the most of a span of a lane, or null.
 * @param {Data} data
 * @param {number} lane
 * @param {Span} span
 */
export function waitAt(data, lane, [from, to]) {
  let [best, most] = [/** @type {number | null} */ (null), 0];
  for (const event of waitsOf(data, lane)) {
    const overlap =
      Math.min(data.eventStart[event] + data.eventLength[event], to) - Math.max(data.eventStart[event], from);
    if (overlap > most && isSingleWait(data, event)) [best, most] = [event, overlap];
  }
  return best;
}

/**
 * A round number near `size`, and not below it.
 * @param {number} size
 */
export function roundStep(size) {
  const power = 10 ** Math.floor(Math.log10(Math.max(size, 1)));
  return power * ([1, 2, 5].find((it) => it * power >= size) ?? 10);
}

/**
 * Draws stacked columns, each colour above the one before, in runs of equal heights.
 * @param {CanvasRenderingContext2D} context
 * @param {Float64Array} pixels
 * @param {string[]} colours By what is done. Fewer leave the last out.
 * @param {{ bottom: number, height: number, most: number }} place `most` fills the height.
 */
export function drawColumns(context, pixels, colours, { bottom, height, most }) {
  const width = pixels.length / Doing.COUNT;
  for (let doing = colours.length - 1; doing >= 0; doing--) {
    context.fillStyle = colours[doing];
    let [begun, level] = [0, 0];
    for (let x = 0; x <= width; x++) {
      let sum = 0;
      for (let below = 0; below <= doing && x < width; below++) sum += pixels[x * Doing.COUNT + below];
      // However short, what happened shows.
      const next = sum > 0 ? Math.min(Math.max(Math.round((sum / most) * height), 1), height) : 0;
      if (next === level) continue;
      if (level > 0) context.fillRect(begun, bottom - level, x - begun, level);
      [begun, level] = [x, next];
    }
  }
}
