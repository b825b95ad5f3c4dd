//! Connections and datagrams that the host's clients send to the guest.
//!
//! The process that listens on a forwarded port (the asker) connects to the stack's Unix socket and
//! sends a [`DialRequest`].
//!
//! For TCP the stack dials the guest, and answers with one byte or closes the socket. The asker
//! then [hands its client over](crate::hand_over), and the stack closes the socket when that
//! connection has ended. For UDP the request comes with a datagram socket, which carries both
//! directions.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;

use mio::{Interest, Token};
use socket2::Socket;

use crate::tcp::handover;
use crate::watcher::Watcher;

/// An IPv6 or IPv4-mapped address, and a port.
const ADDRESS_BYTES: usize = 18;
const REQUEST_BYTES: usize = 2 * ADDRESS_BYTES;
const TCP_SOURCE_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;
/// The guest never picks these as ephemeral ports, so it can recognise a reply to the host by its
/// port.
pub const UDP_SOURCE_PORTS: RangeInclusive<u16> = 61_000..=u16::MAX;

/// Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DialRequest {
    /// The stack picks a port in place of 0.
    pub source: SocketAddr,
    pub target: SocketAddr,
}

impl DialRequest {
    /// Encodes the request. For TCP, these bytes are the whole message.
    pub fn to_bytes(self) -> Vec<u8> {
        let encode = |address: SocketAddr| {
            let ip = match address {
                SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
                SocketAddr::V6(address) => *address.ip(),
            };
            [&ip.octets()[..], &address.port().to_be_bytes()].concat()
        };
        [self.source, self.target].map(encode).concat()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let ([source, target], []) = bytes.as_chunks::<ADDRESS_BYTES>() else { return None };
        let [source, target] = [*source, *target].map(|[ip @ .., high, low]| {
            SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_be_bytes([high, low]))
        });
        (source.is_ipv4() == target.is_ipv4()).then_some(Self { source, target })
    }

    /// Sends a UDP request with the socket `datagrams`, which must be non-blocking.
    pub fn send_with(self, stack: impl AsFd, datagrams: impl AsFd) -> io::Result<()> {
        handover::hand_over_after(&self.to_bytes(), stack, datagrams)
    }
}

/// Binds the socket for [`Stack::accept_from`](crate::Stack::accept_from).
pub fn listen_for_dials(path: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(crate) enum Client {
    /// The asker, which is watched under the token of its request.
    Stream(Socket),
    Datagrams(Socket),
}

pub(crate) struct Inbound {
    listener: UnixListener,
    token: Token,
    /// Accepted connections whose request has not arrived yet.
    askers: HashMap<Token, Socket>,
    last_tcp_port: u16,
    last_udp_port: u16,
}

/// Cycles through all of `ports`, so that the guest has forgotten a port before it is reused.
fn next_port(last: &mut u16, ports: RangeInclusive<u16>) -> u16 {
    *last = last.checked_add(1).unwrap_or(*ports.start());
    *last
}

impl Inbound {
    pub fn new(listener: UnixListener, watcher: &mut Watcher) -> io::Result<Self> {
        let token = watcher.watch(&listener, Interest::READABLE)?;
        Ok(Self {
            listener,
            token,
            askers: HashMap::new(),
            last_tcp_port: u16::MAX,
            last_udp_port: u16::MAX,
        })
    }

    /// Handles an event, and returns a client if its request has arrived.
    pub fn notice(&mut self, token: Token, watcher: &mut Watcher) -> Option<(Client, DialRequest)> {
        while token == self.token
            && let Ok((asker, _)) = self.listener.accept()
        {
            let watched = asker
                .set_nonblocking(true)
                .and_then(|()| watcher.watch(&asker, Interest::READABLE));
            if let Ok(token) = watched {
                self.askers.insert(token, asker.into());
            }
        }
        let mut bytes = [0; REQUEST_BYTES + 1];
        let read = handover::read(self.askers.get(&token)?, &mut bytes);
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return None;
        }
        let asker = self.askers.remove(&token)?;
        let (count, datagrams) = read.ok()?;
        let mut request = DialRequest::parse(&bytes[..count])?;
        if request.source.port() == 0 {
            request.source.set_port(match datagrams {
                Some(_) => next_port(&mut self.last_udp_port, UDP_SOURCE_PORTS),
                None => next_port(&mut self.last_tcp_port, TCP_SOURCE_PORTS),
            });
        }
        Some((datagrams.map_or(Client::Stream(asker), Client::Datagrams), request))
    }
}
