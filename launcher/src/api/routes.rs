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
use crate::ops::events::Event;
use crate::ops::log_lines::LogLines;
use crate::ops::resolve::Overrides;
use crate::ops::run::options::Workdir;
use crate::ops::sandboxes::SandboxOptions;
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
        /// Cuts the power rather than shut down.
        #[serde(default)]
        force: bool,
    }
    Container {
        /// Its name or ID.
        container: String,
    }
    ContainerLog {
        container: String,
        /// Gives each line of the whole log that has this text, in place of the last thousand.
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
        /// That of the group, so that only what it has listed as unused goes.
        fingerprint: String,
        /// Also removes named volumes.
        #[serde(default)]
        all: bool,
    }
    Restore {
        name: Name,
        /// Boots the snapshot's disk, and leaves its memory.
        #[serde(default)]
        cold: bool,
    }
    NewSandbox {
        name: Name,
        /// How long it may be idle, in seconds. The default is an hour.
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
        /// How long it may be idle, in seconds. The default is that of the source.
        time_to_live: Option<u32>,
    }
    Extension {
        name: Name,
        /// How long it may be idle from now on, in seconds. The default is as before.
        time_to_live: Option<u32>,
    }
}

fn duration(seconds: Option<u32>) -> Option<Duration> {
    seconds.map(|own| Duration::from_secs(own.into()))
}

async fn pass_on(mut log: LogLines, sink: Sink) -> Result<()> {
    sink.send("").await?;
    while let Some(line) = log.next().await? {
        sink.send(line + "\n").await?;
    }
    Ok(())
}

fn machines(api: &mut Api) {
    api.stream::<_, Event>(
        [
            "/v1/events",
            "events",
            "Follows all machines and sandboxes, with one event on each line.",
        ],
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
        ["/v1/machines/{profile}", "status", "Gives a machine's state, with its ports and names."],
        async |slipway: Slipway, Nothing {}| slipway.status().await,
    );
    api.read(
        [
            "/v1/machines/{profile}/doctor",
            "doctor",
            "Checks the host, and what the machine is running out of.",
        ],
        async |slipway: Slipway, Nothing {}| slipway.doctor(false).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/up",
            "up",
            "Starts or wakes a machine, and creates it if need be.",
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
            "Lists the containers, with what each uses.",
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
            pass_on(slipway.container_log(&container, &search).await?, sink).await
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
        [CLUSTER, "cluster", "Gives a cluster's nodes, pods and addresses."],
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
            pass_on(slipway.pod_log(&name, [&namespace, &pod, &container], &search).await?, sink)
                .await
        },
    );
    api.change(
        Method::POST,
        [CLUSTER, "createCluster", "Adds a cluster of one node."],
        async |slipway: Slipway, Named { name }| {
            let settings = Kubernetes { enabled: Some(Switch(true)), ..Kubernetes::default() };
            slipway.create_cluster(Some(name), &settings).await
        },
    );
    api.change(
        Method::DELETE,
        [CLUSTER, "deleteCluster", "Removes a cluster with all that is in it."],
        async |slipway: Slipway, Named { name }| slipway.delete_cluster(&name).await,
    );
}

fn storage(api: &mut Api) {
    const SNAPSHOT: &str = "/v1/machines/{profile}/snapshots/{name}";
    api.read(
        [
            "/v1/machines/{profile}/storage",
            "storage",
            "Tells what takes the disk, and what a prune would free.",
        ],
        async |slipway: Slipway, Nothing {}| Ok(slipway.storage().await),
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/storage/{kind}/prune",
            "prune",
            "Removes what is unused of one kind.",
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
        [SNAPSHOT, "saveSnapshot", "Saves a snapshot, in place of any of this name."],
        async |slipway: Slipway, Named { name }| slipway.save_snapshot(&name).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/machines/{profile}/snapshots/{name}/restore",
            "restoreSnapshot",
            "Discards all that has happened since a snapshot.",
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
        [
            "/v1/sandboxes",
            "sandboxes",
            "Lists the sandboxes that have names, with what each was refused.",
        ],
        async |slipway: Slipway, Nothing {}| slipway.sandboxes(),
    );
    api.change(
        Method::POST,
        [SANDBOX, "createSandbox", "Starts a sandbox that has the server's working directory."],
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
        [
            "/v1/sandboxes/{name}/reset",
            "resetSandbox",
            "Discards all that has happened in a sandbox.",
        ],
        async |slipway: Slipway, Named { name }| slipway.reset_sandbox(&name).await,
    );
    api.change(
        Method::POST,
        [
            "/v1/sandboxes/{name}/extend",
            "extendSandbox",
            "Begins a sandbox's idle time anew, and resumes it if it is suspended.",
        ],
        async |slipway: Slipway, Extension { name, time_to_live }| {
            slipway.extend_sandbox(&name, duration(time_to_live)).await
        },
    );
    api.change(
        Method::DELETE,
        [SANDBOX, "deleteSandbox", "Ends a sandbox."],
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
