//! What a sandbox is to run, and how.

use std::path::PathBuf;
use std::time::Duration;

/// For [`Slipway::run`](crate::Slipway::run).
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Runs it inside the guest, as root, in the same directory.
    pub in_guest: bool,
    /// Ends it after this long, with the exit code 124.
    pub timeout: Option<Duration>,
    /// Lets the guest reach nothing, once its snapshot is prepared.
    pub no_network: bool,
    /// Gets the guest's logs if the run fails.
    pub logs: Option<PathBuf>,
}
