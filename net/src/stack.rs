use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol,
    Ipv4Packet, UdpPacket,
};

use crate::datagram::{self, Datagrams, Kind};
use crate::dns::{self, Resolver};
use crate::fragments::Reassembler;
use crate::link::{Frame, Link, MTU};
use crate::tcp::Connections;
use crate::{Config, DescriptorReserve, EgressPolicy, NAME_PROXY, is_own};

const DNS_ANSWERS: Token = Token(0);

/// Hands out the tokens under which host sockets are watched.
pub(crate) struct Watcher {
    registry: Registry,
    last_token: usize,
    reserve: Option<DescriptorReserve>,
}

impl Watcher {
    /// The socket is watched, edge-triggered, until it is closed.
    pub fn watch(&mut self, socket: &impl AsRawFd, interest: Interest) -> io::Result<Token> {
        self.reserve.map(|reserve| reserve.admit(socket.as_raw_fd())).transpose()?;
        self.last_token += 1;
        let token = Token(self.last_token);
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), token, interest)?;
        Ok(token)
    }
}

pub struct Stack {
    poll: Poll,
    events: Events,
    watcher: Watcher,
    link: Link,
    fragments: Reassembler,
    connections: Connections,
    datagrams: Datagrams,
    resolver: Resolver,
    egress: EgressPolicy,
    name_proxy_port: Option<u16>,
}

impl Stack {
    /// With `offload`, frames to the guest may carry partial checksums and segments past the MTU.
    pub fn new(config: &Config, offload: bool) -> io::Result<Self> {
        Self::with_mtu(config, offload, MTU)
    }

    pub(crate) fn with_mtu(config: &Config, offload: bool, mtu: usize) -> io::Result<Self> {
        let poll = Poll::new()?;
        Ok(Self {
            events: Events::with_capacity(256),
            watcher: Watcher {
                registry: poll.registry().try_clone()?,
                last_token: DNS_ANSWERS.0,
                reserve: None,
            },
            link: Link::default(),
            fragments: Reassembler::default(),
            connections: Connections::new(offload, mtu),
            datagrams: Datagrams::default(),
            resolver: Resolver::new(config, Waker::new(poll.registry(), DNS_ANSWERS)?),
            egress: config.egress.clone(),
            name_proxy_port: config.name_proxy_port,
            poll,
        })
    }

    /// Refuses the guest a connection that would take a descriptor of `reserve`.
    pub fn leaving(mut self, reserve: DescriptorReserve) -> Self {
        self.watcher.reserve = Some(reserve);
        self
    }

    /// Takes a frame from the guest. Its checksums are not checked, so the guest may leave them out.
    pub fn receive(&mut self, frame: &[u8]) {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return };
        match frame.ethertype() {
            EthernetProtocol::Arp => self.link.answer_arp(frame.payload()),
            EthernetProtocol::Ipv4 => self.receive_ip(frame.payload()),
            _ => {}
        }
    }

    /// What has no port has port 0.
    fn destination(&self, packet: &Ipv4Packet<&[u8]>) -> Option<SocketAddrV4> {
        // TCP and UDP have it in the same place.
        let port = match (packet.next_header(), packet.payload()) {
            (IpProtocol::Tcp | IpProtocol::Udp, &[_, _, high, low, ..]) => {
                Some(u16::from_be_bytes([high, low]))
            }
            _ => None,
        };
        let dialled = SocketAddrV4::new(packet.dst_addr(), port.unwrap_or(0));
        if let Some(own) = self.name_proxy_port
            && (packet.dst_addr(), packet.next_header()) == (NAME_PROXY, IpProtocol::Tcp)
            && [80, 443, own].contains(&dialled.port())
        {
            return Some(SocketAddrV4::new(Ipv4Addr::LOCALHOST, own));
        }
        let is_answered_here = is_own(packet.dst_addr()) && port.is_none_or(|own| own == dns::PORT);
        let address = match self.egress {
            EgressPolicy::Open | EgressPolicy::Restricted(_) if is_answered_here => {
                Ipv4Addr::LOCALHOST
            }
            _ => self.egress.host_address(dialled)?,
        };
        Some(SocketAddrV4::new(address, dialled.port()))
    }

    fn receive_ip(&mut self, bytes: &[u8]) {
        let Ok(packet) = Ipv4Packet::new_checked(bytes) else { return };
        let from = packet.src_addr();
        let to = packet.dst_addr();
        let is_plain = packet.version() == 4 && packet.header_len() >= 20;
        if !is_plain || from.is_unspecified() || to.is_multicast() || to.is_broadcast() {
            return;
        }
        if packet.more_frags() || packet.frag_offset() != 0 {
            if let Some(whole) = self.fragments.add(&packet) {
                self.receive_ip(&whole);
            }
            return;
        }
        let Some(host) = self.destination(&packet) else {
            return self.link.send_unreachable(bytes, Icmpv4DstUnreachable::HostUnreachable);
        };
        let link = &mut self.link;
        let watcher = &mut self.watcher;
        let (kind, ports, payload) = match packet.next_header() {
            IpProtocol::Tcp => {
                return self.connections.receive(&packet, host, &self.resolver, watcher, link);
            }
            IpProtocol::Udp => {
                let Ok(udp) = UdpPacket::new_checked(packet.payload()) else { return };
                if is_own(to) && udp.dst_port() == dns::PORT {
                    let client = SocketAddrV4::new(from, udp.src_port());
                    return self.resolver.ask(client, to, udp.payload());
                }
                (Kind::Udp, (udp.src_port(), udp.dst_port()), udp.payload())
            }
            IpProtocol::Icmp => {
                let Ok(icmp) = Icmpv4Packet::new_checked(packet.payload()) else { return };
                if icmp.msg_type() != Icmpv4Message::EchoRequest {
                    return;
                }
                if is_own(to) {
                    return link.send_echo_reply(to, from, icmp.echo_ident(), packet.payload());
                }
                (Kind::Echo, (icmp.echo_ident(), 0), packet.payload())
            }
            _ => return link.send_unreachable(bytes, Icmpv4DstUnreachable::ProtoUnreachable),
        };
        let key = datagram::Key {
            kind,
            guest: SocketAddrV4::new(from, ports.0),
            remote: SocketAddrV4::new(to, ports.1),
        };
        self.datagrams.send(key, *host.ip(), bytes, payload, watcher, link);
    }

    /// Does all the work that is due, without blocking. Returns how soon it must be called again,
    /// should neither a frame arrive nor the stack's descriptor become readable before then.
    pub fn poll(&mut self) -> io::Result<Option<Duration>> {
        self.poll_within(Some(Duration::ZERO))
    }

    pub(crate) fn wake_for(&mut self, socket: &impl AsRawFd) -> io::Result<()> {
        self.watcher.watch(socket, Interest::READABLE).map(drop)
    }

    /// First waits for news, but for no longer than `limit`.
    pub(crate) fn poll_within(&mut self, limit: Option<Duration>) -> io::Result<Option<Duration>> {
        match self.poll.poll(&mut self.events, limit) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            self.connections.notice(event);
            self.datagrams.notice(event.token());
        }
        while let Some(dns::Answer { client, server, message }) = self.resolver.next_answer() {
            self.link.send_udp(SocketAddrV4::new(server, dns::PORT), client, &message);
        }
        let deadlines =
            [self.datagrams.work(&mut self.link), self.connections.work(&mut self.link)];
        let earliest = deadlines.into_iter().flatten().min();
        Ok(earliest.map(|deadline| deadline.saturating_duration_since(Instant::now())))
    }

    /// The frame that [`Stack::take_frame`] would return.
    pub fn peek_frame(&self) -> Option<&Frame> {
        self.link.peek()
    }

    /// The next frame for the guest. Work that had waited for room goes on at the next poll.
    pub fn take_frame(&mut self) -> Option<Frame> {
        self.link.pop()
    }

    /// Whether a poll would get further now that frames have been taken.
    pub fn has_waiting_work(&self) -> bool {
        !self.link.is_busy()
            && (self.connections.has_waiting_work() || self.datagrams.has_waiting_work())
    }
}

/// Readable when a host socket has news.
impl AsRawFd for Stack {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
