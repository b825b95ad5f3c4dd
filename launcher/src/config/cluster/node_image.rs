//! Which image a cluster's nodes run.

use anyhow::Result;
use slipway_images::Architecture;
use slipway_images::node::Binaries;

use crate::config::Kubernetes;
use crate::config::values::Version;
use crate::model::error::bad_input;

pub const PUBLISHED_REPOSITORY: &str = "docker.io/kindest/node";
const ASSEMBLED: &str = "assembled";

#[derive(Clone, Debug)]
pub enum NodeSource {
    /// An image that the engine has or pulls.
    Named(String),
    Assembled(Binaries),
}

/// Each published version and its digest, newest first.
fn published() -> impl Iterator<Item = (&'static str, &'static str)> {
    include_str!("node-images.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(' '))
}

/// Whether `version` matches. `v1.34` matches any of its patch releases.
pub fn satisfies(version: &str, Version(wanted): &Version) -> bool {
    version
        .strip_prefix(wanted.as_str())
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl NodeSource {
    pub fn choose(settings: &Kubernetes) -> Result<Self> {
        let is_wanted = |version: &str| {
            settings.version.as_ref().is_none_or(|wanted| satisfies(version, wanted))
        };
        let wanted = settings.version.as_ref().map(Version::to_string).unwrap_or_default();
        let name = settings.node_image.as_ref().map(|name| name.0.as_str());
        let is_assembled = name.is_some_and(|name| name.eq_ignore_ascii_case(ASSEMBLED));
        Ok(match (name, &settings.binaries) {
            (Some(_), Some(_)) if !is_assembled => {
                bad_input!("`binaries` is only for `node_image: {ASSEMBLED}`; remove one of them")
            }
            _ if (is_assembled || settings.binaries.is_some())
                && Architecture::HOST != Architecture::Amd64 =>
            {
                bad_input!(
                    "a node image can be assembled only on amd64; leave out `node_image` for \
                     kind's published one"
                )
            }
            (_, Some(_)) if wanted.matches('.').count() < 2 => {
                bad_input!("`binaries` needs their full `version`, such as v1.34.3")
            }
            (_, Some(path)) => {
                Self::Assembled(Binaries::Directory { path: path.clone(), version: wanted })
            }
            (Some(name), None) if !is_assembled => Self::Named(name.into()),
            (Some(_), None) => match Binaries::CondaForge.version()? {
                pinned if is_wanted(&pinned) => Self::Assembled(Binaries::CondaForge),
                pinned => bad_input!(
                    "the assembled node image has Kubernetes {pinned}; for {wanted}, name a \
                     directory of its `binaries`"
                ),
            },
            (None, None) => match published().find(|(version, _)| is_wanted(version)) {
                Some((version, digest)) => {
                    Self::Named(format!("{PUBLISHED_REPOSITORY}:{version}@{digest}"))
                }
                None => bad_input!(
                    "Slipway knows no node image for Kubernetes {wanted}; choose one of {}, or \
                     name your own with `--node-image`",
                    published().map(|(version, _)| version).collect::<Vec<_>>().join(", ")
                ),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(settings: &str) -> String {
        let settings = crate::platform::yaml::parse(settings.as_bytes(), 1000).unwrap().unwrap();
        NodeSource::choose(&settings)
            .map_or_else(|error| error.to_string(), |source| format!("{source:?}"))
    }

    #[test]
    fn versions_pick_a_pinned_image_or_are_refused_with_the_choices() {
        assert!(choose("{node_image: own, binaries: bin}").contains("remove one of them"));
        for (settings, expected) in [
            ("{}", "kindest/node:v1.37.0@sha256:a1ed"),
            ("version: 1.34", "kindest/node:v1.34.3@sha256:0849"),
            ("version: 1.3", "v1.3; choose one of v1.37.0, "),
            ("version: 1.30", "v1.30; choose one of"),
            ("node_image: example/node:1", "Named(\"example/node:1\")"),
            ("{node_image: Assembled, version: v1.34}", "CondaForge"),
            ("{node_image: assembled, version: v1.33}", "name a directory"),
            ("{binaries: bin, version: 1.38.0-alpha.1}", "v1.38.0-alpha.1"),
            ("{node_image: assembled, binaries: bin, version: 1.38.0}", "Directory"),
            ("binaries: bin", "full `version`"),
        ] {
            let assembles = settings.contains("ssembled") || settings.contains("binaries");
            let expected =
                if assembles && cfg!(target_arch = "aarch64") { "only on amd64" } else { expected };
            assert!(choose(settings).contains(expected), "{settings}: {}", choose(settings));
        }
    }
}
