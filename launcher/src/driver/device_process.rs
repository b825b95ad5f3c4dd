//! The supervisor's handle to the process that serves QEMU's devices.

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result, bail};

use super::commands::{self, VmCommand};
use super::{DEVICES_ARGUMENT, Launch, child};

#[derive(Clone)]
pub struct DeviceProcess {
    line: Arc<UnixStream>,
    status: Arc<OnceLock<Option<ExitStatus>>>,
}

impl DeviceProcess {
    /// Returns when QEMU can connect.
    pub fn start(launch: &Launch) -> Result<Self> {
        let (line, input) = UnixStream::pair()?;
        let mut command = Command::new(&launch.helper);
        command.arg0("slipway").arg(DEVICES_ARGUMENT).arg(serde_json::to_string(&launch.config)?);
        child::isolate(command.args(&launch.saved).stdin(OwnedFd::from(input)));
        let mut child = command.spawn().context("cannot start the process for QEMU's devices")?;
        drop(command);
        let this = Self { line: line.into(), status: Arc::default() };
        let status = Arc::clone(&this.status);
        thread::spawn(move || status.set(child.wait().ok()));
        match this.send(&VmCommand::Ping) {
            Err(cause) if cause.is::<commands::Stopped>() => {
                let status =
                    this.status.wait().map(|status| status.to_string()).unwrap_or_default();
                bail!(
                    "the process for QEMU's devices exited during startup ({status}); run the command again"
                )
            }
            answer => answer.map(|()| this),
        }
    }

    pub fn send(&self, command: &VmCommand) -> Result<()> {
        commands::give(&self.line, command)
    }

    pub fn wait(&self) {
        self.status.wait();
    }

    /// The exit status, if the process has failed.
    pub fn failure(&self) -> Option<ExitStatus> {
        self.status.get()?.filter(|status| !status.success())
    }

    /// Call this after QEMU has exited. Returns once the devices are closed.
    pub fn stop(&self) {
        let _ = self.line.shutdown(Shutdown::Write);
        self.wait();
    }
}
