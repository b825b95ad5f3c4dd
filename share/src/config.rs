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

/// How a share's requests reach its server.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// A virtio-fs device with this many request queues.
    Virtio { queues: u8 },
    /// The guest's [relay](crate::relay). The server then uses only the calls that macOS has.
    Relay,
}

impl Transport {
    pub const MAX_QUEUES: u8 = 4;
}

/// What every machine had before the transport was recorded.
impl Default for Transport {
    fn default() -> Self {
        Self::Virtio { queues: 1 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The name under which the guest mounts the share, at most 36 bytes long.
    pub tag: String,
    #[serde(default)]
    pub transport: Transport,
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
    /// The file that stores the owners of files that can have no extended attribute. Without it,
    /// those owners are kept only in memory.
    #[serde(default)]
    pub owner_log: Option<PathBuf>,
    /// On macOS, a sync also flushes the drive's write cache.
    #[serde(default)]
    pub full_sync: bool,
    /// The server runs in the guest, on an overlay of another share. Files then change without an
    /// event, inode numbers do not identify them, and nobody else takes locks.
    #[serde(default)]
    pub is_overlay: bool,
}

impl Config {
    /// A share with no exceptions, in which the user's files belong to root.
    pub fn new(tag: &str, root: PathBuf, access: Access, changes_socket: PathBuf) -> Self {
        Self {
            tag: tag.into(),
            transport: Transport::default(),
            root,
            access,
            exceptions: Vec::new(),
            owner: (0, 0),
            any_owner: Vec::new(),
            is_temporary: false,
            changes_socket,
            socket_receiver: None,
            use_log: None,
            owner_log: None,
            full_sync: true,
            is_overlay: false,
        }
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.transport == Transport::Relay || !cfg!(target_os = "linux")
    }
}
