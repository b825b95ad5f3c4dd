//! The proxy that containers get in place of the engine's socket. It has the group of the host's
//! socket. It also reports the port ranges that the host forwards, so that a manager such as
//! Portainer keeps them when it recreates a container.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::{XattrFlags, setxattr};
use slipway_guest::boot::{BootConfig, CONTAINERS_ENGINE_SOCKET as SOCKET};
use slipway_guest::engine_proxy::port_ranges::{self, RangesByContainer};
use slipway_guest::engine_proxy::{AnswerHead, Correction, Peer, RequestHead, exchange};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};

const MAX_LIST_BYTES: u64 = 64 << 20;

/// A POSIX ACL that lets the owner, the file's group and `further_group` read and write.
fn access_list(further_group: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    const NO_ID: u32 = u32::MAX;
    // The tags of `linux/posix_acl.h`: the owner, the file's group, a named group, the mask, and
    // others.
    let entries: [(u16, u16, u32); 5] = [
        (0x01, 6, NO_ID),
        (0x04, 6, NO_ID),
        (0x08, 6, further_group),
        (0x10, 6, NO_ID),
        (0x20, 0, NO_ID),
    ];
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        bytes.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    bytes
}

/// Returns the proxy's socket to mount instead, if `source` is the engine's socket.
pub fn in_place_of(source: &Path, boot: &BootConfig) -> Result<Option<&'static str>> {
    let engine_socket = Path::new(&boot.engine.socket);
    let is_the_engines = || source.canonicalize().is_ok_and(|real| real == engine_socket);
    if source.extension() != engine_socket.extension()
        || !is_the_engines()
        || !Path::new(SOCKET).exists()
    {
        return Ok(None);
    }
    let allow = || -> io::Result<()> {
        chown(SOCKET, None, Some(boot.socket_group))?;
        // A container may also have been given the group of the engine's own socket.
        let list = access_list(engine_socket.metadata()?.gid());
        Ok(setxattr(SOCKET, "system.posix_acl_access", &list, XattrFlags::empty())?)
    };
    allow().with_context(|| format!("cannot set the group of {SOCKET}"))?;
    Ok(Some(SOCKET))
}

async fn ranges_of_containers(engine_socket: &str) -> io::Result<RangesByContainer> {
    let mut engine = Peer::new(UnixStream::connect(engine_socket).await?);
    engine.writer.write_all(b"GET /containers/json HTTP/1.0\r\n\r\n").await?;
    let head = AnswerHead::read(&mut engine.reader, &RequestHead::default()).await?;
    let list = head.body.read(&mut engine.reader, MAX_LIST_BYTES).await?.unwrap_or_default();
    Ok(port_ranges::by_container(&serde_json::from_slice(&list)?))
}

async fn correction(request: &RequestHead, engine_socket: &str) -> Option<Correction> {
    match (request.method.as_str(), &request.path()[..]) {
        ("GET", ["containers", "json"]) => {
            let ranges = ranges_of_containers(engine_socket).await.ok()?;
            Some(Box::new(move |list| port_ranges::restore_in_list(list, &ranges)))
        }
        ("GET", ["containers", _, "json"]) => Some(Box::new(port_ranges::restore_in_details)),
        _ => None,
    }
}

async fn converse(client: UnixStream, engine_socket: Arc<str>) -> io::Result<()> {
    let mut client = Peer::new(client);
    let mut engine = Peer::new(UnixStream::connect(&*engine_socket).await?);
    loop {
        let request = tokio::select! {
            request = RequestHead::read(&mut client.reader) => request?,
            () = engine.until_readable() => return Ok(()),
        };
        let after = |_| correction(&request, &engine_socket);
        if request.bytes.is_empty()
            || !exchange(&mut client, &mut engine, &request, None, after).await?
        {
            return Ok(());
        }
    }
}

/// Standard input is the listening socket, from systemd.
pub fn serve(boot: BootConfig) -> Result<Infallible> {
    let listener =
        std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let engine_socket: Arc<str> = boot.engine.socket.into();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = UnixListener::from_std(listener)?;
        loop {
            tokio::spawn(converse(listener.accept().await?.0, Arc::clone(&engine_socket)));
        }
    })
}
