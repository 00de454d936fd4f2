// The panel of a chosen function: its callers, its callees and its source.

import { around } from "prec/around.js";
import { button, empty, make } from "prec/dom.js";
import { amount, percent, phrase } from "prec/format.js";
import { changeLook } from "prec/functions.js";
import { Part, SIDE_SIZE } from "prec/sums.js";
import { makeTable } from "prec/table.js";

/** @import { Line } from "prec/around.js" */
/** @import { SourceFile } from "prec/data.js" */
/** @import { Child } from "prec/dom.js" */
/** @import { Judge } from "prec/noise.js" */
/** @import { Context } from "prec/selection.js" */
/** @import { Column } from "prec/table.js" */

/**
 * @param {Context} context
 * @param {number} name
 * @returns {Child[]}
 */
export function functionDetails(context, name) {
  const { data, selection } = context;
  const { total, self, inlined, callers, entries, callees, inlinees, lines } = around(selection, name);
  const heading = [make("h2", {}, data.names[name][0]), make("p", { class: "faint" }, data.names[name][2])];
  if (total[0] === 0) return [...heading, empty("It is in no stack of this view, range and threads.")];
  const judge = data.isComparison ? selection.judge(selection.keys()) : null;
  const text = (/** @type {Float64Array} */ sum) =>
    judge
      ? judge.sentence(judge.change(sum))
      : `${percent(sum[0], selection.total[0])} (${phrase(selection.unit, sum[0])})`;
  /** @type {[number, string][]} */
  const parts = [
    [inlined[0], "inlined into its callers"],
    [total[Part.WAITING], "waiting"],
    [total[Part.INFERRED], "in inferred stacks"],
    [total[Part.ESTIMATED], "estimated"],
  ];
  const sourceHeading = make("h3", {}, data.isComparison ? "Source, with the time after" : "Source");
  const doubts = parts.flatMap(([part, what]) => (part > 0 ? [`${percent(part, total[0])} of it ${what}`] : []));
  return [
    ...heading,
    make(
      "p",
      { id: "weights" },
      make("b", {}, "Self "),
      self[0] > 0 ? text(self) : "none",
      judge ? make("br") : "  ",
      make("b", {}, "Total "),
      text(total),
    ),
    doubts.length > 0 && make("p", { class: "faint" }, doubts.join(", ")),
    lines.some((it) => it.file >= 0) &&
      button("to-source", "Source ↓", () => sourceHeading.scrollIntoView(), { class: "more" }),
    make("h3", {}, "Callers"),
    neighbours(context, "callers", callers, total[0], judge),
    entries.size > 0 && make("h3", {}, "Where its recursion began"),
    entries.size > 0 && neighbours(context, "entries", entries, total[0], judge),
    make("h3", {}, "Callees"),
    callees.size > 0
      ? neighbours(context, "callees", callees, total[0], judge)
      : empty("All of its time is its own, or in code inlined into it."),
    inlinees.size > 0 && make("h3", {}, "Inlined into it"),
    inlinees.size > 0 && neighbours(context, "inlinees", inlinees, total[0], judge),
    sourceHeading,
    ...source(context, name, lines),
  ];
}

/**
 * @param {Context} context
 * @param {string} id
 * @param {Map<number, Float64Array>} sums
 * @param {number} all The function's own total.
 * @param {Judge | null} judge
 */
function neighbours({ data, selection, go }, id, sums, all, judge) {
  const rows = [...sums].map(([name, sum]) => ({ name, weight: sum[0], change: judge?.change(sum) }));
  rows.sort((a, b) => Math.abs(b.change?.amount ?? b.weight) - Math.abs(a.change?.amount ?? a.weight));
  /** @type {Column<(typeof rows)[number]>[]} */
  const numbers = judge
    ? [
        { title: "Change", cell: (it) => it.change && `${it.change.mark} ${judge.texts(it.change).change}` },
        { title: "After", cell: (it) => it.change && judge.texts(it.change).after },
      ]
    : [
        { title: "Share", cell: (it) => percent(it.weight, selection.total[0]), bar: (it) => it.weight / all },
        { title: "", cell: (it) => amount(selection.unit, it.weight) },
      ];
  return makeTable({
    id,
    columns: [...numbers, { title: "Function", kind: "name", cell: (it) => data.names[it.name]?.[0] ?? "[no caller]" }],
    rows,
    pageSize: 5,
    action: ({ name }) => (data.isFrame[name] ? () => go({ name }) : null),
    look: (it) => (it.change ? changeLook(it.change) : ""),
  });
}

/**
 * @param {Context} context
 * @param {number} name
 * @param {Line[]} lines
 * @returns {Child[]}
 */
function source({ data, selection }, name, lines) {
  const placed = lines.filter((it) => it.file >= 0);
  if (placed.length === 0) {
    const why = {
      kernel: "For the kernel's, use its vmlinux with --debug-dir and --lines.",
      native: "Build it with -g, or install its debug package.",
    };
    const fix = Object.entries(why).find((it) => it[0] === data.names[name][3])?.[1] ?? "";
    const isDropped = data.notes.some((it) => it.includes("heaviest functions have lines"));
    return [
      empty(
        `The page has no line numbers for it. ${isDropped ? "Only the heaviest functions have them; try `prec annotate`." : fix}`,
      ),
    ];
  }
  const after = Part.SIDES + SIDE_SIZE;
  const whole = data.isComparison ? selection.total[after] + selection.total[after + 2] : selection.total[0];
  const hottest = placed.reduce((most, it) => Math.max(most, it.total), 0);
  const listings = [...new Set(placed.map((it) => it.file))].flatMap((file) => {
    const { path, excerpts, strangers } = data.files[file];
    /** @type {Pick<SourceFile, "note" | "text">} */
    const { note, text } = strangers.includes(name)
      ? { note: "The source is not shown: the file does not have the function's name there.", text: {} }
      : data.files[file];
    const byNumber = new Map(placed.filter((it) => it.file === file).map((it) => [it.line, it]));
    const numbers = excerpts[name].filter((it) => it in text || byNumber.has(it));
    const rows = numbers.flatMap((number, at) => {
      const line = byNumber.get(number);
      const cells = [line?.self, line?.total].map((it) =>
        make("td", { class: "number", title: it ? phrase(selection.unit, it) : null }, it ? percent(it, whole) : ""),
      );
      const row = make(
        "tr",
        {},
        ...cells,
        make("td", { class: "number faint" }, String(number)),
        make("td", { class: "code" }, text[number] ?? ""),
      );
      row.style.setProperty("--heat", `${line ? 8 + (45 * line.total) / hottest : 0}%`);
      const isApart = at > 0 && numbers[at - 1] + 1 < number && number in text;
      return isApart ? [make("tr", {}, make("td", { colspan: 3 }), make("td", { class: "faint" }, "...")), row] : [row];
    });
    const headings = make("tr", {}, ...["Self", "Total", "Line", ""].map((it) => make("th", { class: "number" }, it)));
    const table = make("table", { class: "source" }, make("thead", {}, headings), make("tbody", {}, ...rows));
    return [
      make("p", { class: "faint" }, path),
      note && make("p", { class: "warning" }, note),
      make("div", { class: "listing", tabindex: 0 }, table),
    ];
  });
  const unplaced = data.isComparison ? undefined : lines.find((it) => it.file < 0);
  return [
    ...listings,
    unplaced && make("p", { class: "faint" }, `At no known line: ${percent(unplaced.total, whole)}`),
  ];
}
