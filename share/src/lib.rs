//! Serves a directory of the host to a guest that is not trusted.
//!
//! The server has no thread of its own: the owner gives it FUSE requests, and calls [`Share::poll`]
//! so that it passes on the host's own changes. No path of the guest's is ever resolved. Each
//! request names a directory that the server holds open and one name in it, and no link is
//! followed. Other systems than Linux get only the configuration.

// The print macros panic when the log's disk is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

#[cfg(target_os = "linux")]
mod attributes;
mod config;
#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod fuse;
#[cfg(target_os = "linux")]
mod host;
#[cfg(target_os = "linux")]
mod names;
#[cfg(target_os = "linux")]
mod nodes;
#[cfg(target_os = "linux")]
mod outbox;
#[cfg(target_os = "linux")]
mod owners;
#[cfg(target_os = "linux")]
mod replay;
#[cfg(target_os = "linux")]
mod retries;
#[cfg(target_os = "linux")]
mod rules;
#[cfg(target_os = "linux")]
mod saved;
#[cfg(target_os = "linux")]
mod server;
#[cfg(target_os = "linux")]
mod sockets;
#[cfg(target_os = "linux")]
mod transfers;
#[cfg(target_os = "linux")]
mod tree;
mod use_log;

pub use config::{Access, Config};
pub use use_log::{Use, UseLog};
#[cfg(target_os = "linux")]
pub use {
    saved::Saved,
    server::Share,
    transfers::{MAX_MESSAGE_BYTES, Operation, Transfer},
};
