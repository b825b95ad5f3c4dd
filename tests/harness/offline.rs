//! A network namespace with no route out, so that no packet of a test's cluster reaches a real network.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::{fs, thread};

use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getgid, getuid};

/// Enters a user namespace, keeping the same UID and GID. The process must have one thread.
pub fn enter_a_user_namespace(further: CloneFlags) -> io::Result<()> {
    let (user, group) = (getuid(), getgid());
    unshare(CloneFlags::CLONE_NEWUSER | further)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Adds `address` to the loopback under the alias `name`. This uses ioctls, because a child `ip`
/// would lose our capabilities.
pub fn add_address(name: &str, address: Ipv4Addr) -> io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    let inet = [&(libc::AF_INET as u16).to_ne_bytes()[..], &[0; 2], &address.octets()].concat();
    for (request, value) in [
        (libc::SIOCSIFADDR, inet),
        (libc::SIOCSIFFLAGS, (libc::IFF_UP as u16).to_ne_bytes().into()),
    ] {
        let mut interface = [0; size_of::<libc::ifreq>()];
        interface[..name.len()].copy_from_slice(name.as_bytes());
        interface[libc::IFNAMSIZ..][..value.len()].copy_from_slice(&value);
        // SAFETY: both requests take an `ifreq`, and any bytes are one.
        if unsafe { libc::ioctl(socket.as_raw_fd(), request as _, interface.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Serves one `CONNECT`, or the plain HTTP of a client that asks only one server, as apt does.
fn tunnel(mut client: TcpStream) -> io::Result<()> {
    let mut from_client = BufReader::new(client.try_clone()?);
    let mut request = String::new();
    from_client.read_line(&mut request)?;
    let target = request.split(' ').nth(1).unwrap_or_default();
    let mut server;
    if let Some(url) = target.strip_prefix("http://") {
        server = TcpStream::connect((url.split('/').next().unwrap_or_default(), 80))?;
        server.write_all(request.as_bytes())?;
    } else {
        crate::corporate_proxy::head(&mut from_client);
        server = TcpStream::connect(target)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    let mut to_server = server.try_clone()?;
    thread::spawn(move || {
        let _ = io::copy(&mut from_client, &mut to_server);
        to_server.shutdown(Shutdown::Write)
    });
    io::copy(&mut server, &mut client)?;
    client.shutdown(Shutdown::Write)
}

/// Moves this thread, and all that it starts, into the namespace. The harness downloads its packages
/// through a proxy thread that stays outside. A [`Sandbox`](crate::Sandbox) does not pass on the
/// proxy's variables, so Slipway's machines know nothing of it.
///
/// # Safety
///
/// The process must have one thread, since this sets environment variables.
pub unsafe fn leave_the_network() -> io::Result<()> {
    if !getuid().is_root() {
        enter_a_user_namespace(CloneFlags::empty())?;
    }
    let (hand_over, handed) = mpsc::channel::<TcpListener>();
    thread::spawn(move || {
        let Ok(listener) = handed.recv() else { return };
        for client in listener.incoming().flatten() {
            thread::spawn(move || tunnel(client));
        }
    });
    unshare(CloneFlags::CLONE_NEWNET)?;
    add_address("lo", Ipv4Addr::LOCALHOST)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let proxy = format!("http://{}", listener.local_addr()?);
    for (name, value) in [
        ("ALL_PROXY", &*proxy),
        ("HTTPS_PROXY", &proxy),
        ("http_proxy", &proxy),
        ("NO_PROXY", "localhost,127.0.0.1"),
    ] {
        // SAFETY: the only other thread is the one above, which waits for the listener.
        unsafe { std::env::set_var(name, value) };
    }
    hand_over.send(listener).map_err(io::Error::other)
}
