//! Copies another engine's images and volumes into a machine.
//!
//! A volume is filled under a staging name, so that no container can use half of it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use slipway_images::Progress;
use tokio::net::UnixStream;

use crate::engine::http::{self, Response, escaped};
use crate::engine::{self, EngineApi};
use crate::model::error::{ErrorCode, Failure, bad_input};
use crate::model::json::elements;
use crate::model::text;
use crate::platform::paths;
use crate::platform::reporter::Reporter;
use crate::store::{DOCKER_SOCKET, Machine, Record};

/// An empty image. A volume can be read and written only through a container, which never runs.
const HELPER: &str = "slipway-import";
const ALREADY_HERE: &str = "one of this name is here, and is kept";

struct Socket(PathBuf);

fn holder(volume: &str) -> String {
    escaped(&format!("{HELPER}-{volume}"))
}

/// The volume that takes the files while they are being copied.
fn staging(volume: &str) -> String {
    format!("{HELPER}-{volume}")
}

fn volume_path(volume: &str) -> String {
    format!("/volumes/{}", escaped(volume))
}

/// The name of a container that marks a volume as incomplete until its import has finished.
fn marker(volume: &str) -> String {
    escaped(&format!("{HELPER}.{volume}"))
}

impl Socket {
    async fn connect(&self) -> Result<UnixStream> {
        let stream = UnixStream::connect(&self.0).await;
        stream.with_context(|| {
            format!("no engine answers at {}; start it, or give its socket", self.0.display())
        })
    }

    async fn send(&self, request: &str, body: &[u8]) -> Result<Response> {
        http::send(self.connect().await?, request, body).await
    }

    async fn call(&self, request: &str, body: &[u8]) -> Result<Value> {
        let text = self.send(request, body).await?.successful(&format!("do `{request}`")).await?;
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    async fn has(&self, path: &str) -> Result<bool> {
        Ok(self.send(&format!("GET {path}"), b"").await?.status.is_success())
    }

    /// Sends the archive that this engine gives for `download` to another engine's `upload`.
    async fn pipe(
        &self,
        download: &str,
        to: &Self,
        upload: &str,
        reporter: &Reporter,
    ) -> Result<()> {
        let mut archive = self.send(download, b"").await?.accepted("read it").await?;
        let mut sent = 0;
        let next = async || {
            let piece = archive.next().await?;
            sent += piece.as_ref().map_or(0, |piece| piece.len());
            reporter.detail(&format!("{} MiB", sent >> 20));
            Ok(piece)
        };
        http::upload(to.connect().await?, upload, None, next)
            .await?
            .successful("store it")
            .await
            .map(drop)
    }

    async fn add_helper(&self, name: &str, binds: &[String]) -> Result<()> {
        if !self.has(&format!("/images/{HELPER}/json")).await? {
            self.call(&format!("POST /images/create?fromSrc=-&repo={HELPER}"), &[0; 1024]).await?;
        }
        let container =
            json!({ "Image": HELPER, "Cmd": ["none"], "HostConfig": { "Binds": binds } });
        let create = format!("POST /containers/create?name={name}");
        self.call(&create, container.to_string().as_bytes()).await.map(drop)
    }

    async fn hold(&self, volume: &str, mounted: &str) -> Result<()> {
        self.let_go(volume).await;
        self.add_helper(&holder(volume), &[format!("{mounted}:/volume")]).await
    }

    async fn let_go(&self, volume: &str) {
        let _ = self.call(&format!("DELETE /containers/{}", holder(volume)), b"").await;
    }

    async fn unmark(&self, volume: &str) -> Result<()> {
        self.call(&format!("DELETE /containers/{}", marker(volume)), b"").await.map(drop)
    }

    async fn remove_staging(&self, volume: &str) -> Result<()> {
        self.let_go(volume).await;
        let path = volume_path(&staging(volume));
        if self.has(&path).await? {
            self.call(&format!("DELETE {path}"), b"").await?;
        }
        Ok(())
    }

    async fn directory_of(&self, volume: &str) -> Result<String> {
        let description = self.call(&format!("GET {}", volume_path(volume)), b"").await?;
        let directory = description["Mountpoint"].as_str();
        directory.map(String::from).context("the engine does not say where the volume is")
    }
}

struct Import<'a> {
    from: Socket,
    to: Socket,
    /// Runs commands in the guest of `to`.
    guest: EngineApi,
    on_item: &'a dyn Fn(String) -> Result<()>,
    reporter: &'a Reporter,
    failures: usize,
}

impl Import<'_> {
    /// Reports one image or volume. A successful `outcome` says what was done.
    fn report(&mut self, what: &str, outcome: Result<&str>) -> Result<()> {
        self.failures += usize::from(outcome.is_err());
        let outcome = outcome.map_or_else(|error| format!("NOT copied: {error:#}"), String::from);
        (self.on_item)(text::printable(&format!("{what}: {outcome}")))
    }

    async fn image(&self, id: &Value, tag: &str) -> Result<&'static str> {
        if let Ok(existing) = self.to.call(&format!("GET {}", http::image_path(tag)), b"").await {
            return Ok(if existing["Id"] == *id {
                "here already"
            } else {
                "another of this name is here, and is kept"
            });
        }
        self.reporter.step(&format!("Copying {tag}"));
        let download = format!("GET /images/get?names={}", escaped(tag));
        self.from.pipe(&download, &self.to, "POST /images/load?quiet=1", self.reporter).await?;
        Ok("copied")
    }

    /// Removes a volume that an interrupted import has created, but only if it is empty. Files in it
    /// may have been written since.
    async fn clear_unfinished(&self, name: &str) -> Result<()> {
        let marker = marker(name);
        if !self.to.has(&format!("/containers/{marker}/json")).await? {
            return Ok(());
        }
        if self.to.has(&volume_path(name)).await? {
            let directory = self.to.directory_of(name).await?;
            let list = ["find", &directory, "-mindepth", "1", "-print", "-quit"];
            let first_file = self.guest.agent.run(self.guest.engine.command(&list)).await?;
            ensure!(
                first_file.is_empty(),
                "an import of it was interrupted, and it may hold newer files, so it is kept. Run \
                 `docker volume rm {name}` to import it again, or `docker rm {marker}` to accept it"
            );
            self.to.call(&format!("DELETE {}", volume_path(name)), b"").await?;
        }
        self.to.unmark(name).await
    }

    async fn fill_staging(&self, name: &str) -> Result<()> {
        self.to.hold(name, &staging(name)).await?;
        self.from.hold(name, name).await?;
        let archive = format!("/containers/{}/archive", holder(name));
        let download = format!("GET {archive}?path=/volume");
        let upload = format!("PUT {archive}?path=/&copyUIDGID=false");
        self.from.pipe(&download, &self.to, &upload, self.reporter).await
    }

    /// Engines cannot rename a volume, so the guest renames its directory. That is atomic, and fails
    /// unless the target is empty.
    async fn move_staging_into(&self, name: &str) -> Result<()> {
        const MOVE: &str = r#"mv --no-target-directory -- "$1" "$2"; mkdir -- "$1""#;
        self.to.let_go(name).await;
        let source = self.to.directory_of(&staging(name)).await?;
        let target = self.to.directory_of(name).await?;
        self.guest.agent.run(self.guest.engine.script(MOVE, &[&source, &target])).await.map(drop)
    }

    async fn volume(
        &self,
        volume: &Value,
        name: &str,
        in_use: &BTreeSet<&str>,
    ) -> Result<&'static str> {
        self.to.remove_staging(name).await?;
        self.clear_unfinished(name).await?;
        if self.to.has(&volume_path(name)).await? {
            return Ok(ALREADY_HERE);
        }
        let has_own_files = volume["Driver"] == "local"
            && volume["Options"].as_object().is_none_or(|options| options.is_empty());
        ensure!(
            !has_own_files || !in_use.contains(name),
            Failure::new(ErrorCode::InUse, "a running container uses it", "stop that first")
        );
        let definition = json!({
            "Name": name, "Driver": volume["Driver"], "DriverOpts": volume["Options"], "Labels": volume["Labels"],
        });
        let definition = definition.to_string();
        let define = self.to.call("POST /volumes/create", definition.as_bytes());
        if !has_own_files {
            define.await?;
            return Ok("created without copying, because its driver stores the files");
        }
        self.reporter.step(&format!("Copying the volume {name}"));
        let copy = async {
            self.fill_staging(name).await?;
            // A container may have created it during the copy.
            if self.to.has(&volume_path(name)).await? {
                return Ok(ALREADY_HERE);
            }
            self.to.add_helper(&marker(name), &[]).await?;
            define.await?;
            self.move_staging_into(name).await?;
            self.to.unmark(name).await?;
            anyhow::Ok("copied")
        };
        let outcome = copy.await;
        self.from.let_go(name).await;
        let cleanup = self.to.remove_staging(name).await;
        outcome.and_then(|words| cleanup.map(|()| words))
    }

    async fn all(&mut self) -> Result<()> {
        for image in elements(&self.from.call("GET /images/json", b"").await?) {
            let is_worth_it = |tag: &&str| !tag.contains("<none>") && !tag.contains(HELPER);
            for tag in
                elements(&image["RepoTags"]).iter().filter_map(Value::as_str).filter(is_worth_it)
            {
                let outcome = self.image(&image["Id"], tag).await;
                self.report(&format!("image {tag}"), outcome)?;
            }
        }
        let containers = self.from.call("GET /containers/json?all=1", b"").await?;
        let mounts = || {
            elements(&containers).iter().flat_map(|container| {
                elements(&container["Mounts"]).iter().map(move |mount| (container, mount))
            })
        };
        let running = mounts().filter(|(container, _)| {
            ["running", "paused", "restarting"].iter().any(|state| container["State"] == *state)
        });
        let in_use = running.filter_map(|(_, mount)| mount["Name"].as_str()).collect();
        for volume in elements(&self.from.call("GET /volumes", b"").await?["Volumes"]) {
            let name = volume["Name"].as_str().unwrap_or_default();
            if name.starts_with(&staging("")) {
                continue;
            }
            let is_anonymous =
                name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
            // Only its container tells what an anonymous volume holds.
            let user = mounts().find(|(_, mount)| is_anonymous && mount["Name"] == name).map(
                |(container, mount)| {
                    let [owner, place] = [&container["Names"][0], &mount["Destination"]]
                        .map(|text| text.as_str().unwrap_or_default());
                    format!(" ({place} of {})", owner.trim_start_matches('/'))
                },
            );
            let outcome = self.volume(volume, name, &in_use).await;
            self.report(&format!("volume {name}{}", user.unwrap_or_default()), outcome)?;
        }
        Ok(())
    }
}

pub async fn import(
    machine: &Machine,
    record: &Record,
    source: &str,
    on_item: &dyn Fn(String) -> Result<()>,
    reporter: &Reporter,
) -> Result<()> {
    let path = source.strip_prefix("unix://").unwrap_or(source);
    if path.contains("://") {
        bad_input!("{source} is not a socket on this host; `docker context ls` lists those");
    }
    // The path is not resolved, since only a symbolic link may keep it short enough for a socket.
    let from = paths::cleaned(path.as_ref())?;
    let to = machine.socket(DOCKER_SOCKET);
    if paths::resolved(&from) == paths::resolved(&to) {
        bad_input!("{source} is this machine's own socket; `docker context ls` lists the others");
    }
    ensure!(
        engine::of(record.spec.engine).features().has_docker_api,
        Failure::new(
            ErrorCode::Unsupported,
            "containerd has no Docker API to copy into",
            "use `docker save` and `nerdctl load`"
        )
    );
    let _lock = machine.lock(reporter).await?;
    let guest = EngineApi::of(machine, record);
    let mut import =
        Import { from: Socket(from), to: Socket(to), guest, on_item, reporter, failures: 0 };
    let outcome = import.all().await;
    for engine in [&import.from, &import.to] {
        let _ = engine.call(&format!("DELETE /images/{HELPER}"), b"").await;
    }
    outcome?;
    ensure!(
        import.failures == 0,
        "{} could not be copied; a second run copies only what is missing",
        import.failures
    );
    Ok(())
}
