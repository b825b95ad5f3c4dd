//! Slipway's agent. As PID 1 it prepares the guest and becomes systemd, which starts it again to
//! serve the host.

mod amd64_probe;
mod anyones_copy;
mod bpf;
mod clock;
mod clusters;
mod conntrack;
mod container_trust;
mod data_disk;
mod debug;
mod disk_reserve;
mod emulators;
mod engine_socket;
mod entropy;
mod exec;
mod file_relay;
mod firewall;
mod health;
mod host_loopback;
mod host_route;
mod host_sockets;
mod identity;
mod images;
mod init;
mod inode_limit;
mod invalidation;
mod kernel;
mod kind_shim;
mod listeners;
mod lock_waits;
mod memory_limit;
mod mounting;
mod node_images;
mod packages;
mod prefetch;
mod relay;
mod replay;
mod runtime;
mod selftest;
mod senders;
mod server;
mod share_access;
mod shares;
mod socket_events;
mod tool;
mod touch_events;
mod usage;
mod watches;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use slipway_guest::boot::{self, BootConfig};

fn boot_config() -> Result<BootConfig> {
    let text = std::fs::read(format!("/{}", boot::CONFIG_PATH)).context("no boot configuration")?;
    Ok(serde_json::from_slice(&text)?)
}

fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = program.file_name().unwrap_or_default();
    let is_one_of =
        |links: &[&str]| links.iter().any(|link| Path::new(link).file_name() == Some(name));
    if is_one_of(&boot::RUNTIME_WRAPPERS) {
        return runtime::wrap(name);
    } else if is_one_of(&boot::KIND_SHIMS) {
        match kind_shim::run(name, &std::env::args().skip(1).collect::<Vec<_>>()) {
            Ok(code) => return code,
            Err(error) => eprintln!("slipway-agent: {error:#}"),
        }
    } else if name == boot::SELFTEST_NAME {
        let arguments: Vec<String> = std::env::args().skip(1).collect();
        match selftest::run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => eprintln!("{error:#}"),
        }
    } else if std::process::id() == 1 {
        let Err(error) = init::run();
        eprintln!("{}{error:#}", boot::FATAL);
        init::power_off();
    } else {
        let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
        let outcome = match &arguments[..] {
            [role] if role == "serve" => {
                boot_config().and_then(server::run).map(|never| match never {})
            }
            [role] if role == "engine-socket" => {
                boot_config().and_then(engine_socket::serve).map(|never| match never {})
            }
            [role, ..] if role == file_relay::ARGUMENT => {
                file_relay::run(&Vec::from_iter(std::env::args().skip(2)))
                    .map(|never| match never {})
            }
            [role] if role == anyones_copy::ARGUMENT => {
                anyones_copy::run().map(|never| match never {})
            }
            [role] if role == "images" => images::run().map(|never| match never {}),
            [role] if role == "image-origins" => {
                boot_config().map(|config| images::follow_origins(&config.engine.socket))
            }
            [role] if role == "node-images" => node_images::run().map(|never| match never {}),
            [role] if role == slipway_guest::clusters::ARGUMENT => {
                clusters::settle().map(|()| ExitCode::SUCCESS)
            }
            [role, subject, command @ ..] if role == slipway_guest::debug::ARGUMENT => {
                debug::run(subject, command)
            }
            _ => Err(anyhow!(slipway_guest::clusters::UNKNOWN_ARGUMENT)),
        };
        match outcome {
            Ok(code) => return code,
            Err(error) => eprintln!("slipway-agent: {error:#}"),
        }
    }
    ExitCode::FAILURE
}
