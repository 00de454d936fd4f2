// What the user has chosen. It lives in the URL's fragment, so that Back and links work.

import { isSingleWait } from "prec/data.js";
import { seconds } from "prec/format.js";

/** @import { Data, Lane, Span, View } from "prec/data.js" */

/**
 * @typedef {"flame" | "inverted" | "functions" | "waits" | "summary"} Tab
 *
 * @typedef {object} State
 * @property {View} view
 * @property {Tab} tab
 * @property {Span | null} range It narrows the numbers.
 * @property {Span | null} zoom It only narrows the timeline.
 * @property {number[] | null} lanes By default, as the text report chooses.
 * @property {number[]} frame The labels down to the frame that fills the flame graph.
 * @property {string} search
 * @property {string} sort A column, after a `-` for the other order.
 * @property {number | null} name The chosen function.
 * @property {number | null} key The chosen row of waits.
 * @property {number | null} wait The chosen event.
 * @property {"light" | "dark" | null} theme
 *
 * @typedef {(change: Partial<State>, replacesEntry?: boolean) => void} Go
 */

/** @type {Tab[]} */
const TABS = ["flame", "inverted", "functions", "waits", "summary"];

/**
 * @param {Data} data
 * @param {Lane} lane
 */
const idOf = (data, lane) => (data.isComparison ? ["before", "after"][lane.side] : "") + lane.tid;

/**
 * What the fragment gives that this page lacks is ignored.
 * @param {Data} data
 * @param {string} fragment
 * @returns {State}
 */
export function parse(data, fragment) {
  const given = new URLSearchParams(fragment.replace(/^#/, ""));
  const below = (/** @type {string} */ key, /** @type {number} */ limit) => {
    const value = /^\d+$/.test(given.get(key) ?? "") ? Number(given.get(key)) : limit;
    return value < limit ? value : null;
  };
  const ids = new Set(given.get("threads")?.split(","));
  const lanes = [...data.lanes.keys()].filter((it) => ids.has("all") || ids.has(idOf(data, data.lanes[it])));
  const wait = below("wait", data.trackStart[data.lanes.length]);
  const theme = given.get("theme");
  return {
    view: data.views.find((it) => it === given.get("view")) ?? data.views[0],
    tab: TABS.find((it) => it === given.get("tab")) ?? (data.isComparison ? "functions" : "flame"),
    range: spanOf(data, given.get("from"), given.get("to")),
    zoom: spanOf(data, given.get("zoomFrom"), given.get("zoomTo")),
    lanes: given.has("threads") ? lanes : null,
    frame: (given.get("frame")?.split(".") ?? [])
      .map((it) => parseInt(it, 36))
      .filter((it) => it < 2 * data.names.length),
    search: given.get("search") ?? "",
    sort: given.get("sort") ?? "",
    name: below("function", data.names.length),
    key: below("row", data.keys.length),
    wait: wait !== null && isSingleWait(data, wait) ? wait : null,
    theme: theme === "light" || theme === "dark" ? theme : null,
  };
}

/**
 * From seconds, of which either may be missing. On a coarse timeline it grows to whole steps.
 * @param {Data} data
 * @param {string | null} from
 * @param {string | null} to
 * @returns {Span | null}
 */
export function spanOf(data, from, to) {
  const step = data.step || 1;
  const [start, end] = [from || "0", to || seconds(data.extent[1])].map((it) =>
    Math.round(Number(it.replace(",", ".")) * 1e9),
  );
  const isValid = (from || to) && start >= 0 && start < end && Number.isFinite(end);
  return isValid ? [Math.floor(start / step) * step, Math.ceil(end / step) * step] : null;
}

/**
 * @param {Data} data
 * @param {State} state
 */
export function fragmentOf(data, state) {
  const isAll = state.lanes?.length === data.lanes.length;
  const parts = {
    view: state.view,
    tab: state.tab,
    from: state.range && seconds(state.range[0]),
    to: state.range && seconds(state.range[1]),
    zoomFrom: state.zoom && seconds(Math.max(state.zoom[0], 0)),
    zoomTo: state.zoom && seconds(state.zoom[1]),
    threads: isAll ? "all" : state.lanes?.map((it) => idOf(data, data.lanes[it])).join(","),
    frame: state.frame.map((it) => it.toString(36)).join(".") || null,
    search: state.search || null,
    sort: state.sort || null,
    function: state.name,
    row: state.key,
    wait: state.wait,
    theme: state.theme,
  };
  const pairs = Object.entries(parts).flatMap(([key, value]) =>
    value === null || value === undefined ? [] : [[key, String(value)]],
  );
  return `#${new URLSearchParams(pairs).toString().replaceAll("%2C", ",")}`;
}

/**
 * Whether a name has the text, or matches it as a regular expression. Lower case matches any case.
 * @param {string} text
 * @returns {(name: string) => boolean}
 */
export function matcher(text) {
  const isLower = text === text.toLowerCase();
  const has = (/** @type {string} */ name) => (isLower ? name.toLowerCase() : name).includes(text);
  // Repeats of repeats can take forever, and a link would bring them back with each reload.
  if (/\)[*+{]/.test(text) || text.replace(/[^*+{]/g, "").length > 2) return has;
  try {
    const pattern = new RegExp(text, isLower ? "i" : "");
    return (name) => has(name) || pattern.test(name);
  } catch {
    return has;
  }
}
