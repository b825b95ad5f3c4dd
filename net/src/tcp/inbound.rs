//! Connections that the host's clients make to the guest.
//!
//! The holder of a forwarded port dials the stack's Unix socket, and sends a [`dial_request`]. The stack
//! dials the guest from [`HOST_LOOPBACK`], and answers with one byte or hangs up. The asker then
//! [hands its client over](super::hand_over), and the stack hangs up when that connection has ended.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::net::UnixListener;
use std::path::Path;

use mio::{Interest, Token};
use serde::{Deserialize, Serialize};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};
use socket2::Socket;

use crate::HOST_LOOPBACK;
use crate::link::Link;
use crate::packet::Header;
use crate::stack::Watcher;

const REQUEST_BYTES: usize = 6;
const FIRST_SOURCE_PORT: u16 = 1024;

pub fn dial_request(target: SocketAddrV4) -> [u8; REQUEST_BYTES] {
    let ([a, b, c, d], [high, low]) = (target.ip().octets(), target.port().to_be_bytes());
    [a, b, c, d, high, low]
}

/// Binds the socket for [`Stack::accept_from`](crate::Stack::accept_from).
pub fn listen_for_dials(path: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// What a restored guest still takes for open.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InboundConnection {
    pub(super) target: SocketAddr,
    pub(super) source_port: u16,
}

impl InboundConnection {
    /// Only a reset with the right number counts, and the guest tells that in answer to a further SYN
    /// (RFC 5961). The stack resets whatever it does not know.
    pub(crate) fn provoke_reset(self, link: &mut Link) {
        let header =
            Header { from: HOST_LOOPBACK.into(), to: self.target.ip(), protocol: IpProtocol::Tcp };
        let syn = TcpRepr {
            src_port: self.source_port,
            dst_port: self.target.port(),
            control: TcpControl::Syn,
            seq_number: TcpSeqNumber(0),
            ack_number: None,
            window_len: 0,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        if self.target.is_ipv4() {
            let mut segment = vec![0; syn.buffer_len()];
            let checksums = ChecksumCapabilities::default();
            syn.emit(
                &mut TcpPacket::new_unchecked(segment.as_mut_slice()),
                &header.from.into(),
                &header.to.into(),
                &checksums,
            );
            link.send((header, segment));
        }
    }
}

pub(crate) struct Inbound {
    listener: UnixListener,
    token: Token,
    /// Those whose request has not come yet.
    askers: HashMap<Token, Socket>,
    last_port: u16,
}

impl Inbound {
    pub fn new(listener: UnixListener, watcher: &mut Watcher) -> io::Result<Self> {
        let token = watcher.watch(&listener, Interest::READABLE)?;
        Ok(Self { listener, token, askers: HashMap::new(), last_port: u16::MAX })
    }

    /// Returns an asker whose request has come, with its target.
    pub fn notice(&mut self, token: Token, watcher: &mut Watcher) -> Option<(Socket, SocketAddr)> {
        while token == self.token
            && let Ok((asker, _)) = self.listener.accept()
        {
            let watched = asker
                .set_nonblocking(true)
                .and_then(|()| watcher.watch(&asker, Interest::READABLE));
            self.askers.extend(watched.map(|token| (token, asker.into())));
        }
        let mut request = [0; REQUEST_BYTES];
        let read = self.askers.get(&token)?.read(&mut request);
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return None;
        }
        let asker = self.askers.remove(&token).filter(|_| matches!(read, Ok(REQUEST_BYTES)))?;
        let [address @ .., high, low] = request;
        Some((asker, (Ipv4Addr::from(address), u16::from_be_bytes([high, low])).into()))
    }

    /// Goes round all of them, so that the guest has long forgotten each.
    pub fn next_source(&mut self) -> SocketAddr {
        self.last_port = self.last_port.checked_add(1).unwrap_or(FIRST_SOURCE_PORT);
        (HOST_LOOPBACK, self.last_port).into()
    }
}
