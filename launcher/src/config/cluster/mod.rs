//! Clusters as the settings describe them, checked as far as that can be done without a machine.

pub mod containerd_patches;
pub mod credentials;
pub mod kind_config;
pub mod node_image;
pub mod plan;
pub mod topology;
