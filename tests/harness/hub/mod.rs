//! A mock of Docker Hub. It has kind's node image, kind's load balancer, and BusyBox.

mod kind_node;
mod registry;
pub mod stand_ins;
mod storage;
mod tokens;

use std::fs;

use anyhow::{Context, Result};

pub use self::kind_node::BALANCER_TAG;
pub use self::registry::{ADDRESS, HOST, Registry};
pub use self::tokens::Access;
use crate::{Kit, Run, Sandbox};

pub struct Hub {
    pub registry: Registry,
    /// The node image's name, with a tag and a digest like Slipway's default.
    pub node_image: String,
}

impl Hub {
    /// Builds the images unless the cache has them.
    pub fn open(kit: &Kit, home: &Sandbox) -> Result<Self> {
        let (root, node_image) = kind_node::publish(kit)?;
        kit.add_kubectl()?;
        let registry = Registry::serve(kit, home, &root, &kind_node::REPOSITORIES)?;
        Ok(Self { registry, node_image })
    }

    /// Writes the registry's settings, and a lock file in which the default node image has this one's digest.
    pub fn configure(&self, home: &Sandbox) -> Result<()> {
        home.configure("", self.registry.settings());
        home.words("slipway lock --kubernetes").text();
        let lock = fs::read_to_string(home.path("slipway.lock"))?;
        let published = lock.split('"').find(|text| text.starts_with("docker.io/kindest/node:"));
        let lock = lock.replace(published.context("no node image is locked")?, &self.node_image);
        Ok(fs::write(home.path("slipway.lock"), lock)?)
    }
}
