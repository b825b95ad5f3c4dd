//! A Unix socket that the guest makes in a share. Only a socket that is bound here can answer the
//! host's programs, so the server binds one, and passes it to whoever relays its clients.

use std::ffi::{CStr, OsStr};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fuse_backend_rs::api::filesystem::{Context, Entry};
use rustix::fs::{self, FileType, Mode};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use crate::host::{hold, path_of};
use crate::tree::Tree;

fn unix_socket(kind: SocketType) -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

/// Binds a socket. If the name is too long for a socket address, only creates the file and returns
/// `None`. Programs in the guest can still use that file.
fn bind_in(directory: &OwnedFd, name: &CStr, mode: Mode) -> Result<Option<OwnedFd>> {
    let path = Path::new(&path_of(directory)).join(OsStr::from_bytes(name.to_bytes()));
    let Ok(address) = SocketAddrUnix::new(path) else {
        return fs::mknodat(directory, name, FileType::Socket, mode, 0).map(|()| None);
    };
    let socket = unix_socket(SocketType::STREAM)?;
    // The file gets the socket's mode.
    fs::chmod(path_of(&socket), mode)?;
    net::bind(&socket, &address)
        .map_err(|error| if error == Errno::ADDRINUSE { Errno::EXIST } else { error })?;
    Ok(Some(socket))
}

fn pass_on(socket: &OwnedFd, path: &Path, receiver: &Path) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let rights = [socket.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&rights));
    let message = [IoSlice::new(path.as_os_str().as_bytes())];
    let receiver = SocketAddrUnix::new(receiver)?;
    net::sendmsg_addr(
        unix_socket(SocketType::DGRAM)?,
        &receiver,
        &message,
        &mut control,
        SendFlags::empty(),
    )
}

impl Tree {
    pub fn create_socket(
        &mut self,
        caller: &Context,
        (parent, name): (u64, &CStr),
        mode: u32,
    ) -> Result<Entry> {
        let make = |directory: &OwnedFd, mode| {
            let socket = bind_in(directory, name, mode)?;
            Ok((hold(directory, name)?, socket))
        };
        let (entry, socket) = self.create(caller, (parent, name), mode, make)?;
        if let Some((socket, receiver)) = socket.zip(self.socket_receiver.as_deref())
            && let Some(path) = self.nodes.path(parent, name)
        {
            // After a failure the host's clients are refused, as by a server that has ended.
            let _ = pass_on(&socket, &path, receiver);
        }
        Ok(entry)
    }
}
