// What was recorded, what is chosen, and how much of either is in doubt.

import { make } from "prec/dom.js";
import { counted, duration, percent, phrase } from "prec/format.js";
import { Judge } from "prec/noise.js";
import { Part } from "prec/sums.js";

/** @import { Data } from "prec/data.js" */
/** @import { Context, Selection } from "prec/selection.js" */

const KEYS = [
  [
    "Anywhere",
    "/ searches, 1 to 5 choose a tab, v changes the view, Esc closes the details and then undoes search and zoom.",
  ],
  [
    "Timeline",
    "Drag to choose a range, and click a wait to see its waker. Up and Down move, Enter chooses a thread and Space adds one. Left and Right move the range, with Shift its end; + and - zoom.",
  ],
  ["Flame graph", "The arrow keys move, Enter zooms and shows the function, Backspace zooms out."],
];

/** @param {Data} data */
export function title({ sides, event, filters, isComparison }) {
  const side = sides[sides.length - 1];
  const about = isComparison ? `${sides[0].name} → ${side.name}` : side.date;
  return [
    make("h1", { title: side.command }, side.command ?? event),
    filters !== "" &&
      make("span", { id: "filters", class: "doubt", title: "The page has only what these keep" }, filters),
    make("span", { class: "faint about" }, [about, side.machine].filter(Boolean).join(" · ")),
  ];
}

/**
 * One line on the selection.
 * @param {Selection} selection
 */
export function totals(selection) {
  const { data, weights, total, unit, view, lanes } = selection;
  let cut = 0;
  for (const row of data.cutRows) cut += weights.weight[row];
  const [whole, waiting] = [total[0], total[Part.WAITING]];
  /** @type {[number, string][]} */
  const doubts = [
    [cut, "cut or unknown"],
    [total[Part.INFERRED], "inferred"],
    [total[Part.ESTIMATED], "estimated"],
  ];
  const states =
    view === "wall" || view === "path" ? ` (${duration(whole - waiting)} running, ${duration(waiting)} waiting)` : "";
  const judge = data.isComparison ? new Judge(total, selection.keys(), false, unit) : null;
  const lacking = view === "path" ? lanes.filter((it) => !data.lanes[it].hasPath).length : 0;
  return [
    make("b", { id: "total" }, judge ? judge.sentence(judge.totalChange()) : phrase(unit, whole) + states),
    ...doubts.map(([part, what]) => part > 0 && make("span", { class: "doubt" }, `${percent(part, whole)} ${what}`)),
    lacking > 0 && make("span", { class: "doubt" }, `the page has no room for ${counted(lacking, "path")}`),
  ];
}

/** @param {Context} context */
export function summary({ data, selection }) {
  const list = (/** @type {(string | null)[][]} */ entries) =>
    make("dl", {}, ...entries.flatMap(([term, text]) => (text ? [make("dt", {}, term), make("dd", {}, text)] : [])));
  const sides = data.sides.flatMap((side, at) => [
    make(
      "h3",
      {},
      data.isComparison
        ? `${["Before", "After"][at]}: ${side.name}`
        : data.filters
          ? "All that the filters have kept"
          : "The whole recording",
    ),
    list([
      ["Command", side.command],
      ["Machine", side.machine],
      ["Date", side.date],
      ["Filters", data.filters],
      ["Profile", side.headline],
      ["Stacks", side.stacks],
    ]),
  ]);
  const command = selection.command();
  const isLossless = !data.notes.some((it) => /\b(lost|throttled|truncated|unfinished)\b/.test(it));
  return make(
    "div",
    { id: "summary" },
    ...sides,
    make("h3", {}, "Notes"),
    make(
      "ul",
      {},
      isLossless &&
        make("li", {}, "No samples or records were lost. Stacks that are cut or unknown are counted above."),
      ...data.notes.map((it) => make("li", {}, it)),
    ),
    command && make("h3", {}, "The same numbers as text"),
    command && make("code", { id: "command" }, command),
    make("h3", {}, "Keys"),
    list(KEYS),
  );
}
