// The table of functions, by the rules of `query/calls.rs`, and a comparison's table of changes.

import { empty, make } from "prec/dom.js";
import { amount, percent } from "prec/format.js";
import { matcher } from "prec/state.js";
import { makeTable } from "prec/table.js";

/** @import { Change } from "prec/noise.js" */
/** @import { Context, Selection } from "prec/selection.js" */
/** @import { Column } from "prec/table.js" */

export const PAGE_SIZE = 60;

/**
 * Inlined code counts for the function that holds it, and recursion once for each stack.
 * @param {Selection} selection
 */
function sumFunctions(selection) {
  const { data, size } = selection;
  const { label, parent, after, isFrame } = data;
  const { own, all } = selection.nodes("counted");
  const [self, total] = [0, 1].map(() => new Float64Array(data.names.length));
  const countedUntil = new Int32Array(data.names.length);
  for (let node = 1; node < label.length; node = all[node * size] > 0 ? node + 1 : after[node]) {
    const name = label[node] >> 1;
    if (own[node * size] > 0) {
      let holder = node;
      while (label[holder] & 1 && parent[holder] > 0) holder = parent[holder];
      self[label[holder] >> 1] += own[node * size];
    }
    if (!isFrame[name]) {
      total[name] += own[node * size];
    } else if (!(label[node] & 1) && node >= countedUntil[name]) {
      total[name] += all[node * size];
      countedUntil[name] = after[node];
    }
  }
  return { self, total };
}

/** @param {Context} context */
export function functionTable(context) {
  const { data, state, selection, go } = context;
  const { self, total } = sumFunctions(selection);
  const [matches, whole] = [matcher(state.search), selection.total[0]];
  const rows = [...total.keys()].filter((it) => total[it] > 0 && (!state.search || matches(data.names[it][0])));
  if (rows.length === 0)
    return empty(
      "No function matches the search. Inlined functions have no rows of their own, but are in the flame graph.",
    );
  rows.sort((a, b) => self[b] - self[a] || total[b] - total[a]);
  /** @type {(title: string, weights: Float64Array) => Column<number>[]} */
  const pair = (title, weights) => [
    { title, cell: (it) => percent(weights[it], whole), order: (it) => weights[it], bar: (it) => weights[it] / whole },
    { title: "", cell: (it) => amount(selection.unit, weights[it]) },
  ];
  /** @type {(title: string, kind: "name" | "text", at: 0 | 2) => Column<number>} */
  const text = (title, kind, at) => ({
    title,
    kind,
    cell: (it) => data.names[it][at],
    order: (it) => data.names[it][at].toLowerCase(),
  });
  const columns = [
    ...pair("Self", self),
    ...pair("Total", total),
    text("Function", "name", 0),
    text("Binary", "text", 2),
  ];
  const action = (/** @type {number} */ name) =>
    data.isFrame[name] ? () => go({ name, key: null, wait: null }) : null;
  return makeTable(
    { id: "functions", columns, rows, pageSize: PAGE_SIZE, action, look: (it) => (it === state.name ? "chosen" : "") },
    context,
  );
}

/** @param {Change} change */
export const changeLook = ({ mark, amount: size }) => (mark ? "noise" : size > 0 ? "grew" : "shrank");

/** @param {Context} context */
export function changeTable(context) {
  const { data, state, selection, go } = context;
  const sums = selection.keys();
  const [judge, matches] = [selection.judge(sums), matcher(state.search)];
  const rows = data.keys.flatMap((key, at) => {
    const sum = selection.at(sums, at);
    return judge && sum[0] > 0 && matches(key.name) ? [{ key, ...judge.change(sum) }] : [];
  });
  if (!judge || rows.length === 0) return empty("No function with time of its own matches the search.");
  rows.sort((a, b) => Number(Boolean(a.mark)) - Number(Boolean(b.mark)) || Math.abs(b.amount) - Math.abs(a.amount));
  const largest = rows.reduce((most, it) => Math.max(most, Math.abs(it.amount)), 1);
  /** @type {(Column<(typeof rows)[number]> | false)[]} */
  const columns = [
    { title: "", cell: (it) => it.mark },
    {
      title: "Change",
      cell: (it) => judge.texts(it).change,
      order: (it) => it.amount,
      bar: (it) => Math.abs(it.amount) / largest,
    },
    !data.byShare && { title: "Of total", cell: (it) => judge.texts(it).ofTotal },
    { title: "Of itself", cell: (it) => judge.texts(it).ofItself, order: (it) => it.amount / it.before },
    { title: "Noise", cell: (it) => judge.texts(it).noise },
    { title: "Before", cell: (it) => judge.texts(it).before, order: (it) => it.before },
    { title: "After", cell: (it) => judge.texts(it).after, order: (it) => it.after },
    state.view !== "cpu" && { title: "State", kind: "text", cell: (it) => it.key.state, order: (it) => it.key.state },
    { title: "Function", kind: "name", cell: (it) => it.key.name, order: (it) => it.key.name.toLowerCase() },
    { title: "Binary", kind: "text", cell: (it) => it.key.detail, order: (it) => it.key.detail },
  ];
  const table = makeTable(
    {
      id: "changes",
      columns: columns.filter((it) => it !== false),
      rows,
      pageSize: PAGE_SIZE,
      action: ({ key }) => (typeof key.function === "number" ? () => go({ name: key.function, wait: null }) : null),
      look: (it) => `${changeLook(it)} ${state.name !== null && it.key.function === state.name ? "chosen" : ""}`,
    },
    context,
  );
  const verdict = rows[0].mark ? "No function here has changed beyond noise. " : "";
  return make(
    "div",
    {},
    make(
      "p",
      { class: "hint" },
      `${verdict}~ is within sampling noise. = has changed no more than the rest of the program.`,
    ),
    table,
  );
}
