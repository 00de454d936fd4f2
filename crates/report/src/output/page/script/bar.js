// The bar under the timeline: the range, the threads, and what they add up to.

import { button, colourOf, fill, legend, make } from "prec/dom.js";
import { duration, number, seconds } from "prec/format.js";
import { spanOf } from "prec/state.js";
import { totals } from "prec/summary.js";

/** @import { Context } from "prec/selection.js" */

export class Bar {
  #inputs = ["from", "to"].map((id) => make("input", { id, inputmode: "decimal", "aria-label": `${id}, in seconds` }));
  #rest = make("div", { class: "rest" });
  element = make(
    "div",
    { class: "bar" },
    make("span", { class: "range" }, this.#inputs[0], "to", this.#inputs[1]),
    this.#rest,
  );
  /** The range that the inputs stand for, however it was typed. */
  #typed = "null";
  #isPressed = false;
  #context;

  /** @param {Context} context */
  constructor(context) {
    this.#context = context;
    addEventListener("pointerdown", () => (this.#isPressed = true), true);
    addEventListener("pointerup", () => (this.#isPressed = false), true);
    this.#inputs.forEach((input, at) => {
      input.placeholder = (Math.max(context.data.extent[at], 0) / 1e9).toFixed(3);
      input.addEventListener("change", () => this.#take());
    });
  }

  #take() {
    const [from, to] = this.#inputs.map((it) => it.value.trim());
    const range = spanOf(this.#context.data, from, to);
    const isValid = Boolean(range) || !(from || to);
    for (const input of this.#inputs) {
      input.setAttribute("aria-invalid", String(!isValid));
      input.title = isValid ? "" : "Give seconds, such as 1.5, with the first before the second.";
    }
    if (!isValid) return;
    // On a coarse timeline, the inputs are to show the steps that were taken.
    this.#typed = this.#context.data.step ? "" : String(range);
    const commit = () => setTimeout(() => this.#context.go({ range }));
    // The button that is being pressed must not be made again before its click.
    if (this.#isPressed) addEventListener("pointerup", commit, { once: true });
    else commit();
  }

  /** @param {Context} context */
  update(context) {
    const isNew =
      String(context.state.range) !== String(this.#context.state.range) ||
      this.#typed === "" ||
      this.#rest.childElementCount === 0;
    const { data, state, selection, go } = (this.#context = context);
    if (isNew && String(state.range) !== this.#typed) {
      this.#typed = String(state.range);
      this.#inputs.forEach((input, at) => {
        input.value = state.range ? seconds(state.range[at]) : "";
        input.removeAttribute("aria-invalid");
      });
    }
    const hasWaits = data.hasSwitches.some(Boolean) || data.views[0] !== "cpu";
    const marks = [
      "running",
      ...(hasWaits ? ["runnable", "blocked"] : []),
      ...(state.name === null || state.view === "path" ? [] : ["function"]),
    ];
    const isDefault = state.lanes === null && state.view !== "path";
    const addIdle = () =>
      button("all-threads", "Add the idle", () => go({ lanes: [...data.lanes.keys()] }), {
        title: "They only wait for work",
      });
    fill(
      this.#rest,
      make("span", {}, state.range ? `s (${duration(state.range[1] - state.range[0])})` : "s"),
      state.range &&
        String(state.range) !== String(state.zoom) &&
        button("zoom", "Zoom in", () => go({ zoom: state.range })),
      (state.range || state.zoom) && button("all-time", "All time", () => go({ range: null, zoom: null })),
      make("span", { id: "threads" }, `${number(selection.lanes.length)} of ${number(data.lanes.length)} threads`),
      selection.lanes.length < data.lanes.length &&
        (isDefault ? addIdle() : state.lanes && button("all-threads", "Reset", () => go({ lanes: null }))),
      make("span", { class: "totals" }, ...totals(selection)),
      legend(marks.map((it) => [colourOf(it === "function" ? "match" : it), it])),
    );
  }
}
