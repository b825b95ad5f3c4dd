//! Resolves flags, files and remembered values into checked settings, and shows and approves them.

pub mod commands;
pub mod isolate;
pub mod resolve;
