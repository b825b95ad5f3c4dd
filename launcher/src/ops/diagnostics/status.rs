//! `status` and `list`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use slipway_guest::contract::Check;
use slipway_guest::protocol::{EngineState, Health};
use slipway_share::Access;

use crate::agent::Agent;
use crate::cluster;
use crate::config::shares::Shared;
use crate::config::values::Name;
use crate::engine::{self, registry};
use crate::model::backend::Backend;
use crate::model::engine::EngineKind;
use crate::model::error;
use crate::model::scalar::choice;
use crate::ops::Slipway;
use crate::ops::lifecycle::problems;
use crate::platform::activity::Activity;
use crate::store::{Machine, Record, check_free_space, last_failure};
use crate::supervisor::control::{self, Phase};
use crate::supervisor::{NamesStatus, PortStatus};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const CPU_SAMPLE: Duration = Duration::from_millis(250);

choice!(/// What a machine is doing.
State, "a state", {
    Absent = "absent", Stopped = "stopped", Starting = "starting", Running = "running",
    Failed = "failed", Stopping = "stopping", Suspended = "suspended", Unresponsive = "unresponsive",
    Asleep = "asleep",
});

/// The current status of a machine. The JSON form is stable: keys are only ever added.
#[derive(Clone, Serialize, JsonSchema)]
pub struct Status {
    /// The profile's name.
    pub profile: Name,
    /// The machine's current state.
    pub state: State,
    /// The command that is currently changing the machine, or null if there is none.
    pub activity: Option<Activity>,
    /// The backend that the machine was last started with.
    pub backend: Option<Backend>,
    /// The factor by which the guest's clock is slowed. 1 means real time.
    pub clock_slowdown: Option<u8>,
    /// The container engine.
    pub engine: Option<EngineKind>,
    /// The number of virtual CPUs.
    pub cpus: Option<u8>,
    /// The size of the guest's memory, in bytes.
    pub memory_bytes: Option<u64>,
    /// The size of the data disk, in bytes.
    pub disk_bytes: Option<u64>,
    /// The value for `DOCKER_HOST`. It is null for containerd, which has no Docker API.
    pub docker_host: Option<String>,
    /// The local registry's host name and port, or null if it is disabled.
    pub registry: Option<String>,
    /// The path of a kubeconfig file that contains only this machine's clusters, or null if it has
    /// none.
    pub kubeconfig: Option<PathBuf>,
    /// The names of the clusters that Slipway has created in this machine.
    pub clusters: Vec<Name>,
    /// The health of each cluster: `Ready`, or the reason why it is not ready. `list` leaves this
    /// empty.
    pub cluster_health: BTreeMap<Name, String>,
    /// The ports that are forwarded to the host, including those whose forward failed.
    pub ports: Vec<PortStatus>,
    /// The status of the proxy that serves containers and Services by name. It is null if the proxy
    /// is disabled or the machine is not running.
    pub names: Option<NamesStatus>,
    /// The host directories that are shared with the guest.
    pub mounts: Vec<Shared>,
    /// The seconds since the guest booted, by the guest's clock.
    pub uptime_seconds: Option<u64>,
    /// The current CPU usage as a percentage of all the machine's CPUs, from 0 to 100. `list` and
    /// status events do not measure it.
    pub cpu_percent: Option<u64>,
    /// The memory in use, in bytes, as reported by the guest.
    pub memory_used_bytes: Option<u64>,
    /// The space in use on the data disk, in bytes, as reported by the guest.
    pub disk_used_bytes: Option<u64>,
    /// The bytes that the sparse data disk occupies on the host, including data shared with
    /// snapshots.
    pub disk_stored_bytes: Option<u64>,
    /// The part of `disk_stored_bytes` that belongs to a deleted snapshot and has not been merged
    /// yet.
    pub deleted_snapshot_bytes: Option<u64>,
    /// The number of times that the engine has died and been restarted since boot. It is null in
    /// `list`.
    pub engine_restarts: Option<u32>,
    /// The number of times that the guest's agent has been restarted since boot. It is null in
    /// `list`.
    pub agent_restarts: Option<u32>,
    /// Problems found in the machine, such as a resource that is running out, each with its fix.
    /// `list` leaves this empty.
    #[schemars(with = "Vec<problems::Finding>")]
    pub problems: Vec<Check>,
    /// Why the engine or the machine failed or is blocked, or null if there is no error.
    pub error: Option<String>,
}

async fn health(machine: &Machine) -> Option<Health> {
    tokio::time::timeout(ANSWER_TIMEOUT, Agent::of(machine).health()).await.ok()?.ok()
}

async fn cpu_percent(machine: &Machine) -> Option<u64> {
    let earlier = health(machine).await?.cpu_ticks;
    tokio::time::sleep(CPU_SAMPLE).await;
    health(machine).await?.cpu_percent_since(earlier)
}

/// The state of a machine without a supervisor, and why it last failed.
fn state_at_rest(machine: &Machine, record: Option<&Record>) -> (State, Option<String>) {
    if record.is_none() {
        (State::Absent, None)
    } else if machine.suspension().exists() {
        (State::Suspended, None)
    } else {
        (State::Stopped, last_failure::read(machine).map(|failure| failure.to_string()))
    }
}

/// The supervisor knows the machine's phase, and only the guest knows the state of its engine.
fn state_in(
    phase: Phase,
    health: Option<&Health>,
    has_command: bool,
    machine: &Machine,
) -> (State, Option<String>) {
    match (phase, health.map(|health| &health.engine)) {
        (Phase::Suspended | Phase::Stopping, _) => (State::Stopping, None),
        (Phase::Asleep | Phase::Waking, _) => (State::Asleep, None),
        (_, Some(EngineState::Ready)) => (State::Running, None),
        (_, Some(EngineState::Failed { log })) => (State::Failed, Some(log.clone())),
        (_, Some(EngineState::Starting)) | (Phase::Starting, None) => (State::Starting, None),
        // A command that saves the guest pauses it, and reports a hang itself.
        (Phase::Running | Phase::Saving, None) if has_command => (State::Running, None),
        (Phase::Running | Phase::Saving, None) => {
            (State::Unresponsive, Some(control::unresponsive(machine, "the guest").to_string()))
        }
    }
}

async fn inspect(machine: &Machine, record: Option<&Record>) -> (Status, Option<Health>) {
    let mut supervisor = control::status(machine).await;
    let mut guest = None;
    if matches!(&supervisor, Ok(Some(status)) if !status.phase.is_asleep()) {
        guest = health(machine).await;
        // A save, a sleep or a stop that began meanwhile would explain the guest's silence.
        if guest.is_none() {
            let later = control::status(machine).await;
            if !matches!(&later, Ok(Some(status)) if status.phase == Phase::Running) {
                supervisor = later;
            }
        }
    }
    let health = guest;
    let activity = machine.activity();
    let is_being_started = activity
        .as_ref()
        .is_some_and(|activity| activity.starts_the_machine && activity.step.is_some());
    let (state, error) = match &supervisor {
        _ if is_being_started => (State::Starting, None),
        Err(silence) => (State::Unresponsive, Some(silence.to_string())),
        Ok(None) => state_at_rest(machine, record),
        Ok(Some(status)) => state_in(status.phase, health.as_ref(), activity.is_some(), machine),
    };
    let supervisor = supervisor.ok().flatten();
    let full_disk = supervisor.as_ref().and_then(|_| check_free_space(&machine.directory).err());
    let error = full_disk.map(|cause| format!("the guest's writes wait, since {cause}")).or(error);
    let spec = record.map(|record| &record.spec);
    let clusters: Vec<Name> =
        record.iter().flat_map(|record| record.clusters.keys().cloned()).collect();
    let stored_disk = machine.stored_disk();
    let shares = record.into_iter().flat_map(Record::all_shares).flat_map(|shares| &shares.0);
    let status = Status {
        profile: machine.profile.clone(),
        state,
        activity,
        clock_slowdown: record.map(|record| record.clock_slowdown.0),
        backend: record.map(|record| record.backend),
        engine: spec.map(|spec| spec.engine),
        cpus: spec.map(|spec| spec.cpus),
        memory_bytes: spec.map(|spec| spec.memory_bytes),
        disk_bytes: spec.map(|spec| spec.disk_bytes),
        docker_host: spec
            .is_none_or(|spec| engine::of(spec.engine).features().has_docker_api)
            .then(|| machine.docker_host()),
        registry: spec.and_then(|spec| spec.registry).map(registry::name),
        kubeconfig: (!clusters.is_empty()).then(|| machine.kubeconfig()),
        clusters,
        cluster_health: BTreeMap::new(),
        names: supervisor.as_ref().and_then(|supervisor| supervisor.names.clone()),
        ports: supervisor.map(|supervisor| supervisor.ports).unwrap_or_default(),
        mounts: shares
            .filter(|share| !share.is_temporary || share.access != Access::Hidden)
            .cloned()
            .collect(),
        uptime_seconds: health.as_ref().map(|health| health.uptime_seconds),
        cpu_percent: None,
        engine_restarts: None,
        agent_restarts: None,
        memory_used_bytes: health.as_ref().map(|health| health.memory_used_bytes),
        disk_used_bytes: health.as_ref().map(|health| health.disk_used_bytes),
        disk_stored_bytes: stored_disk.as_ref().map(|disk| disk.bytes),
        deleted_snapshot_bytes: stored_disk.map(|disk| disk.of_deleted_snapshot),
        problems: Vec::new(),
        error,
    };
    (status, health)
}

/// The status, without the fields that are slow to measure.
pub(in crate::ops) async fn glance(machine: &Machine) -> (Status, Option<Health>) {
    match Record::load(machine) {
        Ok(record) => inspect(machine, record.as_ref()).await,
        Err(damage) => {
            let (status, error) = (inspect(machine, None).await.0, Some(error::describe(&damage)));
            (Status { state: State::Failed, error, ..status }, None)
        }
    }
}

/// The status fields that need extra work in the guest.
#[derive(Clone, Default)]
pub(in crate::ops) struct Findings {
    problems: Vec<Check>,
    cluster_health: BTreeMap<Name, String>,
    restarts: Option<(u32, u32)>,
}

impl Findings {
    /// The caller must have checked that the guest responds.
    pub async fn of(machine: &Machine, record: &Record, state: State) -> Self {
        let mut findings =
            Self { problems: problems::find(machine, record).await, ..Self::default() };
        for name in record.clusters.keys() {
            findings
                .cluster_health
                .insert(name.clone(), cluster::health(machine, record, name).await);
        }
        if state == State::Running {
            let restarts =
                tokio::time::timeout(ANSWER_TIMEOUT, Agent::of(machine).restarts()).await;
            findings.restarts = restarts.ok().and_then(Result::ok);
        }
        findings
    }

    pub fn add_to(self, status: &mut Status) {
        (status.problems, status.cluster_health) = (self.problems, self.cluster_health);
        (status.engine_restarts, status.agent_restarts) = self.restarts.unzip();
    }
}

impl Slipway {
    /// Returns the machine's state, resource usage and cluster health.
    pub async fn status(&self) -> Result<Status> {
        let machine = &self.machine;
        let record = Record::load(machine)?;
        let (mut status, health) = inspect(machine, record.as_ref()).await;
        machine.typo_hint().inspect(|hint| self.reporter.say(hint));
        if let (Some(_), Some(record)) = (health, record) {
            if status.state == State::Running {
                status.cpu_percent = cpu_percent(machine).await;
            }
            Findings::of(machine, &record, status.state).await.add_to(&mut status);
        }
        Ok(status)
    }

    /// Returns the status of every profile's machine, without the fields that are slow to measure.
    pub async fn list(&self) -> Result<Vec<Status>> {
        let mut machines = Vec::new();
        for machine in Machine::all(&self.paths) {
            machines.push(glance(&machine).await.0);
        }
        Ok(machines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_hangs_is_unresponsive_once_its_command_is_gone() {
        let directory = tempfile::tempdir().unwrap();
        let machine = Machine::open(directory.path().join("default")).unwrap();
        assert_eq!(state_in(Phase::Saving, None, true, &machine), (State::Running, None));

        let (state, error) = state_in(Phase::Saving, None, false, &machine);
        assert_eq!(state, State::Unresponsive);
        assert!(error.unwrap().contains("down --force"));
    }
}
