//! One fault, in the middle of one command.

use std::io::{Read, Seek};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::world::{Guest, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillCommand,
    KillSupervisor,
    KillVmm,
    KillAll,
    FillDisk,
}

impl Fault {
    pub const ALL: [Self; 5] =
        [Self::KillCommand, Self::KillSupervisor, Self::KillVmm, Self::KillAll, Self::FillDisk];

    /// `delay` comes from the seed, and so picks between QEMU and its devices alike in each run.
    fn victims(self, world: &World, command: &Child, delay: Duration) -> Vec<Pid> {
        let command = vec![Pid::from_raw(command.id() as i32)];
        match self {
            Self::KillCommand => command,
            Self::KillSupervisor => world.processes("\0__supervise\0"),
            Self::KillVmm => {
                let role = if delay.as_nanos().count_ones().is_multiple_of(2) {
                    "\0-nodefaults\0"
                } else {
                    "\0__devices\0"
                };
                [world.processes(role), world.processes("\0__vmm\0")].concat()
            }
            Self::KillAll => [command, world.processes("")].concat(),
            Self::FillDisk => Vec::new(),
        }
    }

    /// Returns whether the fault struck, and whether the command succeeded. A fault cannot strike
    /// if the command has already ended, or if its victim does not exist.
    pub fn strike(
        self,
        world: &World,
        line: &str,
        delay: Duration,
        free_bytes: u64,
    ) -> (bool, bool) {
        let mut output = tempfile::tempfile().unwrap();
        let mut command = world.command(line);
        let mut command = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(output.try_clone().unwrap())
            .spawn()
            .unwrap();
        let mut has_struck = false;
        if !ends_within(&mut command, delay) {
            let victims = self.victims(world, &command, delay);
            let has_devices =
                world.processes("\0__devices\0").iter().any(|process| victims.contains(process));
            let guests = world.processes("\0-nodefaults\0");
            for victim in victims {
                has_struck |= kill(victim, Signal::SIGKILL).is_ok();
            }
            // A real agent is silent from now on. The mock answers until the supervisor has ended it.
            if has_devices && self == Self::KillVmm {
                world.home.eventually("QEMU ends with its devices", || {
                    !world
                        .processes("\0-nodefaults\0")
                        .iter()
                        .any(|process| guests.contains(process))
                });
            }
            if self == Self::FillDisk {
                world.disk.leave_only(free_bytes);
                // A command may wait with the guest until there is room.
                ends_within(
                    &mut command,
                    Duration::from_millis(if world.guest == Guest::Real { 15_000 } else { 400 }),
                );
                world.disk.make_room();
                has_struck = true;
            }
        }
        let has_ended = ends_within(
            &mut command,
            Duration::from_secs(if world.guest == Guest::Real { 900 } else { 100 }),
        );
        let _ = command.kill();
        let mut said = String::new();
        output.rewind().and_then(|()| output.read_to_string(&mut said)).unwrap();
        assert!(has_ended && !said.contains("panicked"), "the command hung or panicked:\n{said}");
        let status = command.wait().unwrap();
        let is_explained = match (status.code(), self) {
            (Some(0), _) | (None, Self::KillCommand | Self::KillAll) => true,
            (Some(1), Self::FillDisk) => said.contains("disk is full"),
            (Some(1), _) => {
                has_struck
                    && ["slipway", "again"]
                        .iter()
                        .any(|hint| said.rsplit("error: ").next().unwrap().contains(hint))
            }
            _ => false,
        };
        assert!(
            is_explained,
            "the command ended with {status}, and gave no cause and hint:\n{said}\nThe supervisor's log:\n{}",
            std::fs::read_to_string(world.home.machine_file("supervisor.log")).unwrap_or_default()
        );
        (has_struck, status.success())
    }
}

pub fn ends_within(command: &mut Child, time: Duration) -> bool {
    let start = Instant::now();
    while command.try_wait().unwrap().is_none() {
        let Some(left) = time.checked_sub(start.elapsed()) else { return false };
        sleep(left.min(Duration::from_millis(5)));
    }
    true
}
