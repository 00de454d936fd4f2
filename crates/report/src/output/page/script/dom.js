// Makes elements. Strings only ever become text nodes and plain attributes.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean | null | undefined>} attributes
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.filter((it) => it !== null && it !== undefined && it !== false));
}

/**
 * Its `id` lets it keep the focus when it is made again.
 * @param {string} id
 * @param {string} text
 * @param {() => void} action
 * @param {Record<string, string | number | boolean>} attributes
 */
export function button(id, text, action, attributes = {}) {
  const element = make("button", { id, type: "button", ...attributes }, text);
  element.addEventListener("click", action);
  return element;
}

/** @param {string} text Why there is nothing to show. */
export const empty = (text) => make("p", { class: "empty" }, text);

/** @param {[string, string][]} entries Each a colour and its meaning. */
export function legend(entries) {
  const item = (/** @type {[string, string]} */ [colour, text]) => {
    const swatch = make("i");
    swatch.style.background = colour;
    return make("span", {}, swatch, text);
  };
  return make("div", { class: "legend" }, ...entries.map(item));
}

/** @param {string} name A colour of the style sheet's. */
export const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/**
 * Sizes a canvas in CSS pixels, which clears it.
 * @param {HTMLCanvasElement} canvas
 * @param {number} width
 * @param {number} height
 */
export function prepare(canvas, width, height) {
  [canvas.width, canvas.height] = [Math.round(width * devicePixelRatio), Math.round(height * devicePixelRatio)];
  [canvas.style.width, canvas.style.height] = [`${width}px`, `${height}px`];
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

const tip = make("div", { id: "tip", role: "status", hidden: "" });

/**
 * Shows `lines` near a point of the window, the first in bold, or hides the tip if there are none.
 * @param {string[]} lines
 */
export function showTip(lines, x = 0, y = 0) {
  if (!tip.isConnected) document.body.append(tip);
  tip.hidden = lines.length === 0;
  fill(tip, ...lines.map((line, at) => make(at === 0 ? "b" : "div", {}, line)));
  [tip.style.left, tip.style.top] = ["0", "0"];
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - width - 8))}px`;
  tip.style.top = `${y + 18 + height > innerHeight ? Math.max(0, y - height - 10) : y + 18}px`;
}
