//! A Unix socket that the guest makes in a share. Only a socket that is bound here can answer the
//! host's programs, so the server binds one, and passes it to whoever relays its clients.

use std::ffi::CStr;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::io::Result;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};

use super::Tree;
use super::names::NewFile;
use crate::host::{Held, hold};
use crate::protocol::Entry;

fn pass_on(socket: &OwnedFd, path: &Path, receiver: &Path) -> std::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let rights = [socket.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&rights));
    let message = [IoSlice::new(path.as_os_str().as_bytes())];
    let (sender, receiver) = (UnixDatagram::unbound()?, SocketAddrUnix::new(receiver)?);
    Ok(net::sendmsg_addr(sender, &receiver, &message, &mut control, SendFlags::DONTWAIT)?)
}

impl Tree<'_> {
    pub(super) fn create_socket(
        &mut self,
        (parent, name): (u64, &CStr),
        new: &NewFile,
    ) -> Result<Entry> {
        let config = &self.share.config;
        let scratch = config.changes_socket.with_file_name("");
        let make = |directory: &Held, mode: u32| {
            let socket = directory.bind(name, mode, &scratch)?;
            Ok((hold(directory, name)?.0, socket))
        };
        let (entry, socket) = self.create(parent, Some(name), new, make)?;
        if let Some((socket, receiver)) = socket.zip(config.socket_receiver.as_deref())
            && let Some(path) = self.nodes.path(parent, name)
        {
            // After a failure the host's clients are refused, as by a server that has ended.
            let _ = self.on_host(|| pass_on(&socket, &path, receiver));
        }
        Ok(entry)
    }
}
