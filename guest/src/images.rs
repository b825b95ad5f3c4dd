//! The registry that a cluster's nodes try first. It has the engine's images, and a cache of
//! layers.

use serde::{Deserialize, Serialize};

/// Relative to the guest's root. Only root can read the file.
pub const CONFIG_PATH: &str = "etc/slipway/images.json";
/// Must match `slipway-images.socket`. No other program is known to use this port.
pub const PORT: u16 = 1009;
/// Keeps containers from reading the engine's images. Only the nodes' containerd knows the value,
/// and it drops a header of this name when it follows a redirect.
pub const TOKEN_HEADER: &str = "Cookie";
/// A node sends these to ask for the engine's images and for the layer cache.
pub const ENGINE_HEADER: &str = "x-slipway-engine";
pub const CACHE_HEADER: &str = "x-slipway-cache";
/// Where the node would ask next: the URL of a mirror's API, or [`OWN_REGISTRY`].
pub const NEXT_HEADER: &str = "x-slipway-next";
pub const OWN_REGISTRY: &str = "registry";
/// A response header: when the engine's image got its name, in nanoseconds since 1970, if known.
pub const NAMED_AT_HEADER: &str = "x-slipway-named-at";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub token: String,
    pub store: Store,
}

/// How an engine keeps its images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Store {
    /// As blobs in containerd's content store.
    Containerd { namespace: String },
    /// Only as unpacked layers, so `client` must export an image with `save`.
    Unpacked {
        client: Vec<String>,
        /// An image that is built as `app` gets the name `localhost/app`.
        prefixes_localhost: bool,
    },
}
