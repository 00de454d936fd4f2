// Pages that are past their limits keep the sums that their notes promise.

import assert from "node:assert/strict";
import { open, rowsOf, withPage } from "./browser.mjs";

await withPage(async (page) => {
  const self = async () =>
    (await rowsOf(page, "functions")).filter((it) => it[1] !== "0").map((it) => `${it[4]} ${it[1]}`);
  await open(page, "deep.html", "tab=functions");
  assert.deepEqual(await self(), ["leaf 400"]);
  await page.click("#tab-summary");
  assert.match(await page.textContent("#summary"), /\[frames left out\]/);

  await open(page, "long.html", "tab=functions&from=990.05&to=1020.15");
  assert.deepEqual([await page.inputValue("#from"), await page.inputValue("#to")], ["990", "1020.2"]);
  assert.deepEqual(await self(), ["late 202", "early 100"]);
});
