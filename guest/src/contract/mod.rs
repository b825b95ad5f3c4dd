//! The guest contract: what containers and kind need of a Linux host.
//!
//! Every check only reads files, so it can judge the guest, a user's own host, or a copy of either.

mod cgroups;
mod host;
mod limits;
mod network;
mod storage;

use serde::{Deserialize, Serialize};

pub use self::host::Host;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// What was found, and for a failed check what will break.
    pub detail: String,
    /// For a failed check, how to fix it on that host.
    pub fix: Option<String>,
}

/// What a check found: a description, or a miss.
type Finding = Result<String, Miss>;

struct Miss {
    found: String,
    breaks: &'static str,
    fix: String,
}

fn miss(found: impl Into<String>, breaks: &'static str, fix: impl Into<String>) -> Finding {
    Err(Miss { found: found.into(), breaks, fix: fix.into() })
}

type Inspection = fn(&Host) -> Finding;

const CONTRACT: [(&str, Inspection); 15] = [
    ("file-system", storage::file_system),
    ("native-overlay", storage::native_overlay),
    ("systemd", cgroups::systemd),
    ("cgroup-v2", cgroups::unified_hierarchy),
    ("cgroup-namespaces", cgroups::namespaces),
    ("delegation", cgroups::delegation),
    ("lingering", cgroups::lingering),
    ("glibc-resolver", network::glibc_resolver),
    ("dns", network::name_server),
    ("kernel-modules", network::kernel_modules),
    ("load-balancer", network::load_balancer),
    ("inotify", limits::inotify),
    ("keyring", limits::keyring),
    ("pids", limits::pids),
    ("open-files", limits::open_files),
];

pub fn check(host: &Host) -> Vec<Check> {
    let run = |(name, inspect): &(&str, Inspection)| {
        let (detail, fix) = match inspect(host) {
            Ok(detail) => (detail, None),
            Err(Miss { found, breaks, fix }) => (format!("{found}: {breaks}"), Some(fix)),
        };
        Check { name: (*name).into(), ok: fix.is_none(), detail, fix }
    };
    CONTRACT.iter().map(run).collect()
}
