//! Starts, stops, saves and restores a machine.

pub mod base;
pub mod boot_files;
pub mod down;
pub mod image;
pub mod problems;
pub mod provision;
pub mod resumed;
pub mod save;
pub mod snapshot;
pub mod start;
pub mod stop;
pub mod summary;
pub mod up;
