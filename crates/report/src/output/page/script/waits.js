// The table of waits or of a critical path's routes, the longest waits of one row, and one wait.

import { RowFlag, isSingleWait, laneName, waitsOf } from "prec/data.js";
import { button, empty, make } from "prec/dom.js";
import { duration, moment, number, percent, seconds } from "prec/format.js";
import { PAGE_SIZE } from "prec/functions.js";
import { matcher, spanOf } from "prec/state.js";
import { makeTable } from "prec/table.js";

/** @import { Data } from "prec/data.js" */
/** @import { Child } from "prec/dom.js" */
/** @import { Context, Selection } from "prec/selection.js" */
/** @import { Column } from "prec/table.js" */

const MAX_FRAMES = 200;

/**
 * Visits the selection's single waits, each with its time within the range.
 * @param {Selection} selection
 * @param {(event: number, key: number, time: number) => void} visit
 */
function forEachWait({ data, lanes, range, weights }, visit) {
  const { eventRow, eventStart, eventLength, rowKey } = data;
  const [from, to] = range ?? [-Infinity, Infinity];
  for (const lane of lanes) {
    for (const event of waitsOf(data, lane)) {
      const row = eventRow[event];
      if (rowKey[row] < 0 || weights.weight[row] === 0 || !isSingleWait(data, event)) continue;
      const time = Math.min(eventStart[event] + eventLength[event], to) - Math.max(eventStart[event], from);
      if (time > 0) visit(event, rowKey[row], time);
    }
  }
}

/** @param {Selection} selection */
function sumKeys({ data, weights }) {
  const rows = data.keys.map((key, index) => ({ key, index, time: 0, count: 0, estimated: 0, threads: 0, track: -1 }));
  const { rowKey } = data;
  for (let row = 0; row < rowKey.length; row++) {
    if (rowKey[row] < 0 || weights.weight[row] + weights.count[row] === 0) continue;
    const sum = rows[rowKey[row]];
    sum.time += weights.weight[row];
    sum.count += weights.count[row];
    sum.estimated += weights.estimated[row];
    if (sum.track !== data.rowTrack[row]) [sum.threads, sum.track] = [sum.threads + 1, data.rowTrack[row]];
  }
  return rows.filter((it) => it.time > 0).sort((a, b) => b.time - a.time);
}

/**
 * For each key, of its single waits: their time, the longest, and their time by what ended them.
 * @param {Selection} selection
 */
function sumSingleWaits(selection) {
  const { keys, eventWaker } = selection.data;
  const sums = keys.map(() => ({ time: 0, longest: 0, wakers: /** @type {Map<number, number> | null} */ (null) }));
  forEachWait(selection, (event, key, time) => {
    const sum = sums[key];
    sum.time += time;
    sum.longest = Math.max(sum.longest, time);
    if (eventWaker[event] >= 0)
      (sum.wakers ??= new Map()).set(eventWaker[event], (sum.wakers.get(eventWaker[event]) ?? 0) + time);
  });
  return sums;
}

/**
 * What ended the most of the time. Threads that share a name and a function count as one.
 * @param {Data} data
 * @param {Map<number, number> | null} times By waker.
 * @param {number} total
 * @param {string} tilde For a share that is estimated.
 */
function mainWaker({ wakers }, times, total, tilde) {
  /** @type {Map<string, number>} */
  const byName = new Map();
  for (const [waker, time] of times ?? []) {
    const name = [wakers[waker].name, wakers[waker].function].filter(Boolean).join(" in ");
    byName.set(name, (byName.get(name) ?? 0) + time);
  }
  const [name, time] = [...byName].sort((a, b) => b[1] - a[1])[0] ?? ["", total];
  return name + (time < 0.9 * total ? ` (${tilde}${percent(time, total)})` : "");
}

/** @param {Context} context */
export function waitTable(context) {
  const { data, state, selection, go } = context;
  const matches = matcher(state.search);
  const all = sumKeys(selection);
  const rows = all.filter(({ key }) => [key.name, key.detail, key.state].some(matches));
  if (rows.length === 0)
    return empty(all.length > 0 ? "No wait matches the search." : "The chosen threads did not wait in this range.");
  const singles = sumSingleWaits(selection);
  const hasRoom = state.key === null && state.wait === null && state.name === null;
  // Of merged waits only the sums are kept, so the longest may be among them.
  const longest = (/** @type {(typeof rows)[number]} */ { index, time, count }) =>
    singles[index].time < time - 1 && count > 1
      ? `≥ ${duration(Math.max(singles[index].longest, time / count))}`
      : duration(singles[index].longest || time);
  const tilde = (/** @type {(typeof rows)[number]} */ it) => (it.estimated > 0 ? "~" : "");
  /** @type {(Column<(typeof rows)[number]> | false)[]} */
  const columns = [
    {
      title: "Total",
      cell: (it) => tilde(it) + duration(it.time),
      order: (it) => it.time,
      bar: (it) => it.time / all[0].time,
    },
    { title: "Count", cell: (it) => tilde(it) + number(Math.max(it.count, 1)), order: (it) => it.count },
    { title: "Maximum", cell: longest, order: (it) => singles[it.index].longest },
    hasRoom && {
      title: "Average",
      cell: (it) => duration(it.time / Math.max(it.count, 1)),
      order: (it) => it.time / Math.max(it.count, 1),
    },
    hasRoom && { title: "Threads", cell: (it) => number(it.threads), order: (it) => it.threads },
    { title: "Kind", kind: "text", cell: (it) => it.key.state, order: (it) => it.key.state },
    { title: "Caller", kind: "name", cell: (it) => it.key.name, order: (it) => it.key.name.toLowerCase() },
    { title: "Waits in", kind: "text", cell: (it) => it.key.detail, order: (it) => it.key.detail },
    data.hasWakers &&
      hasRoom && {
        title: "Main waker",
        kind: "text",
        cell: (it) => mainWaker(data, singles[it.index].wakers, it.time - it.estimated, tilde(it)),
      },
  ];
  const table = makeTable(
    {
      id: "waits",
      columns: columns.filter((it) => it !== false),
      rows,
      pageSize: PAGE_SIZE,
      action: (it) => () => go({ key: it.index, name: null, wait: null }),
      look: (it) => (it.index === state.key ? "chosen" : ""),
    },
    context,
  );
  return make(
    "div",
    {},
    table,
    rows.some(tilde) &&
      make("p", { class: "hint" }, "~ includes a share of short waits of which only some were sampled."),
  );
}

/** @param {Context} context */
export function routeTable(context) {
  const { state, selection } = context;
  const matches = matcher(state.search);
  const rows = sumKeys(selection).filter((it) => it.key.steps?.flat().some(matches));
  if (rows.length === 0) return empty("No route matches the search.");
  const step = (/** @type {string[]} */ [thread, doing, place], /** @type {number} */ at) =>
    make(
      "div",
      {},
      at > 0 && make("span", { class: "faint" }, "waits for "),
      make("b", {}, thread),
      ` ${doing}`,
      place && ` in ${place}`,
    );
  /** @type {Column<(typeof rows)[number]>[]} */
  const columns = [
    { title: "Share", cell: (it) => percent(it.time, selection.total[0]), bar: (it) => it.time / selection.total[0] },
    { title: "Time", cell: (it) => duration(it.time) },
    {
      title: "The threads that the path goes through",
      kind: "name",
      cell: (it) => make("div", { class: "route" }, ...(it.key.steps ?? []).map(step)),
    },
  ];
  return makeTable({ id: "routes", columns, rows, pageSize: PAGE_SIZE / 2, action: () => null });
}

/**
 * @param {Context} context
 * @param {number} key
 * @returns {Child[]}
 */
export function longestWaits({ data, state, selection, go }, key) {
  /** @type {number[]} */
  const events = [];
  forEachWait(selection, (event, own) => void (own === key && events.push(event)));
  events.sort((a, b) => data.eventLength[b] - data.eventLength[a]);
  /** @type {Column<number>[]} */
  const columns = [
    { title: "Length", cell: (it) => duration(data.eventLength[it]) },
    { title: "At", cell: (it) => `${(data.eventStart[it] / 1e9).toFixed(3)} s` },
    { title: "Thread", kind: "name", cell: (it) => laneName(data.lanes[data.rowTrack[data.eventRow[it]]]) },
    {
      title: data.hasWakers ? "Woken by" : "",
      kind: "text",
      cell: (it) => data.wakers[data.eventWaker[it]]?.name ?? "",
    },
  ];
  const look = (/** @type {number} */ it) => (it === state.wait ? "chosen" : "");
  return [
    make("h3", {}, `The longest waits in ${data.keys[key].name}`),
    events.length > 0
      ? makeTable({ id: "longest", columns, rows: events, pageSize: 15, action: (wait) => () => go({ wait }), look })
      : empty(
          "None can be chosen here: these waits are outside the selection, or were so short that only their sums are kept.",
        ),
  ];
}

/**
 * @param {Data} data
 * @param {number} event
 */
export function describeWaker(data, event) {
  const waker = data.wakers[data.eventWaker[event]];
  if (!waker) return "";
  return [
    waker.verb,
    waker.name + (waker.tid === null ? "" : `-${waker.tid}`),
    waker.function && `in ${waker.function}`,
  ]
    .filter(Boolean)
    .join(" ");
}

/**
 * A stack from its innermost frame on, which is a user frame if it has any.
 * @param {Context} context
 * @param {string} id
 * @param {number} node
 */
function stack({ data, go }, id, node) {
  /** @type {number[]} */
  const rows = [];
  for (; node > 0 && rows.length < MAX_FRAMES; node = data.parent[node])
    if (data.names[data.label[node] >> 1][3] !== "group") rows.push(node);
  const isUser = (/** @type {number} */ it) =>
    data.isFrame[data.label[it] >> 1] && data.names[data.label[it] >> 1][3] !== "kernel";
  rows.splice(0, Math.max(rows.findIndex(isUser), 0));
  const place = (/** @type {number} */ it) => {
    const [file, line] = [data.files[data.siteFile[data.nodeSite[it]]], data.siteLine[data.nodeSite[it]]];
    return file ? `${file.path.split("/").pop()}:${line}` : data.names[data.label[it] >> 1][2];
  };
  /** @type {Column<number>[]} */
  const columns = [
    {
      title: "Stack",
      kind: "name",
      cell: (it) => data.names[data.label[it] >> 1][0] + (data.label[it] & 1 ? " (inlined)" : ""),
    },
    { title: "", kind: "text", cell: place },
  ];
  const action = (/** @type {number} */ it) =>
    data.isFrame[data.label[it] >> 1] ? () => go({ name: data.label[it] >> 1, wait: null, key: null }) : null;
  return makeTable({ id, columns, rows, pageSize: 8, action });
}

/**
 * @param {Context} context
 * @param {number} event
 * @returns {Child[]}
 */
export function waitDetails(context, event) {
  const { data, state, go } = context;
  const [row, start, length] = [data.eventRow[event], data.eventStart[event], data.eventLength[event]];
  const [lane, waker] = [data.lanes[data.rowTrack[row]], data.wakers[data.eventWaker[event]]];
  const end = start + length + data.eventWokenAfter[event];
  const [range, zoom] = [0, (end - start) / 4].map((margin) => {
    const [from, to] = [Math.floor(Math.max(start - margin, 0) / 1000), Math.ceil((end + margin) / 1000)];
    return spanOf(data, seconds(from * 1000), seconds(to * 1000));
  });
  const view = data.views.includes("wall") ? "wall" : state.view;
  const show = (/** @type {number} */ chosen) => () =>
    go({ view, range, zoom, lanes: [chosen], frame: [], key: null, tab: "flame" });
  const noWaker =
    data.rowFlags[row] & RowFlag.QUEUED
      ? "It could run, and waited for a CPU."
      : data.isComparison
        ? "A comparison has no wakers; `prec report` on one recording does."
        : data.hasWakers
          ? "Its waker is not on record."
          : "Wakers are not on record; `sudo prec record --off-cpu` adds them.";
  return [
    make("h2", {}, `${laneName(lane)} waited ${duration(length)}`),
    make("p", {}, `${data.keys[data.rowKey[row]].state}, from ${moment(data.sides[lane.side], start)}`),
    make(
      "p",
      { id: "waker" },
      waker ? make("b", {}, describeWaker(data, event)) : noWaker,
      waker?.isInferred && " (inferred)",
    ),
    data.eventWokenAfter[event] > 0 &&
      make(
        "p",
        { class: "faint" },
        `It timed out and went on waiting; that waker came ${duration(data.eventWokenAfter[event])} later.`,
      ),
    make(
      "p",
      { class: "buttons" },
      typeof waker?.lane === "number" &&
        button("to-waker", "Go to what the waker did meanwhile", show(waker.lane), { class: "primary" }),
      button("to-wait", "Go to this wait", show(data.rowTrack[row])),
    ),
    stack(context, "wait-stack", data.rowCounted[row]),
    typeof waker?.node === "number" && make("h3", {}, "The waker, at that moment"),
    typeof waker?.node === "number" && stack(context, "waker-stack", waker.node),
  ];
}
