// Draws the flame graph, with its root at the top, and takes its clicks and keys.

import { Boxes, pathOf } from "prec/boxes.js";
import { button, colourOf, fill, legend, make, prepare, showTip } from "prec/dom.js";
import { percent, phrase } from "prec/format.js";
import { matcher } from "prec/state.js";
import { Part } from "prec/sums.js";

/** @import { Box } from "prec/boxes.js" */
/** @import { Change, Judge } from "prec/noise.js" */
/** @import { Context } from "prec/selection.js" */

const ROW = 19;
/** The levels that are opened beyond the visible ones, so that there is something to scroll to. */
const SPARE_LEVELS = 8;
const WAITING_KERNEL = 235;
const HELP = "Flame graph. The arrow keys move, Enter zooms and shows the function, Backspace zooms out.";

/** @type {Record<string, [number, string] | undefined>} By category: the SVG's hue, and its meaning. */
const CATEGORIES = {
  native: [33, "native"],
  Go: [315, "Go"],
  Python: [170, "Python"],
  Java: [78, "Java"],
  JavaScript: [53, "JavaScript"],
  JIT: [115, "JIT"],
  kernel: [0, "kernel"],
  wait: [212, "mostly waiting"],
  missing: [285, "cut or unknown"],
};

/**
 * @param {number | undefined} hue Without one it is grey.
 * @param {number} paleness From 0 to 1.
 */
function tint(hue, paleness) {
  const isDark = document.documentElement.dataset.theme === "dark";
  const saturation = hue === undefined ? 0 : isDark ? 48 : 78;
  return `hsl(${hue ?? 0} ${saturation}% ${isDark ? 40 - 18 * paleness : 68 + 22 * paleness}%)`;
}

/** @param {Change} change */
function changeColour({ amount, before, mark }) {
  return mark
    ? tint(undefined, 0.85)
    : tint(amount > 0 ? 0 : 215, 0.8 - Math.min((2 * Math.abs(amount)) / Math.max(before, 1), 1));
}

export class Flame {
  #canvas = make("canvas", { id: "flame-canvas" });
  #spacer = make("div", {}, this.#canvas);
  #scroller = make("div", { id: "flame", tabindex: 0, role: "application", "aria-label": HELP }, this.#spacer);
  #footer = make("footer");
  element = make("div", { class: "flame" }, this.#scroller, this.#footer);
  /** @type {{ context: Context, key: string, boxes: Boxes, judge: Judge | null, matches: Uint8Array | null } | null} */
  #shown = null;
  /** @type {Box | null} Where the keyboard is. */
  #cursor = null;

  constructor() {
    this.#scroller.addEventListener("scroll", () => this.#draw());
    this.#scroller.addEventListener("keydown", (event) => this.#press(event));
    this.#scroller.addEventListener("blur", () => showTip([]));
    this.#canvas.addEventListener("click", (event) => this.#choose(this.#boxAt(event)));
    this.#canvas.addEventListener("pointermove", (event) =>
      showTip(this.#describe(this.#boxAt(event)), event.clientX, event.clientY),
    );
    this.#canvas.addEventListener("pointerleave", () => showTip([]));
    new ResizeObserver(() => this.#draw()).observe(this.#scroller);
  }

  /**
   * Call it once the element is in the page.
   * @param {Context} context
   */
  update(context) {
    const { data, state, selection, go } = context;
    const key = JSON.stringify([selection.key, state.tab, state.frame]);
    const old = this.#shown?.key === key ? this.#shown : null;
    const boxes = old?.boxes ?? new Boxes(selection, state.tab === "inverted", state.frame, Math.max(innerWidth, 600));
    const isMatch = matcher(state.search);
    const matches = state.search ? Uint8Array.from(data.names, (it) => Number(isMatch(it[0]))) : null;
    this.#shown = { context, key, boxes, judge: old ? old.judge : selection.judge(boxes.sums), matches };
    if (!old) this.#cursor = this.#cursor && boxes.zoomed;

    const present = new Set(data.names.map((it) => it[3]));
    if (state.view === "cpu") present.delete("wait");
    /** @type {[string, string][]} */
    const entries = data.isComparison
      ? [
          [tint(0, 0), "grew"],
          [tint(215, 0), "shrank"],
          [tint(undefined, 0.85), "no change beyond noise"],
        ]
      : Object.entries(CATEGORIES).flatMap(([name, it]) =>
          it && present.has(name) ? [[tint(it[0], 0.15), it[1]]] : [],
        );
    if (!data.isComparison && state.view !== "cpu" && present.has("kernel") && state.tab === "flame")
      entries.push([tint(WAITING_KERNEL, 0.15), "waiting in the kernel"]);
    if (selection.total[Part.INFERRED] > 0) entries.push([colourOf("inferred"), "top edge: inferred"]);
    boxes.openTo(2);
    const drawn = boxes.zoomed.depth > 0 ? Infinity : (boxes.levels[1] ?? []).reduce((sum, it) => sum + it.sum[0], 0);
    const thin = selection.total[0] - drawn;
    const isLost = boxes.zoomed.depth < state.frame.length;
    fill(
      this.#footer,
      legend(entries),
      make("span", { class: "faint" }, data.isComparison ? "Width: before + after" : "Paler: inlined"),
      thin > selection.total[0] / 50 &&
        make("span", { class: "faint" }, `Blank: ${percent(thin, selection.total[0])} in frames too thin to draw`),
      make(
        "span",
        { id: "matched" },
        isLost && "The frame that was zoomed in on is not in this selection. ",
        matches && this.#matched(matches),
      ),
      state.frame.length > 0 && button("unzoom", "Zoom out", () => go({ frame: [] })),
    );
    this.#draw();
    if (!old) this.#reveal(boxes.zoomed.depth, 4);
  }

  /**
   * The root's is that of the total.
   * @param {Box} box
   * @param {Judge} judge
   */
  #changeOf(box, judge) {
    const selection = box.depth === 0 && !judge.byShare ? this.#shown?.context.selection : null;
    return selection?.judge(selection.keys())?.totalChange() ?? judge.change(box.sum);
  }

  /** @param {Uint8Array} matches */
  #matched(matches) {
    if (!this.#shown) return "";
    const { data, selection } = this.#shown.context;
    const { all } = selection.nodes("leaf");
    let sum = 0;
    for (let node = 1; node < data.label.length; node = matches[data.label[node] >> 1] ? data.after[node] : node + 1) {
      if (matches[data.label[node] >> 1]) sum += all[node * selection.size];
    }
    return sum > 0
      ? `Matched: ${phrase(selection.unit, sum)}, ${percent(sum, selection.total[0])}`
      : "No frame matches the search.";
  }

  /**
   * Its left edge and its width, in pixels.
   * @param {Box} box
   * @param {Box} zoomed
   */
  #place(box, zoomed) {
    const scale = this.#scroller.clientWidth / zoomed.sum[0];
    return box.depth <= zoomed.depth
      ? [0, this.#scroller.clientWidth]
      : [(box.start - zoomed.start) * scale, box.sum[0] * scale];
  }

  /**
   * @param {number} depth
   * @param {number} below The levels to show after it too.
   */
  #reveal(depth, below) {
    const scroller = this.#scroller;
    this.#shown?.boxes.openTo(depth + below + SPARE_LEVELS);
    this.#spacer.style.height = `${(this.#shown?.boxes.levels.length ?? 0) * ROW}px`;
    scroller.scrollTop = Math.min(
      Math.max(scroller.scrollTop, (depth + 1 + below) * ROW - scroller.clientHeight),
      depth * ROW,
    );
  }

  #draw() {
    const { clientWidth, clientHeight, scrollTop } = this.#scroller;
    if (!this.#shown || clientHeight === 0) return;
    const {
      boxes,
      context: { data, state },
      judge,
      matches,
    } = this.#shown;
    const last = Math.ceil((scrollTop + clientHeight) / ROW);
    boxes.openTo(last + SPARE_LEVELS);
    this.#spacer.style.height = `${boxes.levels.length * ROW}px`;
    const context = prepare(this.#canvas, clientWidth, Math.min(clientHeight, boxes.levels.length * ROW));
    const [text, match, inferred] = ["text", "match", "inferred"].map(colourOf);
    for (const box of boxes.levels.slice(Math.floor(scrollTop / ROW), last).flat()) {
      const [[x, full], y] = [this.#place(box, boxes.zoomed), box.depth * ROW - scrollTop];
      const [name, forms, , category] = data.names[box.label >> 1] ?? ["all", [], "", "group"];
      const [weight, waiting, width] = [box.sum[0], box.sum[Part.WAITING], full > 3 ? full - 1 : full];
      const isCode = category !== "marker" && data.isFrame[box.label >> 1];
      const paleness = (((box.label >> 1) * 7) % 5) / 20 + (box.label > 0 && box.label & 1 ? 0.55 : 0);
      const hues = [CATEGORIES[category]?.[0], category === "kernel" ? WAITING_KERNEL : CATEGORIES.wait?.[0]];
      const [own, other] = hues.map((it) => tint(it, category === "group" || category === "marker" ? 0.7 : paleness));
      const mostlyWaits = isCode && 2 * waiting > weight;
      context.globalAlpha = box.depth < boxes.zoomed.depth || (matches && !matches[box.label >> 1]) ? 0.45 : 1;
      context.fillStyle = judge ? changeColour(this.#changeOf(box, judge)) : mostlyWaits ? other : own;
      context.fillRect(x, y, width, ROW - 1);
      if (isCode && !judge) {
        context.fillStyle = mostlyWaits ? own : other;
        context.fillRect(x, y + ROW - 4, (width * Math.min(waiting, weight - waiting)) / weight, 3);
      }
      context.fillStyle = inferred;
      context.fillRect(x, y, (width * box.sum[Part.INFERRED]) / weight, 2);
      context.globalAlpha = 1;
      const isMarked = matches?.[box.label >> 1] || (box.label >= 0 && box.label >> 1 === state.name);
      if (isMarked || box === this.#cursor) {
        [context.strokeStyle, context.lineWidth] = [box === this.#cursor ? text : match, 2];
        context.strokeRect(x + 1, y + 1, Math.max(width - 2, 0.1), ROW - 3);
      }
      context.fillStyle = text;
      if (width > 22) context.fillText(shorten(context, [name, ...forms], width - 8), x + 4, y + ROW / 2);
    }
  }

  /** @param {MouseEvent} event */
  #boxAt({ offsetX, offsetY }) {
    const boxes = this.#shown?.boxes;
    const holds = (/** @type {Box} */ box) => {
      const [x, width] = boxes ? this.#place(box, boxes.zoomed) : [0, 0];
      return x <= offsetX && offsetX < x + width;
    };
    return boxes?.levels[Math.floor((offsetY + this.#scroller.scrollTop) / ROW)]?.find(holds) ?? null;
  }

  /** @param {Box | null} box */
  #describe(box) {
    if (!box || !this.#shown) return [];
    const {
      context: { data, selection },
      judge,
    } = this.#shown;
    const [name, , binary] = data.names[box.label >> 1] ?? ["all", [], ""];
    const [weight, whole] = [box.sum[0], selection.total[0]];
    /** @type {[number, string][]} */
    const parts = [
      [Part.WAITING, "waiting"],
      [Part.INFERRED, "from inferred stacks"],
      [Part.ESTIMATED, "estimated"],
    ];
    return [
      name.slice(0, 400),
      binary && (box.label & 1 ? `inlined, in ${binary}` : binary),
      judge
        ? judge.sentence(this.#changeOf(box, judge))
        : `${phrase(selection.unit, weight)}, ${percent(weight, whole)}`,
      parts
        .flatMap(([part, what]) => (box.sum[part] > 0 ? [`${percent(box.sum[part], weight)} ${what}`] : []))
        .join(", "),
    ].filter(Boolean);
  }

  /** @param {Box | null} box */
  #choose(box) {
    const context = this.#shown?.context;
    if (!box || !context) return;
    context.go({
      frame: pathOf(box),
      name: context.data.isFrame[box.label >> 1] ? box.label >> 1 : null,
      key: null,
      wait: null,
    });
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (!this.#shown || event.ctrlKey || event.metaKey || event.altKey) return;
    const { boxes, context } = this.#shown;
    const box = this.#cursor ?? boxes.zoomed;
    boxes.openTo(box.depth + 2);
    const level = boxes.levels[box.depth];
    const widest = box.children?.reduce((a, b) => (b.sum[0] > a.sum[0] ? b : a), box.children[0]);
    /** @type {Record<string, Box | null | undefined>} */
    const targets = {
      ArrowUp: box.parent,
      ArrowDown: widest,
      ArrowLeft: level[level.indexOf(box) - 1],
      ArrowRight: level[level.indexOf(box) + 1],
    };
    if (event.key === "Enter") {
      this.#choose(box);
    } else if (event.key === "Backspace") {
      context.go({ frame: context.state.frame.slice(0, -1) });
    } else if (Object.hasOwn(targets, event.key)) {
      this.#cursor = targets[event.key] ?? box;
      this.#reveal(this.#cursor.depth, 1);
      this.#draw();
      const { left, top } = this.#scroller.getBoundingClientRect();
      showTip(
        this.#describe(this.#cursor),
        left + this.#place(this.#cursor, boxes.zoomed)[0],
        top + (this.#cursor.depth + 0.3) * ROW - this.#scroller.scrollTop,
      );
    } else {
      return;
    }
    event.preventDefault();
  }
}

/**
 * The longest form of a name that fits, or else the start of the shortest.
 * @param {CanvasRenderingContext2D} context
 * @param {string[]} forms
 * @param {number} room
 */
function shorten(context, forms, room) {
  const fits = (/** @type {string} */ it) => it.length * 3 < room && context.measureText(it).width <= room;
  let text = forms.find(fits);
  for (let length = Math.floor(room / 6); text === undefined; length = Math.floor(length * 0.85)) {
    text = [`${forms[forms.length - 1].slice(0, length)}…`].find((it) => length === 0 || fits(it));
  }
  return text;
}
