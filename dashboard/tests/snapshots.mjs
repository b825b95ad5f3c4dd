// Snapshots and sandboxes. The directory `project` has a sandbox's settings.

import assert from "node:assert/strict";
import { sh, withPage } from "./page.mjs";

await withPage(async ({ page, button, sees, go, confirm, check }) => {
  await go("Snapshots");
  await sees("There is no snapshot yet");
  await page.getByRole("textbox").fill("Clean");
  await page.keyboard.press("Enter");
  await sees("The snapshot clean");
  await button("Restore clean").waitFor();
  await button("Save").click();
  await sees("Replace clean?");
  await page.keyboard.press("Escape");
  await sh("docker volume create later");
  await check("snapshots");
  await button("Restore clean").click();
  await confirm("Restore");
  await sees("slipway is running");
  assert.doesNotMatch(await sh("docker volume ls -q"), /later/);
  await button("Delete clean").click();
  await confirm("Delete");
  await sees("There is no snapshot yet");

  await go("Sandboxes");
  await sees("There is no sandbox");
  await sh("cd project; slipway sandbox create base --allow allowed.test");
  const card = (name) => page.getByRole("article", { name });
  await card("base").getByRole("textbox").fill("one");
  await button("Fork base").click();
  await page.locator(".tree .tree").getByRole("article", { name: "one" }).waitFor();
  // It is not even looked up.
  await sh("slipway sandbox exec one -- sh -c '! getent hosts refused.test'");
  await sees("refused.test was refused", card("one"));
  await check("sandboxes");
  await button("Reset one").click();
  await confirm("Reset");
  await sees("is reset");
  for (const name of ["base", "one"]) {
    await button(`Delete ${name}`).click();
    await confirm("Delete");
    await card(name).waitFor({ state: "detached" });
  }
  await go("Storage");
  await button("Prune Prepared sandboxes").click();
  await confirm("Prune");
  await sees("is freed");
  assert.doesNotMatch(await sh("slipway image list"), /sandbox-/);
});
