//! Runs in the guest, from a share, and does what a shell cannot.

mod disk;
mod peers;

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::time::UNIX_EPOCH;

use anyhow::{Result, bail};
use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, fcntl};
use nix::libc;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};
use nix::sys::mman::{self, MapFlags, MsFlags, ProtFlags};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};
use slipway_probe as traffic;

fn open(name: &str) -> Result<File> {
    Ok(File::options().read(true).write(true).create(true).truncate(false).open(name)?)
}

fn names_and_links() -> Result<()> {
    for name in
        [&b"\xff\n \\"[..], b"-", b"...", "ü".as_bytes(), &[b'x'; 255]].map(OsStr::from_bytes)
    {
        fs::write(name, "odd")?;
        assert!(fs::read_dir(".")?.flatten().any(|entry| entry.file_name() == name));
    }
    fs::write("first", "one")?;
    fs::hard_link("first", "hard")?;
    symlink("hard", "soft")?;
    assert_eq!(fs::metadata("soft")?.ino(), fs::metadata("first")?.ino());
    assert_eq!(fs::metadata("first")?.nlink(), 2);

    let mut replaced = open("first")?;
    fs::write("second", "two")?;
    fs::rename("second", "first")?;
    fs::remove_file("hard")?;
    replaced.write_all_at(b"!", 3)?;
    let mut text = String::new();
    replaced.read_to_string(&mut text)?;
    assert_eq!((text.as_str(), replaced.metadata()?.nlink()), ("one!", 0));
    assert_eq!(fs::read("first")?, b"two");

    let _server = UnixListener::bind("socket")?;
    Ok(UnixStream::connect("socket").map(drop)?)
}

fn locks() -> Result<()> {
    let one = open("locked")?;
    let other = open("locked")?;
    one.lock()?;
    assert!(other.try_lock().is_err());
    let range = |l_start| libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: 0,
        l_start,
        l_len: 2,
        l_pid: 0,
    };
    fcntl(&one, FcntlArg::F_OFD_SETLK(&range(0)))?;
    assert!(fcntl(&other, FcntlArg::F_OFD_SETLK(&range(1))).is_err());
    fcntl(&other, FcntlArg::F_OFD_SETLK(&range(2)))?;
    drop(one);
    Ok(other.try_lock()?)
}

fn mapping_and_attribute() -> Result<()> {
    const LENGTH: NonZeroUsize = NonZeroUsize::new(6).unwrap();
    let file = open("mapped")?;
    let mut value = [0_u8; 8];
    file.set_len(6)?;
    // SAFETY: the mapping is as long as what is copied to it, and each call stays within its buffer.
    unsafe {
        let mapped =
            mman::mmap(None, LENGTH, ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, &file, 0)?;
        mapped.cast::<[u8; 6]>().write(*b"mapped");
        mman::msync(mapped, 6, MsFlags::MS_SYNC)?;
        let descriptor = file.as_raw_fd();
        let name = c"user.note".as_ptr();
        assert_eq!(libc::fsetxattr(descriptor, name, c"kept".as_ptr().cast(), 4, 0), 0);
        assert_eq!(libc::fgetxattr(descriptor, name, value.as_mut_ptr().cast(), 8), 4);
    }
    assert!(value.starts_with(b"kept"));
    Ok(())
}

/// Writes a file without a name, links it as `name`, and prints its time of birth in seconds.
fn link_unnamed(name: &str) -> Result<()> {
    let mut file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(".")?;
    file.write_all(b"unnamed")?;
    assert_eq!(file.metadata()?.nlink(), 0);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    nix::unistd::linkat(AT_FDCWD, path.as_str(), AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?;
    println!("{}", file.metadata()?.created()?.duration_since(UNIX_EPOCH)?.as_secs());
    Ok(())
}

/// Gives a file an ACL that lets its owner and `user` do anything, and nobody else.
fn let_user_in(attribute: &str, path: &str, user: u32) -> Result<()> {
    let entries = [(0x01, 7), (0x02, 7), (0x04, 0), (0x10, 7), (0x20, 0)];
    let words =
        entries.into_iter().flat_map(|(tag, allowed): (u32, u32)| [tag | allowed << 16, user]);
    let value: Vec<u8> = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    let [path, name] = [path.into(), format!("system.posix_acl_{attribute}")].map(CString::new);
    // SAFETY: the call only reads the two strings and the value.
    let result = unsafe {
        libc::setxattr(path?.as_ptr(), name?.as_ptr(), value.as_ptr().cast(), value.len(), 0)
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// Prints a line when it is ready, and one for each event in the working directory.
fn watch() -> Result<()> {
    let inotify = Inotify::init(InitFlags::empty())?;
    let unwanted = Flags::IN_ACCESS | Flags::IN_OPEN;
    inotify.add_watch(".", Flags::IN_ALL_EVENTS - unwanted - Flags::IN_CLOSE_NOWRITE)?;
    println!("watching");
    loop {
        for event in inotify.read_events()? {
            let mask = event.mask - Flags::IN_ISDIR;
            let kind = mask.iter_names().next().map_or("", |(name, _)| name);
            println!("{kind} {}", event.name.unwrap_or_default().display());
        }
    }
}

/// Tells each client, by TCP and by UDP, what its address is.
fn name_clients(address: &str) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    let socket = UdpSocket::bind(address)?;
    std::thread::spawn(move || {
        while let Ok((_, peer)) = socket.recv_from(&mut [0]) {
            let _ = socket.send_to(peer.ip().to_canonical().to_string().as_bytes(), peer);
        }
    });
    loop {
        let (mut client, peer) = listener.accept()?;
        let _ = client.write_all(peer.ip().to_canonical().to_string().as_bytes());
    }
}

/// Gives each client of a vsock port a shell.
fn vsock_shell(port: u32) -> Result<()> {
    let listener =
        socket::socket(AddressFamily::Vsock, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(listener.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_ANY, port))?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    loop {
        let client = socket::accept4(&listener, SockFlag::SOCK_CLOEXEC)?;
        Command::new("sh")
            .stdin(client.try_clone()?)
            .stdout(client.try_clone()?)
            .stderr(client)
            .status()?;
    }
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["files"] => {
            names_and_links().and_then(|()| locks()).and_then(|()| mapping_and_attribute())
        }
        ["link-unnamed", name] => link_unnamed(name),
        ["let-in", attribute, path, user] => let_user_in(attribute, path, user.parse()?),
        ["disk", device] => disk::measure(device),
        ["watch"] => watch(),
        ["vsock-shell", port] => vsock_shell(port.parse()?),
        ["serve", address] => traffic::serve(&TcpListener::bind(address)?),
        ["name-clients", address] => name_clients(address),
        [verb @ ("ask" | "ask-once"), address] => {
            peers::ask(address, verb == "ask");
            Ok(())
        }
        ["get", socket, target] => {
            peers::get(socket, target);
            Ok(())
        }
        ["greet", address, text] => Ok(peers::greet(address, text)?),
        ["count-datagrams", address] => Ok(peers::count_datagrams(address)?),
        ["burst", address, count, size] => {
            Ok(peers::burst(address, count.parse()?, size.parse()?)?)
        }
        ["traffic", kind, address] => {
            println!("{}", traffic::run(kind, address.parse()?)?);
            Ok(())
        }
        _ => bail!(
            "usage: slipway-probe files | link-unnamed NAME | let-in access|default PATH USER | \
             disk DEVICE | watch | serve ADDRESS | name-clients ADDRESS | \
             traffic KIND ADDRESS | vsock-shell PORT | ask[-once] ADDRESS | get SOCKET TARGET | \
             greet ADDRESS TEXT | count-datagrams ADDRESS | burst ADDRESS COUNT SIZE"
        ),
    }
}
