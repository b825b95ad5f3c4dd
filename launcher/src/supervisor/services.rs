//! Starts the supervisor's background tasks and servers.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use slipway_guest::protocol::Target;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use super::control_server::ControlServer;
use super::lifecycle::Lifecycle;
use super::lifecycle::expiry::{self, Expiry};
use super::lifecycle::idle::IdleWatch;
use super::lifecycle::merging::Merger;
use super::phase::{Phase, Stop};
use super::ports::Ports;
use super::ports::balancers::Balancers;
use super::proxies::docker::DockerProxy;
use super::proxies::egress::EgressProxy;
use super::proxies::names::NameProxy;
use super::proxies::{guest_sockets, public_files};
use super::sleep::Sleep;
use super::sync::{self, Clock};
use super::{forward, inode, web_ports};
use crate::agent::Agent;
use crate::config::values::Names;
use crate::driver::Launch;
use crate::engine::{EngineApi, registry};
use crate::model::ports::Exposure;
use crate::platform::host;
use crate::platform::paths::{self, Paths};
use crate::store::binds::Binds;
use crate::store::{DOCKER_SOCKET, Machine, Record};

const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Also restores the link to the machine's sockets, which a cleaner of `/var/tmp` may have removed.
async fn inode_of(machine: &Machine, socket: fn(&Machine) -> PathBuf) -> Option<u64> {
    let machine = machine.clone();
    let look = move || {
        let _ = machine.link_sockets();
        inode(&socket(&machine))
    };
    tokio::task::spawn_blocking(look).await.ok()?
}

/// Stops the machine if its directory or its control socket is deleted, since no command could stop
/// it then.
async fn stop_when_unreachable(machine: Machine, lifecycle: Lifecycle) {
    let control_socket = inode_of(&machine, Machine::control_socket).await;
    while control_socket.is_some()
        && inode_of(&machine, Machine::control_socket).await == control_socket
    {
        tokio::time::sleep(SOCKET_CHECK_INTERVAL).await;
    }
    tracing::warn!("the control socket has been removed");
    lifecycle.stop(Stop::Cleanly);
    while inode_of(&machine, Machine::agent_socket).await.is_some() {
        tokio::time::sleep(SOCKET_CHECK_INTERVAL).await;
    }
    lifecycle.stop(Stop::AtOnce);
}

fn stop_at_signals(lifecycle: &Lifecycle) -> Result<()> {
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let mut signals = signal(kind)?;
        let lifecycle = lifecycle.clone();
        tokio::spawn(async move {
            if signals.recv().await.is_some() {
                lifecycle.stop(Stop::Cleanly);
            }
        });
    }
    Ok(())
}

/// The machine's directory keeps others out between the bind and the change of mode.
fn listen_privately(path: &Path) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener =
        UnixListener::bind(path).with_context(|| format!("cannot listen at {}", path.display()))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    slipway_net::enlarge_buffers(&listener);
    Ok(listener)
}

/// Also tells the guest's network where the proxy is.
fn start_names(
    machine: &Machine,
    record: &Record,
    launch: &mut Launch,
    sleep: &Sleep,
) -> Result<Option<Arc<NameProxy>>> {
    if record.spec.names == Names::Off || record.spec.ports == Exposure::None {
        return Ok(None);
    }
    let authority = Paths::find(launch.helper.clone())?.authority();
    let vacating = listen_privately(&machine.socket(web_ports::SOCKET))?;
    let api = EngineApi::of(machine, record);
    let proxy =
        NameProxy::start(machine, api, record.spec.names, authority, sleep.clone(), vacating);
    if let Some(network) = &mut launch.config.network {
        network.name_proxy_port = proxy.port.clone().ok();
        network.name_proxy_sockets = proxy.guest_sockets.clone();
    }
    Ok(Some(proxy))
}

pub fn start(
    machine: &Machine,
    record: &Record,
    launch: &mut Launch,
    lifecycle: &Lifecycle,
) -> Result<(Sleep, Arc<Clock>)> {
    let sleep = Sleep::new(record.spec.idle_sleep.0.map(Duration::from_secs));
    let names = start_names(machine, record, launch, &sleep)?;
    if let Some(restrictions) = record.isolation.restrictions() {
        let authority = Paths::find(launch.helper.clone())?.authority();
        let proxy = EgressProxy::new(machine, record, restrictions, authority)?;
        tokio::spawn(proxy.serve(listen_privately(&machine.egress_socket())?));
    }
    let clock = Arc::new(Clock::new(Agent::of(machine)));
    let config = &launch.config;
    let api = EngineApi::of(machine, record);
    let ports = Arc::new(Ports::new(
        api.clone(),
        config.network.as_ref().and_then(|network| network.inbound_socket.clone()),
        record.spec.registry.map(registry::published),
        record.spec.ports,
        machine.policy,
        sleep.clone(),
    ));
    let ssh_agent = paths::from_environment("SSH_AUTH_SOCK")?;
    let mut docker = None;
    for (name, in_guest) in api.engine.sockets() {
        let listener = listen_privately(&machine.socket(name))?;
        if name == DOCKER_SOCKET {
            let proxy = DockerProxy::new(
                machine,
                record,
                Arc::clone(&ports),
                ssh_agent.clone(),
                sleep.clone(),
            );
            tokio::spawn(Arc::clone(docker.insert(proxy)).serve(listener));
        } else {
            tokio::spawn(forward::serve_unix(
                listener,
                Agent::of(machine),
                Target::Unix(in_guest),
                sleep.clone(),
            ));
        }
    }
    let idle_watch = IdleWatch {
        machine: machine.clone(),
        api: api.clone(),
        clusters_sleep: record.spec.clusters_sleep,
        sleep: sleep.clone(),
        docker,
        lifecycle: lifecycle.clone(),
    };
    tokio::spawn(idle_watch.run());
    let merge_wanted = Arc::default();
    if machine.policy.is_temporary {
        tokio::spawn(expiry::end_when_unused(Expiry {
            machine: machine.clone(),
            record: record.clone(),
            sleep: sleep.clone(),
            lifecycle: lifecycle.clone(),
        }));
    } else {
        let merger = Merger {
            machine: machine.clone(),
            lifecycle: lifecycle.clone(),
            sleep: sleep.clone(),
            wanted: Arc::clone(&merge_wanted),
        };
        tokio::spawn(merger.run());
    }
    let server = ControlServer {
        lifecycle: lifecycle.clone(),
        merge_wanted,
        ports: Arc::clone(&ports),
        balancers: Balancers::new(api, Arc::clone(&ports)).into(),
        clock: Arc::clone(&clock),
        sleep: sleep.clone(),
        names,
    };
    tokio::spawn(Arc::new(server).serve(listen_privately(&machine.control_socket())?));
    let mut phases = lifecycle.subscribe();
    tokio::spawn(async move {
        tokio::select! {
            () = ports.follow() => {}
            // As it stops, Docker waits five seconds for any client that still follows its events.
            _ = phases.wait_for(|phase| *phase == Phase::Stopping) => {}
        }
    });
    tokio::spawn(stop_when_unreachable(machine.clone(), lifecycle.clone()));
    stop_at_signals(lifecycle)?;
    let time_zone = host::time_zone().filter(|_| launch.saved.is_none());
    tokio::spawn(sync::keep_time_zone(Agent::of(machine), time_zone, lifecycle.subscribe()));
    tokio::spawn(Arc::clone(&clock).keep());
    tokio::spawn(host::keep_returning_freed_memory());
    for share in &config.shares {
        tokio::spawn(sync::replay_changes(Agent::of(machine), share.clone()));
        if let Some(receiver) = &share.socket_receiver {
            guest_sockets::start(receiver, share.tag.clone(), Agent::of(machine), sleep.clone())?;
        }
    }
    tokio::spawn(public_files::serve(Agent::of(machine), Binds::of(record)));
    if record.spec.forward_agent {
        tokio::spawn(sync::forward_ssh_agent(Agent::of(machine), ssh_agent));
    }
    Ok((sleep, clock))
}
