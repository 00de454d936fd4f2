// Tells changes from chance, by the rules of `compare/noise.rs`.

import { amount, percent, signed } from "prec/format.js";
import { Part, SIDE_SIZE } from "prec/sums.js";

/** @import { Unit } from "prec/data.js" */

const WAIT_FLOOR = 0.0025;
const MAX_SLACKS = 5;
const MIN_SAMPLES = 8;

/**
 * @typedef {Record<"running" | "samples" | "waiting" | "waits" | "squares" | "slack", number>} Sum
 *
 * @typedef {object} Change
 * @property {number} amount
 * @property {number} noise
 * @property {"" | "~" | "="} mark Empty if it stands out.
 * @property {number} before
 * @property {number} after
 */

const NOTHING = { running: 0, samples: 0, waiting: 0, waits: 0, squares: 0, slack: 0 };
const weightOf = (/** @type {Sum} */ it) => it.running + it.waiting;
const stepOf = (/** @type {Sum} */ it) => (it.samples > 0 && it.running > 0 ? it.running / it.samples : null);
const floorOf = (/** @type {Sum[]} */ totals) => WAIT_FLOOR * Math.min(...totals.map(weightOf));
const limitOf = (/** @type {number} */ chances) => Math.sqrt(2 * Math.log(Math.max(chances, 1) / 0.05));
const onlyRunning = (/** @type {Sum} */ { running, samples }) => ({ ...NOTHING, running, samples });

/**
 * @param {Float64Array} sum
 * @returns {Sum[]}
 */
function sidesOf(sum) {
  return [Part.SIDES, Part.SIDES + SIDE_SIZE].map((at) => {
    const [running, samples, waiting, waits, squares, slack] = sum.subarray(at, at + SIDE_SIZE);
    return { running, samples, waiting, waits, squares, slack };
  });
}

/** @param {Sum[]} sides */
function waitVariance([before, after]) {
  const least = (/** @type {(it: Sum) => number} */ of) => Math.min(of(before), of(after));
  const [mean, slack] = [least((it) => it.waiting / Math.max(it.waits, 1)), (before.slack + after.slack) / 2];
  const spread = least((it) => Math.max(it.squares - it.waiting ** 2 / Math.max(it.waits, 1), 0));
  const count = Math.min((after.waits - before.waits) ** 2, before.waits + after.waits);
  return Math.min(2 * spread + count * mean ** 2, (MAX_SLACKS * slack) ** 2) + slack ** 2;
}

/**
 * The difference, and its standard deviation if nothing has changed.
 * @param {Sum[]} part
 * @param {Sum[]} totals
 */
function between([before, after], totals) {
  const steps = [stepOf(before) ?? stepOf(totals[0]), stepOf(after) ?? stepOf(totals[1])];
  let variance = before.running * (steps[1] ?? steps[0] ?? 0) + after.running * (steps[0] ?? steps[1] ?? 0);
  if (before.waiting + after.waiting > 0) {
    variance += waitVariance([before, after]) + floorOf(totals) ** 2;
  }
  return [weightOf(after) - weightOf(before), Math.sqrt(variance)];
}

/**
 * @param {Sum[]} part
 * @param {Sum[]} totals
 */
function betweenShares([before, after], totals) {
  const whole = Math.max(weightOf(totals[0]), 1);
  const factor = whole / Math.max(weightOf(totals[1]), 1);
  const [own, all] = [after, totals[1]].map((it) => {
    const [running, waiting, slack] = [it.running, it.waiting, it.slack].map((part) => part * factor);
    return { ...it, running, waiting, slack, squares: it.squares * factor ** 2 };
  });
  const [change, deviation] = between([before, own], [totals[0], all]);
  const share = (weightOf(before) + weightOf(own)) / 2 / whole;
  return [change, Math.max(deviation * Math.sqrt(Math.max(1 - share, 0)), (stepOf(totals[0]) ?? 1) / 2)];
}

export class Judge {
  /**
   * @param {Float64Array} total
   * @param {Float64Array} parts The sums of all that will be judged.
   * @param {boolean} byShare
   * @param {Unit} unit
   */
  constructor(total, parts, byShare, unit) {
    let chances = 0;
    this.parts = parts;
    this.size = total.length;
    for (let at = 0; at < parts.length; at += total.length) {
      const samples = parts[at + Part.SIDES + 1] + parts[at + Part.SIDES + SIDE_SIZE + 1];
      if (samples >= MIN_SAMPLES || parts[at + Part.WAITING] > 0) chances++;
    }
    this.limit = limitOf(chances);
    this.totals = sidesOf(total);
    this.byShare = byShare;
    this.unit = unit;
  }

  skew() {
    const [before, after] = this.totals.map((it) => Math.max(weightOf(it), 1));
    const [a, b] = this.totals.map(stepOf);
    return a && b ? (Math.abs(a - b * (this.byShare ? before / after : 1)) * (this.limit ** 2 - 1)) / 6 : 0;
  }

  /** @returns {Change} */
  totalChange() {
    const running = this.totals.map(onlyRunning);
    let variance =
      between(running, running)[1] ** 2 + (this.totals.some((it) => it.waiting > 0) ? floorOf(this.totals) ** 2 : 0);
    for (let at = 0; at < this.parts.length; at += this.size) {
      if (this.parts[at + Part.WAITING] > 0) variance += waitVariance(sidesOf(this.parts.subarray(at, at + this.size)));
    }
    const [[before, after], noise] = [this.totals.map(weightOf), Math.sqrt(variance) * limitOf(1)];
    return { amount: after - before, noise, mark: Math.abs(after - before) > noise ? "" : "~", before, after };
  }

  /**
   * @param {Float64Array} sum
   * @returns {Change}
   */
  change(sum) {
    const part = sidesOf(sum);
    const [change, deviation] = (this.byShare ? betweenShares : between)(part, this.totals);
    const [before, after] = part.map(weightOf);
    const noise = deviation * this.limit + this.skew();
    const isEven = () => {
      const [own, all] = [part.map(onlyRunning), this.totals.map(onlyRunning)];
      const others = all.map((it, side) => ({
        ...NOTHING,
        running: it.running - own[side].running,
        samples: it.samples - own[side].samples,
      }));
      const [rest, share] = [between(others, all), betweenShares(own, all)];
      return rest[0] * Math.sign(change) > 2 * rest[1] && share[0] * Math.sign(change) <= this.limit * share[1];
    };
    const mark = Math.abs(change) <= noise ? "~" : !this.byShare && sum[Part.WAITING] === 0 && isEven() ? "=" : "";
    return { amount: change, noise, mark, before, after };
  }

  /**
   * The cells of the text report.
   * @param {Change} change
   */
  texts({ amount: change, noise, before, after }) {
    const totals = this.totals.map(weightOf);
    const size = (/** @type {number} */ it) =>
      this.byShare ? `${((100 * it) / Math.max(totals[0], 1)).toFixed(2)} pt` : amount(this.unit, it);
    const side = (/** @type {number} */ it, /** @type {number} */ at) =>
      this.byShare ? percent(it, totals[at]) : amount(this.unit, it);
    const relative = (/** @type {number} */ whole) => signed((100 * change) / whole, (it) => `${it.toFixed(1)}%`);
    return {
      change: signed(change, size),
      ofTotal: totals[0] > 0 ? relative(totals[0]) : "",
      ofItself: after === 0 ? "gone" : before === 0 ? "new" : relative(before),
      noise: `±${size(noise)}`,
      before: side(before, 0),
      after: side(after, 1),
    };
  }

  /** @param {Change} change */
  sentence(change) {
    const texts = this.texts(change);
    const doubt = { "": "beyond", "~": "within", "=": "like the rest of the program, and beyond" }[change.mark];
    return `${texts.before} to ${texts.after}: ${texts.change} (${texts.ofItself}), ${doubt} the noise of ${texts.noise}`;
  }
}
