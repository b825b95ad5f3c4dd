//! What the host tells the agent of the clusters' nodes.

use serde::{Deserialize, Serialize};

/// With this argument, the agent reads [`Wanted`] from its standard input.
pub const ARGUMENT: &str = "clusters";
/// On the data disk, the agent's records of each node.
pub const NODE_RECORDS: &str = "nodes";
/// The error that the agent of any release prints for an unknown argument.
pub const UNKNOWN_ARGUMENT: &str = "it runs only inside a Slipway guest";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Wanted {
    /// The engine's client.
    pub client: String,
    /// The agent forgets all other nodes.
    pub existing_nodes: Vec<String>,
    /// The agent blocks their Service and pod ranges.
    pub running_nodes: Vec<String>,
    /// Whether to install the image service in the running nodes, which must have booted.
    pub installs_image_service: bool,
    /// The names in the `load` setting. These images take precedence over a registry's, even if
    /// they were pulled.
    pub listed_images: Vec<String>,
}
