// The page's numbers equal those of the command that it gives, for seeded ranges and threads.
// usage: numbers.mjs ROUNDS PAGE...      It prints how many rows it has compared.

import assert from "node:assert/strict";
import { assertSame, assertSameRows, open, rowsOf, run, tableOf, valueOf, visit, withPage } from "./browser.mjs";

const [rounds, ...files] = process.argv.slice(2);
let [seed, compared] = [Number(process.env.SEED ?? 1), 0];
const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;

async function compareFunctions(page, fragment, command, text) {
  await visit(page, `${fragment}&tab=functions`);
  const shown = await rowsOf(page, "functions");
  const pick = (it) => [`${it[4]} in ${it[5] ?? ""}`, it[1], it[3], it[0], it[2]];
  const printed = tableOf(text, /^ +Self +Total +Function/).map(pick);
  assertSameRows(shown.filter((it) => valueOf(it[1])[0] > 0).map(pick), printed, command);
  compared += printed.length;

  // Of a name that is in one binary only.
  const named = shown.filter(
    (it) => it[5] && !it[4].includes("'") && shown.filter((other) => other[4] === it[4]).length === 1,
  );
  const chosen = named[Math.floor(random() * Math.min(named.length, 25))];
  if (!chosen) return;
  await page.evaluate((at) => document.getElementById(`functions-${at}`).click(), shown.indexOf(chosen));
  const around = run(`${command} --callers='${chosen[4]}' --top 100000 --percent-limit 0`).split(
    /\n(?=.* in .*: self )/,
  );
  const own = around.find((it) => it.startsWith(`${chosen[4]} in ${chosen[5]}:`));
  const callees = tableOf(own, /^ +Total +Function/).map((it) => [it[2], it[1]]);
  assertSameRows(
    (await rowsOf(page, "callees")).map((it) => [it[2], it[1]]),
    callees,
    `${command}: callees of ${chosen[4]}`,
  );
  const tree = own.split("\nCallers")[1].split("\n\n")[0].split("\n").slice(2);
  const isBranched = /^ +\S+ +[\d.,]+( \w+)? {2}[├└]/;
  const nearest = (isBranched.test(tree[0]) ? tree.filter((it) => isBranched.test(it)) : tree.slice(0, 1)).map((it) => {
    const [, amount, name] = /^ +\S+ +([\d.,]+(?: \w+)?) {2}(?:[├└] )?(.*?)(?: \[k\]| \[jit\])?$/.exec(it);
    return [name, amount];
  });
  assertSameRows(
    (await rowsOf(page, "callers")).map((it) => [it[2], it[1]]),
    nearest,
    `${command}: callers of ${chosen[4]}`,
  );
  compared += callees.length + nearest.length;
}

async function compareWaits(page, fragment, command) {
  await visit(page, `${fragment}&tab=waits`);
  const text = run(`${command.replace("--view off-cpu", "--view waits")} --top 100000`);
  const printed = tableOf(text, /^ +Count +Total/).map((it) => [`${it[5]} in ${it[6]}`, it[1]]);
  assertSameRows(
    (await rowsOf(page, "waits")).map((it) => [`${it[5]} in ${it[6]}`, it[0]]),
    printed,
    command,
  );
  compared += printed.length;
}

/** The time of each route. Their names differ, since text adds the hottest function. */
async function compareRoutes(page, fragment, command, text) {
  await visit(page, `${fragment}&tab=waits`);
  const printed = tableOf(text, /^ +Share +Time +Thread/).filter((it) => it[0].endsWith("%"));
  const shown = await rowsOf(page, "routes");
  if (printed.length < 1000)
    assertSameRows(
      shown.map((it) => ["route", it[1]]),
      printed.map((it) => ["route", it[1]]),
      command,
    );
  compared += printed.length;
}

async function compare(page, view, fragment) {
  await visit(page, `${fragment}&tab=summary`);
  const [command, total] = [await page.textContent("#command"), await page.textContent("#total")];
  const text = run(`${command} --top 100000 -g none`);
  if (text === null) return assert.equal(valueOf(total)[0], 0, command);
  const headline = /^Profile: +(.*)/m.exec(text)[1];
  assertSame(total, headline, command);
  if (view === "wall" || view === "path") {
    for (const part of [/\((.*) running/, /running, (.*?) waiting/])
      assertSame(part.exec(total)[1], part.exec(headline)[1], command);
  }
  if (view === "path") return compareRoutes(page, fragment, command, text);
  await compareFunctions(page, fragment, command, text);
  if (view === "waits") await compareWaits(page, fragment, command);
}

await withPage(async (page) => {
  for (const file of files) {
    await open(page, file);
    const views = await page.$$eval("[id^=view-]", (all) => all.map((it) => it.id.slice(5)));
    const tids = await page.$$eval(".lane small", (all) => all.map((it) => it.textContent.split(" ").pop()));
    const length = Number(await page.getAttribute("#to", "placeholder"));
    for (const view of views) {
      await compare(page, view, `view=${view}`);
      for (let round = 0; round < Number(rounds); round++) {
        const from = random() * length * 0.9;
        const range = `from=${from.toFixed(6)}&to=${(from + 0.001 + random() ** 2 * (length - from)).toFixed(6)}`;
        const first = Math.floor(random() * tids.length);
        const threads =
          view === "path" ? tids[first] : round % 2 ? tids.filter((_, at) => at === first || random() < 0.5) : "all";
        await visit(page, `view=${view}&threads=${threads}`);
        if (!(await page.textContent(".totals")).includes("no room"))
          await compare(page, view, `view=${view}&${range}&threads=${threads}`);
      }
    }
  }
});
console.log(compared);
