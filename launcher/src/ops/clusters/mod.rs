//! Creates and deletes clusters, and shows their workloads.

pub mod commands;
pub mod workloads;
