//! What `slipway debug` tells the agent, as JSON in its first argument.

use serde::{Deserialize, Serialize};

pub const ARGUMENT: &str = "debug";
/// Where the shell has the container's files.
pub const FILES: &str = "/container";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    /// By one of its processes.
    Running(u32),
    Stopped(Stopped),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stopped {
    /// The directories of its overlay, from the top.
    pub layers: Vec<String>,
    /// Each source, with its place in the container.
    pub mounts: Vec<(String, String)>,
    /// The process of a node, in whose view those paths are.
    pub node: Option<u32>,
    /// A process of its pod, whose network the shell gets.
    pub pod: Option<u32>,
    pub is_rootless: bool,
}
