// Draws the flame graph from the data in the file. Names only ever become text nodes.
"use strict";
const svg = document.documentElement;
const frames = document.getElementById("frames");
const header = document.getElementById("header");
const { layout, unit, labels, shades, nodes: rows } = JSON.parse(document.getElementById("data").textContent);

// Parents come before their children, so a node's descendants are the deeper nodes right after it.
const path = [];
const nodes = rows.map(([depth, label, total, waiting = 0, inferred = 0, estimated = 0], index) => {
  const parent = path[depth - 1];
  const start = parent ? parent.start + parent.inChildren : 0;
  if (parent) parent.inChildren += total;
  return (path[depth] = { index, depth, label, total, waiting, inferred, estimated, parent, start, inChildren: 0 });
});
let zoomed = nodes[0];
let matches = [];

function add(parent, tag, attributes, text) {
  const element = document.createElementNS(parent.localName === "foreignObject" || parent.localName === "div"
    ? "http://www.w3.org/1999/xhtml" : svg.namespaceURI, tag);
  for (const name in attributes) element.setAttribute(name, attributes[name]);
  if (text) element.textContent = text;
  return parent.appendChild(element);
}

function amount(weight) {
  if (unit !== "ns") return `${weight.toLocaleString("en")} ${unit}${weight === 1 ? "" : "s"}`;
  if (weight >= 1e9) return `${(weight / 1e9).toFixed(2)} s`;
  return weight >= 1e6 ? `${(weight / 1e6).toFixed(1)} ms` : `${(weight / 1e3).toFixed(1)} us`;
}

const percent = (part, whole) => `${(100 * part / (whole || 1)).toFixed(1)}%`;

function describe(node) {
  const [[name], binary, inlined] = labels[node.label];
  const change = shades[node.index]?.[1];
  const facts = change ? [change] : [amount(node.total), percent(node.total, nodes[0].total)];
  if (!change && node.total > node.inChildren) facts.push(`self ${amount(node.total - node.inChildren)}`);
  if (node.waiting) facts.push(`${percent(node.waiting, node.total)} waiting`);
  if (node.inferred) facts.push(`${percent(node.inferred, node.total)} from inferred stacks`);
  if (node.estimated) facts.push(`${percent(node.estimated, node.total)} estimated`);
  if (binary) facts.push(inlined ? `inlined in ${binary}` : binary);
  return `${name} (${facts.join(", ")})`;
}

// A label has ever shorter forms of its name, the full one first.
function shorten(forms, room) {
  return forms.find((form) => form.length <= room) ?? [...forms.at(-1)].slice(0, room - 1).join("") + "…";
}

function draw() {
  const width = Math.max(window.innerWidth - 16, 800);
  const full = width - 2 * layout.margin;
  const scale = full / (zoomed.total || 1);
  const shown = [];
  for (let node = zoomed; node; node = node.parent) shown.push(node);
  for (let i = zoomed.index + 1; i < nodes.length && nodes[i].depth > zoomed.depth; i++) {
    if (nodes[i].total * scale >= layout.minWidth) shown.push(nodes[i]);
  }
  if (shown.length > layout.maxDrawn) {
    shown.sort((a, b) => b.total - a.total || a.depth - b.depth);
    shown.length = layout.maxDrawn;
  }
  const deepest = shown.reduce((depth, node) => Math.max(depth, node.depth), 0);
  const height = layout.header + (deepest + 1) * layout.row + layout.margin;
  svg.removeAttribute("viewBox");
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  controls.setAttribute("x", width - 400);
  matched.setAttribute("x", width - layout.margin);

  frames.replaceChildren();
  for (const node of shown) {
    const [forms, , , running, waiting] = labels[node.label];
    const outside = node.depth < zoomed.depth;
    const x = layout.margin + (outside ? 0 : (node.start - zoomed.start) * scale);
    const y = layout.header + node.depth * layout.row;
    const size = outside ? full : node.total * scale;
    const box = add(frames, "g", { class: (outside ? "outside " : "") + (matches[node.label] ? "match" : "") });
    box.node = node;
    add(box, "title", {}, describe(node));
    const mostlyWaits = 2 * node.waiting > node.total;
    const shade = shades[node.index]?.[0];
    const lesser = shade ? 0 : Math.min(node.waiting, node.total - node.waiting);
    add(box, "rect", { x, y, width: size, height: 16, fill: shade ?? (mostlyWaits ? waiting : running) });
    if (lesser) {
      const fill = mostlyWaits ? layout.onCpu : layout.offCpu;
      add(box, "rect", { x, y: y + 13, width: size * lesser / node.total, height: 3, fill });
    }
    if (node.inferred) {
      add(box, "rect", { x, y, width: size * node.inferred / node.total, height: 2, fill: "url(#inferred)" });
    }
    const room = Math.floor((size - 5) / layout.character);
    if (room >= 3) add(box, "text", { x: x + 3, y: y + 12 }, shorten(forms, room));
  }
}

function zoom(node) {
  zoomed = node;
  draw();
  if (node === nodes[0]) window.scrollTo(0, 0);
}

function search() {
  const text = input.value;
  let pattern = null;
  try {
    pattern = new RegExp(text, text === text.toLowerCase() ? "i" : "");
  } catch {
    // Names such as `operator[]` and `libstdc++` are searched for as they are.
  }
  matches = labels.map(([[name]]) => text !== "" && (name.includes(text) || pattern?.test(name)));
  // A match inside another one is not counted again.
  let sum = 0;
  let inside = Infinity;
  for (const node of nodes) {
    if (node.depth > inside) continue;
    inside = matches[node.label] ? node.depth : Infinity;
    if (matches[node.label]) sum += node.total;
  }
  matched.textContent = text && `Matched: ${amount(sum)}, ${percent(sum, nodes[0].total)}`;
  for (const box of frames.children) box.classList.toggle("match", Boolean(matches[box.node.label]));
}

function reset() {
  input.value = "";
  search();
  zoom(nodes[0]);
}

const controls = add(header, "foreignObject", { y: 4, width: 392, height: 28 });
const bar = add(controls, "div", { style: "display: flex; gap: 6px" });
const input = add(bar, "input", { id: "search", placeholder: "Search (/), click a frame to zoom", style: "flex: 1" });
const matched = add(header, "text", { id: "matched", y: 82, "text-anchor": "end" });
const details = add(header, "text", { id: "details", x: layout.margin, y: 102 });
const notes = document.getElementById("notes");

function point(node) {
  details.textContent = node ? describe(node) : "";
  notes?.setAttribute("visibility", node ? "hidden" : "visible");
}

add(bar, "button", { id: "reset" }, "Reset").addEventListener("click", reset);
input.addEventListener("input", search);
frames.addEventListener("click", (event) => zoom(event.target.parentNode.node));
frames.addEventListener("mouseover", (event) => point(event.target.parentNode.node));
frames.addEventListener("mouseout", () => point(null));
window.addEventListener("resize", draw);
window.addEventListener("scroll", () => header.setAttribute("transform", `translate(0 ${window.scrollY})`));
window.addEventListener("keydown", (event) => {
  const find = event.key === "f" && (event.ctrlKey || event.metaKey);
  if (event.key === "Escape") {
    reset();
  } else if (find || (event.key === "/" && event.target !== input)) {
    event.preventDefault();
    input.focus();
  }
});
zoom(nodes[0]);
