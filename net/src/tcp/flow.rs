//! One connection: a smoltcp socket towards the guest, joined to a socket of the host.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use smoltcp::iface::{Context, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{self, RecvError, SocketBuffer, State};
use socket2::Socket;

use super::{Key, handover};

/// The progress of an [inbound](crate::inbound) flow's handover.
enum Handover {
    AwaitsGuest,
    AwaitsClient,
    /// Closing the asker's socket tells it that the connection has ended.
    Done {
        _asker: Socket,
    },
}

pub(super) struct Flow {
    pub host: Socket,
    /// The egress proxy, if it has [handed `host` over](handover) and is still writing to that.
    former_host: Option<Socket>,
    /// Set for an inbound flow. Until the handover is done, `host` is the asker's socket.
    inbound: Option<Handover>,
    /// A set of one, so that smoltcp's work for a packet does not grow with the number of flows.
    pub sockets: SocketSet<'static>,
    handle: Option<SocketHandle>,
    /// The guest's SYN, held back until the host's connection is made.
    pub syn: Option<Vec<u8>>,
    pub host_readable: bool,
    pub host_writable: bool,
    /// The guest is done, and only buffered bytes for a slow host remain. smoltcp's timers must not
    /// run, because they would discard those bytes.
    pub is_draining: bool,
    guest_has_finished: bool,
    host_has_failed: bool,
}

/// A buffer's pages cost memory only once they have been used.
fn guest_socket(buffer_bytes: usize) -> tcp::Socket<'static> {
    let buffer = || SocketBuffer::new(vec![0; buffer_bytes]);
    let mut socket = tcp::Socket::new(buffer(), buffer());
    // The programs at each end have already chosen whether to batch writes and delay ACKs.
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket
}

impl Flow {
    pub fn new(host: Socket, syn: Option<Vec<u8>>) -> Self {
        Self {
            host,
            former_host: None,
            sockets: SocketSet::new(Vec::new()),
            handle: None,
            syn,
            inbound: None,
            host_readable: false,
            host_writable: false,
            is_draining: false,
            guest_has_finished: false,
            host_has_failed: false,
        }
    }

    /// Gets ready to accept the guest's SYN for `remote`.
    pub fn listen(&mut self, remote: SocketAddr, buffer_bytes: usize) {
        let mut socket = guest_socket(buffer_bytes);
        if socket.listen(remote).is_ok() {
            self.handle = Some(self.sockets.add(socket));
        }
    }

    pub fn dial_guest(&mut self, context: &mut Context, key: Key, buffer_bytes: usize) {
        let mut socket = guest_socket(buffer_bytes);
        self.inbound = Some(Handover::AwaitsGuest);
        if let Some(earlier) = self.handle.take() {
            self.sockets.remove(earlier);
        }
        if socket.connect(context, key.guest, key.remote).is_ok() {
            self.handle = Some(self.sockets.add(socket));
        }
    }

    pub fn is_inbound(&self) -> bool {
        self.inbound.is_some()
    }

    /// Whether the flow has nothing to send to the guest but an acknowledgement.
    pub fn only_receives(&self) -> bool {
        let is_quiet = |socket: &tcp::Socket| {
            matches!(socket.state(), State::Established | State::FinWait2)
                && socket.send_queue() == 0
        };
        self.guest().is_some_and(is_quiet)
    }

    pub fn is_dialling(&self) -> bool {
        self.guest().is_some_and(|guest| guest.state() == State::SynSent)
    }

    /// Abandons a flow that the guest has forgotten. If the guest had closed its stream, the host
    /// still gets the remaining bytes.
    pub fn abandon(&mut self) {
        let is_cut_short = self.guest().is_none_or(|guest| {
            matches!(
                guest.state(),
                State::SynReceived | State::Established | State::FinWait1 | State::FinWait2
            )
        });
        if is_cut_short {
            // Send a reset, because the host's peer must not see a clean close.
            let _ = self.host.set_linger(Some(Duration::ZERO));
            self.handle = None;
        }
        self.syn = None;
        self.is_draining = true;
    }

    fn guest(&self) -> Option<&tcp::Socket<'static>> {
        self.handle.map(|handle| self.sockets.get(handle))
    }

    /// Whether the conversation with the guest is over, though bytes for the host may remain.
    pub fn guest_is_closed(&self) -> bool {
        self.is_draining
            || self.guest().is_none_or(|guest| {
                matches!(guest.state(), State::Closed | State::TimeWait | State::Listen)
            })
    }

    pub fn is_finished(&self) -> bool {
        self.guest_is_closed()
            && (self.host_has_failed || self.guest().is_none_or(|guest| guest.recv_queue() == 0))
    }

    /// Moves bytes in both directions until something would block. `watch` gets a socket that is
    /// handed over.
    pub fn shuttle(&mut self, watch: impl Fn(&Socket) -> io::Result<()>) {
        let Some(handle) = self.handle else { return };
        if self.sockets.get::<tcp::Socket>(handle).state() == State::SynReceived {
            return;
        }
        let outcome = self.take_client(&watch).and_then(|is_joined| match is_joined {
            true => self.send_to_host(handle).and_then(|()| self.read_from_host(handle, watch)),
            false => Ok(()),
        });
        if outcome.is_err() {
            self.host_has_failed = true;
            self.sockets.get_mut::<tcp::Socket>(handle).abort();
        }
    }

    /// Advances an inbound handover. Returns whether `host` is now the socket that carries the
    /// data.
    fn take_client(&mut self, watch: impl Fn(&Socket) -> io::Result<()>) -> io::Result<bool> {
        match self.inbound {
            None | Some(Handover::Done { .. }) => return Ok(true),
            Some(Handover::AwaitsGuest) if !self.is_dialling() && !self.is_finished() => {
                (&self.host).write_all(&[0])?;
                self.inbound = Some(Handover::AwaitsClient);
            }
            Some(_) => {}
        }
        let client = match handover::read(&self.host, &mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            read => read?.1.ok_or(ErrorKind::ConnectionAborted)?,
        };
        watch(&client)?;
        self.inbound = Some(Handover::Done { _asker: std::mem::replace(&mut self.host, client) });
        self.host_readable = true;
        self.host_writable = true;
        Ok(true)
    }

    fn send_to_host(&mut self, handle: SocketHandle) -> io::Result<()> {
        if let Some(mut proxy) = self.former_host.as_ref() {
            match proxy.read(&mut [0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                closed => closed?,
            };
            self.former_host = None;
            self.host_writable = true;
        }
        let guest = self.sockets.get_mut::<tcp::Socket>(handle);
        while !self.guest_has_finished && (self.host_writable || guest.recv_queue() == 0) {
            let written = guest.recv(|bytes| {
                let result = if bytes.is_empty() { Ok(0) } else { (&self.host).write(bytes) };
                (*result.as_ref().unwrap_or(&0), result)
            });
            match written {
                Ok(Ok(0)) => break,
                Ok(Ok(_)) => {}
                Ok(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                    self.host_writable = false
                }
                Ok(Err(error)) => return Err(error),
                Err(RecvError::Finished) => {
                    self.guest_has_finished = true;
                    // If the host's peer has gone, the next read reports it.
                    let _ = self.host.shutdown(Shutdown::Write);
                }
                // The guest has reset the connection, so the host's peer must not see a clean end.
                Err(RecvError::InvalidState) => return self.host.set_linger(Some(Duration::ZERO)),
            }
        }
        Ok(())
    }

    fn read_from_host(
        &mut self,
        handle: SocketHandle,
        watch: impl Fn(&Socket) -> io::Result<()>,
    ) -> io::Result<()> {
        let guest = self.sockets.get_mut::<tcp::Socket>(handle);
        while self.host_readable && guest.can_send() {
            let read = guest.send(|space| {
                let result = handover::read(&self.host, space);
                (result.as_ref().map_or(0, |(count, _)| *count), result)
            });
            match read.map_err(io::Error::other)? {
                Ok((_, Some(server))) => {
                    watch(&server)?;
                    let proxy = std::mem::replace(&mut self.host, server);
                    // The guest may already have closed its stream.
                    let _ = proxy.shutdown(Shutdown::Write);
                    self.former_host = Some(proxy);
                    self.guest_has_finished = false;
                }
                Ok((0, None)) => guest.close(),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.host_readable = false,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
