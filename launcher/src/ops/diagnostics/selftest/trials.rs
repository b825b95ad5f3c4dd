//! What the self-test tries. Each trial returns what it has seen.

use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use slipway_guest::boot::{AGENT_PATH, DATA_DISK, SELFTEST_NAME};
use slipway_net::GATEWAY;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream, lookup_host};

use super::Skipped;
use crate::config::cluster::plan::Plan;
use crate::config::values::Name;
use crate::driver;
use crate::engine::EngineApi;
use crate::model::text;
use crate::ops::existing;
use crate::ops::lifecycle::up::{self, Occasion};
use crate::ops::lifecycle::{save, stop};
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::store::{DOCKER_SOCKET, Machine, Record};
use crate::supervisor::control;

const GREETING: &str = "hello";
const PORT: &str = "7000";
/// The agent is a static program, so it makes an image without a registry.
const START_CONTAINER: &str = r#"client=$1 agent=$2 name=$3 shared=$4 port=$5 greeting=$6 published=$7
    tar -c -C "${agent%/*}" --transform "s/.*/$name/" "${agent##*/}" | $client import - "$name"
    $client run -d --pull never --name "$name" -v "$shared:/shared" -p "$published:$port" \
        "$name" "/$name" serve "$port" "$greeting""#;
const HOST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: u64 = 4096;

pub struct Trials<'a> {
    pub machine: &'a Machine,
    pub paths: &'a Paths,
    pub resolved: &'a ResolvedConfig,
    pub shared: &'a Path,
    pub reporter: &'a Reporter,
}

async fn answer_of(stream: impl AsyncRead + Unpin) -> Result<String> {
    let mut answer = String::new();
    stream.take(MAX_ANSWER_BYTES).read_to_string(&mut answer).await?;
    Ok(answer)
}

impl Trials<'_> {
    async fn bring_up(&self, resolved: &ResolvedConfig) -> Result<Record> {
        up::bring_up(self.machine, self.paths, resolved, Occasion::Up, self.reporter).await
    }

    fn api(&self) -> Result<EngineApi> {
        Ok(EngineApi::of(self.machine, &existing(self.machine)?))
    }

    /// Runs `work` with a timeout. `awaited` names it in the error.
    async fn in_time<T>(&self, awaited: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = driver::stall_timer(&existing(self.machine)?).limit;
        let outcome = tokio::time::timeout(limit, work).await;
        outcome.ok().with_context(|| {
            format!("timed out after {} s waiting for {awaited}", limit.as_secs())
        })?
    }

    /// Runs the container's program, and shows `watch` each line of its standard error.
    async fn in_container(&self, arguments: &[&str], watch: impl FnMut(&str)) -> Result<String> {
        let api = self.api()?;
        let program = format!("/{SELFTEST_NAME}");
        let command =
            api.engine.client_command(&[&["exec", SELFTEST_NAME, &program], arguments].concat());
        let awaited = format!("the container's response to `{}`", arguments[0]);
        let output = self.in_time(&awaited, api.agent.exec(command, watch)).await?;
        ensure!(output.code == 0, "in the container: {}", text::last_lines(&output.stderr, 5));
        Ok(output.stdout.trim().into())
    }

    pub async fn machine(&self) -> Result<String> {
        let record = self.bring_up(self.resolved).await?;
        let engine = record.spec.engine;
        if self.api()?.engine.features().has_docker_api {
            let mut stream = UnixStream::connect(self.machine.socket(DOCKER_SOCKET)).await?;
            stream.write_all(b"GET /_ping HTTP/1.0\r\n\r\n").await?;
            let answer = self.in_time("the engine's response", answer_of(stream)).await?;
            ensure!(answer.ends_with("OK"), "{engine}'s socket on the host answers {answer:?}");
        }
        Ok(format!("{engine} answers"))
    }

    pub async fn container(&self) -> Result<String> {
        let api = self.api()?;
        let shared =
            self.resolved.shares.in_guest(self.shared).context("its directory is not shared")?;
        let free = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let arguments = [
            api.engine.client(),
            &format!("/{AGENT_PATH}"),
            SELFTEST_NAME,
            &shared.to_string_lossy(),
            PORT,
            GREETING,
            &free.to_string(),
        ];
        let start = api.agent.run(api.engine.script(START_CONTAINER, &arguments));
        self.in_time("the container's start", start).await?;
        Ok("it is imported and runs".into())
    }

    pub async fn share(&self) -> Result<String> {
        // The files are opened first, since the guest could create symbolic links with these names.
        let mut source = File::create_new(self.shared.join("source"))?;
        let target = File::create_new(self.shared.join("target"))?;
        let mut written = Ok(());
        let arguments = ["copy-on-change", "/shared/source", "/shared/target"];
        self.in_container(&arguments, |_| written = source.write_all(GREETING.as_bytes())).await?;
        written?;
        let copy = answer_of(tokio::fs::File::from(target)).await?;
        ensure!(copy == GREETING, "the container's copy of the host's file holds {copy:?}");
        Ok("the host's edit raises an event, and the container's write arrives".into())
    }

    pub async fn lock(&self) -> Result<String> {
        let file = File::create_new(self.shared.join("lock"))?;
        let state = async || self.in_container(&["try-lock", "/shared/lock"], |_| {}).await;
        file.lock()?;
        if state().await? != "held" {
            let cause = "the container can take a lock that the host holds";
            if driver::features_of(&existing(self.machine)?).has_foreign_file_server {
                bail!(Skipped(format!("{cause}, which Apple's file server does not prevent")));
            }
            bail!(cause);
        }
        file.unlock()?;
        ensure!(
            state().await? == "free",
            "the container cannot take a lock that the host has released"
        );
        Ok("the host's lock blocks the container".into())
    }

    pub async fn port(&self) -> Result<String> {
        let api = self.api()?;
        let greet = async {
            let containers = api.containers().await?;
            let port =
                containers.iter().flat_map(|container| container.published(api.engine)).next();
            let port = port.context("the engine lists no published port")?;
            let address = control::forwarded(self.machine, port.in_guest, "the container").await?;
            answer_of(TcpStream::connect(address).await?).await
        };
        let answer = self.in_time("the port's response", greet).await?;
        ensure!(answer == GREETING, "the published port answers {answer:?}");
        Ok("the host reaches a published port".into())
    }

    pub async fn dns(&self) -> Result<String> {
        let resolve = async |name: &str| {
            let found = self.in_container(&["resolve", name], |_| {}).await;
            found.with_context(|| format!("cannot resolve {name}"))
        };
        let gateway = resolve("host.docker.internal").await?;
        ensure!(gateway.parse() == Ok(GATEWAY), "host.docker.internal is {gateway}");
        // Slipway looks this name up anyway, so the test tells no one anything new.
        let mirror: hyper::Uri = self.resolved.settings.package_mirrors().debian.parse()?;
        let name =
            mirror.host().filter(|name| name.trim_matches(['[', ']']).parse::<IpAddr>().is_err());
        let name = name.context(Skipped("Debian's mirror has no name to look up".into()))?;
        if let Err(cause) = resolve(name).await {
            let on_host = tokio::time::timeout(HOST_LOOKUP_TIMEOUT, lookup_host((name, 0))).await;
            let is_known = on_host.into_iter().flatten().flatten().any(|address| address.is_ipv4());
            ensure!(is_known, Skipped("the host itself cannot resolve Debian's mirror".into()));
            return Err(cause);
        }
        Ok("the container resolves the host and Debian's mirror".into())
    }

    pub async fn snapshot(&self) -> Result<String> {
        let Self { machine, reporter, .. } = *self;
        let record = existing(machine)?;
        let api = self.api()?;
        let run = async |script: &str| {
            let command = api.engine.script(script, &[&format!("{DATA_DISK}/{SELFTEST_NAME}")]);
            self.in_time("the guest's response", api.agent.run(command)).await
        };
        let boot = run(r#"echo saved >"$1"; cat /proc/sys/kernel/random/boot_id"#).await?;
        let snapshot = machine.snapshot(&Name("selftest".into()));
        save::save(machine, &record, &snapshot, reporter).await?;
        run(r#"echo later >"$1"; sync "$1""#).await?;
        stop::halt(machine, true).await?;
        snapshot.install(
            machine,
            &record,
            driver::of(record.backend).features(),
            true,
            reporter,
        )?;
        self.bring_up(self.resolved).await?;
        ensure!(run(r#"cat "$1""#).await?.trim() == "saved", "the disk is not as it was saved");
        if snapshot.manifest()?.memory_of.is_none() {
            return Ok("the disk is restored; this backend saves no memory".into());
        }
        ensure!(
            run("cat /proc/sys/kernel/random/boot_id").await? == boot,
            "the guest has booted again"
        );
        Ok("the disk and the memory are restored".into())
    }

    pub async fn cluster(&self, clusters: Vec<Plan>) -> Result<String> {
        let mut resolved = self.resolved.clone();
        resolved.clusters = clusters;
        self.bring_up(&resolved).await?;
        Ok("its nodes are Ready".into())
    }
}
