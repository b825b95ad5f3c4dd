//! What the host tells the agent through the initramfs.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// The initramfs directory that becomes the writable top of the guest's root.
pub const ROOT_OVERLAY: &str = "files";
/// Paths below the guest's root.
pub const AGENT_PATH: &str = "usr/libexec/slipway/agent";
pub const CONFIG_PATH: &str = "etc/slipway/boot.json";

/// The unprivileged account of every guest.
pub const USER: &str = "slipway";
pub const UID: u32 = 1000;
/// Where each connection is served by `sshd`.
pub const SSH_SOCKET: &str = "/run/slipway/ssh.sock";
/// Starts the console line with which the agent gives up on a boot.
pub const FATAL: &str = "slipway-agent: cannot boot: ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootConfig {
    pub address: Ipv4Addr,
    pub prefix_length: u8,
    pub gateway: Ipv4Addr,
    /// Set until a boot has succeeded. Without it the agent never formats the data disk.
    pub data_disk_is_new: bool,
    /// The processor is emulated, at whatever depth.
    pub is_emulated: bool,
    pub engine: EngineService,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EngineService {
    pub unit: String,
    /// The unit is then one of the user's systemd.
    pub is_rootless: bool,
    /// Speaks Docker's API, or gRPC.
    pub socket: String,
    /// Where images and containers are kept.
    pub storage: String,
    /// Run before a shutdown, for an engine that does not stop its containers itself.
    pub stop_script: Option<String>,
}

impl EngineService {
    /// The arguments with which `journalctl` shows its log.
    pub fn journal_filter(&self) -> Vec<String> {
        match self.is_rootless {
            true => vec![format!("_SYSTEMD_USER_UNIT={}", self.unit)],
            false => vec!["--unit".into(), self.unit.clone()],
        }
    }
}
