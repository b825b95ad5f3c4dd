//! Relays the host's clients of each Unix socket that the guest makes in a share.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, listen, recvmsg};
use slipway_guest::boot::SHARES;
use slipway_guest::protocol::Target;
use tokio::io::Interest;
use tokio::net::{UnixDatagram, UnixListener};
use tokio::task::JoinHandle;

use crate::agent::Agent;
use crate::supervisor::sleep::Sleep;
use crate::supervisor::{descriptors, forward};

/// The limit of sockets per share. A new socket evicts the oldest that the guest has closed, or
/// else the oldest.
const MAX_SOCKETS: usize = 64;
const MAX_PATH_BYTES: usize = 4096;
const BACKLOG: i32 = 1024;

/// Each socket's path in the guest, and the task that relays its clients. The oldest is first.
type Served = VecDeque<(String, JoinHandle<()>)>;

/// A bound socket from the file server, and its path below the share's root.
fn receive(receiver: &UnixDatagram) -> io::Result<(OwnedFd, String)> {
    let mut path = [0; MAX_PATH_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(receiver, &mut [IoSliceMut::new(&mut path)], &mut control, RecvFlags::empty())?
            .bytes;
    let socket = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    Ok((socket.ok_or(io::ErrorKind::InvalidData)?, String::from_utf8_lossy(&path[..length]).into()))
}

fn listen_at(socket: OwnedFd) -> io::Result<UnixListener> {
    listen(&socket, BACKLOG)?;
    UnixListener::from_std(descriptors::admit(socket)?.into())
}

async fn first_closed(served: &Served, agent: &Agent) -> Option<usize> {
    for (index, (path, _)) in served.iter().enumerate() {
        if !agent.has_bound(path.into()).await.ok()? {
            return Some(index);
        }
    }
    None
}

/// Binds the socket that the file server of the share `tag` sends to.
pub fn start(receiver: &Path, tag: String, agent: Agent, sleep: Sleep) -> Result<()> {
    let _ = std::fs::remove_file(receiver);
    let receiver = UnixDatagram::bind(receiver)
        .with_context(|| format!("cannot listen at {}", receiver.display()))?;
    tokio::spawn(async move {
        let mut served = Served::new();
        loop {
            let next = || receiver.async_io(Interest::READABLE, || receive(&receiver));
            let (socket, path) = forward::persistently(next).await;
            let path = format!("{SHARES}/{tag}/{path}");
            let mut outdated = served.iter().position(|(known, _)| *known == path);
            if outdated.is_none() && served.len() == MAX_SOCKETS {
                outdated = Some(first_closed(&served, &agent).await.unwrap_or(0));
            }
            if let Some((_, task)) = outdated.and_then(|index| served.remove(index)) {
                task.abort();
            }
            if let Ok(listener) = listen_at(socket) {
                let target = Target::Unix(path.clone());
                let task = tokio::spawn(forward::serve_unix(
                    listener,
                    agent.clone(),
                    target,
                    sleep.clone(),
                ));
                served.push_back((path, task));
            }
        }
    });
    Ok(())
}
