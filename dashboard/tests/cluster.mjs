// A cluster with a pod that works, and two that do not.

import assert from "node:assert/strict";
import { MARKUP, sh, withPage } from "./page.mjs";

await sh(
  `image=slipway.local/busybox:node
  kubectl run web --image $image --port 80 --expose --env "LINE=$1" --command -- \
    sh -c 'echo plain; echo "$LINE"; echo up >/tmp/index.html; exec busybox httpd -f -h /tmp'
  kubectl run worker --image $image --command -- sh -c 'exit 3'
  kubectl run zoned --image $image --overrides '{"spec": {"nodeSelector": {"zone": "none"}}}'
  kubectl create ingress web --rule 'shop.localhost/*=web:80'`,
  MARKUP,
);

await withPage(async ({ page, button, sees, go, check }) => {
  await go("Clusters");
  const row = (name) => page.getByRole("row").filter({ has: button(`Logs of ${name}`) });
  await sees("running", row("web"));
  await sees("it exited with 3", row("worker"));
  await sees("Unschedulable", row("zoned"));
  await sees("slipway-control-plane");
  await page.getByRole("link", { name: "http://shop.localhost" }).waitFor();
  const pods = await page.getByRole("table").nth(1).locator("th[scope=row]").allTextContents();
  assert.deepEqual(pods.filter((name) => ["web", "worker", "zoned"].includes(name)).at(-1), "web");
  await check("cluster");
  assert.match(await sh("slipway cluster show"), /zoned +0 +Unschedulable/);

  await button("Logs of web").click();
  await sees(`plain ${MARKUP}`, page.locator("pre"));
  await check("pod-log");
  await page.getByRole("searchbox").fill("ONERROR");
  await page.waitForFunction((line) => document.querySelector("pre").textContent === line, MARKUP);
});
