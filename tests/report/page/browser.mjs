// Opens pages in Chromium, and reads tables from them and from prec's text.
// $NODE_PATH has playwright-core, and $PREC is the program.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const { chromium } = createRequire(import.meta.url)("playwright-core");

/** Runs `test` with a small laptop's window, and fails if the page throws or asks for anything. */
export async function withPage(test) {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 640 } });
    const faults = [];
    page.setDefaultTimeout(20_000);
    page.on("pageerror", (it) => faults.push(it.stack.replace(/base64,[^:]*/g, "")));
    page.on("console", (it) => faults.push(it.text()));
    page.on("request", (it) => it.isNavigationRequest() || it.url().startsWith("data:") || faults.push(it.url()));
    await test(page).finally(() => assert.deepEqual(faults, []));
  } finally {
    await browser.close();
  }
}

export async function open(page, file, fragment = "") {
  await page.goto("about:blank");
  await page.goto(`${pathToFileURL(file)}#${fragment}`);
  await page.waitForSelector("#panel");
}

/** Follows a link within the open page. */
export function visit(page, fragment) {
  return page.evaluate((hash) => {
    history.pushState(null, "", hash);
    dispatchEvent(new HashChangeEvent("hashchange"));
  }, `#${fragment}`);
}

export const stateOf = async (page) => new URLSearchParams((await page.evaluate("location.hash")).slice(1));

/** The cells of every row of a table, or none if it is not there. */
export function rowsOf(page, id) {
  return page.evaluate((id) => {
    const more = document.getElementById(`${id}-more`);
    while (more && !more.hidden) more.click();
    return [...document.querySelectorAll(`#${id} tbody tr`)].map((row) => [...row.cells].map((it) => it.textContent));
  }, id);
}

/** Runs a command line that begins with `prec`. Gives null if the filters keep nothing. */
export function run(command) {
  try {
    const options = { encoding: "utf8", stdio: "pipe", maxBuffer: 1 << 30 };
    return execFileSync("sh", ["-c", `unset COLUMNS; "$PREC" ${command.replace(/^prec /, "")}`], options);
  } catch (error) {
    assert.match(error.stderr, /none of its samples match/);
    return null;
  }
}

/** The cells of the table whose headings match, which ends at a blank line. */
export function tableOf(text, headings) {
  const lines = text.split("\n");
  const first = lines.findIndex((it) => headings.test(it));
  const rows = first < 0 ? [] : lines.slice(first + 1, lines.indexOf("", first));
  return rows.map((it) => it.trim().split(/ {2,}/)).filter((it) => it.length > 1);
}

const UNITS = { ns: 1, us: 1e3, ms: 1e6, s: 1e9 };

/** The value of a cell such as `~1.5 ms`, and that of its last digit. */
export function valueOf(cell) {
  const [, digits, unit] = /(-?[\d,]+(?:\.\d+)?)(?: (ns|us|ms|s)\b)?/.exec(cell);
  const scale = UNITS[unit] ?? 1;
  const step = unit || digits.includes(".") ? scale / 10 ** (digits.split(".")[1]?.length ?? 0) : 0;
  return [Number(digits.replaceAll(",", "")) * scale, step];
}

/** Counts must be equal. A time may round the other way, since text drops each stack's last nanosecond. */
export function assertSame(shown, printed, what) {
  const [[a, stepOfA], [b, stepOfB]] = [shown, printed].map(valueOf);
  const slack = Math.max(stepOfA, stepOfB, /s\b/.test(shown + printed) ? 100 : 0) * 1.001;
  // The page sums the squares of waits by line, and text by address.
  const isNoise = shown.startsWith("±");
  assert.ok(Math.abs(a - b) <= slack + (isNoise ? b / 50 : 0), `${what}: the page has ${shown}, and text ${printed}`);
}

/** Each of `shown` and `printed` is a list of names with their cells. */
export function assertSameRows(shown, printed, what) {
  const b = groupByName(printed);
  // A name has its parameters or its place only where a namesake was sampled too.
  const shorter = (name) => name.replace(/ ?\(.*\)( const)?/, "");
  const a = groupByName(shown.map(([name, ...cells]) => [b.has(name) ? name : shorter(name), ...cells]));
  for (const name of new Set([...a.keys(), ...b.keys()])) {
    const [own, other] = [a, b].map((it) => it.get(name) ?? []);
    for (let at = 0; at < Math.max(own.length, other.length); at++) {
      const cells = (own[at] ?? other[at]).slice(1);
      // A row of a few nanoseconds is rounding too.
      if (!(own[at] && other[at]) && /^~?\d\d? ns$/.test(cells[0])) continue;
      assert.ok(own[at] && other[at], `${what}: only the ${own[at] ? "page" : "text"} has ${name} ${cells}`);
      cells.forEach((_, cell) => assertSame(own[at][cell + 1], other[at][cell + 1], `${what}: ${name}`));
    }
  }
}

function groupByName(rows) {
  const groups = new Map();
  for (const row of rows) groups.set(row[0], [...(groups.get(row[0]) ?? []), row]);
  return groups;
}
