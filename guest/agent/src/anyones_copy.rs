//! Shows a copied working directory with `any-owner`.
//!
//! overlayfs checks permissions against one cached owner, whoever asks. So Slipway's file server
//! runs in the guest too, and serves the overlay.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use slipway_guest::boot::ANYONES_OVERLAY;
use slipway_guest::protocol;
use slipway_share::relay::Server;
use slipway_share::{Access, Config};

use crate::file_relay::{self, Mount};

pub const ARGUMENT: &str = "anyones-copy";
/// The name of the result among the shares.
pub const TAG: &str = "anyones";
/// [`ANYONES_OVERLAY`] from the server's working directory. Only root can search the whole path.
const OVERLAY: &str = "overlay";
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// Returns when [`ANYONES_OVERLAY`] is served at [`TAG`].
pub fn start() -> Result<()> {
    file_relay::start_process(ARGUMENT, &[])
}

/// Becomes the owner of the overlay's files, since the server takes its own for the user's.
fn become_the_owner() -> Result<(u32, u32)> {
    let root = fs::metadata(OVERLAY)?;
    chown(".", Some(root.uid()), Some(root.gid()))?;
    setrlimit(Resource::RLIMIT_NOFILE, MAX_DESCRIPTORS, MAX_DESCRIPTORS)?;
    setgroups(&[])?;
    setgid(Gid::from_raw(root.gid()))?;
    setuid(Uid::from_raw(root.uid()))?;
    Ok((root.uid(), root.gid()))
}

/// Returns the thread that serves the overlay.
fn mount_and_serve() -> Result<JoinHandle<io::Result<()>>> {
    file_relay::be_spared_when_memory_is_short()?;
    let mount = Mount::attach(TAG)?;
    std::env::set_current_dir(Path::new(ANYONES_OVERLAY).with_file_name(""))?;
    let server = Server::open(&Config {
        owner: become_the_owner()?,
        any_owner: vec![(PathBuf::new(), true)],
        // The host can change the overlay's lower layer.
        has_silent_changes: true,
        ..Config::new(TAG, OVERLAY.into(), Access::Writable, "changes.sock".into())
    })?;
    let (kernels_end, servers_end) = UnixStream::pair()?;
    let serving = thread::Builder::new().spawn(move || server.serve(servers_end))?;
    let _tag: String = protocol::read(&kernels_end)?;
    mount.connect(kernels_end.into())?;
    Ok(serving)
}

pub fn run() -> Result<Infallible> {
    let serving = file_relay::report(mount_and_serve())?;
    let outcome = serving.join();
    bail!("the server of the copied directory has stopped: {outcome:?}")
}
