//! The same test, on the implementation that a Mac uses.
#![cfg(target_os = "linux")]

#[path = "open_files.rs"]
mod suite;
