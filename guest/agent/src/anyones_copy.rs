//! Shows a copied working directory with `any-owner`.
//!
//! overlayfs checks permissions against one cached owner, whoever asks. So Slipway's file server
//! runs in the guest too, and serves the overlay.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setegid, seteuid};
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};
use slipway_guest::boot::{ANYONES_OVERLAY, DATA_DISK};
use slipway_guest::protocol;
use slipway_share::relay::Server;
use slipway_share::{Access, Config};

use crate::file_relay::{self, Mount};

pub const ARGUMENT: &str = "anyones-copy";
/// The name of the result among the shares.
pub const TAG: &str = "anyones";
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// Returns when [`ANYONES_OVERLAY`] is served at [`TAG`].
pub fn start() -> Result<()> {
    file_relay::start_process(ARGUMENT, &[])
}

/// The server takes the files of its effective user for the user's. It keeps root's capabilities,
/// for files with other owners. Call this before any thread is started.
fn act_as_the_owner() -> Result<(u32, u32)> {
    let root = fs::metadata(ANYONES_OVERLAY)?;
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    setegid(Gid::from_raw(root.gid()))?;
    seteuid(Uid::from_raw(root.uid()))?;
    Ok((root.uid(), root.gid()))
}

/// Returns the thread that serves the overlay.
fn mount_and_serve() -> Result<JoinHandle<io::Result<()>>> {
    file_relay::be_spared_when_memory_is_short()?;
    setrlimit(Resource::RLIMIT_NOFILE, MAX_DESCRIPTORS, MAX_DESCRIPTORS)?;
    let changes_socket = Path::new(ANYONES_OVERLAY).with_extension("sock");
    let server = Server::open(&Config {
        owner: act_as_the_owner()?,
        any_owner: vec![(PathBuf::new(), true)],
        owner_log: Some(format!("{DATA_DISK}/copy/owners").into()),
        is_overlay: true,
        ..Config::new(TAG, ANYONES_OVERLAY.into(), Access::Writable, changes_socket)
    })?;
    let mount = Mount::attach(TAG)?;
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
