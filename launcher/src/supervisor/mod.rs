//! The background process that owns a running machine: its guest, its sockets and its ports.

mod balancers;
mod blocking;
pub mod control;
mod descriptors;
mod docker_proxy;
mod egress;
mod expiry;
pub mod forward;
mod guest_sockets;
mod host_sockets;
mod idle;
mod merging;
mod names;
mod ports;
mod public_files;
mod retry;
mod saving;
mod services;
mod shutdown;
mod sleep;
mod sync;
mod tls;
pub mod web_ports;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;

use self::control::Stop;
use self::idle::Waking;
pub use self::names::NamesStatus;
pub use self::ports::PortStatus;
use crate::driver::{self, Ending, Handle, Launch, VmCommand};
use crate::model::error;
use crate::platform::files;
use crate::platform::logging::{self, RotatedLog};
use crate::store::{Machine, Record, console, sandbox};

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
    // Held open, so that no later directory gets its number.
    let directory = fs::File::open(&machine.directory)?;
    let mut is_still_saved = launch.saved.is_some();
    let (lock_keeper, mut kept_lock) = oneshot::channel();
    let outcome = supervise(machine, launch, &mut is_still_saved, lock_keeper).await;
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
    if machine.is_sandbox {
        // It is held during the removal, or that could hit a new sandbox of the same name.
        let command_lock = match kept_lock.try_recv() {
            Ok(lock) => Some(lock),
            Err(_) => machine.try_command_lock()?,
        };
        if command_lock.is_some() && !sandbox::is_kept(machine) {
            sandbox::remove(machine);
        }
    }
    outcome
}

fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|own| own.ino())
}

/// Clears `is_still_saved` before a restored guest runs.
async fn supervise(
    machine: &Machine,
    mut launch: Launch,
    is_still_saved: &mut bool,
    lock_keeper: oneshot::Sender<fs::File>,
) -> Result<()> {
    let record = Record::load(machine)?.context("the machine does not exist")?;
    // This name holds even after an upgrade has replaced the file.
    if cfg!(target_os = "linux") {
        launch.helper = "/proc/self/exe".into();
    }
    machine.sweep_layers();
    let (stop, mut stop_wanted) = watch::channel(None);
    let current = watch::Sender::new(None);
    let sleeper =
        services::start(machine, &record, &mut launch, current.subscribe(), stop.clone())?;
    if machine.is_sandbox {
        tokio::spawn(expiry::end_when_unused(sleeper.clone(), stop.clone(), lock_keeper));
    }
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let mut signals = signal(kind)?;
        let stop = stop.clone();
        tokio::spawn(async move {
            signals.recv().await.map(|()| control::ask_to_stop(&stop, Stop::Cleanly))
        });
    }

    'boot: loop {
        let start = async {
            let turn = sleeper.saver.turn().await;
            // A save or a merge may have changed which kind of disk it is.
            let written = launch.config.disks.iter_mut().filter(|disk| !disk.read_only);
            written.for_each(|disk| disk.path = machine.data_disk());
            boot(machine, launch.clone()).await.map(|started| (started, turn))
        };
        let ((guest, mut ended), turn) = tokio::select! {
            started = start => started?,
            () = until_overdue(stop.subscribe()) => bail!("the VMM has not started; {}", shutdown::HUNG_SHARE_HINT),
        };
        if std::mem::take(is_still_saved) {
            let guest = guest.clone();
            spawn_blocking(move || guest.send(&VmCommand::Resume)).await??;
        }
        current.send_replace(Some(guest.clone()));
        drop(turn);
        launch.saved = None;
        let ending = loop {
            if sleeper.sleep.is_asleep() {
                tokio::spawn(sleeper.clone().finish_waking());
            }
            tokio::select! {
                ending = &mut ended => break ending??,
                _ = stop_wanted.changed() => return shutdown::shut_down(machine, &sleeper.saver, driver::stall_timer(&record), &guest, ended, stop_wanted).await,
                () = sleeper.until_idle() => {}
            }
            match sleeper.sleep(&guest, &mut ended).await? {
                Waking::InPlace => {}
                Waking::Never => return Ok(()),
                Waking::FromSuspension => {
                    machine.suspension().0.take(launch.saved.insert(machine.resumed()))?;
                    *is_still_saved = true;
                    continue 'boot;
                }
            }
        };
        tracing::info!("the guest has ended: {ending:?}");
        match ending {
            Ending::Rebooted => sleeper.clock.has_been_read.store(false, Ordering::Relaxed),
            Ending::PoweredOff | Ending::Stalled => return Ok(()),
            Ending::Failed(cause) => {
                bail!(console::explain(machine, &machine.qualify_commands(&cause)))
            }
            Ending::EmulatorRace => {
                let up = machine.command("up");
                let hint = format!("run `{up}` to start it again. With `cpus: 1` it cannot happen");
                bail!(console::explain(machine, &format!("{}; {hint}", driver::EMULATOR_RACE)))
            }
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
