//! The background process that owns a running machine: its guest, its sockets and its ports.

mod balancers;
mod blocking;
pub mod control;
mod datagrams;
mod descriptors;
mod docker_proxy;
mod exposure;
mod forward;
mod ports;
mod public_files;
mod retry;
mod saving;
mod shutdown;
mod sync;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use slipway_guest::protocol::Target;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;

use self::balancers::Balancers;
use self::control::{Controls, Stop};
use self::docker_proxy::DockerProxy;
pub use self::ports::PortStatus;
use self::ports::Ports;
use self::saving::Saver;
use self::sync::Clock;
use crate::agent::Agent;
use crate::driver::{self, Ending, Handle, Launch, VmCommand};
use crate::engine::{EngineApi, registry};
use crate::model::error;
use crate::platform::logging::{self, RotatedLog};
use crate::platform::{files, host, paths};
use crate::store::binds::Binds;
use crate::store::{DOCKER_SOCKET, Machine, Record, console, sandbox};

pub const ARGUMENT: &str = "__supervise";
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(2);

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
    // Held open, so that no later directory gets its number.
    let directory = fs::File::open(&machine.directory)?;
    let mut is_still_saved = launch.saved.is_some();
    let outcome = supervise(machine, launch, &mut is_still_saved).await;
    if inode(&machine.directory) != Some(directory.metadata()?.ino()) {
        return outcome;
    }
    machine.remove_sockets();
    if is_still_saved && let Err(cause) = machine.suspend_again() {
        tracing::error!("the saved memory is lost: {cause:#}");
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

fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|own| own.ino())
}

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

fn start_services(
    machine: &Machine,
    record: &Record,
    launch: &Launch,
    clock: Arc<Clock>,
    guest: watch::Receiver<Option<Handle>>,
    stop: watch::Sender<Option<Stop>>,
) -> Result<()> {
    let config = &launch.config;
    let api = EngineApi::of(machine, record);
    let ports = Arc::new(Ports::new(
        api.clone(),
        record.spec.registry.map(registry::published),
        record.spec.ports,
        machine.is_sandbox,
    ));
    let ssh_agent = paths::from_environment("SSH_AUTH_SOCK")?;
    for (name, in_guest) in api.engine.sockets() {
        let listener = listen_privately(&machine.socket(name))?;
        if name == DOCKER_SOCKET {
            tokio::spawn(
                DockerProxy::new(machine, record, Arc::clone(&ports), ssh_agent.clone())
                    .serve(listener),
            );
        } else {
            tokio::spawn(forward::serve_unix(listener, Agent::of(machine), Target::Unix(in_guest)));
        }
    }
    let controls = Controls {
        ports: Arc::clone(&ports),
        balancers: Balancers::new(api, Arc::clone(&ports)).into(),
        clock: Arc::clone(&clock),
        saver: Saver::new(machine.clone(), record.backend, config.clone(), guest),
        stop: stop.clone(),
    };
    tokio::spawn(Arc::new(controls).serve(listen_privately(&machine.control_socket())?));
    tokio::spawn(stop_when_unreachable(machine.clone(), stop));
    let time_zone = host::time_zone().filter(|_| launch.saved.is_none());
    tokio::spawn(sync::keep_time_zone(Agent::of(machine), time_zone));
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

/// Clears `is_still_saved` before a restored guest runs.
async fn supervise(machine: &Machine, mut launch: Launch, is_still_saved: &mut bool) -> Result<()> {
    let record = Record::load(machine)?.context("the machine does not exist")?;
    // This name holds even after an upgrade has replaced the file.
    if cfg!(target_os = "linux") {
        launch.helper = "/proc/self/exe".into();
    }
    let (stop, mut stop_wanted) = watch::channel(None);
    let current = watch::Sender::new(None);
    let clock = Arc::new(Clock::new(Agent::of(machine)));
    start_services(
        machine,
        &record,
        &launch,
        Arc::clone(&clock),
        current.subscribe(),
        stop.clone(),
    )?;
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
        let (guest, mut ended) = tokio::select! {
            started = boot(machine, launch.clone()) => started?,
            () = until_overdue(stop.subscribe()) => bail!("the VMM has not started; {}", shutdown::HUNG_SHARE_HINT),
        };
        if std::mem::take(is_still_saved) {
            let guest = guest.clone();
            spawn_blocking(move || guest.send(&VmCommand::Resume)).await??;
        }
        current.send_replace(Some(guest.clone()));
        launch.saved = None;
        let ending = tokio::select! {
            ending = &mut ended => ending??,
            _ = stop_wanted.changed() => return shutdown::shut_down(machine, driver::stall_timer(&record), &guest, ended, stop_wanted).await,
        };
        tracing::info!("the guest has ended: {ending:?}");
        match ending {
            Ending::Rebooted => clock.has_been_read.store(false, Ordering::Relaxed),
            Ending::PoweredOff | Ending::Stalled => return Ok(()),
            Ending::Failed(cause) => bail!(console::explain(machine, &cause)),
        }
    }
}

/// Returns a while after the machine has been told to stop.
async fn until_overdue(mut stop: watch::Receiver<Option<Stop>>) {
    let _ = stop.wait_for(Option::is_some).await;
    tokio::time::sleep(shutdown::KILL_TIMEOUT).await;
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
