//! `status` and `list`.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use slipway_guest::protocol::{EngineState, Health};

use crate::activity::Activity;
use crate::backend::Backend;
use crate::cli::Format;
use crate::config::values::{Name, choice};
use crate::config::{Mount, Size};
use crate::engine::Engine;
use crate::machine::{Machine, Record, check_free_space};
use crate::paths::Paths;
use crate::shares::Shared;
use crate::supervisor::PortStatus;
use crate::supervisor::control::{self, Request};
use crate::{cluster, registry, ui};

const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
const CPU_SAMPLE: Duration = Duration::from_millis(250);

choice!(State, "a state", {
    Absent = "absent", Stopped = "stopped", Starting = "starting", Running = "running",
    Failed = "failed", Stopping = "stopping", Suspended = "suspended",
});

/// The JSON form is stable: it only ever gains keys.
#[derive(Serialize)]
struct Status {
    profile: Name,
    state: State,
    /// The command that is changing the machine.
    activity: Option<Activity>,
    backend: Option<Backend>,
    /// How many times slower the guest's clock runs.
    clock_slowdown: Option<u8>,
    engine: Option<Engine>,
    cpus: Option<u8>,
    memory_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    /// Not set for containerd, which has no Docker API.
    docker_host: Option<String>,
    registry: Option<String>,
    kubeconfig: Option<PathBuf>,
    clusters: Vec<Name>,
    /// For each, `Ready` or what it lacks. `list` does not ask.
    cluster_health: BTreeMap<Name, String>,
    ports: Vec<PortStatus>,
    mounts: Vec<Shared>,
    uptime_seconds: Option<u64>,
    /// Of all the machine's CPUs, over a moment. `list` does not measure it.
    cpu_percent: Option<u64>,
    memory_used_bytes: Option<u64>,
    disk_used_bytes: Option<u64>,
    /// What the sparse disk takes of the host's.
    disk_stored_bytes: Option<u64>,
    /// How often each has died and been started again in this boot. `list` does not ask.
    engine_restarts: Option<u32>,
    agent_restarts: Option<u32>,
    /// Why the engine or the machine has failed, or cannot go on.
    error: Option<String>,
}

async fn health(machine: &Machine) -> Option<Health> {
    tokio::time::timeout(ANSWER_PATIENCE, machine.agent().health()).await.ok()?.ok()
}

async fn cpu_percent(machine: &Machine) -> Option<u64> {
    let earlier = health(machine).await?.cpu_ticks;
    tokio::time::sleep(CPU_SAMPLE).await;
    health(machine).await?.cpu_percent_since(earlier)
}

async fn inspect(machine: &Machine) -> Result<Status> {
    let record = Record::load(machine)?;
    let supervisor = control::ask(machine, Request::Status).await.ok();
    let health: Option<Health> = match &supervisor {
        Some(_) => health(machine).await,
        None => None,
    };
    let activity = machine.activity();
    let is_being_started =
        activity.as_ref().is_some_and(|own| own.starts_the_machine && own.step.is_some());
    let (state, error) = match (&supervisor, health.as_ref().map(|health| &health.engine)) {
        _ if is_being_started => (State::Starting, None),
        (None, _) if record.is_none() => (State::Absent, None),
        (None, _) if machine.suspension().exists() => (State::Suspended, None),
        (None, _) => (State::Stopped, std::fs::read_to_string(machine.failure_file()).ok()),
        (Some(supervisor), _) if supervisor.is_stopping => (State::Stopping, None),
        (_, Some(EngineState::Ready)) => (State::Running, None),
        (_, Some(EngineState::Failed { log })) => (State::Failed, Some(log.clone())),
        (_, _) => (State::Starting, None),
    };
    let full_disk = supervisor.as_ref().and_then(|_| check_free_space(&machine.directory).err());
    let error = error.or(full_disk.map(|cause| format!("the guest's writes wait, since {cause}")));
    let spec = record.as_ref().map(|record| &record.spec);
    let clusters: Vec<Name> =
        record.iter().flat_map(|record| record.clusters.keys().cloned()).collect();
    Ok(Status {
        profile: machine.profile.clone(),
        state,
        activity,
        clock_slowdown: record.as_ref().map(|record| record.clock_slowdown.0),
        backend: record.as_ref().map(|record| record.backend),
        engine: spec.map(|spec| spec.engine),
        cpus: spec.map(|spec| spec.cpus),
        memory_bytes: spec.map(|spec| spec.memory_bytes),
        disk_bytes: spec.map(|spec| spec.disk_bytes),
        docker_host: spec
            .is_none_or(|spec| spec.engine.has_docker_api())
            .then(|| machine.docker_host()),
        registry: spec.and_then(|spec| spec.registry).map(registry::name),
        kubeconfig: (!clusters.is_empty()).then(|| machine.kubeconfig()),
        clusters,
        cluster_health: BTreeMap::new(),
        ports: supervisor.map(|supervisor| supervisor.ports).unwrap_or_default(),
        mounts: record.map(|record| record.shares.0).unwrap_or_default(),
        uptime_seconds: health.as_ref().map(|health| health.uptime_seconds),
        cpu_percent: None,
        engine_restarts: None,
        agent_restarts: None,
        memory_used_bytes: health.as_ref().map(|health| health.memory_used_bytes),
        disk_used_bytes: health.as_ref().map(|health| health.disk_used_bytes),
        disk_stored_bytes: machine.written_disk().metadata().ok().map(|disk| disk.blocks() * 512),
        error,
    })
}

const COLUMNS: [&str; 8] =
    ["profile", "state", "backend", "engine", "cpus", "memory", "disk", "clusters"];

impl Status {
    fn cells(&self) -> [String; 8] {
        fn shown(value: Option<impl ToString>) -> String {
            value.map_or("-".into(), |value| value.to_string())
        }
        [
            self.profile.to_string(),
            self.state.to_string(),
            shown(self.backend),
            shown(self.engine),
            shown(self.cpus),
            shown(self.memory_bytes.map(Size)),
            shown(self.disk_bytes.map(Size)),
            shown(
                self.clusters
                    .iter()
                    .map(Name::to_string)
                    .reduce(|all, name| format!("{all},{name}")),
            ),
        ]
    }
}

pub async fn status(machine: &Machine, format: &Format) -> Result<()> {
    let mut status = inspect(machine).await?;
    if let (Some(_), Some(record)) = (status.uptime_seconds, Record::load(machine)?) {
        for name in &status.clusters {
            status
                .cluster_health
                .insert(name.clone(), cluster::health(machine, &record, name).await);
        }
    }
    if status.state == State::Running {
        status.cpu_percent = cpu_percent(machine).await;
        let restarts = tokio::time::timeout(ANSWER_PATIENCE, machine.agent().restarts()).await;
        (status.engine_restarts, status.agent_restarts) =
            restarts.ok().and_then(Result::ok).unzip();
    }
    if format.json {
        return ui::print_json(&status);
    }
    let mut rows: Vec<(&str, String)> = COLUMNS.into_iter().zip(status.cells()).collect();
    rows.extend(
        status.cluster_health.iter().map(|(name, own)| ("cluster", format!("{name}: {own}"))),
    );
    if let Some(Activity { command, step, detail, .. }) = status.activity {
        rows.push(("command", command));
        let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
        rows.extend(step.map(|step| ("step", step + &detail)));
    }
    let slowdown = status.clock_slowdown.filter(|factor| *factor > 1);
    rows.extend(slowdown.map(|factor| ("clock", format!("{factor} times slower, for emulation"))));
    let size = |bytes| Size(bytes).roughly();
    rows.extend(status.cpu_percent.map(|percent| ("cpu in use", format!("{percent}%"))));
    rows.extend(status.memory_used_bytes.map(|bytes| ("memory in use", size(bytes))));
    rows.extend(status.disk_used_bytes.map(|bytes| ("disk in use", size(bytes))));
    rows.extend(status.disk_stored_bytes.map(|bytes| ("disk on the host", size(bytes))));
    let restarts =
        [("engine restarts", status.engine_restarts), ("agent restarts", status.agent_restarts)];
    for (name, count) in restarts {
        rows.extend(count.filter(|count| *count > 0).map(|count| (name, count.to_string())));
    }
    let mount = |Shared { path, access, .. }| ("mount", Mount { path, access }.to_string());
    rows.extend(status.mounts.into_iter().map(mount));
    rows.extend(status.docker_host.map(|url| ("docker host", url)));
    rows.extend(status.registry.map(|name| ("registry", name)));
    rows.extend(status.kubeconfig.map(|path| ("kubeconfig", path.display().to_string())));
    rows.extend(status.ports.iter().map(|PortStatus { address, protocol, error, .. }| {
        (
            "port",
            format!(
                "{address}/{protocol}{}",
                error
                    .as_ref()
                    .map(|cause| format!(" is not forwarded: {cause}"))
                    .unwrap_or_default()
            ),
        )
    }));
    rows.extend(status.error.map(|error| ("error", error)));
    ui::print_table(&rows.into_iter().map(|(name, value)| [name.into(), value]).collect::<Vec<_>>())
}

pub async fn list(paths: &Paths, format: &Format) -> Result<()> {
    let mut machines = Vec::new();
    for machine in Machine::all(paths) {
        machines.push(inspect(&machine).await?);
    }
    if format.json {
        return ui::print_json(&machines);
    }
    ui::print_table(
        &[COLUMNS.map(str::to_uppercase)]
            .into_iter()
            .chain(machines.iter().map(Status::cells))
            .collect::<Vec<_>>(),
    )
}
