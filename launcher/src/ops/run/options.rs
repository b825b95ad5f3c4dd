//! What a sandbox is to run, and how.

use std::path::PathBuf;
use std::time::Duration;

use crate::model::scalar::choice;

choice!(/// How a sandbox has the working directory: the real one, or a private copy that is made as it writes.
Workdir, "a way to have the working directory", { Shared = "shared", Copy = "copy" });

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
    /// Runs it inside the guest, as root, in the same directory.
    pub in_guest: bool,
    /// Confirms that it runs on the host, beside options that restrict only the guest.
    pub on_host: bool,
    /// Ends it after this long, with the exit code 124.
    pub timeout: Option<Duration>,
    /// Lets the guest reach nothing, once its snapshot is prepared.
    pub no_network: bool,
    /// Gets the guest's logs if the run fails.
    pub logs: Option<PathBuf>,
    /// Whether the guest's writes reach the working directory.
    pub workdir: Workdir,
    /// The paths in a copied working directory that are brought back.
    pub outputs: Vec<PathBuf>,
    /// Runs the command in this many sandboxes at once.
    pub shards: Option<u8>,
    /// Gets the `allow` that the run has needed.
    pub record_egress: Option<PathBuf>,
}
