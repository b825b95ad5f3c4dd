//! What the host tells the agent through the initramfs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The initramfs directory that becomes the writable top of the guest's root.
pub const ROOT_OVERLAY: &str = "files";
/// Paths below the guest's root.
pub const AGENT_PATH: &str = "usr/libexec/slipway/agent";
pub const CONFIG_PATH: &str = "etc/slipway/boot.json";
/// Links to the agent, which the engines find before the OCI runtimes of the same names.
pub const RUNTIME_WRAPPERS: [&str; 2] =
    ["usr/libexec/slipway/runtime/runc", "usr/libexec/slipway/runtime/crun"];
/// Links to the agent, which kind finds before the engines' clients of the same names.
pub const KIND_SHIMS: [&str; 3] = [
    "usr/libexec/slipway/kind/docker",
    "usr/libexec/slipway/kind/nerdctl",
    "usr/libexec/slipway/kind/podman",
];
/// Under this name the agent is the program of the self-test's container.
pub const SELFTEST_NAME: &str = "slipway-selftest";
/// For the shims: the image in place of kind's load balancer, and a script for each node that has booted.
pub const BALANCER_IMAGE_VARIABLE: &str = "SLIPWAY_BALANCER_IMAGE";
pub const NODE_SCRIPT_VARIABLE: &str = "SLIPWAY_NODE_SCRIPT";
/// Followed by a published address, with or without its port, it gives the host's address for that.
pub const LISTEN_LABEL: &str = "dev.slipway.listen.";
/// The systemd slices whose limits hold all containers together: the system's, and a rootless engine's.
pub const CONTAINERS_SLICE: &str = "machine.slice";
pub const ROOTLESS_CONTAINERS_SLICE: &str = "user.slice";

/// The unprivileged account of every guest.
pub const USER: &str = "slipway";
pub const UID: u32 = 1000;
/// Where each connection is served by `sshd`.
pub const SSH_SOCKET: &str = "/run/slipway/ssh.sock";
/// Where each connection leads to the host's SSH agent. Docker Desktop has it here too.
pub const SSH_AGENT_SOCKET: &str = "/run/host-services/ssh-auth.sock";
/// What a container gets in place of the engine's socket, as in `slipway-engine.socket`.
pub const CONTAINERS_ENGINE_SOCKET: &str = "/run/slipway/engine.sock";
/// The user's further certificate authorities. It is there even if it is empty.
pub const CERTIFICATES_PATH: &str = "etc/slipway/certificates.pem";
/// All the authorities that the guest trusts, and the variables by which programs find them.
pub const CERTIFICATE_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
pub const CERTIFICATE_VARIABLES: [&str; 6] = [
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// Names the system disk, to which alone the user's packages fit.
pub const SYSTEM_DISK_PATH: &str = "etc/slipway/system-disk";
/// How nodes reach the guest. To a rootless node, the guest's usual address is its own.
pub const ADDRESS_FOR_NODES: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 3);
/// Where the data disk is mounted, and below which each share is, by its tag.
pub const DATA_DISK: &str = "/.slipway/data";
pub const SHARES: &str = "/.slipway/shares";
/// Below these the guest has the host's temporary directories, and its sockets.
pub const TEMPORARY: &str = "/host_mnt";
const HOST_SOCKETS: &str = "/run/host-services/sockets";
/// Of the share in which macOS offers Rosetta.
pub const ROSETTA_TAG: &str = "rosetta";
/// Starts the console line with which the agent gives up on a boot.
pub const FATAL: &str = "slipway-agent: cannot boot: ";

/// Where a port is published in the guest when `ip` is an address that only the host has.
pub fn loopback_for(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => {
            let [_, second, third, fourth] = ip.octets();
            Ipv4Addr::new(127, second, third, fourth).into()
        }
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}

/// Where the guest has a path of the host's temporary directories. It keeps its own `/tmp`, which
/// scripts empty without a thought.
pub fn temporary_in_guest(path: &Path) -> PathBuf {
    Path::new(TEMPORARY).join(path.strip_prefix("/").unwrap_or(path))
}

/// Where the guest has a Unix socket of the host that a container mounts.
pub fn host_socket_in_guest(path: &Path) -> PathBuf {
    Path::new(HOST_SOCKETS).join(path.strip_prefix("/").unwrap_or(path))
}

/// The host's path, for what [`temporary_in_guest`] or [`host_socket_in_guest`] returns.
pub fn on_the_host(in_guest: &str) -> Option<&str> {
    let rest = [TEMPORARY, HOST_SOCKETS].iter().find_map(|place| in_guest.strip_prefix(place));
    rest.filter(|path| path.starts_with('/'))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootConfig {
    /// That of IPv4, and that of IPv6.
    pub networks: [Network; 2],
    pub host_loopback: HostLoopback,
    /// That of the engine's socket on the host.
    pub socket_group: u32,
    /// Set until a boot has succeeded. Without it the agent never formats the data disk.
    pub data_disk_is_new: bool,
    /// The processor is emulated, at whatever depth.
    pub is_emulated: bool,
    /// How many times as fast the host's clock runs.
    pub clock_slowdown: u8,
    pub engine: EngineService,
    /// Each after any that it lies in.
    pub mounts: Vec<Mount>,
    /// The host's command line that shares the path after it.
    pub sharing_command: String,
    /// It is Apple's, for which no change may be [repeated](crate::replay).
    pub has_foreign_file_server: bool,
    /// Of all shares together, if their server cannot have any number.
    pub max_cached_files: Option<u64>,
    pub has_rosetta: bool,
    pub forwards_ssh_agent: bool,
    /// For every program that the agent runs.
    pub environment: Vec<(String, String)>,
    /// Directories in those mounts that the file server cannot hide.
    #[serde(default)]
    pub covered: Vec<PathBuf>,
    /// The target of a read-only mount, whose changes are kept on the data disk.
    pub copied_directory: Option<PathBuf>,
    /// Directories of the guest's own that containers may mount.
    pub caches: Vec<PathBuf>,
    /// The host then answers for some servers, so containers must trust what the guest does.
    pub has_secrets: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub address: IpAddr,
    pub prefix_length: u8,
    pub gateway: IpAddr,
}

impl Network {
    pub fn subnet(&self) -> IpNet {
        IpNet::new(self.address, self.prefix_length).unwrap_or(self.address.into()).trunc()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HostLoopback {
    /// It leads to the host's loopback, and the clients of that come from it.
    pub address: Ipv4Addr,
    /// Those clients' datagrams come from this port and above.
    pub first_sender_port: u16,
    /// A connection goes there if nothing holds its port on the guest's own loopback.
    pub is_dialled: bool,
}

/// A directory of a share, and where the guest sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub tag: String,
    /// Below the share's root.
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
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
    /// The directory of the slice that holds its containers.
    pub fn containers_cgroup(&self) -> String {
        let users =
            format!("user.slice/user-{UID}.slice/user@{UID}.service/{ROOTLESS_CONTAINERS_SLICE}");
        format!("/sys/fs/cgroup/{}", if self.is_rootless { &users } else { CONTAINERS_SLICE })
    }

    /// The arguments with which `journalctl` shows its log.
    pub fn journal_filter(&self) -> Vec<String> {
        match self.is_rootless {
            true => vec![format!("_SYSTEMD_USER_UNIT={}", self.unit)],
            false => vec!["--unit".into(), self.unit.clone()],
        }
    }
}
