//! `debug`: the guest's tools, beside a container that may have none.

use anyhow::{Context, Result};
use serde_json::Value;
use slipway_guest::boot::AGENT_PATH;
use slipway_guest::debug::{ARGUMENT, Stopped, Subject};

use crate::config::values::Name;
use crate::discovery::{Discovery, Pod};
use crate::engine::{EngineApi, first_process, layers};
use crate::integrations::ssh::{self, RemoteTerminal};
use crate::model::error::bad_input;
use crate::ops::Slipway;
use crate::ops::clusters::workloads;
use crate::store::Record;
use crate::supervisor::control::Awake;

const KUBERNETES_NAMESPACE: &str = "k8s.io";

/// Returns the source and the target of each bind mount in `list`, with outer mounts first. `keys`
/// names those two fields.
fn bind_mounts(list: &Value, keys: [&str; 2]) -> Vec<(String, String)> {
    let pair = |mount: &Value| {
        let [source, target] =
            keys.map(|key| mount[key].as_str().filter(|path| path.starts_with('/')));
        Some((source?.to_owned(), target.filter(|path| !path.starts_with("/dev/"))?.to_owned()))
    };
    let mut mounts: Vec<_> = list.as_array().into_iter().flatten().filter_map(pair).collect();
    mounts.sort_by(|one, other| one.1.cmp(&other.1));
    mounts
}

async fn of_container(api: &EngineApi, record: &Record, name: &str) -> Result<Subject> {
    let attempt = || format!("cannot debug {name} (for a pod, write pod/NAME)");
    let inspection = api.describe(name).await.with_context(attempt)?;
    if let Some(pid) = first_process(&inspection) {
        return Ok(Subject::Running(pid));
    }
    Ok(Subject::Stopped(Stopped {
        layers: api.layers_of(&api.engine.image_store(record), &inspection).await?,
        mounts: bind_mounts(&inspection["Mounts"], ["Source", "Destination"]),
        is_rootless: api.engine.features().is_rootless,
        ..Stopped::default()
    }))
}

async fn of_pod(api: &EngineApi, pod: &Pod, container: Option<&str>) -> Result<Subject> {
    let id = match pod.container(api, container).await? {
        (_, Some(pid)) => return Ok(Subject::Running(pid)),
        (id, None) => id,
    };
    let in_node = |argv: &[&str]| {
        api.agent.run(api.engine.client_command(&[&["exec", pod.node()], argv].concat()))
    };
    let describe =
        ["ctr", "--namespace", KUBERNETES_NAMESPACE, "containers", "info", "--spec", &id];
    let specification: Value = serde_json::from_str(&in_node(&describe).await?)?;
    Ok(Subject::Stopped(Stopped {
        layers: layers::of_snapshot(
            &in_node(&layers::snapshot_query(KUBERNETES_NAMESPACE, &id)).await?,
        )?,
        mounts: bind_mounts(&specification["mounts"], ["source", "destination"]),
        node: Some(api.process_of(pod.node()).await?),
        pod: pod.process_of_network(api).await?,
        is_rootless: api.engine.features().is_rootless,
    }))
}

impl Slipway {
    /// Returns the guest's command line, to which the user's command is appended.
    async fn debugger(
        &self,
        target: &str,
        container: Option<&str>,
    ) -> Result<(Vec<String>, Awake)> {
        let machine = &self.machine;
        let (record, awake) = crate::ops::running(machine).await?;
        let api = EngineApi::of(machine, &record);
        let discovery = Discovery::new(machine, api.clone());
        let clusters: Vec<Name> = record.clusters.keys().cloned().collect();
        let resolved = workloads::resolve_workload(&discovery, &clusters, target).await?;
        let subject = match (resolved.strip_prefix("pod/"), container) {
            (Some(path), _) => of_pod(&api, &discovery.pod(path).await?, container).await?,
            (None, None) => of_container(&api, &record, target).await?,
            (None, Some(_)) => bad_input!("--container is for a pod; write pod/{target}"),
        };
        let agent = [
            "sudo".into(),
            format!("/{AGENT_PATH}"),
            ARGUMENT.into(),
            serde_json::to_string(&subject)?,
        ];
        Ok((agent.into(), awake))
    }

    /// Runs a command, or a shell if `argv` is empty, in the namespaces of a container, of
    /// `pod/NAME` or of a pod of `deploy/NAME`. It uses this process's standard input and output.
    /// `container` chooses among a pod's containers. Returns the exit code.
    pub async fn debug(
        &self,
        target: &str,
        container: Option<&str>,
        argv: &[String],
    ) -> Result<u8> {
        let (debugger, _awake) = self.debugger(target, container).await?;
        ssh::run_until_terminated(&self.machine, &[&debugger, argv].concat(), None).await
    }

    /// Opens the shell of [`Self::debug`] on a remote terminal.
    pub async fn debug_on(
        &self,
        terminal: RemoteTerminal,
        target: &str,
        container: Option<&str>,
    ) -> Result<u8> {
        let (debugger, _awake) = self.debugger(target, container).await?;
        ssh::run_on(terminal, &self.machine, &debugger).await
    }
}
