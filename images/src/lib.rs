//! Recipes for Slipway's images, and the code that builds them.
//!
//! A build fetches the packages named in a lock file, unpacks the essential ones into an
//! initramfs, and has a short-lived builder VM install the rest. The caller supplies that VM.

// These panic when the disk of a log is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod architecture;
pub mod archive;
mod builder;
pub mod bundle;
mod cache;
pub mod conda;
pub mod cpio;
pub mod debian;
mod digest;
mod download;
mod fetch;
pub mod guest;
#[cfg(test)]
mod hostile_archives;
pub mod kernel;
pub mod node;
mod own_kernel;
mod prebuilt;
mod progress;
mod unpacking;

pub use architecture::Architecture;
pub use builder::{BuilderJob, BuilderVm};
pub use cache::Cache;
pub use digest::{
    of_bytes as sha256_of_bytes, of_file as sha256_of_file, of_reader as sha256_of_reader,
};
pub use fetch::{Artifact, Mirrors};
pub use own_kernel::OwnKernel;
pub use progress::{Progress, Silent, this_command};

/// The archives of nerdctl, BuildKit and crictl, as TOML with a `tool` for each.
pub const CONTAINERD_TOOLS: &str = match Architecture::HOST {
    Architecture::Amd64 => include_str!("../recipes/containerd-tools.amd64.toml"),
    Architecture::Arm64 => include_str!("../recipes/containerd-tools.arm64.toml"),
};

/// Changes whenever the same packages would give other images.
pub fn recipe_fingerprint() -> String {
    digest::cache_key(
        [builder::REVISION, builder::INIT, guest::FINISH].into_iter().chain(node::recipe()),
    )
}

/// A file that a recipe lays into an image.
#[derive(Clone, Copy, Debug)]
pub struct RecipeFile {
    /// Path below the image's root, with no leading slash.
    pub path: &'static str,
    pub mode: u32,
    pub contents: &'static str,
}

/// Embeds `recipes/<recipe>/files/<name>` for each `name => path, mode` row.
macro_rules! recipe_files {
    ($recipe:literal: $($name:literal => $path:literal, $mode:literal;)*) => {
        &[$($crate::RecipeFile {
            path: $path,
            mode: $mode,
            contents: include_str!(concat!(
                env!("CARGO_MANIFEST_DIR"), "/recipes/", $recipe, "/files/", $name
            )),
        }),*]
    };
}
pub(crate) use recipe_files;
