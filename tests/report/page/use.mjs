// Finds the stall of fixtures/report/shop.c with the mouse, and then with the keys alone.
// usage: use.mjs PAGE

import assert from "node:assert/strict";
import { open, rowsOf, stateOf, valueOf, visit, withPage } from "./browser.mjs";

const [file] = process.argv.slice(2);
const press = async (page, ...keys) => {
  for (const key of keys) await page.keyboard.press(key);
};
const text = (page, id) => page.textContent(`#${id}`);

/** The place of a moment in a thread's lane. */
async function placeOf(page, thread, seconds) {
  const tracks = await page.locator("#tracks").boundingBox();
  const lane = await page.locator(".lane", { hasText: thread }).boundingBox();
  const [start, end] = await Promise.all(
    ["#from", "#to"].map(async (it) => Number(await page.getAttribute(it, "placeholder"))),
  );
  return [tracks.x + (tracks.width * (seconds - start)) / (end - start), lane.y + lane.height / 2];
}

/** The colour of a canvas at a place in the window. */
function colourAt(page, id, [x, y]) {
  return page.$eval(
    `#${id}`,
    (canvas, [x, y]) => {
      const { left, top } = canvas.getBoundingClientRect();
      const [...parts] = canvas.getContext("2d").getImageData(x - left, y - top, 1, 1).data;
      return `#${parts
        .slice(0, 3)
        .map((it) => it.toString(16).padStart(2, "0"))
        .join("")}`;
    },
    [x, y],
  );
}

async function byMouse(page) {
  await open(page, file);
  assert.match(await page.textContent("header"), /\.\/shop 250.*20\d\d-\d\d-\d\d.*Linux/);
  assert.equal(await text(page, "threads"), "5 of 6 threads");
  const whole = await text(page, "total");

  // A busy machine can delay the checkpoint, so its time comes from the table.
  await page.click("#tab-waits");
  await page.locator("#waits tr", { hasText: "flush_to_disk" }).first().click();
  const began = parseFloat((await rowsOf(page, "longest"))[0][1]);
  await page.click("#close");
  const [from, to] = [await placeOf(page, "shop-audit", began + 0.1), await placeOf(page, "shop-audit", began + 0.19)];
  assert.equal(await colourAt(page, "tracks", [(from[0] + to[0]) / 2 + 1, from[1]]), "#c3d6ef");
  await page.mouse.move(...from);
  await page.mouse.down();
  await page.mouse.move(...to);
  await page.mouse.up();
  assert.ok(Math.abs((await stateOf(page)).get("from") - began - 0.1) < 0.01);
  assert.equal((await rowsOf(page, "waits"))[0].slice(5, 7).join(), "lock,store");
  await page.click("#view-cpu");
  await page.locator(".lane .name", { hasText: "shop-audit" }).click();
  assert.match(await text(page, "panel"), /chosen thread has no samples of \S+ in this range/);

  await page.goBack();
  await page.goBack();
  await page.goBack();
  await page
    .locator("#total")
    .and(page.getByText(whole, { exact: true }))
    .waitFor();

  // The workers wake each other in turn, and the first of them is woken by the checkpoint.
  await page.mouse.click(...to);
  assert.match(await page.textContent("#details h2"), /^shop-audit-\d+ waited/);
  assert.ok((await rowsOf(page, "wait-stack")).some((it) => it[0] === "store" && it[1].startsWith("shop.c:")));
  for (let hops = 0; !/checkpointer-\d+ in checkpoint/.test(await text(page, "waker")); hops++) {
    assert.ok(hops < 3);
    const thread = /Woken by (.*?)-\d+ in/.exec(await text(page, "waker"))[1];
    await page.mouse.click(...(await placeOf(page, thread, began + 0.19)));
  }
  await page.click("#to-waker");
  assert.equal(await page.textContent('.lane[aria-selected="true"] .name'), "checkpointer");
  await page.fill("#search", "flush_to");
  assert.ok(valueOf((await text(page, "matched")).split(", ")[1])[0] > 60, await text(page, "matched"));

  // A link brings back all of that.
  const [link, shown] = [new URL(page.url()).hash.slice(1), await page.innerText("body")];
  await open(page, file, link);
  assert.equal(await page.innerText("body"), shown);
}

async function byKeys(page) {
  await open(page, file, "view=cpu");
  await press(page, "2");
  await page.focus("#flame");
  await press(page, "ArrowDown", "Enter");
  assert.equal(await page.textContent("#details h2"), "parse");
  assert.equal((await rowsOf(page, "callers"))[0][2], "serve");
  const hot = await page.locator(".source tr", { hasText: "the first loop" }).locator("td").first().textContent();
  assert.ok(Math.abs(valueOf(hot)[0] - 30) < 10, hot);
  await press(page, "Escape", "Escape", "3", "/", "h", "a", "s", "h", "_", "o");
  assert.deepEqual(
    (await rowsOf(page, "functions")).map((it) => it[4]),
    ["hash_order"],
  );
  for (let steps = 0; (await page.evaluate("document.activeElement.id")) !== "functions-0"; steps++) {
    assert.ok(steps < 8);
    await press(page, "Tab");
  }
  await press(page, "Enter");
  assert.deepEqual(
    (await rowsOf(page, "callers")).map((it) => it[2]),
    ["index_order", "store"],
  );
  assert.equal((await rowsOf(page, "inlinees"))[0][2], "mix");

  await page.focus("#timeline");
  await press(page, "ArrowDown", "Enter", "ArrowDown", " ", "ArrowRight", "ArrowRight", "+");
  const state = await stateOf(page);
  assert.equal(state.get("threads").split(",").length, 2);
  assert.ok(state.get("from") > 0 && state.get("zoomTo") > 0);
}

async function typing(page) {
  await open(page, file);
  await page.click("#from");
  await press(page, ..."0.1", "Tab", ..."0.3", "Enter");
  await page.waitForURL(/from=0.1&to=0.3/);
  await page.fill("#from", "0,2");
  await page.click("#view-cpu");
  await page.waitForURL(/view=cpu.*from=0.2&to=0.3/);
  await visit(page, "from=99&to=100&search=(.*)*(.*)*x$y");
  assert.match(await text(page, "panel"), /The page has only the time from 0 to/);
}

async function looks(page) {
  await open(page, file, "tab=functions&view=nothing&from=x&to=-1&function=1e9&wait=0x&frame=zz.-1.&sort=__proto__");
  const names = async () => (await rowsOf(page, "functions")).map((it) => it[4].toLowerCase());
  await page.getByRole("button", { name: "Function", exact: true }).click();
  assert.deepEqual(await names(), (await names()).sort());
  const background = () => page.evaluate("getComputedStyle(document.body).backgroundColor");
  assert.equal(await background(), "rgb(255, 255, 255)");
  await page.emulateMedia({ colorScheme: "dark" });
  await page.waitForSelector("html[data-theme=dark]");
  assert.equal(await background(), "rgb(22, 24, 29)");
  await page.setViewportSize({ width: 1024, height: 560 });
  await visit(page, "function=9");
  assert.deepEqual(
    await page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"),
    [1024, 560],
  );
}

await withPage(async (page) => {
  for (const test of [byMouse, byKeys, typing, looks]) await test(page);
});
