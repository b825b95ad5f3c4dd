//! Joins a stream from the host to a socket in the guest.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use slipway_guest::boot::SSH_AGENT_SOCKET;
use slipway_guest::framing::{self, Side};
use slipway_guest::protocol::{self, Reply, Target};
use socket2::{Domain, Socket, Type};

pub const STACK_BYTES: usize = 256 << 10;

pub fn connect(host: &Socket, target: &Target) -> Result<()> {
    let local: Socket = match target {
        Target::Unix(path) => {
            UnixStream::connect(path).with_context(|| format!("cannot connect to {path}"))?.into()
        }
        Target::Tcp(address) => {
            let stream = TcpStream::connect(address);
            let stream = stream.with_context(|| format!("cannot connect to {address}"))?;
            stream.set_nodelay(true)?;
            stream.into()
        }
        Target::Udp(address) => return relay_datagrams(host, *address),
        Target::FromProcess(pid, target) => {
            // Only this thread moves, and it ends with the connection.
            setns(File::open(format!("/proc/{pid}/ns/net"))?, CloneFlags::CLONE_NEWNET)?;
            return connect(host, target);
        }
    };
    join(host, &local)
}

/// Any user of any container that is given this socket may use it.
pub fn listen_for_ssh_agent_clients() -> Result<UnixListener> {
    let path = Path::new(SSH_AGENT_SOCKET);
    fs::create_dir_all(path.with_file_name(""))?;
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub fn join(host: &Socket, local: &Socket) -> Result<()> {
    protocol::write(host, &Reply::Connected)?;
    // From here on the stream is the peers' own: an error must not be written into it.
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        if builder.spawn_scoped(scope, || pump(host, local)).is_ok() {
            pump(local, host);
        }
    });
    Ok(())
}

/// Has `serve` answer the stream that comes in frames.
pub fn unframe(host: &Socket, serve: impl FnOnce(&Socket) + Send) -> Result<()> {
    let ((plain, inner), carrier) = (UnixStream::pair()?, host.try_clone()?.into());
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        if builder.spawn_scoped(scope, move || serve(&inner.into())).is_ok() {
            framing::join(&plain, &carrier, Side::Closes);
        }
    });
    Ok(())
}

/// Copies one direction. Its end is passed on as a half close, and the other direction goes on.
fn pump(mut from: &Socket, mut to: &Socket) {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(count) if to.write_all(&buffer[..count]).is_ok() => {}
            Ok(_) => {
                // Tells the sender that nobody listens. What `to` has still to say gets through.
                let _ = from.shutdown(Shutdown::Read);
                break;
            }
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

fn relay_datagrams(mut host: &Socket, address: SocketAddr) -> Result<()> {
    let local = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    local.connect(&address.into())?;
    protocol::write(host, &Reply::Connected)?;
    let (mut replies, host_has_gone) = (host, AtomicBool::new(false));
    thread::scope(|scope| {
        let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || {
            let mut buffer = vec![0; 2 + usize::from(u16::MAX)];
            // A read fails when an earlier datagram found no listener; a later one may.
            while !host_has_gone.load(Ordering::SeqCst) {
                if let Ok(length) = (&local).read(&mut buffer[2..]) {
                    buffer[..2].copy_from_slice(&(length as u16).to_le_bytes());
                    let _ = replies.write_all(&buffer[..2 + length]);
                }
            }
        });
        let (mut length, mut buffer) = ([0; 2], vec![0; usize::from(u16::MAX)]);
        while host.read_exact(&mut length).is_ok()
            && let datagram = &mut buffer[..usize::from(u16::from_le_bytes(length))]
            && host.read_exact(datagram).is_ok()
        {
            let _ = local.send(datagram);
        }
        host_has_gone.store(true, Ordering::SeqCst);
        let _ = local.shutdown(Shutdown::Both);
    });
    Ok(())
}
