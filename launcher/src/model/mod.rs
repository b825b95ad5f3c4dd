//! Plain types, which touch neither a file nor a process.

pub mod backend;
pub mod console;
pub mod engine;
pub mod error;
pub mod json;
pub mod ports;
pub mod scalar;
pub mod size;
pub mod stall_timer;
pub mod text;
