//! Invalidates what the guest has cached of a share and the host has since changed. This raises no
//! inotify events.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::stat::{self, Mode, SFlag};
use slipway_guest::boot::{BootConfig, SHARES};
use slipway_guest::replay::{Change, Intent, Kind, Query};

use crate::share_access::{ask, hold, refresh, split, with_intent};

/// The agent closes each connection to this socket once it has caught up with the host.
pub const SOCKET: &str = "/run/slipway/catch-up.sock";

/// When this returns, the guest sees every change that the host has made so far.
pub fn catch_up(config: &BootConfig) {
    for tag in config.share_tags().into_iter().filter(|_| !config.has_foreign_file_server) {
        run(&Path::new(SHARES).join(tag), Query::StaleOrUnwatched);
    }
}

/// Makes one whole pass.
pub fn run(root: &Path, query: Query) {
    // The server has one pass at a time for each share.
    static TURNS: Mutex<BTreeMap<PathBuf, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let turn = Arc::clone(
        TURNS.lock().unwrap_or_else(PoisonError::into_inner).entry(root.into()).or_default(),
    );
    let _turn = turn.lock();
    while let answer @ [_, ..] = &ask(root, query)[..] {
        let mut rest = answer;
        while let Ok(change) = Change::read(&mut rest) {
            // A path that cannot be opened was invalidated together with a parent directory.
            let _ = invalidate(root, &change);
        }
    }
}

fn invalidate(root: &Path, Change { kind, path, .. }: &Change) -> nix::Result<()> {
    if *kind == Kind::Removed {
        // Before it creates a name, Linux looks it up again, and drops the cached dentry if the
        // lookup fails.
        let (directory, name) = split(root, path)?;
        let create = || stat::mknodat(&directory, name, SFlag::S_IFIFO, Mode::empty(), 0);
        return with_intent(Intent::Invalidate, create);
    }
    let file = hold(root, path)?;
    if refresh(&file)?.st_mode & libc::S_IFMT == libc::S_IFREG && *kind == Kind::Written {
        // Two writes can have the same timestamp, so only an open reliably drops the cached pages.
        let _ = with_intent(Intent::Touch, || {
            File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
        });
    }
    Ok(())
}
