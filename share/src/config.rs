use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// From the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Hidden,
    ReadOnly,
    Writable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// What the guest mounts. At most 36 bytes.
    pub tag: String,
    pub root: PathBuf,
    pub access: Access,
    /// Paths below the root, free of links, that have another access than what they are in.
    pub exceptions: Vec<(PathBuf, Access)>,
    /// The user and group that the guest sees in place of the host's user.
    pub owner: (u32, u32),
    /// Paths below the root, or the empty one, with whether the user's files there belong to whoever asks.
    pub any_owner: Vec<(PathBuf, bool)>,
    /// Much happens in its root that does not concern the guest, which hears of that only once it has
    /// listed the root.
    pub is_temporary: bool,
    /// Whoever connects here gets the host's changes, to repeat them in the guest.
    pub changes_socket: PathBuf,
    /// A datagram socket that gets each Unix socket which the guest makes, bound, with its path below the
    /// root. Without it, no program of the host can connect to those.
    #[serde(default)]
    pub socket_receiver: Option<PathBuf>,
    /// The file for a [`UseLog`](crate::UseLog), if one is wanted.
    #[serde(default)]
    pub use_log: Option<PathBuf>,
}
