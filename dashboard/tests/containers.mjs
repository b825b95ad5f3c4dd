// The screens of containers and of storage, with markup wherever the guest can put it.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { eventually, MARKUP, sh, withPage } from "./page.mjs";

const SERVE = "echo up | busybox tee /tmp/index.html; trap exit TERM; busybox httpd -v -f -h /tmp & wait";
await sh(
  `cat >compose.yaml <<END
name: shop
services:
  web: {image: busybox, command: [sh, -c, '$2'], ports: ['80'], healthcheck: {test: echo, interval: 5s}}
  worker: {image: busybox, command: [sh, -c, 'echo no queue; exit 3'], volumes: ['queue:/queue']}
volumes: {queue: {}}
END
  docker compose create
  id=$(docker create --network none -l "com.docker.compose.project=$1" -l "note=$1" -e "LINE=$1" busybox \
    sh -c 'echo plain; echo "$LINE" >&2; trap exit TERM; sleep 1d & wait')
  # Docker refuses such a name, but the guest's root need not ask it.
  slipway ssh -- sudo sed -i "s|\\"Name\\":\\"/[^\\"]*|\\"Name\\":\\"/$1|" /var/lib/docker/containers/$id/config.v2.json
  slipway ssh -- sudo systemctl restart docker
  docker compose start; docker start $id
  docker run --rm --network none -v orphan:/data busybox busybox dd if=/dev/zero of=/data/file bs=1M count=3`,
  MARKUP,
  SERVE,
);

await withPage(async ({ page, server, button, sees, go, confirm, check }) => {
  await sees(/of the host \d/);
  await go("Containers");
  const row = (name) => page.getByRole("row").filter({ has: button(`Logs of ${name}`) });
  await sees("healthy", row("shop-web-1"));
  await sees(/\d [KM]iB/, row("shop-web-1"));
  await sees(/\d%/, row("shop-web-1"));
  await sees("Exited (3)", row("shop-worker-1"));
  await sees(`Project ${MARKUP}`);
  await check("containers");
  const links = await row("shop-web-1").getByRole("link").all();
  assert.equal(links.length, 2);
  for (const link of links) {
    const [site] = await Promise.all([page.context().waitForEvent("page"), link.click()]);
    await sees("up", site);
    await site.close();
  }

  const dialog = page.getByRole("dialog");
  await button(`Logs of ${MARKUP}`).click();
  await sees(MARKUP, dialog.locator("pre"));
  await sees("plain", dialog.locator("pre"));
  await check("log");
  await dialog.getByRole("searchbox").fill("ONERROR");
  await page.waitForFunction((line) => document.querySelector("pre").textContent === line, MARKUP);
  await button("Labels").click();
  await sees(`note=${MARKUP}`);
  await check("labels");
  await button("Terminal").click();
  await sees(/# /, dialog.locator(".xterm-rows"));
  await page.keyboard.type("echo $((6*7)) $(stty size) $(tr '\\0' ' ' </proc/1/environ)\n");
  await sees(/42 \d+ 1\d\d .*onerror/, dialog.locator(".xterm-rows"));
  await check("terminal");
  await page.keyboard.type("exit\n");
  await sees("The shell has ended");
  await page.keyboard.press("Shift+Tab");
  await page.keyboard.press("Escape");
  await dialog.waitFor({ state: "detached" });

  await button(`Stop ${MARKUP}`).click();
  await button(`Start ${MARKUP}`).click();
  await button(`Stop ${MARKUP}`).waitFor();
  await button(`Remove ${MARKUP}`).click();
  // The first answer is no.
  await page.keyboard.press("Enter");
  await dialog.waitFor({ state: "detached" });
  assert.equal(await sh("docker ps -q | wc -l"), "2");
  await button(`Remove ${MARKUP}`).click();
  await confirm("Remove");
  await row(MARKUP).waitFor({ state: "detached" });
  await check("shop");
  await go("Overview");
  await check("overview");

  await go("Storage");
  await button("Prune all Volumes").waitFor();
  assert.equal(await button("Prune Volumes").count(), 0);
  await check("storage");
  await button("Prune all Volumes").click();
  await sees("Remove 1 item, and free about 3 MiB?");
  await sees("orphan", dialog);
  await check("prune");
  await sh("docker volume create later");
  await confirm("Prune all");
  await sees("the unused items have changed");
  await sees("2 unused", page.getByRole("article", { name: "Volumes" }));
  await button("Prune all Volumes").click();
  await confirm("Prune all");
  await sees("3.0MiB is freed");
  assert.equal(await sh("docker volume ls -q"), "shop_queue");

  await go("Containers");
  await button("Logs of shop-web-1").click();
  await sees("Following");
  const followers = () => sh("slipway ssh -- sh -c 'pgrep -fc \"[d]ocker logs\" || :'");
  assert.equal(await followers(), "1");
  await page.close();
  await eventually("the guest follows no log", async () => (await followers()) === "0");
  // Each request has a thread, and the server two of its own.
  if (process.platform === "linux") {
    await eventually("the server does nothing", () => readdirSync(`/proc/${server.pid}/task`).length <= 2);
  }
});
await sh("docker compose down --volumes");
