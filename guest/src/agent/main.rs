//! Slipway's agent. As PID 1 it prepares the guest and becomes systemd, which starts it again to
//! serve the host.

mod clock;
mod data_disk;
mod emulators;
mod exec;
mod health;
mod init;
mod invalidation;
mod kernel;
mod listeners;
mod lock_waits;
mod relay;
mod replay;
mod runtime;
mod server;
mod shares;
mod socket_events;
mod tool;
mod touch_events;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use slipway_guest::boot::{self, BootConfig};

fn boot_config() -> Result<BootConfig> {
    let text = std::fs::read(format!("/{}", boot::CONFIG_PATH)).context("no boot configuration")?;
    Ok(serde_json::from_slice(&text)?)
}

fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let is_wrapper =
        |name: &_| boot::RUNTIME_WRAPPERS.iter().any(|own| Path::new(own).ends_with(name));
    if let Some(name) = program.file_name().filter(is_wrapper) {
        return runtime::wrap(name);
    } else if std::process::id() == 1 {
        let Err(error) = init::run();
        eprintln!("{}{error:#}", boot::FATAL);
        init::power_off();
    } else if std::env::args().nth(1).as_deref() == Some("serve") {
        let Err(error) = boot_config().and_then(server::run);
        eprintln!("slipway-agent: {error:#}");
    } else {
        eprintln!("slipway-agent runs only inside a Slipway guest");
    }
    ExitCode::FAILURE
}
