//! Joins a stream from the host to a socket in the guest.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use rustix::fs::{Mode, OFlags};
use slipway_guest::framing::{self, Side};
use slipway_guest::protocol::{self, Reply, Target};
use socket2::{Domain, Socket, Type};

pub const STACK_BYTES: usize = 256 << 10;
/// How long a write to a Unix socket waits before it asks whether the host still listens.
const STALLED_WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// This address has a local route and belongs to no interface, so no other connection comes from
/// it.
pub const REMOTE_CLIENTS_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd53, 0x4c50, 0, 0, 0, 0, 0, 2);

/// Connections for remote clients come from `guest_address`.
pub fn connect(host: &Socket, target: &Target, guest_address: IpAddr) -> Result<()> {
    let (target, is_remote) = match target {
        Target::ForRemoteClient(inner) => (&**inner, true),
        other => (other, false),
    };
    let dial = |address: SocketAddr, kind: Type| {
        let attempt = || -> io::Result<Socket> {
            let socket = Socket::new(Domain::for_address(address), kind, None)?;
            if is_remote && address.is_ipv6() {
                socket.set_freebind_v6(true)?;
                socket.bind(&SocketAddr::from((REMOTE_CLIENTS_IPV6, 0)).into())?;
            } else if is_remote {
                socket.bind(&SocketAddr::new(guest_address, 0).into())?;
            }
            // A server that is bound to all addresses replies to a datagram from the address
            // nearest to the sender, and a connected socket would drop that reply.
            if !(is_remote && kind == Type::DGRAM) {
                socket.connect(&address.into())?;
            }
            Ok(socket)
        };
        attempt().with_context(|| format!("cannot connect to {address}"))
    };
    let local: Socket = match target {
        Target::Unix(path) => {
            let stream =
                connect_to_path(path).with_context(|| format!("cannot connect to {path}"))?;
            stream.set_write_timeout(Some(STALLED_WRITE_TIMEOUT))?;
            stream.into()
        }
        Target::Tcp(address) => {
            let stream = dial(*address, Type::STREAM)?;
            stream.set_tcp_nodelay(true)?;
            stream
        }
        Target::Udp(address) => {
            return relay_datagrams(host, dial(*address, Type::DGRAM)?, *address);
        }
        Target::FromProcess(pid, target) => {
            enter_network_of(*pid)?;
            return connect(host, target, guest_address);
        }
        Target::ForRemoteClient(_) => return connect(host, target, guest_address),
    };
    join(host, &local)
}

/// Only the calling thread changes namespace, and each thread ends with its request.
pub fn enter_network_of(pid: u32) -> Result<()> {
    let network = File::open(format!("/proc/{pid}/ns/net")).context("the container has stopped")?;
    Ok(setns(network, CloneFlags::CLONE_NEWNET)?)
}

fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Accepts a path of any length, unlike `UnixStream::connect`.
fn connect_to_path(path: &str) -> io::Result<UnixStream> {
    let socket = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    UnixStream::connect(path_of(&socket))
}

/// Probes with a datagram socket. The attempt fails with `EPROTOTYPE`, so a stream server does not
/// notice it.
pub fn is_bound(path: &Path) -> bool {
    let attempt = || -> io::Result<()> {
        let socket = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        UnixDatagram::unbound()?.connect(path_of(&socket))
    };
    attempt().err().is_none_or(|error| error.raw_os_error() == Some(libc::EPROTOTYPE))
}

/// Any user may connect, including the users of a container that mounts the socket.
pub fn listen_for_everyone(path: impl AsRef<Path>) -> Result<UnixListener> {
    let path = path.as_ref();
    let directory = path.with_file_name("");
    fs::create_dir_all(&directory)?;
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
    // A socket's address holds only 108 bytes.
    let directory = File::open(directory)?;
    let short = path_of(&directory).join(path.file_name().unwrap_or_default());
    let listener = UnixListener::bind(short)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Joins the host to the next client, unless the host disconnects first, as it does after a
/// restore.
pub fn await_client(host: &Socket, listener: &UnixListener) -> Result<()> {
    let mut either = [host.as_fd(), listener.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    poll(&mut either, PollTimeout::NONE)?;
    ensure!(either[0].any() == Some(false), "the host has stopped waiting");
    join(host, &listener.accept()?.0.into())
}

pub fn join(host: &Socket, local: &Socket) -> Result<()> {
    protocol::write(host, &Reply::Connected)?;
    // From here on the stream carries the peers' data, so no error may be written to it.
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        if builder.spawn_scoped(scope, || pump(host, local)).is_ok() {
            pump(local, host);
        }
    });
    Ok(())
}

/// Decodes the framed stream from `host`, and passes the inner stream to `serve`.
pub fn unframe(host: &Socket, serve: impl FnOnce(&Socket) + Send) -> Result<()> {
    let (plain, inner) = UnixStream::pair()?;
    let carrier = host.try_clone()?.into();
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        if builder.spawn_scoped(scope, move || serve(&inner.into())).is_ok() {
            framing::join(&plain, &carrier, Side::Closes);
        }
    });
    Ok(())
}

/// Copies one direction. End of file is passed on as a half-close, and the other direction
/// continues.
fn pump(mut from: &Socket, to: &Socket) {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(count) if deliver(&buffer[..count], from, to).is_ok() => {}
            Ok(_) => {
                // Tells the sender that nobody is reading. Data from `to` still gets through.
                let _ = from.shutdown(Shutdown::Read);
                break;
            }
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

/// Gives up on a stalled reader once no response could reach the sender. Docker neither reads nor
/// closes the input of an `exec` that has exited.
fn deliver(mut bytes: &[u8], from: &Socket, mut to: &Socket) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && from.send(&[]).is_ok() => {}
            Err(error) => {
                if error.kind() == io::ErrorKind::WouldBlock {
                    // Ends the other direction too.
                    let _ = to.shutdown(Shutdown::Both);
                }
                return Err(error);
            }
        }
    }
    Ok(())
}

fn relay_datagrams(mut host: &Socket, local: Socket, server: SocketAddr) -> Result<()> {
    protocol::write(host, &Reply::Connected)?;
    let mut replies = host;
    let host_has_gone = AtomicBool::new(false);
    thread::scope(|scope| {
        let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || {
            let mut buffer = vec![0; 2 + usize::from(u16::MAX)];
            // A read fails when an earlier datagram found no listener; a later one may.
            while !host_has_gone.load(Ordering::SeqCst) {
                // The standard library's `recv_from` panics on the empty address after a shutdown.
                if let Ok(sender) = local.peek_sender()
                    && let Ok(length) = (&local).read(&mut buffer[2..])
                    && sender.as_socket().is_some_and(|sender| sender.port() == server.port())
                {
                    buffer[..2].copy_from_slice(&(length as u16).to_le_bytes());
                    let _ = replies.write_all(&buffer[..2 + length]);
                }
            }
        });
        let mut length = [0; 2];
        let mut buffer = vec![0; usize::from(u16::MAX)];
        while host.read_exact(&mut length).is_ok()
            && let datagram = &mut buffer[..usize::from(u16::from_le_bytes(length))]
            && host.read_exact(datagram).is_ok()
        {
            let _ = local.send_to(datagram, &server.into());
        }
        host_has_gone.store(true, Ordering::SeqCst);
        // Linux wakes the reader, also of a socket that is not connected.
        let _ = local.shutdown(Shutdown::Both);
    });
    Ok(())
}
