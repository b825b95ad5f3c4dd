//! What the host tells the agent of the clusters' nodes.

use serde::{Deserialize, Serialize};

/// With this argument, the agent reads [`Wanted`] from its standard input.
pub const ARGUMENT: &str = "clusters";
/// What the agent of any release says to an argument that it does not know.
pub const UNKNOWN_ARGUMENT: &str = "it runs only inside a Slipway guest";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Wanted {
    /// The engine's client.
    pub client: String,
    /// The agent forgets all others.
    pub existing_nodes: Vec<String>,
    /// The agent blocks their Service and pod ranges.
    pub running_nodes: Vec<String>,
    /// In the running nodes, which must have booted.
    pub installs_image_service: bool,
    /// The names in the settings' `load`. They come before a registry's images, even if they were pulled.
    pub listed_images: Vec<String>,
}
