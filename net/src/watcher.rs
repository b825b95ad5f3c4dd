//! Registers host sockets with the stack's poller.

use std::io;
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::descriptors::DescriptorReserve;

/// Hands out the tokens under which host sockets are watched.
pub(crate) struct Watcher {
    registry: Registry,
    last_token: usize,
    pub reserve: Option<DescriptorReserve>,
}

impl Watcher {
    /// The tokens up to `last_used` are never handed out.
    pub fn new(registry: Registry, last_used: Token) -> Self {
        Self { registry, last_token: last_used.0, reserve: None }
    }

    /// The socket is watched, edge-triggered, until it is closed.
    pub fn watch(&mut self, socket: &impl AsRawFd, interest: Interest) -> io::Result<Token> {
        self.last_token += 1;
        let token = Token(self.last_token);
        self.watch_as(token, socket, interest)?;
        Ok(token)
    }

    pub fn watch_as(
        &self,
        token: Token,
        socket: &impl AsRawFd,
        interest: Interest,
    ) -> io::Result<()> {
        if let Some(reserve) = self.reserve {
            reserve.admit(socket.as_raw_fd())?;
        }
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), token, interest)
    }
}
