//! Slipway's agent. As PID 1 it prepares the guest and becomes systemd, which starts it again to
//! serve the host.

mod clock;
mod data_disk;
mod emulators;
mod exec;
mod health;
mod init;
mod kernel;
mod listeners;
mod nudge;
mod relay;
mod replay;
mod server;
mod shares;
mod socket_events;
mod tool;

use std::process::ExitCode;

use anyhow::{Context, Result};
use slipway_guest::boot::{self, BootConfig};

fn boot_config() -> Result<BootConfig> {
    let text = std::fs::read(format!("/{}", boot::CONFIG_PATH)).context("no boot configuration")?;
    Ok(serde_json::from_slice(&text)?)
}

fn main() -> ExitCode {
    if std::process::id() == 1 {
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
