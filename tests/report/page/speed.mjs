// For scripts/bench-page: how long a page takes to open, and to draw after each kind of step.
// usage: speed.mjs PAGE

import { open, withPage } from "./browser.mjs";

const ROUNDS = 7;
const median = (all) => all.sort((a, b) => a - b)[all.length >> 1].toFixed(0);

await withPage(async (page) => {
  const openings = [];
  for (let round = 0; round < 3; round++) {
    await open(page, process.argv[2]);
    openings.push(
      await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => done(performance.now())))),
    );
  }
  console.log(`${"open".padEnd(34)}${median(openings).padStart(6)} ms`);
  const length = Number(await page.getAttribute("#to", "placeholder"));
  const views = await page.$$eval("[id^=view-]", (all) => all.map((it) => it.id.slice(5)));
  await page.click("#tab-functions");
  await page.click("#functions .active");
  const name = /function=(\d+)/.exec(page.url())[1];
  const range = (round) => `from=${((round + 1) * length) / 100}&to=${length}`;
  const steps = [
    ...views.map((view) => [`a range, ${view} flame graph`, (round) => `view=${view}&${range(round)}`]),
    ...["inverted", "functions", "waits"].map((tab) => [`a range, ${tab}`, (round) => `tab=${tab}&${range(round)}`]),
    ["a range, with a function's details", (round) => `tab=functions&function=${name}&${range(round)}`],
    ["another function", (round) => `tab=functions&function=${Number(name) - round - 1}`],
    ["a search", (round) => `search=${"abcdefgh"[round]}`],
    ["zooming the timeline", (round) => `zoomFrom=${round / 10}`],
  ];
  for (const [what, fragmentOf] of steps) {
    const times = [];
    for (let round = 0; round < ROUNDS; round++) {
      // A task that is queued in a frame's callback runs once that frame is painted.
      const step = (hash) =>
        new Promise((done) => {
          const began = performance.now();
          history.pushState(null, "", hash);
          dispatchEvent(new HashChangeEvent("hashchange"));
          requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
        });
      times.push(await page.evaluate(step, `#${fragmentOf(round)}`));
    }
    console.log(`${what.padEnd(34)}${median(times).padStart(6)} ms, at most ${Math.max(...times).toFixed(0)}`);
  }
});
