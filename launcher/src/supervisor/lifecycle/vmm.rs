//! One run of the VMM, from its start until it exits.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::oneshot;

use crate::driver::{Ending, Handle, Launch};
use crate::platform::logging::RotatedLog;
use crate::store::Machine;
use crate::supervisor::blocking;

/// Longer than the stop timeout for Apple's framework, and shorter than `down` waits for a
/// supervisor.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(12);
pub const HUNG_SHARE_HINT: &str = "check the network mounts in the shared directories";

pub struct Vmm {
    pub guest: Handle,
    pub ended: oneshot::Receiver<Result<Ending>>,
}

impl Vmm {
    /// Starts the VMM on a thread that lives as long as the VMM.
    pub async fn start(machine: Machine, mut launch: Launch) -> Result<Self> {
        let (started, guest) = oneshot::channel();
        let (ending, ended) = oneshot::channel();
        let mut start = move || {
            // A save or a merge may have switched the data disk between a raw file and layers.
            for disk in launch.config.disks.iter_mut().filter(|disk| !disk.read_only) {
                disk.path = machine.data_disk();
            }
            let log =
                RotatedLog::begin(machine.console_log()).context("cannot write the console log")?;
            anyhow::Ok((launch.start()?, log))
        };
        std::thread::Builder::new().spawn(move || match start() {
            Ok((vm, mut log)) => {
                let _ = started.send(Ok(vm.handle()));
                let _ = ending.send(vm.follow(Duration::MAX, |line| log.add(line)));
            }
            Err(cause) => drop(started.send(Err(cause))),
        })?;
        Ok(Self { guest: guest.await??, ended })
    }

    /// Returns when the VMM has exited.
    pub async fn kill(&mut self) {
        let guest = self.guest.clone();
        blocking::on_a_thread(move || guest.kill()).await;
        let _ = (&mut self.ended).await;
    }

    pub async fn kill_in_time(&mut self) -> Result<()> {
        if tokio::time::timeout(KILL_TIMEOUT, self.kill()).await.is_err() {
            bail!("the VMM was killed, but has not exited; {HUNG_SHARE_HINT}");
        }
        Ok(())
    }
}
