//! Serves a directory of the host to a guest that is not trusted.
//!
//! A transport passes FUSE requests to [`Share::dispatch`], from any number of threads. No path of
//! the guest's is ever resolved. Each request names a directory that the server holds open and one
//! name in it, and no link is followed.

// The print macros panic when the log's disk is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod config;
mod dispatch;
mod host;
mod owners;
mod protocol;
pub mod relay;
mod rules;
mod share;
mod transfers;
mod tree;
mod use_log;
mod watch;

pub use config::{Access, Config, Transport};
pub use dispatch::Outcome;
pub use protocol::{MAX_MESSAGE_BYTES, failure_reply};
pub use share::{Follower, LOCK_RETRY_INTERVAL, Share};
pub use transfers::{Operation, Transfer};
pub use tree::saved::Saved;
pub use use_log::{Use, UseLog};
