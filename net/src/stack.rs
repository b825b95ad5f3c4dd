use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token, Waker};
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpAddress, IpProtocol, TcpPacket, UdpPacket};

use crate::datagram::{self, Datagrams, Kind};
use crate::dns::{self, Resolver};
use crate::egress::{Filter, Route};
use crate::fragments::Reassembler;
use crate::icmp::{self, Unreachable};
use crate::inbound::{Client, DialRequest, Inbound};
use crate::link::{Frame, Link, MTU};
use crate::name_proxy::{GuestConnection, NameProxy};
use crate::packet::{Header, Packet};
use crate::tcp::{self, Connections, InboundConnection};
use crate::watcher::Watcher;
use crate::{Config, DNS_PORT, DescriptorReserve, ProxyMessage, neighbours};

const DNS_ANSWERS: Token = Token(0);

pub struct Stack {
    poll: Poll,
    events: Events,
    watcher: Watcher,
    link: Link,
    fragments: Reassembler,
    connections: Connections,
    inbound: Option<Inbound>,
    datagrams: Datagrams,
    resolver: Resolver,
    filter: Arc<Filter>,
    name_proxy: NameProxy,
}

impl Stack {
    /// With `offload`, frames to the guest may carry partial checksums and segments past the MTU.
    pub fn new(config: &Config, offload: bool) -> io::Result<Self> {
        Self::with_mtu(config, offload, MTU)
    }

    pub(crate) fn with_mtu(config: &Config, offload: bool, mtu: usize) -> io::Result<Self> {
        let poll = Poll::new()?;
        let filter = Arc::new(Filter::new(config));
        let waker = Waker::new(poll.registry(), DNS_ANSWERS)?;
        Ok(Self {
            events: Events::with_capacity(256),
            watcher: Watcher::new(poll.registry().try_clone()?, DNS_ANSWERS),
            link: Link::default(),
            fragments: Reassembler::default(),
            connections: Connections::new(offload, mtu),
            inbound: None,
            datagrams: Datagrams::default(),
            resolver: Resolver::new(config, Arc::clone(&filter), waker),
            filter,
            name_proxy: NameProxy::new(config),
            poll,
        })
    }

    /// Refuses the guest a connection that would take a descriptor of `reserve`.
    pub fn leaving(mut self, reserve: DescriptorReserve) -> Self {
        self.watcher.reserve = Some(reserve);
        self
    }

    /// Accepts requests to dial the guest on `listener`.
    pub fn accept_from(&mut self, listener: UnixListener) -> io::Result<()> {
        self.inbound = Some(Inbound::new(listener, &mut self.watcher)?);
        Ok(())
    }

    pub fn inbound_connections(&self) -> Vec<InboundConnection> {
        self.connections.inbound().collect()
    }

    /// Resets the inbound connections of an earlier stack, on which a server might otherwise wait
    /// for ever.
    pub fn reset(&mut self, connections: Vec<InboundConnection>) {
        connections.into_iter().for_each(|connection| connection.provoke_reset(&mut self.link));
    }

    /// Takes a frame from the guest. Its checksums are not checked, so the guest may leave them
    /// out.
    pub fn receive(&mut self, frame: &[u8]) {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return };
        match frame.ethertype() {
            EthernetProtocol::Arp => neighbours::answer_arp(frame.payload(), &mut self.link),
            EthernetProtocol::Ipv4 | EthernetProtocol::Ipv6 => self.receive_ip(frame.payload()),
            _ => {}
        }
    }

    fn receive_ip(&mut self, bytes: &[u8]) {
        let is_unicast = |address| IpAddress::from(address).is_unicast();
        let Some(packet) = Packet::parse(bytes).filter(|packet| is_unicast(packet.header.from))
        else {
            return;
        };
        if let Some(fragment) = packet.fragment {
            // Nested fragments are dropped, because they would allow unbounded recursion.
            let whole = self.fragments.add(&packet, fragment);
            if let Some(whole) = whole.filter(|_| packet.header.protocol != IpProtocol::Ipv6Frag) {
                self.receive_ip(&whole);
            }
        } else if let Some(advertisement) = neighbours::advertisement(&packet) {
            self.link.send(advertisement);
        } else if is_unicast(packet.header.to) {
            match packet.header.protocol {
                IpProtocol::Tcp => self.receive_segment(&packet),
                _ => self.receive_datagram(&packet),
            }
        }
    }

    fn receive_segment(&mut self, packet: &Packet) {
        let Self { connections, watcher, link, filter, resolver, name_proxy, .. } = self;
        let Ok(segment) = TcpPacket::new_checked(packet.payload) else { return };
        let source = SocketAddr::new(packet.header.from, segment.src_port());
        let open = || match filter.route(IpProtocol::Tcp, packet.destination()) {
            Route::Local => Ok(resolver.open_stream()),
            Route::Dial(address) => {
                let connection = GuestConnection { source, destination: packet.destination() };
                Ok(name_proxy.connect(address, connection).unwrap_or_else(|| tcp::dial(address)))
            }
            Route::Proxy(connection) => Ok(filter.tell_proxy(&ProxyMessage::Connect(connection))),
            Route::Refuse(reason) => Err(reason),
        };
        connections.receive(packet, open, watcher, link);
    }

    fn receive_datagram(&mut self, packet: &Packet) {
        let Header { from, to, protocol } = packet.header;
        let (link, remote) = (&mut self.link, packet.destination());
        let (kind, port, payload) = match protocol {
            IpProtocol::Udp => {
                let Ok(udp) = UdpPacket::new_checked(packet.payload) else { return };
                (Kind::Udp, udp.src_port(), udp.payload())
            }
            _ if icmp::is_icmp(packet) => {
                let Some(identifier) = icmp::request_identifier(packet.payload, to) else { return };
                (Kind::Echo, identifier, packet.payload)
            }
            _ => return link.refuse(packet, Unreachable::Protocol),
        };
        let guest = SocketAddr::new(from, port);
        if kind == Kind::Udp && self.datagrams.answer_client(guest, remote, payload) {
            return;
        }
        match (self.filter.route(protocol, remote), kind) {
            (Route::Local, Kind::Udp) => self.resolver.ask(guest, to, payload),
            (Route::Local, Kind::Echo) => link.send(icmp::echo_reply(to, from, port, payload)),
            (Route::Dial(host), _) => {
                let key = datagram::Key { kind, guest, remote };
                self.datagrams.send(key, host.ip(), packet, payload, &mut self.watcher, link);
            }
            (Route::Proxy(_), _) => link.refuse(packet, Unreachable::Prohibited),
            (Route::Refuse(reason), _) => link.refuse(packet, reason),
        }
    }

    /// Does all the work that is due, without blocking. Returns how soon it must be called again,
    /// should neither a frame arrive nor the stack's descriptor become readable before then.
    pub fn poll(&mut self) -> io::Result<Option<Duration>> {
        self.poll_within(Some(Duration::ZERO))
    }

    pub(crate) fn wake_for(&mut self, socket: &impl AsRawFd) -> io::Result<()> {
        self.watcher.watch(socket, Interest::READABLE).map(drop)
    }

    /// Like `poll`, but first waits up to `limit` for an event.
    pub(crate) fn poll_within(&mut self, limit: Option<Duration>) -> io::Result<Option<Duration>> {
        match self.poll.poll(&mut self.events, limit) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            if let Some(inbound) = &mut self.inbound
                && let Some((client, DialRequest { source, target })) =
                    inbound.notice(event.token(), &mut self.watcher)
            {
                match client {
                    Client::Stream(asker) => {
                        self.connections.dial_guest(event.token(), asker, target, source)
                    }
                    Client::Datagrams(socket) => {
                        let key = datagram::Key { kind: Kind::Udp, guest: target, remote: source };
                        self.datagrams.admit(key, socket, &mut self.watcher);
                    }
                }
            }
            self.connections.notice(event);
            self.datagrams.notice(event.token());
        }
        while let Some(dns::Answer { client, server, message }) = self.resolver.next_answer() {
            self.link.send_udp(SocketAddr::new(server, DNS_PORT), client, &message);
        }
        let deadlines = [
            self.datagrams.work(&mut self.link),
            self.connections.work(&self.watcher, &mut self.link),
        ];
        let earliest = deadlines.into_iter().flatten().min();
        Ok(earliest.map(|deadline| deadline.saturating_duration_since(Instant::now())))
    }

    /// The frame that [`Stack::take_frame`] would return.
    pub fn peek_frame(&self) -> Option<&Frame> {
        self.link.peek()
    }

    /// Takes the next frame for the guest. Work that was waiting for room resumes at the next poll.
    pub fn take_frame(&mut self) -> Option<Frame> {
        self.link.pop()
    }

    /// Drops the next frame, once the caller has delivered it through [`Stack::peek_frame`].
    pub fn discard_frame(&mut self) {
        self.link.discard_first();
    }

    /// Whether a poll would get further now that frames have been taken.
    pub fn has_waiting_work(&self) -> bool {
        !self.link.is_busy()
            && (self.connections.has_waiting_work() || self.datagrams.has_waiting_work())
    }
}

/// The descriptor is readable when a host socket has an event.
impl AsRawFd for Stack {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
