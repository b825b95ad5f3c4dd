//! Streams from the host to the ports of the guest. The guest can open none of its own.

mod connection;
mod packet;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use serde_json::{Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vmm_sys_util::epoll::{Epoll, EpollEvent, EventSet};

use self::connection::{Connection, Turn};
use self::packet::{HEADER_BYTES, Header};
use super::worker::{wait, watch};
use super::{Description, Device, Queue};

/// Further clients wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 16_384;
const MAX_OWED_RESETS: usize = 1024;
const TURNS_PER_ROUND: usize = 256;
/// The listeners' epoll token. A connection's token is its host port, which is never this value.
const LISTENER: u64 = u64::MAX;

pub struct Vsock {
    /// Each listener, with the guest's port that its clients reach.
    listeners: Vec<(UnixListener, u32)>,
    has_clients: bool,
    epoll: Epoll,
    connections: HashMap<u32, Connection>,
    last_port: u32,
    /// The connections that may have something for the guest, in the order of their turns.
    due: VecDeque<u32>,
    /// Resets for packets that belong to no connection.
    owed_resets: VecDeque<Header>,
}

impl Vsock {
    pub fn listen(config: &crate::Vsock) -> io::Result<Self> {
        let device = Self {
            listeners: Vec::new(),
            has_clients: false,
            epoll: Epoll::new()?,
            connections: HashMap::new(),
            last_port: 1023,
            due: VecDeque::new(),
            owed_resets: VecDeque::new(),
        };
        device.with_port(config)
    }

    /// Adds a port. Replaces a socket that an earlier machine has left at the path.
    pub fn with_port(mut self, config: &crate::Vsock) -> io::Result<Self> {
        let _ = std::fs::remove_file(&config.socket);
        let listener = UnixListener::bind(&config.socket)?;
        listener.set_nonblocking(true)?;
        watch(
            &self.epoll,
            listener.as_raw_fd(),
            EventSet::IN | EventSet::EDGE_TRIGGERED,
            LISTENER,
        )?;
        self.listeners.push((listener, config.guest_port));
        Ok(self)
    }

    fn accept(&self) -> io::Result<(UnixStream, u32)> {
        for (listener, guest_port) in &self.listeners {
            match listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                accepted => return Ok((accepted?.0, *guest_port)),
            }
        }
        Err(ErrorKind::WouldBlock.into())
    }

    /// Changes a connection, and gives it a turn. Returns whether there is one at `port`.
    fn update(&mut self, port: u32, change: impl FnOnce(&mut Connection)) -> bool {
        let Some(connection) = self.connections.get_mut(&port) else { return false };
        change(connection);
        if !std::mem::replace(&mut connection.is_due, true) {
            self.due.push_back(port);
        }
        true
    }

    fn notice_host(&mut self) -> io::Result<()> {
        let mut events = [EpollEvent::default(); 128];
        for event in wait(&self.epoll, 0, &mut events)? {
            let Ok(port) = u32::try_from(event.data()) else {
                self.has_clients = true;
                continue;
            };
            self.update(port, |connection| {
                connection.readable |=
                    event.event_set().intersects(EventSet::IN | EventSet::HANG_UP);
                connection.hung_up |= event.event_set().contains(EventSet::HANG_UP);
                connection.flush();
            });
        }
        Ok(())
    }

    fn accept_clients(&mut self) {
        while self.has_clients && self.connections.len() < MAX_CONNECTIONS {
            let (socket, guest_port) = match self.accept() {
                Ok(client) => client,
                // If descriptors ran out, the accept is retried after one is freed.
                Err(error) => return self.has_clients = error.kind() != ErrorKind::WouldBlock,
            };
            self.last_port = self.last_port.wrapping_add(1);
            // The highest port means "any".
            while self.last_port == u32::MAX || self.connections.contains_key(&self.last_port) {
                self.last_port = self.last_port.wrapping_add(1);
            }
            let port = self.last_port;
            let events = EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED;
            if socket
                .set_nonblocking(true)
                .and_then(|()| watch(&self.epoll, socket.as_raw_fd(), events, port.into()))
                .is_ok()
            {
                self.connections.insert(port, Connection::new(socket, port, guest_port));
                self.update(port, |_| {});
            }
        }
    }

    fn receive(&mut self, packet: &super::buffers::Buffers) {
        let Some(header) = packet.read_array(0).and_then(Header::from_guest) else { return };
        let payload = packet.part(HEADER_BYTES, header.length as usize);
        let Header { host_port, guest_port, .. } = header;
        let is_known = self
            .connections
            .get(&host_port)
            .is_some_and(|connection| connection.ports.1 == guest_port)
            && self.update(host_port, |connection| connection.receive(&header, &payload));
        if !is_known
            && header.operation != packet::RESET
            && self.owed_resets.len() < MAX_OWED_RESETS
        {
            self.owed_resets.push_back(Header::reset(host_port, guest_port));
        }
    }

    /// Returns whether there is more to send and room to send it.
    fn send(&mut self, queue: &mut Queue) -> bool {
        while !self.owed_resets.is_empty()
            && let Some(chain) = queue.pop()
            && let Some(reset) = self.owed_resets.pop_front()
        {
            queue.complete(chain.head, chain.writable.write_at(0, &reset.to_guest()));
        }
        for _ in 0..TURNS_PER_ROUND {
            let Some(port) = self.due.pop_front() else { return false };
            let Some(connection) = self.connections.get_mut(&port) else { continue };
            match connection.take_turn(queue) {
                Turn::HasMore => self.due.push_back(port),
                Turn::NeedsBuffers => {
                    self.due.push_front(port);
                    return false;
                }
                Turn::Idle if connection.is_finished() => drop(self.connections.remove(&port)),
                Turn::Idle => connection.is_due = false,
            }
        }
        true
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        let config = packet::GUEST_CID.to_le_bytes().to_vec();
        // Receive, transmit, and events.
        Description {
            name: "vsock",
            kind: VIRTIO_ID_VSOCK,
            features: 0,
            queue_sizes: &[256, 256, 8],
            config,
        }
    }

    fn start(&mut self, _: u64) -> io::Result<Option<RawFd>> {
        Ok(Some(self.epoll.as_raw_fd()))
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let [receive, transmit, ..] = queues else { return Ok(None) };
        self.notice_host()?;
        self.accept_clients();
        transmit.drain(|chain| {
            self.receive(&chain.readable);
            0
        });
        let before = self.connections.len();
        let has_more = self.send(receive);
        let has_made_room = self.has_clients && self.connections.len() < before;
        Ok((has_more || has_made_room).then_some(Duration::ZERO))
    }

    fn stop(&mut self, _: &mut [Queue]) {
        self.connections.clear();
        self.due.clear();
        self.owed_resets.clear();
    }

    fn save(&self) -> Value {
        let owed = self.owed_resets.iter().map(|reset| reset.host_port);
        json!((self.last_port, Vec::from_iter(self.connections.keys().copied().chain(owed))))
    }

    /// Queues a reset for each saved stream, ahead of any new stream. The transport's reset event
    /// is not used, because it could overtake a new stream.
    fn restore(&mut self, saved: Value) -> io::Result<()> {
        let (last_port, open): (u32, Vec<u32>) = serde_json::from_value(saved)?;
        self.last_port = last_port;
        // The guest ignores the resets for its other ports.
        let resets = |port: u32| {
            self.listeners.iter().map(move |(_, guest_port)| Header::reset(port, *guest_port))
        };
        self.owed_resets = open.into_iter().flat_map(resets).collect();
        Ok(())
    }
}
