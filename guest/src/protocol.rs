//! The agent's wire protocol.
//!
//! The host opens one vsock stream for each request, and the guest opens none. A message is a
//! little-endian `u32` length and that many bytes of JSON. The host sends one [`Hello`]; the agent
//! answers with [`Reply`] messages. After [`Reply::Connected`] the stream carries plain bytes.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::contract::Check;

/// Changes only when an old peer would misread a message. New requests and fields do not change it.
pub const VERSION: u32 = 1;
pub const VSOCK_PORT: u32 = 1024;
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// Consecutive ports that a container publishes on all addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangeRoute {
    pub is_udp: bool,
    pub first_port: u16,
    pub last_port: u16,
    /// The container's address for the first port.
    pub target: SocketAddrV4,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello<R = Request> {
    pub version: u32,
    pub request: R,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Health,
    /// How often systemd has had to start the engine and the agent again.
    Restarts,
    Usage,
    /// Releases part of a full data disk's reserve, ahead of a removal. The reply is that of
    /// `Usage`.
    ReleaseReserve,
    /// Waits for the boot to end, then checks the guest contract.
    Contract,
    Connect(Target),
    /// Runs a program, which is killed if the host goes away.
    Exec(Command),
    Shutdown,
    /// The stream then carries the host's changes to the share with this tag.
    Replay(String),
    /// The agent replies now, and again whenever the list changes.
    Listeners,
    /// Describes the network namespace of the process with this ID.
    Network(u32),
    /// Where a connection came from before the network namespace of this process masqueraded it.
    OriginalSource(u32, Flow),
    /// The containers of a rootless engine that can be behind a connection.
    Senders(Flow),
    /// The agent replies when a program connects to the SSH agent's socket, and then relays its
    /// bytes.
    AwaitSshAgentClient,
    /// The same for [`COPY_SOCKET`](crate::binds::COPY_SOCKET).
    AwaitCopyClient,
    /// Lists the host's Unix sockets that containers mount. The guest listens on exactly these.
    HostSockets(Vec<PathBuf>),
    /// The agent replies when a program connects to the guest's end of that socket, and then relays
    /// its bytes.
    AwaitSocketClient(PathBuf),
    /// Whether a program of the guest has bound the Unix socket at this path.
    HasBound(PathBuf),
    /// Adds the firewall rules that accept the host's clients on the network device.
    AdmitClients,
    /// Replaces the port ranges that are routed for clients inside the guest.
    RouteRanges(Vec<RangeRoute>),
    /// Whether the guest would route packets for this address to the host.
    LeadsToTheHost(IpAddr),
    /// Adds a route to the host for the container of this process, which has joined a network that
    /// may overlap the machine's.
    KeepHostInReach(u32),
    /// Moves the clock by this many microseconds, and reads it.
    Clock(i64),
    /// Reseeds the kernel's random number generator, mixing in these bytes.
    Reseed([u8; 32]),
    /// Gives a new identity to a guest that was resumed from another's memory. It is idempotent.
    TakeIdentity(Identity),
    /// There is no reply. The stream then carries another stream, in [frames](crate::framing).
    Framed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Unix(String),
    Tcp(SocketAddr),
    /// The stream carries datagrams, each after its length as a little-endian `u16`.
    Udp(SocketAddr),
    /// Connects from the network namespace of the process with this ID.
    FromProcess(u32, Box<Target>),
    /// Connects from an address other than the loopback, since servers trust loopback clients.
    ForRemoteClient(Box<Target>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub machine_id: String,
    /// SSH's private key, in OpenSSH's format.
    pub host_key: String,
}

/// A TCP connection as it leaves a network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// A network namespace that is connected to the destination of a [`Flow`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    /// A process in the namespace.
    pub pid: u32,
    /// The ID of its container, or of a pod's node.
    pub container: String,
    pub address: IpAddr,
}

/// A listening socket in the guest's root network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listener {
    pub address: SocketAddr,
    pub is_udp: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    /// Excludes loopback addresses. IPv4 addresses come first.
    pub addresses: Vec<IpAddr>,
    /// TCP listeners only.
    pub listeners: Vec<SocketAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// This many plain bytes follow the request, and are the program's input.
    pub input_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Health(Health),
    Restarts {
        engine: u32,
        agent: u32,
    },
    Usage(Usage),
    Contract(Vec<Check>),
    Connected,
    /// One line, without its newline.
    Stdout(String),
    Stderr(String),
    Exited(i32),
    ShuttingDown,
    Listeners(Vec<Listener>),
    Network(Network),
    OriginalSource(Option<SocketAddr>),
    Senders(Vec<Sender>),
    /// Microseconds since 1970.
    Clock(i64),
    Reseeded,
    IdentityTaken,
    Done,
    IsSo(bool),
    Error(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub engine: EngineState,
    pub uptime_seconds: u64,
    /// Sectors read from both disks. It grows while a slow guest is still making progress.
    pub sectors_read: u64,
    pub memory_available_bytes: u64,
    pub disk_available_bytes: u64,
    pub memory_used_bytes: u64,
    pub disk_used_bytes: u64,
    /// CPU time since the boot, in ticks: busy time, and total time.
    pub cpu_ticks: (u64, u64),
    /// Network traffic since the boot.
    #[serde(default)]
    pub received_bytes: u64,
    #[serde(default)]
    pub sent_bytes: u64,
    #[serde(default)]
    pub sectors_written: u64,
}

impl Health {
    /// How busy the CPUs have been since an earlier [`Health::cpu_ticks`].
    pub fn cpu_percent_since(&self, (busy, all): (u64, u64)) -> Option<u64> {
        let busy = self.cpu_ticks.0.checked_sub(busy)?;
        let all = self.cpu_ticks.1.checked_sub(all)?;
        Some(busy.checked_mul(100)?.checked_div(all)?.min(100))
    }
}

/// The resources that containers can run out of, and the features that are unavailable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Excludes the reserve.
    pub disk_bytes: Gauge,
    pub inodes: Gauge,
    /// The processes and threads of all containers.
    pub tasks: Gauge,
    pub tracked_connections: Gauge,
    /// The most recent OOM kill of this boot.
    pub oom_kill: Option<OomKill>,
    /// Why Rosetta is not used, though the host has offered it.
    pub rosetta_failure: Option<String>,
}

/// Both fields are zero if the gauge cannot be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gauge {
    pub used: u64,
    pub limit: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OomKill {
    pub program: String,
    /// The start of its container's ID.
    pub container: Option<String>,
    /// A container's or a pod's own limit was reached, and not the machine's.
    pub is_of_own_limit: bool,
    pub seconds_ago: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineState {
    Starting,
    Ready,
    Failed { log: String },
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    serde_json::to_writer(&mut bytes, message)?;
    let prefix = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX).to_le_bytes();
    body_length(prefix)?;
    bytes[..4].copy_from_slice(&prefix);
    Ok(bytes)
}

/// The length that `prefix` announces, if it is within the limit.
pub fn body_length(prefix: [u8; 4]) -> io::Result<usize> {
    match u32::from_le_bytes(prefix) as usize {
        length @ ..=MAX_MESSAGE_BYTES => Ok(length),
        length => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a message of {length} bytes is past the limit of {MAX_MESSAGE_BYTES}"),
        )),
    }
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

pub fn read<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let mut body = vec![0; body_length(prefix)?];
    stream.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_keeps_its_bytes() {
        let hello = Hello { version: 1, request: Request::Connect(Target::Unix("/s".into())) };
        let bytes = b"\x31\0\0\0{\"version\":1,\"request\":{\"connect\":{\"unix\":\"/s\"}}}";
        assert_eq!(encode(&hello).unwrap(), bytes);
        assert_eq!(read::<Hello>(&bytes[..]).unwrap(), hello);
    }

    #[test]
    fn an_oversized_message_is_refused_from_its_prefix() {
        let error = read::<Reply>(&[0xff; 4][..]).unwrap_err();
        assert!(error.to_string().contains("past the limit"));
        assert!(encode(&Reply::Stdout("x".repeat(MAX_MESSAGE_BYTES))).is_err());
    }
}
