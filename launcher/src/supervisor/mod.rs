//! The background process that owns a running machine: its guest, its sockets and its ports.

mod balancers;
pub mod control;
mod datagrams;
mod docker_proxy;
mod exposure;
mod forward;
mod ports;
mod public_files;
mod retry;
mod saving;
mod sync;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use slipway_guest::protocol::Target;
use slipway_vmm::VmConfig;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};

use self::balancers::Balancers;
use self::control::{Controls, Stop};
use self::docker_proxy::DockerProxy;
pub use self::ports::PortStatus;
use self::ports::Ports;
use self::saving::Saver;
use self::sync::Clock;
use crate::agent::Agent;
use crate::driver::{self, Ending, Handle, Launch};
use crate::engine::{EngineApi, registry};
use crate::model::error;
use crate::model::stall_timer::StallTimer;
use crate::platform::logging::{self, RotatedLog};
use crate::platform::{files, host, paths};
use crate::store::binds::Binds;
use crate::store::{
    BUILDKIT_SOCKET, CONTAINERD_SOCKET, DOCKER_SOCKET, Machine, Record, console, sandbox,
};

pub const ARGUMENT: &str = "__supervise";

/// The whole life of `slipway __supervise`, whose standard input is the supervisor's lock. A failure
/// is left in a file for the next command.
pub async fn run(machine: &Machine, launch: Launch) -> Result<()> {
    // On a full disk the machine runs without its log.
    let _ = logging::trace_to_file(machine.supervisor_log());
    tracing::info!(
        "Slipway {} supervises a guest on {}",
        env!("CARGO_PKG_VERSION"),
        launch.backend
    );
    let outcome = supervise(machine, launch).await;
    let of_engines = [BUILDKIT_SOCKET, CONTAINERD_SOCKET, DOCKER_SOCKET]
        .map(|name| machine.directory.join(name));
    for socket in of_engines.into_iter().chain([machine.agent_socket(), machine.control_socket()]) {
        let _ = fs::remove_file(socket);
    }
    let _ = fs::remove_dir_all(machine.resumed());
    if let Err(failure) = &outcome {
        tracing::error!("{failure:#}");
        let _ = files::replace(&machine.failure_file(), error::describe(failure).as_bytes());
    }
    if machine.is_sandbox && machine.try_command_lock()?.is_some() {
        sandbox::remove(machine);
    }
    outcome
}

/// The machine's directory keeps others out between the bind and the change of mode.
fn listen_privately(path: &Path) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener =
        UnixListener::bind(path).with_context(|| format!("cannot listen at {}", path.display()))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

fn start_services(
    machine: &Machine,
    record: &Record,
    config: &VmConfig,
    guest: watch::Receiver<Option<Handle>>,
    stop: watch::Sender<Option<Stop>>,
) -> Result<()> {
    let api = EngineApi::of(machine, record);
    let ports = Arc::new(Ports::new(
        api.clone(),
        record.spec.registry.map(registry::published),
        record.spec.ports,
        machine.is_sandbox,
    ));
    let ssh_agent = paths::from_environment("SSH_AUTH_SOCK")?;
    for (name, in_guest) in api.engine.sockets() {
        let listener = listen_privately(&machine.directory.join(name))?;
        if name == DOCKER_SOCKET {
            tokio::spawn(
                DockerProxy::new(machine, record, Arc::clone(&ports), ssh_agent.clone())
                    .serve(listener),
            );
        } else {
            tokio::spawn(forward::serve_unix(listener, Agent::of(machine), Target::Unix(in_guest)));
        }
    }
    let clock = Arc::new(Clock(Agent::of(machine).into()));
    let controls = Controls {
        ports: Arc::clone(&ports),
        balancers: Balancers::new(api, Arc::clone(&ports)).into(),
        clock: Arc::clone(&clock),
        saver: Saver::new(machine.clone(), record.backend, config.clone(), guest),
        stop,
    };
    tokio::spawn(Arc::new(controls).serve(listen_privately(&machine.control_socket())?));
    tokio::spawn(ports.follow());
    tokio::spawn(clock.keep(record.clock_slowdown));
    tokio::spawn(host::keep_returning_freed_memory());
    for share in &config.shares {
        tokio::spawn(sync::replay_changes(Agent::of(machine), share.clone()));
    }
    tokio::spawn(public_files::serve(Agent::of(machine), Binds::of(record)));
    if record.spec.forward_agent {
        tokio::spawn(sync::forward_ssh_agent(Agent::of(machine), ssh_agent));
    }
    Ok(())
}

async fn supervise(machine: &Machine, mut launch: Launch) -> Result<()> {
    let record = Record::load(machine)?.context("the machine does not exist")?;
    // This name holds even after an upgrade has replaced the file.
    if cfg!(target_os = "linux") {
        launch.helper = "/proc/self/exe".into();
    }
    let (stop, mut stop_wanted) = watch::channel(None);
    let current = watch::Sender::new(None);
    start_services(machine, &record, &launch.config, current.subscribe(), stop.clone())?;
    if machine.is_sandbox {
        let machine = machine.clone();
        let stop = stop.clone();
        tokio::spawn(async move {
            sandbox::until_abandoned(&machine).await;
            control::ask_to_stop(&stop, Stop::AtOnce);
        });
    }
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let mut signals = signal(kind)?;
        let stop = stop.clone();
        tokio::spawn(async move {
            signals.recv().await.map(|()| control::ask_to_stop(&stop, Stop::Cleanly))
        });
    }

    loop {
        let (guest, mut ended) = boot(machine, launch.clone()).await?;
        current.send_replace(Some(guest.clone()));
        launch.saved = None;
        let ending = tokio::select! {
            ending = &mut ended => ending??,
            _ = stop_wanted.changed() => return shut_down(machine, driver::stall_timer(&record), &guest, ended, stop_wanted).await,
        };
        tracing::info!("the guest has ended: {ending:?}");
        match ending {
            Ending::Rebooted => {}
            Ending::PoweredOff | Ending::Stalled => return Ok(()),
            Ending::Failed(cause) => bail!(console::explain(machine, &cause)),
        }
    }
}

type Ended = oneshot::Receiver<Result<Ending>>;

/// Starts the guest on a thread that lives as long as it does.
async fn boot(machine: &Machine, launch: Launch) -> Result<(Handle, Ended)> {
    let mut log =
        RotatedLog::begin(machine.console_log()).context("cannot write the console log")?;
    let (started, guest) = oneshot::channel();
    let (ended, ending) = oneshot::channel();
    std::thread::spawn(move || match launch.start() {
        Ok(vm) => {
            let _ = started.send(Ok(vm.handle()));
            let _ = ended.send(vm.follow(Duration::MAX, |line| log.add(line)));
        }
        Err(error) => drop(started.send(Err(error))),
    });
    Ok((guest.await??, ending))
}

/// Asks the guest to power off, and waits while it gets anywhere.
async fn shut_down(
    machine: &Machine,
    mut timer: StallTimer,
    guest: &Handle,
    mut ended: Ended,
    mut wanted: watch::Receiver<Option<Stop>>,
) -> Result<()> {
    let agent = Agent::of(machine);
    tracing::info!("the machine is to stop");
    let until_stalled = async {
        let mut has_asked = false;
        while !timer.has_expired((
            console::length(machine),
            fs::metadata(machine.written_disk()).and_then(|disk| disk.modified()).ok(),
        )) {
            has_asked = has_asked
                || matches!(
                    tokio::time::timeout(Duration::from_secs(5), agent.shut_down()).await,
                    Ok(Ok(()))
                );
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    let was_forced = tokio::select! {
        _ = &mut ended => return Ok(()),
        _ = wanted.wait_for(|stop| *stop == Some(Stop::AtOnce)) => true,
        () = until_stalled => false,
    };
    guest.kill();
    let _ = ended.await;
    if !was_forced {
        bail!(console::explain(
            machine,
            &format!("the guest's shutdown {}, so its power was cut", timer.complaint())
        ));
    }
    Ok(())
}
