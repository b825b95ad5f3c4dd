//! Version 1 of the API. Each endpoint calls one operation of the library.

use std::time::Duration;

use anyhow::Result;
use axum::http::Method;
use schemars::JsonSchema;
use serde::Deserialize;

use super::endpoint::{Api, Sink};
use crate::config::values::{Host, Name};
use crate::config::{Kubernetes, Switch};
use crate::ops::Slipway;
use crate::ops::containers::log_lines::LogLines;
use crate::ops::diagnostics::events::Event;
use crate::ops::sandbox::named::SandboxOptions;
use crate::ops::sandbox::run::options::Workdir;
use crate::ops::settings::resolve::Overrides;
use crate::ops::storage::{Approval, StorageKind};

const LINES: &str = "text/plain; charset=utf-8";

macro_rules! inputs {
    ($($name:ident $fields:tt)*) => {$(
        #[derive(Deserialize, JsonSchema)]
        struct $name $fields
    )*};
}

inputs! {
    Nothing {}
    Named { name: Name }
    Down {
        /// Stops the machine immediately, without a clean shutdown.
        #[serde(default)]
        force: bool,
    }
    Container {
        /// The container's name or ID.
        container: String,
    }
    ContainerLog {
        container: String,
        /// Returns all lines that contain this text, instead of the last 1,000 lines.
        #[serde(default)]
        search: String,
    }
    PodLog {
        name: Name,
        namespace: Host,
        pod: Host,
        container: Host,
        #[serde(default)]
        search: String,
    }
    Prune {
        kind: StorageKind,
        /// The storage group's fingerprint, so that only items it listed as unused are removed.
        fingerprint: String,
        /// Also removes named volumes.
        #[serde(default)]
        all: bool,
    }
    Restore {
        name: Name,
        /// Boots from the snapshot's disk, and ignores its saved memory.
        #[serde(default)]
        cold: bool,
    }
    NewSandbox {
        name: Name,
        /// The idle timeout, in seconds. The default is an hour.
        time_to_live: Option<u32>,
        #[serde(default)]
        no_network: bool,
        #[serde(default)]
        workdir: Workdir,
    }
    Fork {
        name: Name,
        /// The new sandbox's name.
        fork: Name,
        /// The idle timeout, in seconds. The default is the source sandbox's timeout.
        time_to_live: Option<u32>,
    }
    Extension {
        name: Name,
        /// The new idle timeout, in seconds. By default it is unchanged.
        time_to_live: Option<u32>,
    }
}

fn duration(seconds: Option<u32>) -> Option<Duration> {
    seconds.map(|seconds| Duration::from_secs(seconds.into()))
}

async fn stream_log(mut log: LogLines, sink: Sink) -> Result<()> {
    sink.send("").await?;
    while let Some(line) = log.next().await? {
        sink.send(line + "\n").await?;
    }
    Ok(())
}

fn machines(api: &mut Api) {
    api.stream::<_, Event>(
        ["/v1/events", "events", "Streams the events of all machines and sandboxes, one per line."],
        "application/x-ndjson",
        async |slipway: Slipway, Nothing {}, sink: Sink| {
            slipway.events(true, async |event| sink.send_json(&event).await).await.map(drop)
        },
    );
    api.read(
        ["/v1/machines", "list", "Lists all machines."],
        async |slipway: Slipway, Nothing {}| slipway.list().await,
    );
    api.read(
        [
            "/v1/machines/{profile}",
            "status",
            "Returns a machine's state, with its ports and names.",
        ],
        async |slipway: Slipway, Nothing {}| slipway.status().await,
    );
    api.read(
        [
            "/v1/machines/{profile}/doctor",
            "doctor",
            "Checks the host, and whether the machine is low on resources.",
        ],
        async |slipway: Slipway, Nothing {}| slipway.doctor(false).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/up",
            "up",
            "Starts or wakes a machine, and creates it if necessary.",
        ],
        async |slipway: Slipway, Nothing {}| slipway.up(&Overrides::default()).await,
    );
    api.change(
        Method::POST,
        ["/v1/machines/{profile}/restart", "restart", "Stops a machine, and starts it again."],
        async |slipway: Slipway, Nothing {}| slipway.restart(&Overrides::default()).await,
    );
    api.change(
        Method::POST,
        ["/v1/machines/{profile}/down", "down", "Stops a machine."],
        async |slipway: Slipway, Down { force }| slipway.down(force).await,
    );
    api.change(
        Method::POST,
        ["/v1/machines/{profile}/suspend", "suspend", "Saves a machine's memory, and stops it."],
        async |slipway: Slipway, Nothing {}| slipway.suspend().await,
    );
    api.change(
        Method::DELETE,
        ["/v1/machines/{profile}", "delete", "Removes a machine with all its data."],
        async |slipway: Slipway, Nothing {}| slipway.delete(true).await,
    );
}

fn containers(api: &mut Api) {
    api.read(
        [
            "/v1/machines/{profile}/containers",
            "containers",
            "Lists the containers, with their resource usage.",
        ],
        async |slipway: Slipway, Nothing {}| slipway.containers().await,
    );
    api.stream::<_, String>(
        [
            "/v1/machines/{profile}/containers/{container}/log",
            "containerLog",
            "Follows a container's log.",
        ],
        LINES,
        async |slipway: Slipway, ContainerLog { container, search }, sink| {
            stream_log(slipway.container_log(&container, &search).await?, sink).await
        },
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/containers/{container}/start",
            "startContainer",
            "Starts a container.",
        ],
        async |slipway: Slipway, Container { container }| slipway.start_container(&container).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/containers/{container}/stop",
            "stopContainer",
            "Stops a container.",
        ],
        async |slipway: Slipway, Container { container }| slipway.stop_container(&container).await,
    );
    api.change(
        Method::DELETE,
        [
            "/v1/machines/{profile}/containers/{container}",
            "removeContainer",
            "Removes a container, but not its volumes.",
        ],
        async |slipway: Slipway, Container { container }| {
            slipway.remove_container(&container).await
        },
    );
}

fn clusters(api: &mut Api) {
    const CLUSTER: &str = "/v1/machines/{profile}/clusters/{name}";
    api.read(
        ["/v1/machines/{profile}/clusters", "clusters", "Lists the clusters."],
        async |slipway: Slipway, Nothing {}| slipway.clusters().await,
    );
    api.read(
        [CLUSTER, "cluster", "Returns a cluster's nodes, pods and addresses."],
        async |slipway: Slipway, Named { name }| slipway.cluster_details(&name).await,
    );
    api.stream::<_, String>(
        [
            "/v1/machines/{profile}/clusters/{name}/pods/{namespace}/{pod}/{container}/log",
            "podLog",
            "Follows the log of a pod's container.",
        ],
        LINES,
        async |slipway: Slipway, PodLog { name, namespace, pod, container, search }, sink| {
            stream_log(slipway.pod_log(&name, [&namespace, &pod, &container], &search).await?, sink)
                .await
        },
    );
    api.change(
        Method::POST,
        [CLUSTER, "createCluster", "Creates a single-node cluster."],
        async |slipway: Slipway, Named { name }| {
            let settings = Kubernetes { enabled: Some(Switch(true)), ..Kubernetes::default() };
            slipway.create_cluster(Some(name), &settings).await
        },
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/clusters/{name}/save",
            "saveCluster",
            "Saves a cluster's state for later resets.",
        ],
        async |slipway: Slipway, Named { name }| slipway.save_cluster(Some(name)).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/clusters/{name}/reset",
            "resetCluster",
            "Returns a cluster and its volumes to their saved state.",
        ],
        async |slipway: Slipway, Named { name }| slipway.reset_cluster(Some(name), true).await,
    );
    api.change(
        Method::DELETE,
        [CLUSTER, "deleteCluster", "Deletes a cluster and everything in it."],
        async |slipway: Slipway, Named { name }| slipway.delete_cluster(&name).await,
    );
}

fn storage(api: &mut Api) {
    const SNAPSHOT: &str = "/v1/machines/{profile}/snapshots/{name}";
    api.read(
        [
            "/v1/machines/{profile}/storage",
            "storage",
            "Reports disk usage, and how much a prune would free.",
        ],
        async |slipway: Slipway, Nothing {}| Ok(slipway.storage().await),
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/storage/{kind}/prune",
            "prune",
            "Removes the unused items of one kind.",
        ],
        async |slipway: Slipway, Prune { kind, fingerprint, all }| {
            slipway.prune(kind, all, Approval::Of(fingerprint)).await
        },
    );
    api.read(
        ["/v1/machines/{profile}/snapshots", "snapshots", "Lists the snapshots."],
        async |slipway: Slipway, Nothing {}| Ok(slipway.snapshots()),
    );
    api.change(
        Method::PUT,
        [SNAPSHOT, "saveSnapshot", "Saves a snapshot, replacing any with the same name."],
        async |slipway: Slipway, Named { name }| slipway.save_snapshot(&name).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/snapshots/{name}/restore",
            "restoreSnapshot",
            "Restores a snapshot, discarding all later changes.",
        ],
        async |slipway: Slipway, Restore { name, cold }| {
            slipway.restore_snapshot(&name, cold).await
        },
    );
    api.change(
        Method::DELETE,
        [SNAPSHOT, "deleteSnapshot", "Removes a snapshot."],
        async |slipway: Slipway, Named { name }| slipway.delete_snapshot(&name).await,
    );
}

fn sandboxes(api: &mut Api) {
    const SANDBOX: &str = "/v1/sandboxes/{name}";
    api.read(
        ["/v1/sandboxes", "sandboxes", "Lists the named sandboxes, with their blocked egress."],
        async |slipway: Slipway, Nothing {}| slipway.sandboxes(),
    );
    api.change(
        Method::POST,
        [SANDBOX, "createSandbox", "Starts a sandbox in the server's working directory."],
        async |slipway: Slipway, NewSandbox { name, time_to_live, no_network, workdir }| {
            let options =
                SandboxOptions { time_to_live: duration(time_to_live), no_network, workdir };
            slipway.create_sandbox(&name, &Overrides::default(), &options).await
        },
    );
    api.change(
        Method::POST,
        ["/v1/sandboxes/{name}/forks/{fork}", "forkSandbox", "Makes a copy of a running sandbox."],
        async |slipway: Slipway, Fork { name, fork, time_to_live }| {
            Ok(slipway.fork_sandbox(&name, &[fork], duration(time_to_live)).await?.remove(0))
        },
    );
    api.change(
        Method::POST,
        ["/v1/sandboxes/{name}/reset", "resetSandbox", "Resets a sandbox to its initial state."],
        async |slipway: Slipway, Named { name }| slipway.reset_sandbox(&name).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/sandboxes/{name}/extend",
            "extendSandbox",
            "Restarts a sandbox's idle timer, and resumes it if it is suspended.",
        ],
        async |slipway: Slipway, Extension { name, time_to_live }| {
            slipway.extend_sandbox(&name, duration(time_to_live)).await
        },
    );
    api.change(
        Method::DELETE,
        [SANDBOX, "deleteSandbox", "Stops and deletes a sandbox."],
        async |slipway: Slipway, Named { name }| slipway.delete_sandbox(&name).await,
    );
}

pub fn all() -> Api {
    let mut api = Api::default();
    for add in [machines, containers, clusters, storage, sandboxes] {
        add(&mut api);
    }
    api
}
