//! The same suite, on the implementation that a Mac uses.
#![cfg(target_os = "linux")]

#[path = "guest/main.rs"]
mod suite;
