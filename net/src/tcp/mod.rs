//! The guest's TCP. The handshake of an outbound connection completes only once the host's has.

mod delayed_ack;
mod flow;
pub(crate) mod handover;
mod stale;
mod wire;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Interest, Token};
use smoltcp::iface::{Config, Interface, PollResult, SocketSet};
use smoltcp::wire::{HardwareAddress, IpCidr, TcpPacket, TcpSeqNumber};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use self::delayed_ack::DelayedAck;
use self::flow::Flow;
pub use self::handover::hand_over;
pub use self::stale::InboundConnection;
use self::wire::Wire;
use crate::icmp::{self, Unreachable};
use crate::link::Link;
use crate::packet::Packet;
use crate::watcher::Watcher;
use crate::{GATEWAY, GATEWAY_IPV6};

/// Connections beyond this limit are refused.
const MAX_CONNECTIONS: usize = 24_576;
/// Above this many connections, the host's clients are refused, so that the guest can still
/// connect.
const MAX_FOR_INBOUND: usize = 16_384;
/// smoltcp's minimum retransmission timeout is one second, so its clock runs this much faster.
const CLOCK_SPEEDUP: u128 = 4;
/// The guest's keepalive probes stop at this stack, so the host's socket must detect an unreachable
/// peer.
pub const KEEP_ALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(15))
    .with_retries(8);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    guest: SocketAddr,
    remote: SocketAddr,
}

struct Entry {
    key: Key,
    /// Tells a repeated SYN from that of a new connection between the same ports.
    first_sequence: Option<TcpSeqNumber>,
    flow: Flow,
    ack: DelayedAck,
    deadline: Option<Instant>,
    is_due: bool,
}

/// smoltcp's side of every flow, posing as each address that the guest dials.
struct Endpoint {
    interface: Interface,
    epoch: Instant,
    offload: bool,
    mtu: usize,
}

pub(crate) struct Connections {
    endpoint: Endpoint,
    entries: HashMap<Token, Entry>,
    tokens: HashMap<Key, Token>,
    due: VecDeque<Token>,
    deadlines: BTreeSet<(Instant, Token)>,
}

impl Endpoint {
    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::from_micros(
            (self.epoch.elapsed().as_micros() * CLOCK_SPEEDUP) as i64,
        )
    }

    fn deliver(&mut self, packet: &[u8], sockets: &mut SocketSet<'_>, link: &mut Link) {
        let mut wire = Wire { incoming: Some(packet), link, offload: self.offload, mtu: self.mtu };
        self.interface.poll_ingress_single(self.now(), &mut wire, sockets);
    }

    /// Replies with a reset, as a host with no matching socket does.
    fn reset(&mut self, packet: &[u8], link: &mut Link) {
        self.deliver(packet, &mut SocketSet::new(Vec::new()), link);
    }

    fn refuse(&mut self, key: Key, syn: &[u8], error: &io::Error, link: &mut Link) {
        match error.kind() {
            ErrorKind::ConnectionRefused => self.reset(syn, link),
            _ => link.send(icmp::error(key.guest.ip(), syn, error.into())),
        }
    }

    /// Sends what the flow has to send, and returns how soon it must be looked at again.
    fn transmit(&mut self, sockets: &mut SocketSet<'_>, link: &mut Link) -> Option<Duration> {
        let now = self.now();
        let mut wire = Wire { incoming: None, link, offload: self.offload, mtu: self.mtu };
        while self.interface.poll_egress(now, &mut wire, sockets) == PollResult::SocketStateChanged
        {
        }
        self.interface
            .poll_delay(now, sockets)
            .map(|delay| Duration::from(delay) / CLOCK_SPEEDUP as u32)
    }
}

impl Entry {
    fn new(key: Key, first_sequence: Option<TcpSeqNumber>, flow: Flow) -> Self {
        Self {
            key,
            first_sequence,
            flow,
            ack: DelayedAck::default(),
            deadline: None,
            is_due: false,
        }
    }

    fn mark_due(&mut self, token: Token, due: &mut VecDeque<Token>) {
        if !std::mem::replace(&mut self.is_due, true) {
            due.push_back(token);
        }
    }
}

/// If one segment both acknowledges bytes and closes the window, smoltcp 0.14 drops its
/// retransmission timer and never resends what the guest has discarded. To avoid that, smoltcp
/// first gets this copy of the acknowledgement, with an open window.
fn ack_before_a_closed_window(packet: &Packet, segment: &TcpPacket<&[u8]>) -> Option<Vec<u8>> {
    if segment.window_len() > 0 || !segment.ack() || segment.syn() || segment.rst() {
        return None;
    }
    let mut ack = TcpPacket::new_unchecked(packet.payload[..segment.header_len().into()].to_vec());
    ack.set_fin(false);
    ack.set_window_len(1);
    Some(packet.header.before(&ack.into_inner()))
}

/// The buffer size for each direction of a new connection. A large window saves the guest many
/// wake-ups.
fn buffer_bytes(connections: usize) -> usize {
    if connections < 64 { 1 << 20 } else { 256 << 10 }
}

pub(crate) fn dial(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEP_ALIVE)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

impl Connections {
    pub fn new(offload: bool, mtu: usize) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(0);
        let mut wire = Wire { incoming: None, link: &mut Link::default(), offload, mtu };
        let mut interface = Interface::new(config, &mut wire, smoltcp::time::Instant::ZERO);
        let everything =
            [GATEWAY.into(), GATEWAY_IPV6.into()].map(|gateway| IpCidr::new(gateway, 0));
        interface.update_ip_addrs(|addresses| addresses.extend(everything));
        interface.set_any_ip(true);
        Self {
            endpoint: Endpoint { interface, epoch: Instant::now(), offload, mtu },
            entries: HashMap::new(),
            tokens: HashMap::new(),
            due: VecDeque::new(),
            deadlines: BTreeSet::new(),
        }
    }

    /// Takes a segment from the guest. `open` gives the host's end of a new connection, unless that
    /// is forbidden.
    pub fn receive(
        &mut self,
        packet: &Packet,
        open: impl FnOnce() -> Result<io::Result<Socket>, Unreachable>,
        watcher: &mut Watcher,
        link: &mut Link,
    ) {
        let Ok(segment) = TcpPacket::new_checked(packet.payload) else { return };
        let bytes = packet.bytes;
        let key = Key {
            guest: SocketAddr::new(packet.header.from, segment.src_port()),
            remote: packet.destination(),
        };
        let opens = segment.syn() && !segment.ack() && !segment.rst();
        let first_sequence = Some(segment.seq_number());
        if let Some((token, entry)) =
            self.tokens.get(&key).and_then(|token| Some((*token, self.entries.get_mut(token)?)))
        {
            if !opens || first_sequence == entry.first_sequence {
                if entry.flow.syn.is_none() {
                    if let Some(ack) = ack_before_a_closed_window(packet, &segment) {
                        self.endpoint.deliver(&ack, &mut entry.flow.sockets, link);
                    }
                    self.endpoint.deliver(bytes, &mut entry.flow.sockets, link);
                    entry.ack.note_segment(segment.payload().len(), Instant::now());
                    // The guest still had a connection on these ports, which has now been reset.
                    // Send the next SYN at once.
                    if entry.flow.is_dialling() && segment.ack() {
                        entry.flow.dial_guest(
                            self.endpoint.interface.context(),
                            key,
                            buffer_bytes(usize::MAX),
                        );
                    }
                    entry.mark_due(token, &mut self.due);
                }
                return;
            }
            entry.flow.abandon();
            entry.mark_due(token, &mut self.due);
            self.tokens.remove(&key);
        }
        // A SYN is held in memory, and no legitimate SYN is longer than the MTU.
        if !opens || bytes.len() > crate::link::MTU || self.entries.len() == MAX_CONNECTIONS {
            return self.endpoint.reset(bytes, link);
        }
        let socket = match open() {
            Ok(socket) => socket,
            Err(reason) => return link.refuse(packet, reason),
        };
        let watched = socket.and_then(|socket| {
            let token = watcher.watch(&socket, Interest::READABLE | Interest::WRITABLE)?;
            Ok((token, socket))
        });
        match watched {
            Ok((token, socket)) => {
                let flow = Flow::new(socket, Some(bytes.to_vec()));
                self.entries.insert(token, Entry::new(key, first_sequence, flow));
                self.tokens.insert(key, token);
            }
            Err(error) => self.endpoint.refuse(key, bytes, &error, link),
        }
    }

    /// Starts an inbound connection. `asker` must already be watched under `token`.
    pub fn dial_guest(
        &mut self,
        token: Token,
        asker: Socket,
        guest: SocketAddr,
        source: SocketAddr,
    ) {
        let key = Key { guest, remote: source };
        if self.entries.len() < MAX_FOR_INBOUND && !self.tokens.contains_key(&key) {
            let mut flow = Flow::new(asker, None);
            flow.dial_guest(
                self.endpoint.interface.context(),
                key,
                buffer_bytes(self.entries.len()),
            );
            self.entries.insert(token, Entry::new(key, None, flow));
            self.tokens.insert(key, token);
        }
    }

    pub fn inbound(&self) -> impl Iterator<Item = InboundConnection> {
        let keys =
            self.entries.values().filter(|entry| entry.flow.is_inbound()).map(|entry| entry.key);
        keys.map(|key| InboundConnection::new(key.remote, key.guest))
    }

    pub fn notice(&mut self, event: &Event) {
        let Some(entry) = self.entries.get_mut(&event.token()) else { return };
        entry.flow.host_readable |=
            event.is_readable() || event.is_read_closed() || event.is_error();
        entry.flow.host_writable |=
            event.is_writable() || event.is_write_closed() || event.is_error();
        entry.mark_due(event.token(), &mut self.due);
    }

    pub fn has_waiting_work(&self) -> bool {
        !self.due.is_empty()
    }

    /// Serves the flows that are due while the link has room, and returns the next deadline.
    pub fn work(&mut self, watcher: &Watcher, link: &mut Link) -> Option<Instant> {
        let now = Instant::now();
        while let Some(&(_, token)) =
            self.deadlines.first().filter(|(deadline, _)| *deadline <= now)
        {
            self.deadlines.pop_first();
            if let Some(entry) = self.entries.get_mut(&token) {
                entry.mark_due(token, &mut self.due);
            }
        }
        while !link.is_busy()
            && let Some(token) = self.due.pop_front()
        {
            self.serve(token, watcher, link);
        }
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    fn serve(&mut self, token: Token, watcher: &Watcher, link: &mut Link) {
        let buffer_bytes = buffer_bytes(self.entries.len());
        let Some(entry) = self.entries.get_mut(&token) else { return };
        entry.is_due = false;
        if let Some(deadline) = entry.deadline.take() {
            self.deadlines.remove(&(deadline, token));
        }
        let flow = &mut entry.flow;
        if let Some(syn) = flow.syn.take() {
            if let Some(error) = flow.host.take_error().unwrap_or_else(Some) {
                self.endpoint.refuse(entry.key, &syn, &error, link);
            } else {
                flow.listen(entry.key.remote, buffer_bytes);
                self.endpoint.deliver(&syn, &mut flow.sockets, link);
            }
        }
        flow.shuttle(|server| {
            watcher.watch_as(token, server, Interest::READABLE | Interest::WRITABLE)
        });
        let delay = match entry.ack.remaining(flow.only_receives(), Instant::now()) {
            _ if flow.is_draining => None,
            None => self.endpoint.transmit(&mut flow.sockets, link),
            wait => wait,
        };
        if link.is_busy() {
            entry.mark_due(token, &mut self.due);
        } else if flow.is_finished() {
            if self.tokens.get(&entry.key) == Some(&token) {
                self.tokens.remove(&entry.key);
            }
            self.entries.remove(&token);
        } else if flow.guest_is_closed() {
            flow.is_draining = true;
        } else if let Some(delay) = delay {
            let deadline = Instant::now() + delay;
            entry.deadline = Some(deadline);
            self.deadlines.insert((deadline, token));
        }
    }
}
