// The page of `prec diff` has the rows, the noise and the marks of its text.

import assert from "node:assert/strict";
import { assertSame, assertSameRows, open, rowsOf, run, tableOf, withPage } from "./browser.mjs";

await withPage(async (page) => {
  for (const share of ["", "--share"]) {
    run(`prec diff ${share} -o diff.html`);
    for (const view of ["wall", "cpu", "waits"]) {
      await open(page, "diff.html", `view=${view}`);
      const text = run(`prec diff ${share} --view ${view} --top 9999`);
      // After the mark: the change, one or two percentages, the noise, before and after.
      const numbers = share ? 5 : 6;
      const pick = (cells) => {
        const [mark, ...rest] = /^[~=]?$/.test(cells[0]) ? cells : ["", ...cells];
        const name = [mark, ...rest.slice(numbers)].filter(Boolean).join(" ");
        return [name, rest[0].replace(/^[+-]/, ""), ...rest.slice(numbers - 3, numbers)];
      };
      const [shown, printed] = [await rowsOf(page, "changes"), tableOf(text, /Of itself/)].map((it) => it.map(pick));
      assertSameRows(shown, printed, `${view} ${share}`);
      assert.ok(printed.length > 2);
      if (view === "cpu") assert.equal(shown[0][0], "format shop");
      const total = await page.textContent("#total");
      assertSame(/noise of (.*)/.exec(total)[1], /noise of (.*?s)\./.exec(text)[1], "the noise of the total");
    }
  }

  await open(page, "diff.html", "view=cpu");
  await page.click("#changes-0");
  assert.match((await rowsOf(page, "callers"))[0].join(" "), /^ \+.* serve$/);
  await page.click("#tab-inverted");
  const [red, , blue] = await page.$eval("#flame-canvas", (it) => [
    ...it.getContext("2d").getImageData(150, 28, 1, 1).data,
  ]);
  assert.ok(red > blue + 40, "the widest leaf has grown");
});
