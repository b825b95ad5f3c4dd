//! Sockets on the host.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::host::{self, IS_MAC};
use crate::model::error::{ErrorCode, Failure};
use crate::model::ports::Protocol;

/// The buffer size for each direction of a forwarded stream.
pub const BUFFER_BYTES: usize = 64 << 10;
/// The timeout for a connection within the host.
const PROBE_TIMEOUT: Duration = Duration::from_millis(200);

/// Why the host does not give an address. Each message includes the fix.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BindError {
    #[error("another program on the host has this port; stop it, or choose another port")]
    Taken,
    #[error("the host has no such address; choose one that it has")]
    NoSuchAddress,
    #[error("only root may bind this privileged port; choose a higher one, or {}", host::privileged_port_hint(*.0))]
    Privileged(u16),
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for BindError {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

impl BindError {
    /// `attempt` says what has failed, such as "cannot listen on port 80".
    pub fn into_failure(self, attempt: &str) -> Failure {
        Failure::new(ErrorCode::PortUnavailable, format!("{attempt}: {self}"), "")
    }
}

/// Binds a host address. For a privileged port on the loopback,
/// macOS allows only the wildcard address, so the caller must filter clients with [`Peers`].
pub fn bind(address: SocketAddr, protocol: Protocol) -> Result<Socket, BindError> {
    let attempt = |address, reuses_address| listen(address, protocol, reuses_address);
    let outcome = if IS_MAC {
        bind_on_a_mac(address, protocol, &attempt)
    } else {
        attempt(address, protocol == Protocol::Tcp)
    };
    outcome.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => BindError::Taken,
        ErrorKind::AddrNotAvailable => BindError::NoSuchAddress,
        ErrorKind::PermissionDenied => BindError::Privileged(address.port()),
        _ => error.into(),
    })
}

/// Whether sockets at these addresses cannot have the same port.
pub fn overlap(one: IpAddr, other: IpAddr) -> bool {
    one.is_ipv4() == other.is_ipv4()
        && (one == other || one.is_unspecified() || other.is_unspecified())
}

/// A port that was free at `ip`, and the socket that now holds it.
pub fn free_port(ip: IpAddr, protocol: Protocol) -> Option<(u16, Socket)> {
    let socket = bind((ip, 0).into(), protocol).ok()?;
    Some((socket.local_addr().ok()?.as_socket()?.port(), socket))
}

/// Connects to the Unix socket at `real`, unless that path now contains a symbolic link. It may
/// block.
#[cfg(target_os = "linux")]
pub fn connect_without_links(real: &Path) -> io::Result<UnixStream> {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    // The descriptor pins the socket, so the path cannot change between the check and the connect.
    let held = std::fs::File::options().read(true).custom_flags(libc::O_PATH).open(real)?;
    let by_descriptor = format!("/proc/self/fd/{}", held.as_raw_fd());
    if std::fs::read_link(&by_descriptor)? != real {
        return Err(ErrorKind::PermissionDenied.into());
    }
    UnixStream::connect(by_descriptor)
}

#[cfg(not(target_os = "linux"))]
pub fn connect_without_links(real: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(real)?;
    if real.canonicalize()? != real {
        return Err(ErrorKind::PermissionDenied.into());
    }
    Ok(stream)
}

/// The clients that a listener may serve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peers {
    All,
    /// Only loopback clients, because the socket is bound to a wider address than was requested.
    OfTheLoopback,
}

impl Peers {
    pub fn of(asked: SocketAddr, bound: SocketAddr) -> Self {
        if asked.ip().is_loopback() && !bound.ip().is_loopback() {
            Self::OfTheLoopback
        } else {
            Self::All
        }
    }

    pub fn include(self, peer: SocketAddr) -> bool {
        self == Self::All || peer.ip().is_loopback()
    }
}

fn listen(address: SocketAddr, protocol: Protocol, reuses_address: bool) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(reuses_address)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    match protocol {
        Protocol::Tcp => socket.listen(4096)?,
        Protocol::Udp => slipway_net::enlarge_buffers(&socket),
    }
    Ok(socket)
}

/// Binds an address, with `SO_REUSEADDR` or without.
type Attempt<'a> = &'a dyn Fn(SocketAddr, bool) -> io::Result<Socket>;

fn bind_on_a_mac(address: SocketAddr, protocol: Protocol, attempt: Attempt) -> io::Result<Socket> {
    match bind_alone(address, protocol, attempt) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && address.ip().is_loopback() => {
            let wildcard: IpAddr = if address.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            bind_alone((wildcard, address.port()).into(), protocol, attempt)
        }
        outcome => outcome,
    }
}

/// With `SO_REUSEADDR`, BSD binds even if another listener's address overlaps ours. Without it, BSD
/// also refuses a port that has only closed connections. A test connection tells the two apart.
fn bind_alone(address: SocketAddr, protocol: Protocol, attempt: Attempt) -> io::Result<Socket> {
    // The IPv4 wildcard does not conflict with the IPv6 one, though both accept loopback clients.
    let loopback = (address.ip() == Ipv4Addr::UNSPECIFIED).then_some(Ipv4Addr::LOCALHOST.into());
    let is_in_use = [address.ip()].into_iter().chain(loopback).any(|ip| {
        attempt((ip, address.port()).into(), false)
            .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    });
    if is_in_use && (protocol == Protocol::Udp || has_listener(address)?) {
        return Err(ErrorKind::AddrInUse.into());
    }
    attempt(address, protocol == Protocol::Tcp)
}

fn has_listener(address: SocketAddr) -> io::Result<bool> {
    let answers = |ip: IpAddr| {
        TcpStream::connect_timeout(&(ip, address.port()).into(), PROBE_TIMEOUT).is_ok()
    };
    if !address.ip().is_unspecified() {
        return Ok(answers(address.ip()));
    }
    let mut host_addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| match address {
        SocketAddr::V4(_) => Some(interface.address?.as_sockaddr_in()?.ip().into()),
        SocketAddr::V6(_) => Some(interface.address?.as_sockaddr_in6()?.ip().into()),
    });
    Ok(host_addresses.any(answers))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// Simulates macOS's rules for a port that is privileged, or that is in use at another address.
    fn on_a_mac(
        address: SocketAddr,
        is_privileged: bool,
        is_in_use: bool,
    ) -> Result<SocketAddr, ErrorKind> {
        let attempt = |address: SocketAddr, reuses_address: bool| match () {
            () if is_privileged && !address.ip().is_unspecified() => {
                Err(ErrorKind::PermissionDenied.into())
            }
            () if is_in_use && !reuses_address => Err(ErrorKind::AddrInUse.into()),
            () => listen((address.ip(), 0).into(), Protocol::Tcp, false),
        };
        let socket =
            bind_on_a_mac(address, Protocol::Tcp, &attempt).map_err(|error| error.kind())?;
        Ok(socket.local_addr().unwrap().as_socket().unwrap())
    }

    #[test]
    fn a_mac_serves_a_privileged_port_of_the_loopback_to_that_alone() {
        let [local, remote] = ["127.0.0.1:80", "192.0.2.1:80"].map(|text| text.parse().unwrap());
        let peers = Peers::of(local, on_a_mac(local, true, false).unwrap());
        assert!(peers.include(local) && !peers.include(remote));
        assert_eq!(Peers::of(local, on_a_mac(local, false, false).unwrap()), Peers::All);
        assert_eq!(on_a_mac(remote, true, false), Err(ErrorKind::PermissionDenied));
    }

    #[test]
    fn a_mac_sees_a_listener_at_an_overlapping_address_but_not_closed_connections() {
        let other = TcpListener::bind("127.0.0.1:0").unwrap();
        let silent = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        silent.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let silent = silent.local_addr().unwrap().as_socket().unwrap();
        for ip in [Ipv4Addr::UNSPECIFIED, Ipv4Addr::LOCALHOST] {
            let beside = |other: SocketAddr| on_a_mac((ip, other.port()).into(), false, true).err();
            assert_eq!(beside(other.local_addr().unwrap()), Some(ErrorKind::AddrInUse));
            assert_eq!(beside(silent), None);
        }
    }
}
