// Numbers as the text report writes them.

/** @import { Side, Unit } from "prec/data.js" */

const grouped = new Intl.NumberFormat("en");

/** @param {number} value */
export const number = (value) => grouped.format(Math.round(value));

/**
 * @param {number} value
 * @param {string} noun
 */
export const counted = (value, noun) => `${number(value)} ${noun}${Math.round(value) === 1 ? "" : "s"}`;

/** @param {number} nanoseconds */
export function duration(nanoseconds) {
  if (nanoseconds < 1e3) return `${Math.round(nanoseconds)} ns`;
  if (nanoseconds < 999_950) return `${(nanoseconds / 1e3).toFixed(1)} us`;
  return nanoseconds < 999_950_000 ? `${(nanoseconds / 1e6).toFixed(1)} ms` : `${(nanoseconds / 1e9).toFixed(2)} s`;
}

/**
 * For a column.
 * @param {Unit} unit
 * @param {number} weight
 */
export const amount = (unit, weight) => (unit === "ns" ? duration(weight) : number(weight));

/**
 * For a sentence.
 * @param {Unit} unit
 * @param {number} weight
 */
export const phrase = (unit, weight) => (unit === "ns" ? duration(weight) : counted(weight, unit));

/**
 * It reads 100.0% only for the whole, and 0.0% only for nothing.
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const share = (100 * part) / Math.max(whole, 1);
  if (share < 0.05 && part > 0) return "<0.1%";
  // Sums in another order differ in their last bits.
  return share >= 99.95 && part < whole * (1 - 1e-10) ? "99.9%" : `${share.toFixed(1)}%`;
}

/**
 * @param {number} value
 * @param {(size: number) => string} write
 */
export const signed = (value, write) => (value < 0 ? "-" : "+") + write(Math.abs(value));

/**
 * As `--from` and `--to` take it.
 * @param {number} nanoseconds
 */
export const seconds = (nanoseconds) => (nanoseconds / 1e9).toFixed(9).replace(/\.?0+$/, "");

/**
 * The seconds into the recording, with the time of day if that is known.
 * @param {Side} side
 * @param {number} nanoseconds
 */
export function moment(side, nanoseconds) {
  const date = new Date((side.began ?? NaN) + nanoseconds / 1e6);
  return `${(nanoseconds / 1e9).toFixed(6)} s${isNaN(date.getTime()) ? "" : ` (${date.toISOString().slice(11, 23)})`}`;
}
