//! What a sandbox is to run, and how.

use std::path::PathBuf;
use std::time::Duration;

use crate::model::scalar::choice;

choice!(/// Whether a sandbox gets the real working directory, or a private copy-on-write copy.
Workdir, "a working directory mode", { Shared = "shared", Copy = "copy" });

#[allow(clippy::derivable_impls, reason = "the macro takes no attribute of a variant")]
impl Default for Workdir {
    fn default() -> Self {
        Self::Shared
    }
}

/// For [`Slipway::run`](crate::Slipway::run).
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Runs the command inside the guest, as root, in the same directory.
    pub in_guest: bool,
    /// Confirms that the command runs on the host, despite options that restrict only the guest.
    pub on_host: bool,
    /// Stops the command after this long, with exit code 124.
    pub timeout: Option<Duration>,
    /// Blocks all egress once the snapshot is prepared.
    pub no_network: bool,
    /// The directory that receives the guest's logs if the run fails.
    pub logs: Option<PathBuf>,
    /// Whether the guest's writes reach the working directory.
    pub workdir: Workdir,
    /// The paths in a copied working directory that are copied back to the host.
    pub outputs: Vec<PathBuf>,
    /// Runs the command in this many sandboxes at once.
    pub shards: Option<u8>,
    /// The file that receives the `allow` list of the run's egress.
    pub record_egress: Option<PathBuf>,
}
