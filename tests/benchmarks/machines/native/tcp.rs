//! TCP beside passt and the loopback. The guest's end is the least that a stream needs: it touches no
//! payload, takes only what is in order, and after a loss sends again from there.

use std::net::{Ipv4Addr, TcpListener};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use slipway_net::{GATEWAY, GUEST, GUEST_MAC};
use slipway_tests::{Sandbox, traffic};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpOption, TcpPacket, TcpSeqNumber};

use super::frontend::{Device, SLOTS, room};
use super::{TIME, mib_per_second};
use crate::peers::{PASSTS_GATEWAY, PASSTS_GUEST};
use crate::report::{Row, Target};
use crate::turns::compare;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// No checksums and large segments, in both directions, and mergeable buffers.
const FEATURES: u64 = 1 | 1 << 1 | 1 << 7 | 1 << 11 | 1 << 15;
/// Where each header begins, after that of virtio.
const ETHERNET: usize = 12;
const IP: usize = ETHERNET + 14;
const TCP: usize = IP + 20;
const BUFFER_BYTES: usize = IP + 65_536;
const SEGMENT_BYTES: usize = 65_480;
const WINDOW_SHIFT: u8 = 5;
const RETRANSMISSION_MS: u16 = 20;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Syn,
    Data(usize),
    Reset,
}

struct Card {
    device: Device,
    addresses: [Ipv4Addr; 2],
    /// What a guest with this network's MTU announces.
    segment_size: u16,
    free: Vec<usize>,
    last_port: u16,
}

struct Connection<'a> {
    card: &'a mut Card,
    server_port: u16,
    next: TcpSeqNumber,
    acknowledged: TcpSeqNumber,
    expected: Option<TcpSeqNumber>,
    window: usize,
    window_shift: u8,
}

impl Card {
    fn open(
        home: &Sandbox,
        socket: &str,
        addresses: [Ipv4Addr; 2],
        segment_size: u16,
    ) -> Result<Self> {
        let device = Device::connect(home, socket, 2, FEATURES)?;
        let mut card =
            Self { device, addresses, segment_size, free: (0..SLOTS).collect(), last_port: 1024 };
        (0..SLOTS).for_each(|slot| card.offer(slot));
        Ok(card)
    }

    fn offer(&mut self, slot: usize) {
        self.device.submit(RECEIVE, slot, &[(room(RECEIVE, slot), BUFFER_BYTES, true)]);
    }

    /// MiB in a second, to or from the server of [`traffic`].
    fn stream(&mut self, server_port: u16, sends: bool) -> Result<f64> {
        // The first byte tells the server what to do.
        let payload = vec![if sends { b'>' } else { b'<' }; BUFFER_BYTES];
        (0..SLOTS).for_each(|slot| self.device.put(room(TRANSMIT, slot), &payload));
        self.last_port += 1;
        let first = TcpSeqNumber(0);
        let mut connection = Connection {
            card: self,
            server_port,
            next: first,
            acknowledged: first,
            expected: None,
            window: 0,
            window_shift: 0,
        };
        connection.send(Kind::Syn)?;
        while connection.expected.is_none() {
            connection.receive(5000)?.context("the server does not answer")?;
        }
        connection.send(Kind::Data(0))?;
        connection.send(Kind::Data(1))?;
        let (start, mut bytes) = (Instant::now(), 0);
        while start.elapsed() < TIME {
            while sends && let room @ 1.. = connection.room() {
                connection.send(Kind::Data(room.min(SEGMENT_BYTES)))?;
            }
            match connection.receive(RETRANSMISSION_MS)? {
                Some(moved) => bytes += moved,
                None if sends => {
                    connection.next = connection.acknowledged;
                    // Also probes a window that is closed.
                    connection.window = connection.window.max(1);
                }
                None => {}
            }
            if !sends {
                connection.send(Kind::Data(0))?;
            }
        }
        let rate = mib_per_second(bytes, start);
        connection.next = connection.acknowledged;
        connection.send(Kind::Reset)?;
        Ok(rate)
    }
}

impl Connection<'_> {
    fn room(&self) -> usize {
        self.window.saturating_sub(self.next - self.acknowledged)
    }

    fn send(&mut self, kind: Kind) -> Result<()> {
        let Card { device, addresses, segment_size, free, last_port } = &mut *self.card;
        free.extend(std::iter::from_fn(|| device.take(TRANSMIT)).map(|(slot, _)| slot));
        let slot = match free.pop() {
            Some(slot) => slot,
            None => device.answer(TRANSMIT)?.0,
        };
        let (options, payload) = match kind {
            Kind::Syn => (8, 0),
            Kind::Data(length) => (0, length),
            Kind::Reset => (0, 0),
        };
        let mut head = vec![0; TCP + 20 + options];
        head[ETHERNET..IP].copy_from_slice(&[&[0xff; 6][..], &GUEST_MAC, &[8, 0]].concat());
        let mut ip = Ipv4Packet::new_unchecked(&mut head[IP..]);
        ip.set_version(4);
        ip.set_header_len(20);
        ip.set_total_len((40 + options + payload) as u16);
        ip.set_hop_limit(64);
        ip.set_next_header(IpProtocol::Tcp);
        ip.set_src_addr(addresses[0]);
        ip.set_dst_addr(addresses[1]);
        ip.fill_checksum();
        let mut tcp = TcpPacket::new_unchecked(&mut head[TCP..]);
        tcp.set_src_port(*last_port);
        tcp.set_dst_port(self.server_port);
        tcp.set_seq_number(self.next);
        tcp.set_ack_number(self.expected.unwrap_or_default());
        tcp.set_header_len(20 + options as u8);
        tcp.set_window_len(u16::MAX);
        tcp.set_syn(kind == Kind::Syn);
        tcp.set_ack(kind != Kind::Syn);
        tcp.set_rst(kind == Kind::Reset);
        if kind == Kind::Syn {
            let rest = TcpOption::MaxSegmentSize(*segment_size).emit(tcp.options_mut());
            TcpOption::WindowScale(WINDOW_SHIFT).emit(rest);
        }
        // The payload is there already, and no header may cover its first byte.
        let at = room(TRANSMIT, slot) + (128 - head.len()) as u64;
        device.put(at, &head);
        device.submit(TRANSMIT, slot, &[(at, head.len() + payload, false)]);
        device.kick(TRANSMIT);
        self.next += payload + usize::from(kind == Kind::Syn);
        Ok(())
    }

    /// Returns how many bytes have newly arrived at either end, unless no frame comes in time.
    fn receive(&mut self, timeout_ms: u16) -> Result<Option<usize>> {
        let Some(mut frame) = self.card.device.wait(RECEIVE, timeout_ms) else { return Ok(None) };
        let mut moved = 0;
        loop {
            let head =
                self.card.device.get::<[u64; 16]>(room(RECEIVE, frame.0)).map(u64::to_ne_bytes);
            self.card.offer(frame.0);
            moved += self.take(head.as_flattened())?;
            let Some(next) = self.card.device.take(RECEIVE) else { return Ok(Some(moved)) };
            frame = next;
        }
    }

    fn take(&mut self, head: &[u8]) -> Result<usize> {
        let (ip, tcp) =
            (Ipv4Packet::new_unchecked(&head[IP..]), TcpPacket::new_unchecked(&head[TCP..]));
        if ip.next_header() != IpProtocol::Tcp || tcp.dst_port() != self.card.last_port {
            return Ok(0);
        }
        ensure!(!tcp.rst(), "the connection was reset");
        let window = usize::from(tcp.window_len()) << self.window_shift;
        if tcp.syn() {
            let mut options = tcp.options();
            while let Ok((rest, option)) = TcpOption::parse(options) {
                if let TcpOption::WindowScale(shift) = option {
                    self.window_shift = shift;
                }
                options = rest;
            }
            self.expected = Some(tcp.seq_number() + 1);
        }
        let mut moved = usize::from(ip.total_len()) - 20 - usize::from(tcp.header_len());
        match &mut self.expected {
            Some(expected) if *expected == tcp.seq_number() => *expected += moved,
            _ => moved = 0,
        }
        if tcp.ack_number() > self.acknowledged {
            moved += tcp.ack_number() - self.acknowledged;
            self.acknowledged = tcp.ack_number();
        } else if moved == 0 && window == self.window {
            self.next = self.acknowledged;
        }
        if self.next < self.acknowledged {
            self.next = self.acknowledged;
        }
        self.window = window;
        Ok(moved)
    }
}

pub fn rows(home: &Sandbox) -> Result<Vec<Row>> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    let address = server.local_addr()?;
    std::thread::spawn(move || traffic::serve(&server));
    let passts = [PASSTS_GUEST.parse()?, PASSTS_GATEWAY.parse()?];
    let mut cards = [
        Card::open(home, "net.sock", [GUEST, GATEWAY], 1460)?,
        Card::open(home, "passt.sock", passts, SEGMENT_BYTES as u16)?,
    ];
    let mut rows = Vec::new();
    for (verb, sends, kind) in [("sends", true, "up"), ("receives", false, "down")] {
        let mut stream = |side: usize| cards[side].stream(address.port(), sends).expect("a stream");
        let what = format!("With no vCPU, TCP that the guest {verb}");
        let measure = |side, _| stream(side);
        rows.push(compare((&what, "MiB/s"), ["Slipway", "passt"], Target::AtLeast(1.2), measure));
        let measure = |side, _| match side {
            0 => stream(0),
            _ => traffic::run(kind, address).expect("a stream"),
        };
        let what = what + ", beside the limit";
        rows.push(compare((&what, "MiB/s"), ["Slipway", "the loopback"], Target::None, measure));
    }
    Ok(rows)
}
