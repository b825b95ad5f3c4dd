//! The host's half of the devices that the framework leaves to us. Each runs on threads of its own.

use std::fs;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use slipway_guest::file_relay;
use slipway_guest::framing::{self, Side};
use slipway_guest::protocol::{self, Hello, Request};
use slipway_net::enlarge_buffers;
use slipway_share::relay;
use slipway_vmm::Vsock;
use socket2::SockRef;

use crate::changes;
use crate::description::{Network, Share};

const SEND_BUFFER_BYTES: usize = 1 << 20;

/// Returns the socket that the guest's network card is attached to.
pub fn network(network: &Network) -> Result<UnixDatagram> {
    let (ours, theirs) = UnixDatagram::pair()?;
    let config = network.stack.clone();
    for end in [&ours, &theirs].map(SockRef::from) {
        end.set_send_buffer_size(SEND_BUFFER_BYTES)?;
        // The ratio that Apple recommends.
        end.set_recv_buffer_size(4 * SEND_BUFFER_BYTES)?;
    }
    thread::Builder::new().name("net".into()).spawn(move || {
        let Err(error) = slipway_net::cable::serve(&config, &ours);
        let _ = writeln!(std::io::stderr(), "the guest's network has stopped: {error}");
    })?;
    Ok(theirs)
}

/// A client is dropped if it cannot be served, and tries again or names the cause itself.
fn serve_each(
    socket: &Path,
    serve: impl Fn(UnixStream) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)
        .with_context(|| format!("cannot listen at {}", socket.display()))?;
    enlarge_buffers(&listener);
    let serve = Arc::new(serve);
    thread::Builder::new().spawn(move || {
        for client in listener.incoming() {
            let serve = Arc::clone(&serve);
            if client
                .and_then(|client| thread::Builder::new().spawn(move || serve(client)))
                .is_err()
            {
                // The process is short of descriptors or threads, which is temporary.
                thread::sleep(Duration::from_millis(50));
            }
        }
    })?;
    Ok(())
}

/// Joins each client of the agent's socket to a stream that `connect` opens to a port of the guest.
pub fn vsock<C: AsFd>(
    vsock: &Vsock,
    connect: impl Fn(u32) -> Result<C> + Send + Sync + 'static,
) -> Result<()> {
    let port = vsock.guest_port;
    serve_each(&vsock.socket, move |client| {
        // The stream closes when `connection` is dropped, even for a duplicate of its descriptor.
        let connection = connect(port)?;
        let carrier = UnixStream::from(connection.as_fd().try_clone_to_owned()?);
        carrier.set_nonblocking(false)?;
        enlarge_buffers(&carrier);
        protocol::write(&carrier, &Hello { version: protocol::VERSION, request: Request::Framed })?;
        framing::join(&client, &carrier, Side::Waits);
        Ok(())
    })
}

/// Keeps the relayed shares connected, by streams that `connect` opens to a port of the guest.
pub fn shares<C: AsFd>(
    servers: &relay::Servers,
    connect: impl Fn(u32) -> Result<C> + Send + Sync + 'static,
) -> Result<()> {
    let connect =
        move || connect(file_relay::VSOCK_PORT).inspect(|stream| enlarge_buffers(stream)).ok();
    Ok(servers.connect_with(connect)?)
}

/// Reports the changes to a share of Apple's file server.
pub fn changes(share: &Share) -> Result<()> {
    let root = share.root.clone();
    serve_each(&share.changes_socket, move |client| changes::report(&root, client))
}
