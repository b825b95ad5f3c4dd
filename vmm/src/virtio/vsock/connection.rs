//! One stream, between a Unix socket of the host and a port of the guest.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::packet::{self, HEADER_BYTES, Header, NO_RECEIVE, NO_SEND};
use crate::virtio::Queue;
use crate::virtio::buffers::Buffers;

/// How much the guest may send ahead of a slow reader, so that a reader stalls only its own stream.
const BUFFER_BYTES: u32 = 256 << 10;
/// The most that one read from the host puts into the guest's buffers.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_BUFFERS: usize = 32;
/// Linux resets a stream that has some 450 packets unread, however small they are. It reports its
/// progress at the latest when it has read them all.
const MAX_UNREAD_PACKETS: usize = 256;
const BOTH: u32 = NO_RECEIVE | NO_SEND;

/// The outcome of a connection's turn at the receive queue.
#[derive(PartialEq)]
pub enum Turn {
    Idle,
    HasMore,
    NeedsBuffers,
}

#[derive(PartialEq)]
enum Phase {
    /// The request is still to be sent.
    New,
    Requested,
    Open,
    /// The guest has closed, or has broken the protocol, and is owed a reset.
    Closing,
    /// The guest has forgotten the connection. Only `unwritten` is left to deliver.
    Closed,
}

pub struct Connection {
    socket: UnixStream,
    pub ports: (u32, u32),
    phase: Phase,
    pub readable: bool,
    /// The host's end is closed in both directions.
    pub hung_up: bool,
    pub is_due: bool,
    /// The last read filled its buffers, so the next is offered many.
    streaming: bool,
    unwritten: VecDeque<u8>,
    forwarded: u32,
    forwarded_as_told: u32,
    owes_credit: bool,
    sent: u32,
    /// What `sent` was at the end of each packet that the guest may not have read.
    unread_packets: VecDeque<u32>,
    guest_buffer_bytes: u32,
    guest_forwarded: u32,
    guest_shutdown: u32,
    has_passed_on_end: bool,
    host_shutdown: u32,
    host_shutdown_as_told: u32,
}

impl Connection {
    pub fn new(socket: UnixStream, host_port: u32, guest_port: u32) -> Self {
        Self {
            socket,
            ports: (host_port, guest_port),
            phase: Phase::New,
            readable: false,
            hung_up: false,
            is_due: false,
            streaming: false,
            unwritten: VecDeque::new(),
            forwarded: 0,
            forwarded_as_told: 0,
            owes_credit: false,
            sent: 0,
            unread_packets: VecDeque::new(),
            guest_buffer_bytes: 0,
            guest_forwarded: 0,
            guest_shutdown: 0,
            has_passed_on_end: false,
            host_shutdown: 0,
            host_shutdown_as_told: 0,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Closed && self.unwritten.is_empty()
    }

    /// Takes a packet from the guest.
    pub fn receive(&mut self, header: &Header, payload: &Buffers) {
        self.guest_buffer_bytes = header.buffer_bytes;
        self.guest_forwarded = header.forwarded;
        let unread_bytes = self.sent.wrapping_sub(header.forwarded);
        while self
            .unread_packets
            .pop_front_if(|end| self.sent.wrapping_sub(*end) >= unread_bytes)
            .is_some()
        {}
        match (&self.phase, header.operation) {
            (_, packet::RESET) => self.phase = Phase::Closed,
            (Phase::Closing | Phase::Closed, _) | (Phase::Open, packet::CREDIT_UPDATE) => {}
            (Phase::Requested, packet::RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, packet::CREDIT_REQUEST) => self.owes_credit = true,
            (Phase::Open, packet::DATA)
                if self.unwritten.len() + payload.len() <= BUFFER_BYTES as usize =>
            {
                self.forward(payload)
            }
            (Phase::Open, packet::SHUTDOWN) => {
                self.guest_shutdown |= header.flags & BOTH;
                if self.guest_shutdown & NO_RECEIVE != 0 {
                    let _ = self.socket.shutdown(Shutdown::Read);
                }
                if self.guest_shutdown == BOTH {
                    self.phase = Phase::Closing;
                }
                self.flush();
            }
            _ => self.phase = Phase::Closing,
        }
    }

    fn forward(&mut self, payload: &Buffers) {
        // Whatever makes this fail makes `flush` fail too, which deals with it.
        let written =
            if self.unwritten.is_empty() { payload.send_to(&self.socket).unwrap_or(0) } else { 0 };
        self.forwarded = self.forwarded.wrapping_add(written as u32);
        if written < payload.len() {
            let mut rest = vec![0; payload.len() - written];
            payload.read_at(written, &mut rest);
            self.unwritten.extend(&rest);
            self.flush();
        }
    }

    /// Writes to the host what it could not take before.
    pub fn flush(&mut self) {
        while !self.unwritten.is_empty() {
            let written = match self.socket.write(self.unwritten.as_slices().0) {
                Ok(written) => written,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => {
                    self.host_shutdown |= NO_RECEIVE;
                    self.unwritten.len()
                }
            };
            self.unwritten.drain(..written);
            self.forwarded = self.forwarded.wrapping_add(written as u32);
        }
        self.unwritten.shrink_to_fit();
        // Only once: each shutdown raises an event on the socket, which leads back here.
        if self.guest_shutdown & NO_SEND != 0
            && !std::mem::replace(&mut self.has_passed_on_end, true)
        {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    /// Sends the guest one packet or one batch of data, if there is any.
    pub fn take_turn(&mut self, queue: &mut Queue) -> Turn {
        if self.hung_up {
            self.host_shutdown |= NO_RECEIVE;
        }
        let operation = match self.phase {
            Phase::New => packet::REQUEST,
            Phase::Closing => packet::RESET,
            Phase::Requested | Phase::Closed => return Turn::Idle,
            Phase::Open if self.room_for_data() > 0 => return self.send_data(queue),
            Phase::Open if self.host_shutdown != self.host_shutdown_as_told => packet::SHUTDOWN,
            // Send credit early, because the guest's limit on bytes in flight may be lower than
            // ours.
            Phase::Open
                if self.owes_credit
                    || self.forwarded.wrapping_sub(self.forwarded_as_told) >= BUFFER_BYTES / 4 =>
            {
                packet::CREDIT_UPDATE
            }
            Phase::Open => return Turn::Idle,
        };
        let Some(chain) = queue.pop() else { return Turn::NeedsBuffers };
        let mut header = self.header(operation, 0);
        match operation {
            packet::REQUEST => self.phase = Phase::Requested,
            packet::RESET => self.phase = Phase::Closed,
            packet::SHUTDOWN => {
                header.flags = self.host_shutdown;
                self.host_shutdown_as_told = self.host_shutdown;
            }
            _ => {}
        }
        queue.complete(chain.head, chain.writable.write_at(0, &header.to_guest()));
        Turn::HasMore
    }

    /// Every packet tells the guest how much it may send.
    fn header(&mut self, operation: u16, length: usize) -> Header {
        self.forwarded_as_told = self.forwarded;
        self.owes_credit = false;
        let (host_port, guest_port) = self.ports;
        Header {
            host_port,
            guest_port,
            operation,
            length: length as u32,
            flags: 0,
            buffer_bytes: BUFFER_BYTES,
            forwarded: self.forwarded,
        }
    }

    fn room_for_data(&self) -> usize {
        let may_send = self.readable
            && self.unread_packets.len() < MAX_UNREAD_PACKETS
            && self.host_shutdown & NO_SEND == 0
            && self.guest_shutdown & NO_RECEIVE == 0;
        let credit =
            self.guest_buffer_bytes.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded));
        if may_send { BATCH_BYTES.min(credit as usize) } else { 0 }
    }

    /// Linux offers buffers of one page, so one system call fills several.
    fn send_data(&mut self, queue: &mut Queue) -> Turn {
        const MAX_PAYLOAD: usize = 64 << 10;
        let room = self.room_for_data();
        let Some(first) = queue.pop() else { return Turn::NeedsBuffers };
        let mut space = first.writable.part(HEADER_BYTES, room.min(MAX_PAYLOAD));
        if space.len() == 0 {
            queue.complete(first.head, 0);
            return Turn::HasMore;
        }
        let mut chains = vec![(space.len(), first)];
        while self.streaming
            && space.len() < room
            && chains.len() < BATCH_BUFFERS
            && let Some(chain) = queue.pop()
        {
            let before = space.len();
            space.append(&chain.writable, HEADER_BYTES, (room - before).min(MAX_PAYLOAD));
            chains.push((space.len() - before, chain));
        }

        let mut left = match space.fill_from(self.socket.as_raw_fd(), None) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                0
            }
            Ok(0) | Err(_) => {
                self.host_shutdown |= NO_SEND;
                0
            }
        };
        self.streaming = left == space.len();
        for (position, (capacity, chain)) in chains.iter().enumerate() {
            if left == 0 {
                queue.unpop(chains.len() - position);
                break;
            }
            let length = left.min(*capacity);
            left -= length;
            self.sent = self.sent.wrapping_add(length as u32);
            self.unread_packets.push_back(self.sent);
            let header_length =
                chain.writable.write_at(0, &self.header(packet::DATA, length).to_guest());
            queue.complete(chain.head, header_length + length);
        }
        Turn::HasMore
    }
}
