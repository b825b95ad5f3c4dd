//! Determines why a guest has stopped, from its console and its VMM's exit status.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use slipway_guest::{boot, file_relay};

use crate::model::backend::Backend;

/// The exit status of our VMM when the guest has reset.
pub(super) const REBOOT_STATUS: u8 = 3;
const STALE_BREAKPOINT_OOPS: &str = " int3: 0000 [#1]";
pub const EMULATOR_RACE: &str =
    "QEMU has run stale code of the guest's kernel, which is a rare fault of its emulator";

/// Why a guest is no longer running.
#[derive(Debug, PartialEq)]
pub enum Ending {
    PoweredOff,
    Rebooted,
    /// The cause, and a hint.
    Failed(String),
    /// It showed no progress for too long, and was killed.
    Stalled,
    /// While Linux patches its own code, another of QEMU's CPUs may still execute the temporary
    /// breakpoint. The kernel then panics or hangs.
    EmulatorRace,
    /// The boot has failed, because the host did not connect to the relay of the shares.
    NoRelay,
}

/// What the console shows about why the guest stopped. To a VMM, a panic looks like any other
/// reset.
#[derive(Default)]
pub(super) struct Clues {
    failure: Option<String>,
    lacks_relay: bool,
    announced_restart: bool,
    last_line: String,
}

impl Clues {
    pub fn note(&mut self, line: &str) {
        if let Some((_, reason)) = line.split_once("Kernel panic - not syncing: ") {
            self.failure.get_or_insert_with(|| {
                format!(
                    "the guest's kernel panicked: {reason}. If it ran out of memory, raise \
                     `memory`; then run `slipway up`"
                )
            });
        } else if let Some(reason) = line.strip_prefix(boot::FATAL) {
            self.failure = Some(format!("the guest cannot boot: {reason}"));
            self.lacks_relay = reason.starts_with(file_relay::NO_HOST);
        }
        self.announced_restart |= line.ends_with("reboot: Restarting system");
        line.clone_into(&mut self.last_line);
    }

    /// Detects a guest that has crashed or rebooted while its VMM keeps running.
    pub fn ending_before_the_vmms(&self, backend: Backend) -> Option<Ending> {
        match backend {
            Backend::Qemu if self.last_line.contains(STALE_BREAKPOINT_OOPS) => {
                Some(Ending::EmulatorRace)
            }
            // The guest runs in a macOS system process, which survives a reset or a panic.
            Backend::Vz
                if self.announced_restart || self.last_line.contains("---[ end Kernel panic") =>
            {
                Some(self.failure.clone().map_or(Ending::Rebooted, Ending::Failed))
            }
            _ => None,
        }
    }

    pub fn ending(self, status: ExitStatus, host_ran_out_of_memory: bool) -> Ending {
        let guest_ended_it = status.success() || status.code() == Some(REBOOT_STATUS.into());
        match self.failure {
            Some(_) if self.lacks_relay => Ending::NoRelay,
            Some(failure) => Ending::Failed(failure),
            None if guest_ended_it && self.announced_restart => Ending::Rebooted,
            None if status.success() => Ending::PoweredOff,
            None if guest_ended_it => Ending::Failed(
                "the guest's CPU reset itself; run `slipway up` to start it again".into(),
            ),
            None if status.code().is_none() => Ending::Failed(match status.signal() {
                Some(libc::SIGKILL) if host_ran_out_of_memory => "the host ran out of memory, and \
                    killed the VMM; lower `memory` or close other programs, then run `slipway up`"
                    .into(),
                Some(libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP) => format!(
                    "the VMM was killed by another program ({status}); run `slipway up` to start \
                     it again"
                ),
                _ => format!(
                    "the VMM crashed ({status}), which is a bug in the VMM; run `slipway up` to \
                     start it again, and report it with the output of `slipway doctor`"
                ),
            }),
            None => Ending::Failed(format!("the VMM failed: {}", self.last_line)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_blamed_only_for_a_kill_while_the_host_lacked_it() {
        let blames_memory = |(signal, ran_out)| {
            let ending = Clues::default().ending(ExitStatus::from_raw(signal), ran_out);
            matches!(ending, Ending::Failed(text) if text.contains("memory"))
        };
        let cases = [(libc::SIGKILL, true), (libc::SIGKILL, false), (libc::SIGSEGV, true)];
        assert_eq!(cases.map(blames_memory), [true, false, false]);
    }

    #[test]
    fn only_the_emulator_is_blamed_for_a_stale_breakpoint() {
        let mut clues = Clues::default();
        clues.note("[   10.687468] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI");
        let endings = [Backend::Qemu, Backend::Kvm, Backend::Vz]
            .map(|backend| clues.ending_before_the_vmms(backend));
        assert_eq!(endings, [Some(Ending::EmulatorRace), None, None]);
    }
}
