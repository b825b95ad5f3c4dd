//! Removes the egress proxy from a connection that it no longer needs to inspect.
//!
//! The proxy sends the server's socket with one final byte. The stack then shuts down its stream to
//! the proxy. The proxy forwards the bytes that it still holds, and closes. From then on the stack
//! writes directly to the server.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::Socket;

/// Passes `server` to the stack. The caller is the egress proxy, or the process that accepted a
/// [client](crate::inbound). `server` must be non-blocking.
pub fn hand_over(stack: impl AsFd, server: impl AsFd) -> io::Result<()> {
    hand_over_after(&[], stack, server)
}

pub(crate) fn hand_over_after(bytes: &[u8], stack: impl AsFd, socket: impl AsFd) -> io::Result<()> {
    let rights = [socket.as_fd().as_raw_fd()];
    let parts = [IoSlice::new(bytes), IoSlice::new(&[0])];
    let socket = [ControlMessage::ScmRights(&rights)];
    Ok(sendmsg::<()>(stack.as_fd().as_raw_fd(), &parts, &socket, MsgFlags::empty(), None)
        .map(drop)?)
}

/// Returns how many bytes are for the guest, and the server's socket if that has come.
pub(crate) fn read(proxy: &Socket, buffer: &mut [u8]) -> io::Result<(usize, Option<Socket>)> {
    let (mut parts, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(RawFd));
    let message =
        recvmsg::<()>(proxy.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
    let descriptor = message.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::ScmRights(rights) => rights.first().copied(),
        _ => None,
    });
    // SAFETY: the kernel has just opened this descriptor, and nothing else knows it.
    let server = descriptor.map(|descriptor| unsafe { Socket::from_raw_fd(descriptor) });
    Ok((message.bytes.saturating_sub(server.is_some().into()), server))
}
