//! `events` and `status --watch`: a stream of changes to machines, whichever command causes them.
//! Following it neither wakes a machine nor keeps one awake.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::config::values::Name;
use crate::engine::{ALL_CHANGES, EngineApi};
use crate::ops::Slipway;
use crate::ops::diagnostics::status::{self, Findings, State, Status};
use crate::ops::diagnostics::usage::{Reading, Usage};
use crate::ops::lifecycle::snapshot::{self, SnapshotSummary};
use crate::ops::sandbox::named::SandboxSummary;
use crate::platform::activity::Activity;
use crate::store::{Machine, Record};
use crate::supervisor::control::Phases;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
const FINDINGS_INTERVAL: Duration = Duration::from_secs(30);
/// Coalesces a burst of engine events, so that the containers are not listed for each one.
const CONTAINERS_PAUSE: Duration = Duration::from_millis(500);

/// An event in the event stream. The stream begins with the current state, and then reports each
/// change. The JSON form is stable: keys and event types are only ever added.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A machine's status changed, other than its resource usage or activity. A deleted machine has
    /// the state `absent`.
    Status {
        /// The machine's current status.
        status: Box<Status>,
    },
    /// A command that changes a machine started, made progress or finished.
    Progress {
        /// The machine's profile.
        profile: Name,
        /// The command and its current step, or null once it has finished.
        activity: Option<Activity>,
    },
    /// A machine's resource usage. It is sent about every two seconds while the guest responds.
    Usage {
        /// The machine's profile.
        profile: Name,
        /// The resource usage, measured since the previous sample.
        usage: Usage,
    },
    /// A container was created or removed, or its name, state or health changed.
    Container {
        /// The machine's profile.
        profile: Name,
        /// The container's ID.
        id: String,
        /// The container's name.
        name: String,
        /// The container's state as the engine reports it, or `removed`.
        state: String,
        /// The result of the container's health check, or null if there is none.
        health: Option<String>,
    },
    /// The list of a machine's snapshots changed.
    Snapshots {
        /// The machine's profile.
        profile: Name,
        /// All of the machine's snapshots.
        snapshots: Vec<SnapshotSummary>,
    },
    /// The list of named sandboxes changed.
    Sandboxes {
        /// All named sandboxes.
        sandboxes: Vec<SandboxSummary>,
    },
}

/// Sends an event only if it differs from the last one.
struct Topic<'a> {
    events: &'a mpsc::Sender<Event>,
    last: Option<Value>,
}

impl Topic<'_> {
    async fn offer(&mut self, essence: Value, event: Event) {
        if self.last.replace(essence.clone()) != Some(essence) {
            let _ = self.events.send(event).await;
        }
    }
}

fn without_usage(status: &Status) -> Value {
    json!(Status {
        activity: None,
        uptime_seconds: None,
        memory_used_bytes: None,
        disk_used_bytes: None,
        disk_stored_bytes: None,
        deleted_snapshot_bytes: None,
        ..status.clone()
    })
}

struct Watcher {
    machine: Machine,
    events: mpsc::Sender<Event>,
    is_running: watch::Sender<bool>,
    /// Notified when the status may have changed.
    changed: Notify,
    findings: RefCell<Findings>,
}

impl Watcher {
    fn profile(&self) -> Name {
        self.machine.profile.clone()
    }

    async fn follow_progress(&self) -> Infallible {
        let mut last = None;
        loop {
            let activity = self.machine.activity();
            if activity != last {
                let step = |activity: &Option<Activity>| {
                    activity.as_ref().map(|activity| activity.step.clone())
                };
                if step(&activity) != step(&last) {
                    self.changed.notify_one();
                }
                last.clone_from(&activity);
                let _ =
                    self.events.send(Event::Progress { profile: self.profile(), activity }).await;
            }
            sleep(PROGRESS_INTERVAL).await;
        }
    }

    /// Triggers a status refresh as soon as the supervisor reports a new phase or exits.
    async fn follow_phases(&self) -> Infallible {
        loop {
            let mut phases = Phases::follow(&self.machine).await;
            if phases.next().await.is_some() {
                while phases.next().await.is_some() {
                    self.changed.notify_one();
                }
                self.changed.notify_one();
            }
            sleep(STATUS_INTERVAL).await;
        }
    }

    async fn follow_status(&self) -> Infallible {
        let mut of_status = Topic { events: &self.events, last: None };
        let mut of_snapshots = Topic { events: &self.events, last: None };
        let mut earlier: Option<Reading> = None;
        loop {
            let (mut status, health) = status::glance(&self.machine).await;
            let is_running = status.state == State::Running;
            self.is_running.send_if_modified(|was_running| {
                std::mem::replace(was_running, is_running) != is_running
            });
            if !is_running {
                self.findings.take();
            }
            self.findings.borrow().clone().add_to(&mut status);
            of_status.offer(without_usage(&status), Event::Status { status: status.into() }).await;
            let snapshots = snapshot::summaries(&self.machine).into_iter().flatten().collect();
            let event = Event::Snapshots { profile: self.profile(), snapshots };
            of_snapshots.offer(json!(event), event).await;

            let reading = health.map(|health| (Instant::now(), health));
            match (&earlier, reading) {
                (Some(first), Some(_)) if first.0.elapsed() < STATUS_INTERVAL => {}
                (Some(first), Some(second)) => {
                    let usage = Usage::between(&self.machine, first, &second).await;
                    let _ = self.events.send(Event::Usage { profile: self.profile(), usage }).await;
                    earlier = Some(second);
                }
                (_, reading) => earlier = reading,
            }
            let _ = timeout(STATUS_INTERVAL, self.changed.notified()).await;
        }
    }

    async fn follow_findings(&self) -> Infallible {
        loop {
            if let Ok(Some(record)) = Record::load(&self.machine) {
                let findings = Findings::of(&self.machine, &record, State::Running).await;
                self.findings.replace(findings);
                self.changed.notify_one();
            }
            sleep(FINDINGS_INTERVAL).await;
        }
    }

    async fn follow_containers(&self, known: &mut BTreeMap<String, ContainerState>) -> Infallible {
        let Ok(Some(record)) = Record::load(&self.machine) else {
            return std::future::pending().await;
        };
        let (api, changed) = (EngineApi::of(&self.machine, &record), Notify::new());
        let listen = async {
            loop {
                let _ = api.follow(ALL_CHANGES, &changed).await;
                sleep(STATUS_INTERVAL).await;
            }
        };
        let compare = async {
            loop {
                changed.notified().await;
                let Ok(all) = api.containers().await else { continue };
                let now = all.into_iter().map(|container| {
                    (container.id, (container.name, container.state, container.health))
                });
                for (id, (name, state, health)) in changes(known, now.collect()) {
                    let event =
                        Event::Container { profile: self.profile(), id, name, state, health };
                    let _ = self.events.send(event).await;
                }
                self.changed.notify_one();
                sleep(CONTAINERS_PAUSE).await;
            }
        };
        let (never, _) = tokio::join!(listen, compare);
        never
    }

    async fn follow_guest(&self) -> Infallible {
        let (mut is_running, mut known) = (self.is_running.subscribe(), BTreeMap::new());
        loop {
            let _ = is_running.wait_for(|is_running| *is_running).await;
            tokio::select! {
                _ = is_running.wait_for(|is_running| !is_running) => {}
                never = self.follow_findings() => match never {},
                never = self.follow_containers(&mut known) => match never {},
            }
        }
    }

    async fn run(machine: Machine, events: mpsc::Sender<Event>) -> Infallible {
        let (is_running, changed, findings) = Default::default();
        let this = Self { machine, events, is_running, changed, findings };
        tokio::join!(
            this.follow_phases(),
            this.follow_progress(),
            this.follow_status(),
            this.follow_guest()
        )
        .0
    }
}

/// A container's name, state and health.
type ContainerState = (String, String, Option<String>);

/// Replaces `known` with `now`, and returns the containers that were removed, added or changed.
fn changes(
    known: &mut BTreeMap<String, ContainerState>,
    now: BTreeMap<String, ContainerState>,
) -> Vec<(String, ContainerState)> {
    let mut before = std::mem::replace(known, now);
    let changed =
        known.clone().into_iter().filter(|(id, state)| before.remove(id).as_ref() != Some(state));
    let changed: Vec<_> = changed.collect();
    let gone = before.into_iter().map(|(id, (name, ..))| (id, (name, "removed".into(), None)));
    gone.chain(changed).collect()
}

impl Slipway {
    async fn watch_all(&self, events: &mpsc::Sender<Event>) -> Infallible {
        let (mut profiles, mut watchers) = (BTreeSet::new(), FuturesUnordered::new());
        let mut of_sandboxes = Topic { events, last: None };
        loop {
            let machines = [self.machine.clone()].into_iter().chain(Machine::all(&self.paths));
            let new = machines.filter(|machine| profiles.insert(machine.profile.clone()));
            watchers.extend(new.map(|machine| Watcher::run(machine, events.clone())));
            let sandboxes = async {
                let event = Event::Sandboxes { sandboxes: self.sandboxes().unwrap_or_default() };
                of_sandboxes.offer(json!(event), event).await;
                sleep(STATUS_INTERVAL / 2).await;
            };
            tokio::select! {
                () = sandboxes => {}
                Some(never) = watchers.next() => return never,
            }
        }
    }

    /// Calls `on_event` for each event of this machine until it fails. With `of_all`, the events
    /// cover every machine and sandbox.
    pub async fn events(
        &self,
        of_all: bool,
        mut on_event: impl AsyncFnMut(Event) -> Result<()>,
    ) -> Result<Infallible> {
        let (sender, mut events) = mpsc::channel(16);
        let watch = async {
            match of_all {
                true => self.watch_all(&sender).await,
                false => Watcher::run(self.machine.clone(), sender.clone()).await,
            }
        };
        let deliver = async {
            loop {
                on_event(events.recv().await.context("the events have ended")?).await?;
            }
        };
        tokio::select! {
            never = watch => Ok(never),
            failure = deliver => failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_container_that_has_come_changed_or_gone_is_told_of() {
        let list = |all: &[(&str, &str)]| {
            all.iter().map(|&(id, state)| (id.into(), (id.into(), state.into(), None))).collect()
        };
        let mut known = list(&[("a", "running"), ("b", "running"), ("c", "running")]);
        let told =
            changes(&mut known, list(&[("b", "running"), ("c", "exited"), ("d", "created")]));
        let told: Vec<_> =
            told.into_iter().map(|(id, (_, state, _))| format!("{id} {state}")).collect();
        assert_eq!(told, ["a removed", "c exited", "d created"]);
        assert_eq!(known.len(), 3);
    }
}
