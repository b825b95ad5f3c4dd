//! The registry that a cluster's nodes try first. It has the engine's images, and a cache of layers.

use serde::{Deserialize, Serialize};

/// Below the guest's root. Only root can read it.
pub const CONFIG_PATH: &str = "etc/slipway/images.json";
/// As in `slipway-images.socket`. It is one that no program is known to want.
pub const PORT: u16 = 1009;
/// Keeps containers from reading the engine's images. Only the nodes' containerd knows its value,
/// and it does not pass a header of this name on to where it is redirected.
pub const TOKEN_HEADER: &str = "Cookie";
/// With these, a node says what it wants.
pub const ENGINE_HEADER: &str = "x-slipway-engine";
pub const CACHE_HEADER: &str = "x-slipway-cache";
/// Where the node would ask next: the URL of a mirror's API, or [`OWN_REGISTRY`].
pub const NEXT_HEADER: &str = "x-slipway-next";
pub const OWN_REGISTRY: &str = "registry";
/// In an answer: when the engine's image got its name, in nanoseconds since 1970, if that is known.
pub const NAMED_AT_HEADER: &str = "x-slipway-named-at";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub token: String,
    pub store: Store,
}

/// How an engine keeps its images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Store {
    /// Packed, in containerd's content store.
    Containerd { namespace: String },
    /// Only unpacked, so that this command of its client must save them.
    Unpacked {
        client: Vec<String>,
        /// What it builds as `app` is called `localhost/app`.
        prefixes_localhost: bool,
    },
}
