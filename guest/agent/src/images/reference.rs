//! An image's name with a tag, in the full form that containerd uses.

use std::fmt;

use super::blobs::Digest;
use super::request::plain;

/// The fields are safe to use in a URL and in containerd's filters.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub tag: String,
}

impl Reference {
    /// Takes a name as users write it. An image's ID, or a name with a digest, gives `None`.
    pub fn parse(text: &str) -> Option<Self> {
        if Digest::of_id(text).is_some() {
            return None;
        }
        let tagged = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (name, tag) = tagged.unwrap_or((text, "latest"));
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => ("docker.io", path),
            Some((host, path)) if host == "localhost" || host.contains(['.', ':']) => (host, path),
            _ => ("docker.io", name),
        };
        let is_official = registry == "docker.io" && !path.contains('/');
        let path = plain(path, "/")?;
        let repository = if is_official { format!("library/{path}") } else { path };
        Some(Self { registry: plain(registry, ":")?, repository, tag: plain(tag, "")? })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}:{}", self.registry, self.repository, self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed_and_digests_are_refused() {
        for (given, full) in [
            ("app", "docker.io/library/app:latest"),
            ("team/app:dev", "docker.io/team/app:dev"),
            ("index.docker.io/app:1", "docker.io/library/app:1"),
            ("localhost/app", "localhost/app:latest"),
            ("hub.test:5000/a/b", "hub.test:5000/a/b:latest"),
        ] {
            assert_eq!(Reference::parse(given).unwrap().to_string(), full);
        }
        let hash = "a".repeat(64);
        for start in ["", "sha256:", "app@sha256:", "app:1@sha256:", "a b:", "/"] {
            assert_eq!(Reference::parse(&format!("{start}{hash}")), None, "{start}");
        }
    }
}
