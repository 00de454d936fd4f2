// A table that can be sorted, and whose rows can be chosen with the mouse or the keys.

import { button, make } from "prec/dom.js";
import { number } from "prec/format.js";

/** @import { Child } from "prec/dom.js" */
/** @import { Context } from "prec/selection.js" */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Child} cell
 * @property {(row: Row) => number | string} [order] Numbers fall at first, and text rises.
 * @property {(row: Row) => number} [bar] From 0 to 1.
 * @property {"number" | "name" | "text"} [kind] By default a number. A name takes the spare width.
 */

/**
 * @template Row
 * @typedef {object} Table
 * @property {string} id
 * @property {Column<Row>[]} columns
 * @property {Row[]} rows
 * @property {number} pageSize
 * @property {(row: Row) => (() => void) | null} action
 * @property {(row: Row) => string} [look] The row's class.
 */

/**
 * Without a context it is not sorted.
 * @template Row
 * @param {Table<Row>} table
 * @param {Context} [context]
 */
export function makeTable({ id, columns, rows, pageSize, action, look }, context) {
  const sort = context?.state.sort ?? "";
  const sorted = columns.find((it) => it.order && it.title === sort.replace(/^-/, ""));
  const sign = sort.startsWith("-") ? -1 : 1;
  if (sorted?.order) {
    const { order } = sorted;
    const keyed = rows.map((row) => ({ row, key: order(row) }));
    keyed.sort((a, b) => sign * (Number(a.key < b.key) - Number(a.key > b.key)) * (typeof a.key === "string" ? -1 : 1));
    rows = keyed.map((it) => it.row);
  }
  const headings = columns.map((column, at) => {
    const falls = sign > 0 === ((column.kind ?? "number") === "number");
    const attributes = {
      class: column.kind ?? "number",
      scope: "col",
      "aria-sort": column === sorted ? (falls ? "descending" : "ascending") : null,
    };
    const resort = () => context?.go({ sort: (column === sorted && sign > 0 ? "-" : "") + column.title });
    return make(
      "th",
      attributes,
      context && column.order ? button(`${id}-sort-${at}`, column.title, resort) : column.title,
    );
  });

  const body = make("tbody");
  const more = button(`${id}-more`, "", () => addPage(), { class: "more" });
  const addPage = () => {
    for (const row of rows.slice(body.rows.length, body.rows.length + pageSize)) {
      const cells = columns.map((column) => {
        const content = column.cell(row);
        const cell = make(
          "td",
          { class: column.kind ?? "number", title: column.kind && typeof content === "string" ? content : null },
          content,
        );
        if (column.bar) cell.style.setProperty("--bar", `${100 * Math.min(column.bar(row), 1)}%`);
        return cell;
      });
      const [act, at] = [action(row), body.rows.length];
      const element = make(
        "tr",
        { id: `${id}-${at}`, tabindex: at === 0 ? 0 : -1, class: `${look?.(row) ?? ""} ${act ? "active" : ""}` },
        ...cells,
      );
      if (act) element.addEventListener("click", act);
      body.append(element);
    }
    more.textContent = `Show more of the other ${number(rows.length - body.rows.length)}`;
    more.hidden = rows.length === body.rows.length;
  };
  addPage();
  body.addEventListener("keydown", (event) => {
    const at = event.target instanceof HTMLTableRowElement ? event.target.sectionRowIndex : 0;
    const step = new Map([
      ["ArrowDown", 1],
      ["ArrowUp", -1],
      ["PageDown", 10],
      ["PageUp", -10],
      ["Home", -Infinity],
      ["End", Infinity],
    ]).get(event.key);
    if (step) body.rows[Math.min(Math.max(at + step, 0), body.rows.length - 1)].focus();
    else if (event.key === "Enter" || event.key === " ") body.rows[at].click();
    else return;
    event.preventDefault();
  });
  return make("div", {}, make("table", { id }, make("thead", {}, make("tr", {}, ...headings)), body), more);
}
