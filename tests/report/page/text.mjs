// Names and source never become elements, and a page with nothing in it says why.
// usage: text.mjs NAME

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { open, rowsOf, withPage } from "./browser.mjs";

const [name] = process.argv.slice(2);

await withPage(async (page) => {
  const assertNoMarkup = async () => assert.equal(await page.locator("body script, img").count(), 0);
  await open(page, "names.html", "tab=functions");
  assert.equal(await page.title(), "<script>\\x1b[31m\\n - prec");
  assert.equal((await rowsOf(page, "functions"))[1][4], name);
  await page.click("#functions-1");
  assert.equal(await page.textContent("#details h2"), name);
  assert.equal(await page.textContent(".lane .name"), "a\\n<b>;\\x1b]0;x\\x07");
  await page.fill("#search", "([");
  assert.match(await page.textContent("#panel"), /No function matches the search/);
  await assertNoMarkup();

  await open(page, "source.html", "tab=functions");
  await page.click("#functions-0");
  assert.match(await page.textContent(".source"), /<\/script><img src=x onerror=alert\(1\)>/);
  await assertNoMarkup();

  await open(page, "empty.html");
  assert.match(await page.textContent("#panel"), /The recording has no samples/);

  const other = await page.context().browser().newPage();
  writeFileSync("cut.html", readFileSync("source.html").subarray(0, -400));
  await other.goto(page.url().replace("empty.html", "cut.html"));
  await other.getByText("may have been cut short").waitFor();
});
