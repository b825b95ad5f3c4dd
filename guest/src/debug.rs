//! What `slipway debug` tells the agent, as JSON in its first argument.

use serde::{Deserialize, Serialize};

pub const ARGUMENT: &str = "debug";
/// Where the shell has the container's files.
pub const FILES: &str = "/container";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    /// The ID of one of the container's processes.
    Running(u32),
    Stopped(Stopped),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stopped {
    /// The directories of the container's overlay, top layer first.
    pub layers: Vec<String>,
    /// Each mount's source, and its target in the container.
    pub mounts: Vec<(String, String)>,
    /// The process ID of the node in whose mount namespace those paths are.
    pub node: Option<u32>,
    /// A process in the container's pod, whose network namespace the shell joins.
    pub pod: Option<u32>,
    pub is_rootless: bool,
}
