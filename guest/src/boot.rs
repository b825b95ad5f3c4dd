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
/// Environment variables for the kind shims: the image that replaces kind's load balancer, and a
/// script to run in each node once it has booted.
pub const BALANCER_IMAGE_VARIABLE: &str = "SLIPWAY_BALANCER_IMAGE";
pub const NODE_SCRIPT_VARIABLE: &str = "SLIPWAY_NODE_SCRIPT";
/// Starts each line of kind's standard error that names a phase of kubeadm.
pub const KUBEADM_PHASE_PREFIX: &str = "kubeadm phase: ";
/// A label prefix. The rest of the key is a published address, with or without its port, and the
/// value is the corresponding address on the host.
pub const LISTEN_LABEL: &str = "dev.slipway.listen.";
/// The systemd slices whose limits hold all containers together: the system's, and a rootless
/// engine's.
pub const CONTAINERS_SLICE: &str = "machine.slice";
pub const ROOTLESS_CONTAINERS_SLICE: &str = "user.slice";

/// The unprivileged account of every guest.
pub const USER: &str = "slipway";
pub const UID: u32 = 1000;
/// `sshd` serves each connection to this socket.
pub const SSH_SOCKET: &str = "/run/slipway/ssh.sock";
/// Connections to this socket are forwarded to the host's SSH agent. Docker Desktop uses the same
/// path.
pub const SSH_AGENT_SOCKET: &str = "/run/host-services/ssh-auth.sock";
/// What a container gets in place of the engine's socket, as in `slipway-engine.socket`.
pub const CONTAINERS_ENGINE_SOCKET: &str = "/run/slipway/engine.sock";
/// The user's extra CA certificates. The file exists even if it is empty.
pub const CERTIFICATES_PATH: &str = "etc/slipway/certificates.pem";
/// All CA certificates that the guest trusts, and the variables by which programs find them.
pub const CERTIFICATE_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
pub const CERTIFICATE_VARIABLES: [&str; 6] = [
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// Identifies the system disk. The user's packages are valid only for the disk they were installed
/// on.
pub const SYSTEM_DISK_PATH: &str = "etc/slipway/system-disk";
/// The address at which nodes reach the guest. A rootless node has the guest's usual address
/// itself.
pub const ADDRESS_FOR_NODES: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 3);
/// The mount point of the data disk, and the directory in which each share is mounted by its tag.
pub const DATA_DISK: &str = "/.slipway/data";
pub const SHARES: &str = "/.slipway/shares";
/// Where a copied directory's overlay is mounted if it has `any-owner`.
pub const ANYONES_OVERLAY: &str = "/.slipway/shares/anyones-overlay";
/// The guest's directories for the host's temporary directories and for the host's sockets.
pub const TEMPORARY: &str = "/host_mnt";
const HOST_SOCKETS: &str = "/run/host-services/sockets";
/// The tag of the share in which macOS offers Rosetta.
pub const ROSETTA_TAG: &str = "rosetta";
/// The prefix of the console line that reports a failed boot.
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

/// Maps a path in the host's temporary directories into the guest. The guest keeps its own `/tmp`,
/// since scripts often empty that.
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
    /// The IPv4 network, then the IPv6 network.
    pub networks: [Network; 2],
    pub host_loopback: HostLoopback,
    /// The group ID of the engine's socket on the host.
    pub socket_group: u32,
    /// Set until a boot has succeeded. Without it the agent never formats the data disk.
    pub data_disk_is_new: bool,
    /// The CPU is emulated, at any level of nesting.
    pub is_emulated: bool,
    /// The host's clock runs this many times as fast as the guest's.
    pub clock_slowdown: u8,
    pub engine: EngineService,
    /// Each mount comes after any mount that contains it.
    pub mounts: Vec<Mount>,
    /// The host command that shares a path given as its last argument, for error messages.
    pub sharing_command: String,
    /// The shares come through the [relay](crate::file_relay), instead of virtio-fs.
    #[serde(default)]
    pub relays_shares: bool,
    /// The file server is Apple's, on which changes must not be [replayed](crate::replay).
    pub has_foreign_file_server: bool,
    /// The limit for all shares together, if their server can hold only so many files open.
    pub max_cached_files: Option<u64>,
    pub has_rosetta: bool,
    pub forwards_ssh_agent: bool,
    /// The environment of every program that the agent runs.
    pub environment: Vec<(String, String)>,
    /// Directories in `mounts` that the file server cannot hide, so the agent covers them.
    #[serde(default)]
    pub covered: Vec<PathBuf>,
    /// The target of a read-only mount, whose changes are kept on the data disk.
    pub copied_directory: Option<PathBuf>,
    /// The copy's files appear to be owned by whoever accesses them.
    #[serde(default)]
    pub is_copy_anyones: bool,
    /// Guest directories that containers may mount.
    pub caches: Vec<PathBuf>,
    /// The host then terminates TLS for some servers, so containers must trust the guest's CA
    /// certificates.
    pub has_secrets: bool,
}

impl BootConfig {
    pub fn share_tags(&self) -> Vec<&str> {
        let mut tags: Vec<&str> = self.mounts.iter().map(|mount| mount.tag.as_str()).collect();
        tags.sort_unstable();
        tags.dedup();
        tags
    }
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
    /// This address leads to the host's loopback, and is the source address of clients on that
    /// loopback.
    pub address: Ipv4Addr,
    /// Those clients' datagrams come from this port and above.
    pub first_sender_port: u16,
    /// Whether a connection goes to the host if nothing is bound to its port on the guest's
    /// loopback.
    pub is_dialled: bool,
}

/// A directory of a share, and where the guest sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub tag: String,
    /// Relative to the share's root.
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EngineService {
    pub unit: String,
    /// The unit then belongs to the user's systemd instance.
    pub is_rootless: bool,
    /// Speaks Docker's API, or gRPC.
    pub socket: String,
    /// Where images and containers are kept.
    pub storage: String,
    /// Run before a shutdown, for an engine that does not stop its containers itself.
    pub stop_script: Option<String>,
}

impl EngineService {
    /// The cgroup directory of the slice that holds the engine's containers.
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
