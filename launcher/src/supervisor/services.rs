//! Starts all that the supervisor does beside the guest.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use slipway_guest::protocol::Target;
use tokio::net::UnixListener;
use tokio::sync::watch;

use super::balancers::Balancers;
use super::control::{self, Controls, Stop};
use super::docker_proxy::DockerProxy;
use super::egress::EgressProxy;
use super::idle::Sleeper;
use super::merging::Merger;
use super::names::NameProxy;
use super::ports::Ports;
use super::saving::Saver;
use super::sleep::Sleep;
use super::sync::{self, Clock};
use super::{forward, guest_sockets, inode, public_files, web_ports};
use crate::agent::Agent;
use crate::config::values::Names;
use crate::driver::{Handle, Launch};
use crate::engine::{EngineApi, registry};
use crate::model::ports::Exposure;
use crate::platform::host;
use crate::platform::paths::{self, Paths};
use crate::store::binds::Binds;
use crate::store::{DOCKER_SOCKET, Machine, Record};

const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Nothing could stop the machine once its directory, or only its control socket, has been deleted.
async fn stop_when_unreachable(machine: Machine, stop: watch::Sender<Option<Stop>>) {
    let sockets = || [machine.control_socket(), machine.agent_socket()].map(|own| inode(&own));
    let [control, _] = sockets();
    while control.is_some() && sockets()[0] == control {
        tokio::time::sleep(SOCKET_CHECK_INTERVAL).await;
    }
    tracing::warn!("the control socket has been removed");
    control::ask_to_stop(&stop, Stop::Cleanly);
    while sockets()[1].is_some() {
        tokio::time::sleep(SOCKET_CHECK_INTERVAL).await;
    }
    control::ask_to_stop(&stop, Stop::AtOnce);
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
    guest: watch::Receiver<Option<Handle>>,
    stop: watch::Sender<Option<Stop>>,
) -> Result<Sleeper> {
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
        config.network.as_ref().and_then(|own| own.inbound_socket.clone()),
        record.spec.registry.map(registry::published),
        record.spec.ports,
        machine.is_sandbox,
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
    let sleeper = Sleeper {
        machine: machine.clone(),
        record: record.clone().into(),
        sleep: sleep.clone(),
        docker,
        saver: Saver::new(machine.clone(), record.backend, config.clone(), guest).into(),
        clock: Arc::clone(&clock),
        stop: stop.subscribe(),
    };
    let merge_wanted = Arc::default();
    if !machine.is_sandbox {
        let (saver, wanted) = (Arc::clone(&sleeper.saver), Arc::clone(&merge_wanted));
        tokio::spawn(
            Merger { machine: machine.clone(), saver, sleep: sleep.clone(), wanted }.run(),
        );
    }
    let controls = Controls {
        merge_wanted,
        ports: Arc::clone(&ports),
        balancers: Balancers::new(api, Arc::clone(&ports)).into(),
        clock: Arc::clone(&clock),
        saver: Arc::clone(&sleeper.saver),
        sleep: sleep.clone(),
        names,
        stop: stop.clone(),
    };
    tokio::spawn(Arc::new(controls).serve(listen_privately(&machine.control_socket())?));
    let mut stopping = stop.subscribe();
    tokio::spawn(async move {
        tokio::select! {
            () = ports.follow() => {}
            // As it stops, Docker waits five seconds for any client that still follows its events.
            _ = stopping.wait_for(Option::is_some) => {}
        }
    });
    tokio::spawn(stop_when_unreachable(machine.clone(), stop));
    let time_zone = host::time_zone().filter(|_| launch.saved.is_none());
    tokio::spawn(sync::keep_time_zone(Agent::of(machine), time_zone));
    tokio::spawn(clock.keep());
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
    Ok(sleeper)
}
