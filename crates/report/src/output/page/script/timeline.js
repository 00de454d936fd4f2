// The timeline: an axis, the sum of the chosen threads, and a lane for each thread.

import { nodesUnder } from "prec/around.js";
import { laneName } from "prec/data.js";
import { colourOf, fill, make, prepare, showTip } from "prec/dom.js";
import { duration, moment, seconds } from "prec/format.js";
import { Doing, addLane, drawColumns, roundStep, waitAt } from "prec/lanes.js";
import { matcher, spanOf } from "prec/state.js";
import { describeWaker } from "prec/waits.js";

/** @import { Span } from "prec/data.js" */
/** @import { Context } from "prec/selection.js" */

const GUTTER = 220;
const AXIS = 18;
const TOP = AXIS + 36;
const LANE = 18;
/** A shorter drag is a click. */
const MIN_DRAG = 4;
const HELP =
  "Threads. Up and Down move, Enter chooses one, Space adds one. Left and Right move the range, with Shift its end. + and - zoom.";

export class Timeline {
  #canvas = make("canvas", { id: "tracks" });
  #labels = make("div", { class: "labels" });
  #shades = [make("div", { class: "shade" }), make("div", { class: "shade" })];
  #inner = make(
    "div",
    { class: "inner" },
    this.#labels,
    make("div", { class: "tracks" }, this.#canvas, ...this.#shades),
  );
  #spacer = make("div", {}, this.#inner);
  #filter = make("input", {
    id: "find-threads",
    type: "search",
    placeholder: "Find threads",
    "aria-label": "Find threads; Enter chooses them",
  });
  #scroller = make(
    "div",
    { id: "timeline", tabindex: 0, role: "listbox", "aria-multiselectable": true, "aria-label": HELP },
    this.#spacer,
  );
  element = make("section", { class: "timeline" }, this.#scroller, make("div", { class: "corner" }, this.#filter));
  /** @type {number[]} The lanes that match the filter. */
  #listed = [];
  /** An index into those. */
  #cursor = 0;
  /** @type {number | null} */
  #dragStart = null;
  /** @type {{ key: string, pixels: Float64Array }[]} Of the chosen threads, and of the chosen function. */
  #overview = [];
  #context;

  /** @param {Context} context */
  constructor(context) {
    this.#context = context;
    this.#list();
    this.#scroller.addEventListener("scroll", () => this.#draw());
    this.#scroller.addEventListener("keydown", (event) => this.#press(event));
    this.#filter.addEventListener("input", () => {
      this.#list();
      this.#draw();
    });
    this.#filter.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.#context.go({ lanes: this.#filter.value ? this.#listed : null });
    });
    this.#canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.#dragStart = event.offsetX;
      this.#canvas.setPointerCapture(event.pointerId);
    });
    this.#canvas.addEventListener("pointermove", (event) => this.#point(event));
    this.#canvas.addEventListener("pointerup", (event) => this.#release(event));
    this.#canvas.addEventListener("pointerleave", () => showTip([]));
    new ResizeObserver(() => this.#draw()).observe(this.#scroller);
  }

  /** @param {Context} context */
  update(context) {
    const [only] = context.selection.lanes;
    const isNew = context.selection.lanes.length === 1 && this.#context.selection.lanes.join() !== String(only);
    this.#context = context;
    if (isNew && this.#listed.includes(only)) this.#moveTo(this.#listed.indexOf(only));
    this.#draw();
  }

  get #span() {
    return this.#context.state.zoom ?? this.#context.data.extent;
  }

  get #width() {
    return Math.max(this.#scroller.clientWidth - GUTTER, 1);
  }

  /** @param {number} x */
  #timeAt(x) {
    const [from, to] = this.#span;
    return from + (Math.min(Math.max(x, 0), this.#width) / this.#width) * (to - from);
  }

  /** @param {number} time */
  #xOf(time) {
    const [from, to] = this.#span;
    return Math.min(Math.max((time - from) / (to - from), 0), 1) * this.#width;
  }

  /**
   * @param {number} y
   * @returns {number | undefined}
   */
  #laneAt(y) {
    return y < TOP ? undefined : this.#listed[Math.floor((y - TOP) / LANE) + this.#first];
  }

  get #first() {
    return Math.ceil(this.#scroller.scrollTop / LANE);
  }

  #list() {
    const { lanes } = this.#context.data;
    const matches = matcher(this.#filter.value);
    this.#listed = [...lanes.keys()].filter(
      (it) =>
        [laneName(lanes[it]), ...lanes[it].otherNames].some(matches) ||
        matches(`${lanes[it].process}-${lanes[it].pid}`),
    );
    this.#cursor = 0;
    this.#spacer.style.height = `${TOP + (Math.max(this.#listed.length, 1) + 0.25) * LANE}px`;
  }

  /** @param {number} index */
  #moveTo(index) {
    this.#cursor = Math.min(Math.max(index, 0), this.#listed.length - 1);
    const visible = Math.floor((this.#scroller.clientHeight - TOP) / LANE);
    const first = Math.min(Math.max(this.#first, this.#cursor - visible + 1), this.#cursor);
    this.#scroller.scrollTop = first * LANE;
  }

  #draw() {
    const { data, selection, state } = this.#context;
    const [width, height] = [this.#width, this.#scroller.clientHeight];
    if (height === 0) return;
    this.#inner.style.height = `${height}px`;
    const context = prepare(this.#canvas, width, height);
    const colours = ["running", "runnable", "blocked"].map(colourOf);
    this.#drawAxis(context, height);
    this.#drawOverview(context, colours);
    const shown = this.#listed.slice(this.#first, this.#first + Math.ceil((height - TOP) / LANE));
    const chosen = new Set(selection.lanes);
    shown.forEach((lane, at) => {
      const pixels = addLane(data, lane, this.#span, new Float64Array(width * Doing.COUNT));
      context.globalAlpha = chosen.has(lane) ? 1 : 0.35;
      drawColumns(context, pixels, colours, { bottom: TOP + (at + 1) * LANE - 2, height: LANE - 4, most: 1 });
    });
    context.globalAlpha = 1;
    if (state.wait !== null) this.#drawWait(context, state.wait, shown);
    const none = make(
      "div",
      { class: "lane" },
      data.lanes.length > 0 ? "No thread has that name." : "There are no threads.",
    );
    fill(
      this.#labels,
      ...shown.map((lane, at) => this.#label(lane, this.#first + at, chosen.has(lane))),
      shown.length === 0 && none,
    );
    this.#scroller.setAttribute("aria-activedescendant", `lane-${this.#listed[this.#cursor]}`);
    this.#shade(state.range ? state.range.map((it) => this.#xOf(it)) : [0, width]);
  }

  /** @param {number[]} edges */
  #shade(edges) {
    this.#shades[0].style.cssText = `left: 0; width: ${Math.min(...edges)}px`;
    this.#shades[1].style.cssText = `left: ${Math.max(...edges)}px; right: 0`;
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {number} height
   */
  #drawAxis(context, height) {
    const [from, to] = this.#span;
    const step = roundStep(((to - from) * 110) / this.#width);
    const [line, text] = ["line", "faint"].map(colourOf);
    for (const [start, end] of this.#context.data.sides
      .flatMap((it) => it.pauses)
      .map((it) => it.map((time) => this.#xOf(time)))) {
      context.fillStyle = colourOf("raised");
      context.fillRect(start, AXIS, end - start, height);
      context.fillStyle = text;
      if (end - start > 50) context.fillText("paused", (start + end) / 2 - 20, (AXIS + TOP) / 2);
    }
    for (let time = Math.ceil(from / step) * step; time < to; time += step) {
      context.fillStyle = line;
      context.fillRect(Math.floor(this.#xOf(time)), 0, 1, height);
      context.fillStyle = text;
      context.fillText(`${seconds(time + 0)} s`, this.#xOf(time) + 4, AXIS / 2 + 1);
    }
  }

  /**
   * The chosen threads that run or could, or else the chosen function's part of them.
   * @param {CanvasRenderingContext2D} context
   * @param {string[]} colours
   */
  #drawOverview(context, colours) {
    const { data, selection, state } = this.#context;
    const name = state.view === "path" ? null : state.name;
    const sum = (/** @type {0 | 1} */ slot, /** @type {number | null} */ chosen) => {
      const key = JSON.stringify([this.#span, this.#width, selection.lanes, chosen]);
      if (this.#overview[slot]?.key !== key) {
        const [pixels, nodes] = [
          new Float64Array(this.#width * Doing.COUNT),
          chosen === null ? undefined : nodesUnder(data, chosen),
        ];
        for (const lane of selection.lanes)
          if (data.lanes[lane].tid !== 0) addLane(data, lane, this.#span, pixels, nodes);
        this.#overview[slot] = { key, pixels };
      }
      return this.#overview[slot].pixels;
    };
    const [all, own] = [sum(0, null), name === null ? null : sum(1, name)];
    const peak = (/** @type {Float64Array} */ pixels, /** @type {number} */ parts) => {
      let most = 1;
      for (let at = 0; at < pixels.length; at += Doing.COUNT)
        most = Math.max(
          most,
          pixels.subarray(at, at + parts).reduce((a, b) => a + b),
        );
      return most;
    };
    // A long queue would flatten what runs.
    const parts = state.view === "cpu" ? 1 : Doing.COUNT;
    const place = {
      bottom: TOP - 4,
      height: TOP - AXIS - 6,
      most: Math.max(Math.min(peak(all, 2), 2 * peak(all, 1)), own ? peak(own, parts) : 0),
    };
    drawColumns(context, all, colours.slice(0, 2), place);
    if (own) drawColumns(context, own, Array(parts).fill(colourOf("match")), place);
  }

  /**
   * Outlines a wait, and marks the moment of its end down to its waker.
   * @param {CanvasRenderingContext2D} context
   * @param {number} event
   * @param {number[]} shown
   */
  #drawWait(context, event, shown) {
    const { data } = this.#context;
    const [start, end] = [data.eventStart[event], data.eventStart[event] + data.eventLength[event]];
    const [at, waker] = [data.rowTrack[data.eventRow[event]], data.wakers[data.eventWaker[event]]?.lane].map((it) =>
      shown.indexOf(it ?? -1),
    );
    const woken = this.#xOf(end + data.eventWokenAfter[event]);
    context.strokeStyle = context.fillStyle = colourOf("text");
    context.lineWidth = 2;
    if (at >= 0) context.strokeRect(this.#xOf(start), TOP + at * LANE + 1, this.#xOf(end) - this.#xOf(start), LANE - 2);
    if (waker < 0) return;
    const [y, target] = [waker, at < 0 ? waker : at].map((it) => TOP + (it + 0.5) * LANE);
    context.fillRect(woken - 1, y, 2, target - y);
    context.beginPath();
    context.arc(woken, y, 4, 0, 2 * Math.PI);
    context.fill();
  }

  /**
   * @param {number} lane
   * @param {number} index
   * @param {boolean} isChosen
   */
  #label(lane, index, isChosen) {
    const { data } = this.#context;
    const it = data.lanes[lane];
    const tags = [data.isComparison && ["before", "after"][it.side], it.isMain && "main", it.isIdle && "idle"]
      .filter(Boolean)
      .join(", ");
    const title = `Thread ${it.tid} of ${it.process} (pid ${it.pid})${it.otherNames.length > 0 ? `, also named ${it.otherNames.join(", ")}` : ""}${it.isIdle ? ". It only waits for work" : ""}`;
    const box = make("span", { class: "tick" }, isChosen ? "✓" : "");
    const attributes = {
      id: `lane-${lane}`,
      class: index === this.#cursor ? "lane cursor" : "lane",
      role: "option",
      "aria-selected": isChosen,
      title,
    };
    const label = make(
      "div",
      attributes,
      box,
      make("span", { class: "name" }, it.name),
      make("small", {}, `${tags} ${it.tid}`),
    );
    label.addEventListener("click", (event) => {
      const ends = [this.#cursor, index].sort((a, b) => a - b);
      this.#cursor = index;
      if (event.shiftKey) this.#context.go({ lanes: this.#listed.slice(ends[0], ends[1] + 1) });
      else this.#choose(lane, event.target === box || event.ctrlKey || event.metaKey);
    });
    return label;
  }

  /**
   * @param {number | undefined} lane
   * @param {boolean} keepsOthers
   */
  #choose(lane, keepsOthers) {
    const { selection, state, go } = this.#context;
    if (lane === undefined) return;
    const others = selection.lanes.filter((it) => it !== lane);
    if (keepsOthers) go({ lanes: others.length < selection.lanes.length ? others : [...others, lane] });
    else go({ lanes: state.lanes?.join() === String(lane) ? null : [lane] });
  }

  /**
   * It has no more digits than a pixel is worth.
   * @param {number[]} times
   */
  #rangeOf(times) {
    const step = Math.max(roundStep((this.#span[1] - this.#span[0]) / this.#width / 4), 1000);
    const [from, to] = [Math.floor(Math.max(Math.min(...times), 0) / step), Math.ceil(Math.max(...times) / step)];
    return spanOf(this.#context.data, seconds(from * step), seconds(to * step));
  }

  /** @param {PointerEvent} event */
  #waitUnder({ offsetX, offsetY }) {
    const lane = this.#laneAt(offsetY);
    return lane === undefined
      ? null
      : waitAt(this.#context.data, lane, [this.#timeAt(offsetX - 1), this.#timeAt(offsetX + 1)]);
  }

  /** @param {PointerEvent} event */
  #point(event) {
    const { data } = this.#context;
    const [time, lane, wait] = [
      this.#timeAt(event.offsetX),
      data.lanes[this.#laneAt(event.offsetY) ?? -1],
      this.#waitUnder(event),
    ];
    const lines = [moment(data.sides[lane?.side ?? data.sides.length - 1], time)];
    if (this.#dragStart !== null) {
      this.#shade([this.#dragStart, Math.min(Math.max(event.offsetX, 0), this.#width)]);
      lines.unshift(duration(Math.abs(time - this.#timeAt(this.#dragStart))));
    } else if (wait !== null) {
      const { state, name } = data.keys[data.rowKey[data.eventRow[wait]]];
      lines.unshift(
        `${laneName(lane)}: ${duration(data.eventLength[wait])}, ${state}`,
        `in ${name}`,
        describeWaker(data, wait),
      );
    } else {
      lines.unshift(lane ? laneName(lane) : "The chosen threads together");
    }
    showTip(lines.filter(Boolean), event.clientX, event.clientY);
  }

  /** @param {PointerEvent} event */
  #release(event) {
    const [start, { go }] = [this.#dragStart, this.#context];
    this.#dragStart = null;
    if (start === null) return;
    const wait = this.#waitUnder(event);
    if (Math.abs(event.offsetX - start) >= MIN_DRAG)
      go({ range: this.#rangeOf([this.#timeAt(start), this.#timeAt(event.offsetX)]) });
    else go(wait === null ? { range: null } : { wait, name: null });
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const { state, data, go } = this.#context;
    const [first, last] = this.#span;
    const tenth = (last - first) / 10;
    const shift = (/** @type {number} */ sign) => {
      const [from, to] = state.range ?? [first - sign * tenth, first + tenth - sign * tenth];
      const by = event.shiftKey ? (sign * tenth) / 2 : Math.min(Math.max(sign * (to - from), first - from), last - to);
      const ends = event.shiftKey ? [Math.max(from, 0), Math.max(to + by, from + tenth / 10)] : [from + by, to + by];
      go({ range: this.#rangeOf(state.range ? ends : [first, first + tenth]) }, state.range !== null);
    };
    const zoom = (/** @type {number} */ factor) => {
      const [from, to] = state.range ?? this.#span;
      const half = Math.max(((last - first) * factor) / 2, 5000);
      /** @type {Span} */
      const span = [Math.max((from + to) / 2 - half, data.extent[0]), Math.min((from + to) / 2 + half, data.extent[1])];
      go({ zoom: 2 * half < data.extent[1] - data.extent[0] ? span : null });
    };
    const move = (/** @type {number} */ lanes) => {
      this.#moveTo(this.#cursor + lanes);
      this.#draw();
    };
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowUp: () => move(-1),
      ArrowDown: () => move(1),
      PageUp: () => move(-8),
      PageDown: () => move(8),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      Enter: () => this.#choose(this.#listed[this.#cursor], false),
      " ": () => this.#choose(this.#listed[this.#cursor], true),
      ArrowLeft: () => shift(-1),
      ArrowRight: () => shift(1),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      Escape: () => go({ range: null, zoom: null, lanes: null }),
    };
    const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : actions[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }
}
