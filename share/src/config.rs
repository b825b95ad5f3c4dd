use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Access levels, ordered from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Hidden,
    ReadOnly,
    Writable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The virtio-fs tag that the guest mounts, at most 36 bytes long.
    pub tag: String,
    pub root: PathBuf,
    pub access: Access,
    /// Paths below the root whose access differs from their parent's. They contain no symbolic
    /// links.
    pub exceptions: Vec<(PathBuf, Access)>,
    /// The user and group that the guest sees in place of the host's user.
    pub owner: (u32, u32),
    /// Paths below the root (empty for the root itself), each with whether the user's files there
    /// appear to be owned by whoever accesses them.
    pub any_owner: Vec<(PathBuf, bool)>,
    /// The root is a busy temporary directory. Changes to names that the guest does not know are
    /// reported only after it has listed the root.
    pub is_temporary: bool,
    /// A client of this socket receives the host's changes, to replay them in the guest.
    pub changes_socket: PathBuf,
    /// A datagram socket that receives each Unix socket that the guest creates, already bound, with
    /// its path below the root. Without it, host programs cannot connect to those sockets.
    #[serde(default)]
    pub socket_receiver: Option<PathBuf>,
    /// The file for a [`UseLog`](crate::UseLog), if one is wanted.
    #[serde(default)]
    pub use_log: Option<PathBuf>,
}
