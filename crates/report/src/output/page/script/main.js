// Puts the page together, and draws it again whenever the fragment changes.

import { Bar } from "prec/bar.js";
import { load } from "prec/data.js";
import { functionDetails } from "prec/details.js";
import { button, empty, fill, make, showTip } from "prec/dom.js";
import { Flame } from "prec/flame.js";
import { changeTable, functionTable } from "prec/functions.js";
import { Selection } from "prec/selection.js";
import { fragmentOf, parse } from "prec/state.js";
import { summary, title } from "prec/summary.js";
import { Timeline } from "prec/timeline.js";
import { longestWaits, routeTable, waitDetails, waitTable } from "prec/waits.js";

/** @import { Data } from "prec/data.js" */
/** @import { Context } from "prec/selection.js" */
/** @import { Go, Tab } from "prec/state.js" */

const VIEW_NAMES = { wall: "Wall", cpu: "CPU", waits: "Waits", path: "Critical path" };
const VIEW_HINTS = {
  wall: "Running and waiting together",
  cpu: "The samples",
  waits: "Time off the CPU",
  path: "One thread's time, with each wait replaced by what its waker did",
};
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/**
 * @param {Context} context
 * @returns {[Tab, string][]}
 */
function tabsOf({ data, state }) {
  /** @type {[Tab, string | false][]} */
  const all = [
    ["flame", "Flame graph"],
    ["inverted", "Inverted"],
    ["functions", data.isComparison ? "Changes" : "Functions"],
    ["waits", !data.isComparison && state.view !== "cpu" && (state.view === "path" ? "Routes" : "Waits")],
    ["summary", data.notes.length > 0 ? `Summary (${data.notes.length})` : "Summary"],
  ];
  return all.flatMap(([tab, text]) => (text ? [[tab, text]] : []));
}

/** @param {Data} data */
function start(data) {
  const [views, tabs] = ["View", "Panel"].map((it) => make("nav", { "aria-label": it }));
  const [panel, details] = [make("div", { id: "panel" }), make("aside", { id: "details", "aria-label": "Details" })];
  const search = make("input", {
    id: "search",
    type: "search",
    placeholder: "Search (/)",
    "aria-label": "Search, by text or regular expression",
  });

  /** @type {Go} */
  const go = (change, replacesEntry = false) => {
    const fragment = fragmentOf(data, { ...context.state, ...change });
    // A preview in a sandbox may not have a history.
    try {
      if (fragment !== fragmentOf(data, context.state))
        history[replacesEntry ? "replaceState" : "pushState"](null, "", fragment);
    } finally {
      render(fragment);
    }
  };
  const contextOf = (/** @type {string} */ fragment) => {
    const state = parse(data, fragment);
    const made = { data, state, selection: Selection.of(data, state), go };
    if (!tabsOf(made).some((it) => it[0] === state.tab)) state.tab = "functions";
    return made;
  };
  /** @type {Context} */
  let context = contextOf(location.hash);
  const [timeline, bar, flame] = [new Timeline(context), new Bar(context), new Flame()];
  /** What had the focus before it went into the details. */
  let lastOutside = "";
  let panelKey = "";

  const showPanel = () => {
    const { state, selection } = context;
    const why = state.tab === "summary" ? null : selection.whyEmpty();
    const key = JSON.stringify([selection.key, state.tab, state.search, state.sort]);
    if (!why && (state.tab === "flame" || state.tab === "inverted")) {
      if (!flame.element.isConnected) fill(panel, flame.element);
      flame.update(context);
    } else {
      const tables = {
        functions: data.isComparison ? changeTable : functionTable,
        waits: state.view === "path" ? routeTable : waitTable,
      };
      const [top, rows] = key === panelKey ? [panel.scrollTop, panel.querySelectorAll("tbody tr").length] : [0, 0];
      fill(
        panel,
        why ? empty(why) : (state.tab === "functions" || state.tab === "waits" ? tables[state.tab] : summary)(context),
      );
      const more = panel.querySelector("button.more");
      while (more instanceof HTMLElement && !more.hidden && panel.querySelectorAll("tbody tr").length < rows)
        more.click();
      panel.scrollTop = top;
    }
    panelKey = key;
  };

  const close = () => go({ name: null, key: null, wait: null });
  const showDetails = () => {
    const { name, key, wait, view } = context.state;
    const hasRow = key !== null && (view === "wall" || view === "waits") && !data.isComparison && !data.keys[key].steps;
    const parts = [...(wait === null ? [] : waitDetails(context, wait)), ...(hasRow ? longestWaits(context, key) : [])];
    if (parts.length === 0 && name !== null) parts.push(...functionDetails(context, name));
    details.hidden = parts.length === 0;
    fill(details, !details.hidden && button("close", "×", close, { "aria-label": "Close the details" }), ...parts);
    details.scrollTop = 0;
  };

  const render = (/** @type {string} */ fragment) => {
    const focused = document.activeElement?.id;
    if (focused && !details.contains(document.activeElement)) lastOutside = focused;
    context = contextOf(fragment);
    const { state } = context;
    const theme = (document.documentElement.dataset.theme = state.theme ?? (prefersDark.matches ? "dark" : "light"));
    fill(
      views,
      ...data.views.map((view) =>
        button(`view-${view}`, VIEW_NAMES[view], () => go({ view, frame: [] }), {
          "aria-pressed": view === state.view,
          title: VIEW_HINTS[view],
        }),
      ),
      button("theme", "◐", () => go({ theme: theme === "dark" ? "light" : "dark" }, true), {
        "aria-label": "Light or dark",
        title: "Light or dark",
      }),
    );
    fill(
      tabs,
      ...tabsOf(context).map(([tab, text]) =>
        button(`tab-${tab}`, text, () => go({ tab, frame: [], sort: "" }), { "aria-pressed": tab === state.tab }),
      ),
    );
    if (search.value !== state.search) search.value = state.search;
    showTip([]);
    bar.update(context);
    showDetails();
    timeline.update(context);
    showPanel();
    if (focused && document.activeElement?.id !== focused)
      (
        document.getElementById(focused) ??
        details.querySelector("tbody tr") ??
        document.getElementById(lastOutside)
      )?.focus({ preventScroll: true });
  };

  const press = (/** @type {KeyboardEvent} */ event) => {
    const { state } = context;
    if (
      event.ctrlKey ||
      event.metaKey ||
      event.altKey ||
      (event.target instanceof HTMLInputElement && (event.key !== "Escape" || event.target !== search))
    )
      return;
    const tab = tabsOf(context)[Number(event.key) - 1];
    if (event.key === "/") search.focus();
    else if (event.key === "Escape")
      go(details.hidden || event.target === search ? { search: "", frame: [] } : { name: null, key: null, wait: null });
    else if (event.key === "v")
      go({ view: data.views[(data.views.indexOf(state.view) + 1) % data.views.length], frame: [] });
    else if (tab) go({ tab: tab[0], frame: [], sort: "" });
    else return;
    if (event.key === "Escape") search.blur();
    event.preventDefault();
  };

  fill(
    document.body,
    make("header", {}, ...title(data), views),
    timeline.element,
    bar.element,
    make("main", {}, make("div", { class: "left" }, make("div", { class: "tabs" }, tabs, search), panel), details),
  );
  search.addEventListener("input", () => go({ search: search.value }, context.state.search !== ""));
  addEventListener("keydown", press);
  addEventListener("hashchange", () => render(location.hash));
  prefersDark.addEventListener("change", () => render(fragmentOf(data, context.state)));
  render(location.hash);
}

try {
  start(await load(document.getElementById("data")?.textContent ?? ""));
} catch (error) {
  fill(
    document.body,
    empty(`This profile cannot be opened; the file may have been cut short or changed on its way. (${error})`),
  );
  throw error;
}
