//! Runs commands in sandboxes, and keeps named ones.

pub mod files;
pub mod fork;
pub mod lock;
pub mod named;
pub mod run;
