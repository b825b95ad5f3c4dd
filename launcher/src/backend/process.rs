//! A VMM as a child process, whose output is the guest's console.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use slipway_guest::boot;

use crate::text;

const MAX_LINE_BYTES: u64 = 4096;
/// How our own VMM exits when the guest has reset.
pub(super) const REBOOT_STATUS: u8 = 3;

/// Why a guest is no longer running.
#[derive(Debug, PartialEq)]
pub enum Ending {
    PoweredOff,
    Rebooted,
    /// The cause, and the cure.
    Failed(String),
    /// It said nothing for too long, and was killed.
    Stalled,
}

/// Ends a guest at once. It holds the process itself, so it cannot hit another with the same number.
#[derive(Clone)]
pub struct Killer(Arc<Mutex<Child>>);

impl Killer {
    pub fn kill(&self) {
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).kill();
    }

    fn wait(&self) -> io::Result<ExitStatus> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).wait()
    }
}

pub struct Vm {
    process: Killer,
    lines: Receiver<String>,
}

impl Vm {
    pub(super) fn spawn(mut command: Command) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        // SAFETY: between fork and exec this makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let process = Killer(Arc::new(Mutex::new(command.spawn()?)));
        let (sender, lines) = mpsc::sync_channel(256);
        thread::spawn(move || {
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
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
        Ok(Self { process, lines })
    }

    pub fn killer(&self) -> Killer {
        self.process.clone()
    }

    /// Passes on each console line until the guest ends, or has been silent for `silence_limit`.
    pub fn follow(self, silence_limit: Duration, mut on_line: impl FnMut(&str)) -> Result<Ending> {
        let mut clues = Clues::default();
        loop {
            match self.lines.recv_timeout(silence_limit) {
                Ok(line) => {
                    clues.note(&line);
                    on_line(&line);
                }
                Err(RecvTimeoutError::Timeout) => return Ok(Ending::Stalled),
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(clues.ending(self.process.wait()?));
                }
            }
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.process.kill();
        let _ = self.process.wait();
    }
}

/// What the console has said about the end. To a VMM, a panic looks like any other reset.
#[derive(Default)]
struct Clues {
    failure: Option<String>,
    announced_restart: bool,
    last_line: String,
}

impl Clues {
    fn note(&mut self, line: &str) {
        if let Some((_, reason)) = line.split_once("Kernel panic - not syncing: ") {
            self.failure.get_or_insert_with(|| {
                format!(
                    "the guest's kernel panicked: {reason}. If it ran out of memory, raise \
                     `memory`; then run `slipway up`"
                )
            });
        } else if let Some(reason) = line.strip_prefix(boot::FATAL) {
            self.failure = Some(format!("the guest cannot boot: {reason}"));
        }
        self.announced_restart |= line.ends_with("reboot: Restarting system");
        line.clone_into(&mut self.last_line);
    }

    fn ending(self, status: ExitStatus) -> Ending {
        let guest_ended_it = status.success() || status.code() == Some(REBOOT_STATUS.into());
        match self.failure {
            Some(failure) => Ending::Failed(failure),
            None if guest_ended_it && self.announced_restart => Ending::Rebooted,
            None if status.success() => Ending::PoweredOff,
            None if guest_ended_it => Ending::Failed(
                "the guest's CPU reset itself; run `slipway up` to start it again".into(),
            ),
            None if status.code().is_none() => Ending::Failed(format!(
                "the VMM was killed ({status}). If the host ran out of memory, lower `memory`; \
                 then run `slipway up`"
            )),
            None => Ending::Failed(format!("the VMM failed: {}", self.last_line)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ending_of(script: &str, silence_limit: Duration) -> Ending {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Vm::spawn(command).unwrap().follow(silence_limit, |_| {}).unwrap()
    }

    #[test]
    fn each_way_of_ending_is_told_apart() {
        let end = |script| ending_of(script, Duration::MAX);
        assert_eq!(end("echo '[ 1.0] reboot: Power down'"), Ending::PoweredOff);
        assert_eq!(end("echo '[ 1.0] reboot: Restarting system'; exit 3"), Ending::Rebooted);
        assert_eq!(ending_of("exec sleep 600", Duration::from_millis(10)), Ending::Stalled);
        for (script, cause) in [
            (
                "echo '[ 1.0] Kernel panic - not syncing: out of luck'; exit 3",
                "panicked: out of luck",
            ),
            ("echo 'slipway-agent: cannot boot: no disk'", "cannot boot: no disk"),
            ("exit 3", "reset itself"),
            ("kill -9 $$", "was killed"),
            ("echo 'cannot open /dev/kvm' >&2; exit 1", "failed: cannot open /dev/kvm"),
        ] {
            assert!(
                matches!(end(script), Ending::Failed(text) if text.contains(cause)),
                "{script}"
            );
        }
    }
}
