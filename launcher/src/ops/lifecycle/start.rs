//! Starts a machine's supervisor, and follows the boot.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use slipway_guest::protocol::{EngineState, VSOCK_PORT};
use slipway_images::guest::GuestImage;
use slipway_images::{Progress, Silent};
use slipway_vmm::{Disk, VmConfig, Vsock};

use crate::agent::Agent;
use crate::config::shares::Shares;
use crate::driver::{self, Launch, MacOptions};
use crate::model::error::{ErrorCode, Failure};
use crate::model::stall_timer::StallTimer;
use crate::model::text;
use crate::ops::lifecycle::boot_files::write_initramfs;
use crate::ops::lifecycle::{problems, stop};
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::platform::{files, host};
use crate::store::sandbox::Sandbox;
use crate::store::snapshot::Snapshot;
use crate::store::{self, Machine, Record, console, last_failure, snapshot};
use crate::{engine, supervisor};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Before the guest has a vsock driver, a request gets no answer at all.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const LAST_WORDS_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A supervisor that this process started. Dropping it reaps the child on a thread, so that a
/// long-lived program leaves no zombie.
pub struct Supervisor(Option<Child>);

impl Drop for Supervisor {
    fn drop(&mut self) {
        let child = self.0.take();
        let _ = std::thread::Builder::new().spawn(|| child.map(|mut child| child.wait()));
    }
}

/// The kernel, the initramfs and the system disk.
type BootFiles = [PathBuf; 3];

fn prepare(
    machine: &Machine,
    paths: &Paths,
    record: &Record,
    resolved: &ResolvedConfig,
    files: BootFiles,
    reporter: &Reporter,
) -> Result<Launch> {
    machine.link_sockets()?;
    let spec = &record.spec;
    let [kernel, initramfs, system_disk] = files;
    let devices = |shares: &Shares| {
        let is_rootless = engine::of(spec.engine).features().is_rootless;
        shares.devices(
            &machine.socket_directory(),
            paths,
            &record.isolation.protected,
            is_rootless,
            driver::features_of(record),
        )
    };
    // A saved guest needs all its shares, and a host reboot may have removed a temporary directory.
    record
        .temporary_shares
        .directories()
        .iter()
        .try_for_each(|directory| files::create_private_directory(directory))?;
    let mut shares: Vec<_> = record.all_shares().into_iter().flat_map(devices).collect();
    let has_our_server = !driver::features_of(record).has_foreign_file_server;
    let serves_sockets = has_our_server && machine.policy.serves_sockets_to_host;
    for share in &mut shares {
        share.transport = record.share_transport;
        share.full_sync = spec.full_sync;
        for (relative, is_anyones) in &mut share.any_owner {
            let path = share.root.join(&relative);
            // The guest applies `any-owner` to a copy itself, above an overlay that needs one owner.
            let copied = &record.isolation.directory;
            let is_copied = record.isolation.is_directory_copied
                && path.starts_with(copied)
                && (path == *copied || !path.is_dir());
            *is_anyones = !is_copied && (*is_anyones || record.is_anyones(&path));
        }
        share.owner_log = Some(machine.owner_log(&share.root));
        share.use_log = resolved.logs_file_use.then(|| machine.use_log(&share.tag));
        share.socket_receiver =
            serves_sockets.then(|| machine.socket(&format!("{}.new", share.tag)));
    }
    let config = VmConfig {
        cpus: spec.cpus,
        memory_bytes: spec.memory_bytes,
        kernel,
        initramfs,
        command_line: driver::of(record.backend).kernel_command_line(record.clock_slowdown),
        disks: vec![
            Disk { path: system_disk, read_only: true },
            Disk { path: machine.data_disk(), read_only: false },
        ],
        network: Some(slipway_net::Config {
            name_servers: spec.dns.clone(),
            hosts: spec.dns_hosts.iter().map(|(name, to)| (name.0.clone(), to.0.clone())).collect(),
            egress: record.isolation.egress.clone(),
            egress_proxy: record.isolation.restrictions().map(|_| machine.egress_socket()),
            // The supervisor chooses the port.
            name_proxy_port: None,
            name_proxy_sockets: Default::default(),
            inbound_socket: driver::of(record.backend)
                .features()
                .takes_clients
                .then(|| machine.socket("inbound.sock")),
        }),
        vsock: Some(Vsock { socket: machine.agent_socket(), guest_port: VSOCK_PORT }),
        shares,
        save_directory: Some(machine.saving()),
    };
    let _ = fs::remove_dir_all(machine.saving());
    files::create_private_directory(&machine.saving())?;
    let mac_options = MacOptions { rosetta: spec.rosetta, full_sync: spec.full_sync };
    Launch::new(record.backend, config, &paths.helper, mac_options)
        .prepared(&resolved.cache, reporter)
}

pub fn boot(
    machine: &Machine,
    paths: &Paths,
    record: &Record,
    resolved: &ResolvedConfig,
    image: &GuestImage,
    reporter: &Reporter,
) -> Result<Supervisor> {
    files::create_private_directory(&machine.directory)?;
    store::check_free_space(&machine.directory)?;
    machine.fit_disk_to(driver::of(record.backend).features(), reporter)?;
    reporter.step("Starting the machine");
    let kernel = record.spec.own_kernel().map_or_else(|| image.kernel(), |kernel| kernel.file());
    let files = [kernel, machine.initramfs(), image.system_disk()];
    let launch = prepare(machine, paths, record, resolved, files, reporter)?;
    machine.suspension().0.clear()?;
    // The record is saved first, since a grown disk would reject the smaller size in the old
    // record.
    record.save(machine)?;
    machine.prepare_data_disk(record.spec.disk_bytes, !record.has_booted)?;
    write_initramfs(machine, paths, record, image, &launch)?;
    supervise(machine, paths, &launch)
}

/// Resumes a suspended machine.
pub fn resume(
    machine: &Machine,
    paths: &Paths,
    record: &Record,
    resolved: &ResolvedConfig,
    reporter: &Reporter,
) -> Result<Supervisor> {
    reporter.step("Resuming the machine");
    let files = saved_boot_files(&machine.resumed());
    let mut launch = prepare(machine, paths, record, resolved, files, reporter)?;
    // The saved memory is moved away, since it no longer matches the disk once the guest has run.
    machine.suspension().0.take(launch.saved.insert(machine.resumed()))?;
    supervise(machine, paths, &launch).inspect_err(|_| drop(machine.suspend_again()))
}

fn saved_boot_files(directory: &Path) -> BootFiles {
    [snapshot::KERNEL, snapshot::INITRAMFS, snapshot::SYSTEM_DISK].map(|name| directory.join(name))
}

/// Loads a snapshot into a throwaway VMM without running it. This is the only way to learn whether
/// the host can restore it.
pub fn try_memory(
    snapshot: &Snapshot,
    paths: &Paths,
    record: &Record,
    resolved: &ResolvedConfig,
    reporter: &Reporter,
) -> Result<()> {
    reporter.step("Checking the snapshot");
    let sandbox = Sandbox::create(paths)?;
    let features = driver::of(record.backend).features();
    snapshot.install(&sandbox.machine, record, features, false, &Silent)?;
    let files = saved_boot_files(snapshot.directory());
    let mut launch = prepare(&sandbox.machine, paths, record, resolved, files, reporter)?;
    launch.saved = Some(snapshot.directory().into());
    launch.start().map(drop)
}

/// The VMM outlives a killed supervisor by a moment. If it stays longer, the next VMM reports that.
pub fn wait_for_the_last_vmm(machine: &Machine) {
    if machine.written_disk().exists() {
        let _ = files::lock_within(&machine.written_disk(), LOCK_TIMEOUT);
    }
}

fn supervise(machine: &Machine, paths: &Paths, launch: &Launch) -> Result<Supervisor> {
    // The lock is passed to the supervisor, so that no command sees the machine as stopped while
    // the supervisor starts.
    let lock = files::lock_within(&machine.lock_file("supervisor")?, LOCK_TIMEOUT)?;
    let lock = lock.context("the machine has a supervisor already")?;
    wait_for_the_last_vmm(machine);
    let _ = fs::remove_file(machine.failure_file());

    // The launch description goes in a file, since any user can read a process's arguments and
    // their size is limited.
    let mut description = tempfile::tempfile_in(&machine.directory)?;
    description.write_all(&serde_json::to_vec(launch)?)?;
    description.rewind()?;
    let descriptor = description.as_raw_fd();

    let mut command = Command::new(&paths.helper);
    command.arg(supervisor::ARGUMENT).arg(&machine.directory).arg(descriptor.to_string());
    command
        .current_dir("/")
        .stdin(lock)
        .stdout(Stdio::null())
        .stderr(File::create(machine.supervisor_errors())?);
    host::keep_descriptors_from_children();
    let detach = move || {
        nix::unistd::setsid()?;
        fcntl(&description, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(())
    };
    // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(detach) };
    let child = command.spawn().context("cannot start the supervisor")?;
    Ok(Supervisor(Some(child)))
}

fn why_it_stopped(machine: &Machine) -> anyhow::Error {
    if let Some(failure) = last_failure::read(machine) {
        return failure.into();
    }
    let advice = "the machine stopped before it was ready; run the command again";
    // The device process also writes to this file, so its text may not be the cause.
    let errors = fs::read_to_string(machine.supervisor_errors()).unwrap_or_default();
    if errors.is_empty() {
        return anyhow!(console::explain(machine, advice));
    }
    anyhow!("{advice}. Its background processes have printed:\n{}", errors.trim_end())
}

/// Says why the engine does not start, with the end of its `log`.
async fn engine_failure(machine: &Machine, record: &Record, log: &str) -> Failure {
    let mut cause = format!("{} does not start.", record.spec.engine);
    if !machine.policy.is_temporary {
        let ssh = machine.command("ssh");
        cause += &format!(" The machine is left running, so that `{ssh}` can look into it.");
    }
    cause += &format!(" The end of the engine's log:\n{}", text::last_lines(log, 15));
    for problem in problems::find(machine, record).await {
        let fix = problem.fix.unwrap_or_default();
        cause += &format!("\nThe likely cause: {}; {fix}", problem.detail);
    }
    Failure::new(ErrorCode::EngineFailed, cause, "")
}

/// Returns when the engine answers. `supervisor` is set if this command has just started it.
pub async fn wait_for_engine(
    machine: &Machine,
    record: &mut Record,
    mut supervisor: Option<Supervisor>,
    reporter: &Reporter,
) -> Result<()> {
    let agent = Agent::of(machine);
    let mut timer = driver::stall_timer(record);
    let mut sectors_read = None;
    let began = Instant::now();
    loop {
        if let Ok(Ok(health)) = tokio::time::timeout(ANSWER_TIMEOUT, agent.health()).await {
            if !std::mem::replace(&mut record.has_booted, true) {
                record.save(machine)?;
            }
            match health.engine {
                EngineState::Ready => return Ok(()),
                EngineState::Starting if sectors_read.is_none() => {
                    reporter.step(&format!("Waiting for {}", record.spec.engine))
                }
                EngineState::Starting => {}
                EngineState::Failed { log } => bail!(engine_failure(machine, record, &log).await),
            }
            sectors_read = Some(health.sectors_read);
        }
        let has_stopped = match supervisor.as_mut().and_then(|supervisor| supervisor.0.as_mut()) {
            Some(child) => child.try_wait()?.is_some(),
            None => machine.try_supervisor_lock()?.is_some(),
        };
        if has_stopped {
            store::check_free_space(&machine.directory)?;
            return Err(why_it_stopped(machine));
        }
        if timer.has_expired((console::progress(machine), sectors_read)) {
            store::check_free_space(&machine.directory)?;
            let stage = if sectors_read.is_some() {
                "while its engine was starting"
            } else {
                "and its agent does not answer"
            };
            // A machine that was already running may have workloads, so this command must not stop
            // it.
            let hint = if supervisor.is_some() {
                stop::stop(machine, true, reporter).await?;
                "the machine has been stopped. Check the host's load and free memory, and run the \
                 command again"
                    .into()
            } else {
                machine.hint_for_a_hang()
            };
            let cause = format!("the guest {} {stage}", timer.complaint());
            bail!(Failure::new(ErrorCode::Unresponsive, console::explain(machine, &cause), hint));
        }
        tokio::time::sleep(POLL_INTERVAL.min(began.elapsed() / 8)).await;
    }
}

/// Runs `work`, which needs the guest. Fails with the cause if the guest dies or stops responding.
pub async fn while_alive<T>(
    machine: &Machine,
    timer: StallTimer,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let agent = Agent::of(machine);
    let until_silent = async {
        // Silence is summed rather than read from a clock, since `work` may block this thread for a
        // long time.
        let mut silence = Duration::ZERO;
        while silence <= timer.limit {
            tokio::time::sleep(ANSWER_TIMEOUT).await;
            silence = match tokio::time::timeout(timer.limit, agent.health()).await {
                Ok(Ok(_)) => Duration::ZERO,
                Ok(Err(_)) => silence + ANSWER_TIMEOUT,
                Err(_) => silence + timer.limit,
            };
        }
    };
    let failure = tokio::select! {
        outcome = work => match outcome {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        },
        () = until_silent => {
            let problem = format!("the guest {}, and its agent does not answer", timer.complaint());
            let hint = machine.hint_for_a_hang();
            bail!(Failure::new(ErrorCode::Unresponsive, console::explain(machine, &problem), hint));
        }
    };
    Err(root_cause(machine, failure).await)
}

/// Replaces `failure` by its real cause, if the host's disk is full or the machine has stopped.
pub async fn root_cause(machine: &Machine, failure: anyhow::Error) -> anyhow::Error {
    if let Err(full_disk) = store::check_free_space(&machine.directory) {
        return full_disk;
    }
    // The supervisor may report the stop before the agent stops responding.
    let has_ended = ErrorCode::of(&failure) == ErrorCode::NotRunning;
    let agent = Agent::of(machine);
    if has_ended || matches!(tokio::time::timeout(ANSWER_TIMEOUT, agent.health()).await, Ok(Err(_)))
    {
        // The supervisor needs a moment to record the failure.
        let lock = machine
            .lock_file("supervisor")
            .and_then(|lock| files::lock_within(&lock, LAST_WORDS_TIMEOUT));
        if matches!(lock, Ok(Some(_))) {
            return why_it_stopped(machine);
        }
    }
    failure
}
