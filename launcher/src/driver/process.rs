//! A VMM as a child process, whose output is the guest's console.

use std::io::{self, BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::child::isolate;
use super::commands::{self, VmCommand};
use super::device_process::DeviceProcess;
use super::ending::{Clues, Ending};
use crate::model::backend::Backend;
use crate::model::{console, text};
use crate::platform::host;

const MAX_LINE_BYTES: u64 = 4096;
const POWER_CUT_TIMEOUT: Duration = Duration::from_secs(10);
/// Controls a guest. It holds the child process, so it cannot signal a reused process ID.
#[derive(Clone)]
pub struct Handle {
    child: Arc<Mutex<Child>>,
    /// The VMM's standard input.
    line: Arc<UnixStream>,
    backend: Backend,
    /// Our devices, if the VMM is QEMU.
    devices: Option<DeviceProcess>,
    /// Carries out the commands if the VMM reads none on its input. It is dropped with the VMM.
    controller: Arc<Mutex<Option<Controller>>>,
}

pub(super) type Controller = Box<dyn FnMut(&VmCommand) -> Result<()> + Send>;

impl Handle {
    /// Callers must send one command at a time.
    pub fn send(&self, command: &VmCommand) -> Result<()> {
        if self.devices.is_none() {
            return commands::give(&self.line, command);
        }
        let mut controller = self.controller.lock().unwrap_or_else(PoisonError::into_inner);
        controller.as_mut().ok_or(commands::Stopped)?(command)
    }

    /// Sends `command` to the devices only. QEMU keeps running while they are paused.
    pub fn send_to_devices(&self, command: &VmCommand) -> Result<()> {
        self.devices.as_ref().map_or_else(|| self.send(command), |devices| devices.send(command))
    }

    pub fn kill(&self) {
        // Apple's process would hold on to the disks for a while after the VMM's death.
        if self.backend == Backend::Vz {
            let _ = self.line.set_read_timeout(Some(POWER_CUT_TIMEOUT));
            let _ = self.line.shutdown(Shutdown::Write).and_then(|()| (&*self.line).read(&mut [0]));
        }
        let _ = self.child.lock().unwrap_or_else(PoisonError::into_inner).kill();
    }

    /// Pauses the guest while `wait` runs. A QEMU guest is paged out meanwhile, if there is time.
    /// After a failure the guest must be killed.
    pub fn pause_during(&self, wait: impl FnOnce()) -> Result<()> {
        let Some(devices) = &self.devices else {
            self.send(&VmCommand::Pause)?;
            wait();
            return self.send(&VmCommand::Resume);
        };
        self.signal(Signal::SIGSTOP)?;
        devices.send(&VmCommand::Pause)?;
        wait();
        devices.send(&VmCommand::Resume)?;
        self.signal(Signal::SIGCONT)
    }

    /// Returns when the signal has taken effect on every thread.
    fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = self.child.lock().unwrap_or_else(PoisonError::into_inner);
        if child.try_wait()?.is_none() {
            let process = nix::unistd::Pid::from_raw(child.id() as i32);
            nix::sys::signal::kill(process, signal)?;
            #[cfg(target_os = "linux")]
            if signal == Signal::SIGSTOP {
                use nix::sys::wait::{Id, WaitPidFlag, waitid};
                let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
                waitid(Id::Pid(process), flags)?;
            }
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<ExitStatus> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner).wait()
    }
}

pub struct Vm {
    process: Handle,
    lines: Receiver<String>,
    /// The host's count of OOM kills when the process started.
    earlier_oom_kills: Option<u64>,
}

impl Vm {
    pub(super) fn spawn(mut command: Command, backend: Backend) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        let (line, input) = UnixStream::pair()?;
        isolate(command.stdin(OwnedFd::from(input)).stdout(writer.try_clone()?).stderr(writer));
        let process = Handle {
            child: Arc::new(Mutex::new(command.spawn()?)),
            line: line.into(),
            backend,
            devices: None,
            controller: Arc::default(),
        };
        let (sender, lines) = mpsc::sync_channel(256);
        thread::spawn(move || {
            let mut output = BufReader::new(output);
            let mut line = Vec::new();
            while output
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .is_ok_and(|count| count > 0)
                && sender.send(text::printable(String::from_utf8_lossy(&line).trim_end())).is_ok()
            {
                line.clear();
            }
        });
        Ok(Self { process, lines, earlier_oom_kills: host::oom_kills() })
    }

    #[cfg(target_os = "linux")]
    pub(super) fn with_devices(mut self, devices: DeviceProcess, controller: Controller) -> Self {
        self.process.devices = Some(devices.clone());
        self.process.controller = Arc::new(Mutex::new(Some(controller)));
        // The guest would hang without its devices, so kill it when they exit.
        let guest = self.handle();
        thread::spawn(move || {
            devices.wait();
            guest.kill();
        });
        self
    }

    pub fn handle(&self) -> Handle {
        self.process.clone()
    }

    /// Passes on each console line until the guest ends, or has shown no progress for `stall_limit`.
    pub fn follow(self, stall_limit: Duration, mut on_line: impl FnMut(&str)) -> Result<Ending> {
        let mut clues = Clues::default();
        let mut last_progress = Instant::now();
        loop {
            match self.lines.recv_timeout(stall_limit.saturating_sub(last_progress.elapsed())) {
                Ok(line) => {
                    if console::shows_progress(&line) {
                        last_progress = Instant::now();
                    }
                    clues.note(&line);
                    on_line(&line);
                    if let Some(ending) = clues.ending_before_the_vmms(self.process.backend) {
                        return Ok(ending);
                    }
                }
                Err(RecvTimeoutError::Timeout) => return Ok(Ending::Stalled),
                Err(RecvTimeoutError::Disconnected) => {
                    let status = self.process.wait()?;
                    let of_devices = self.process.devices.as_ref().and_then(DeviceProcess::failure);
                    let status = of_devices.unwrap_or(status);
                    return Ok(clues.ending(status, host::oom_kills() > self.earlier_oom_kills));
                }
            }
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.process.kill();
        let _ = self.process.wait();
        self.process.devices.iter().for_each(DeviceProcess::stop);
        // The controller holds the guest's RAM.
        self.process.controller.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ending_of(script: &str, stall_limit: Duration) -> Ending {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Vm::spawn(command, Backend::Kvm).unwrap().follow(stall_limit, |_| {}).unwrap()
    }

    #[test]
    fn apples_machine_is_ended_at_the_guests_last_words() {
        let directory = tempfile::tempdir().unwrap();
        let end = |last_words: &str| {
            let mut command = Command::new("sh");
            command
                .args(["-c", r#"echo "$0"; cat; touch stopped"#, last_words])
                .current_dir(&directory);
            let ending =
                Vm::spawn(command, Backend::Vz).unwrap().follow(Duration::MAX, |_| {}).unwrap();
            std::fs::remove_file(directory.path().join("stopped")).unwrap();
            ending
        };
        assert_eq!(end("reboot: Restarting system"), Ending::Rebooted);
        let panic =
            end("Kernel panic - not syncing: woe\n---[ end Kernel panic - not syncing: woe ]---");
        assert!(matches!(panic, Ending::Failed(text) if text.contains("panicked: woe.")));
    }

    #[test]
    fn each_way_of_ending_is_told_apart() {
        let end = |script| ending_of(script, Duration::MAX);
        assert_eq!(end("echo '[ 1.0] reboot: Power down'"), Ending::PoweredOff);
        assert_eq!(end("echo '[ 1.0] reboot: Restarting system'; exit 3"), Ending::Rebooted);
        assert_eq!(ending_of("exec cat", Duration::from_millis(10)), Ending::Stalled);
        let stuck = "for _ in $(seq 500); do echo '[ 1.0] rcu: INFO: stalls'; sleep 0.02; done";
        assert_eq!(ending_of(stuck, Duration::from_millis(500)), Ending::Stalled);
        for (script, cause) in [
            (
                "echo '[ 1.0] Kernel panic - not syncing: out of luck'; exit 3",
                "panicked: out of luck",
            ),
            ("echo 'slipway-agent: cannot boot: no disk'", "cannot boot: no disk"),
            ("exit 3", "reset itself"),
            ("kill -TERM $$", "killed by another program"),
            ("echo 'cannot open /dev/kvm' >&2; exit 1", "failed: cannot open /dev/kvm"),
        ] {
            assert!(
                matches!(end(script), Ending::Failed(text) if text.contains(cause)),
                "{script}"
            );
        }
    }
}
