//! What a request of the distribution API asks for.

use hyper::Uri;
use slipway_guest::images::OWN_REGISTRY;

use super::blobs::Digest;

#[derive(Debug, PartialEq)]
pub enum Object {
    Tag(String),
    Manifest(Digest),
    Blob(Digest),
}

/// The fields are safe to use in a URL and in containerd's filters.
#[derive(Debug, PartialEq)]
pub struct Pull {
    pub registry: String,
    pub repository: String,
    pub object: Object,
}

pub fn plain(text: &str, further: &str) -> Option<String> {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || further.contains(c))
        && !text.contains("/.");
    is_plain.then(|| text.into())
}

impl Pull {
    /// containerd tells a mirror the image's registry in `ns`.
    pub fn of(uri: &Uri) -> Option<Self> {
        let (_, registry) =
            form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == "ns")?;
        let (rest, reference) = uri.path().strip_prefix("/v2/")?.rsplit_once('/')?;
        let (repository, kind) = rest.rsplit_once('/')?;
        let object = match (kind, Digest::parse(reference)) {
            ("blobs", digest) => Object::Blob(digest?),
            ("manifests", Some(digest)) => Object::Manifest(digest),
            ("manifests", None) => Object::Tag(plain(reference, "")?),
            _ => return None,
        };
        Some(Self { registry: plain(&registry, ":")?, repository: plain(repository, "/")?, object })
    }

    /// The object's URL at `next`, the value of the node's `NEXT_HEADER`. `None` for a registry on
    /// the node's `localhost`, which is not the guest's.
    pub fn url_at(&self, next: &str) -> Option<String> {
        let Self { registry, repository, object } = self;
        let path = match object {
            Object::Tag(tag) => format!("{repository}/manifests/{tag}"),
            Object::Manifest(digest) => format!("{repository}/manifests/{digest}"),
            Object::Blob(digest) => format!("{repository}/blobs/{digest}"),
        };
        Some(match (next, registry.split(':').next()?) {
            (OWN_REGISTRY, "localhost" | "127.0.0.1") => return None,
            (OWN_REGISTRY, "docker.io") => format!("https://registry-1.docker.io/v2/{path}"),
            (OWN_REGISTRY, _) => format!("https://{registry}/v2/{path}"),
            (mirror, _) => format!("{mirror}/{path}?ns={registry}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_lacking_is_sought_where_the_node_would_go_next() {
        let url = |registry: &str, next: &str| {
            let target = format!("/v2/app/manifests/1?ns={registry}").parse().unwrap();
            Pull::of(&target).unwrap().url_at(next)
        };
        for (registry, next, expected) in [
            ("docker.io", OWN_REGISTRY, "https://registry-1.docker.io/v2/app/manifests/1"),
            ("ghcr.io", OWN_REGISTRY, "https://ghcr.io/v2/app/manifests/1"),
            ("quay.io", "http://near/v2", "http://near/v2/app/manifests/1?ns=quay.io"),
        ] {
            assert_eq!(url(registry, next).unwrap(), expected);
        }
        assert_eq!(url("localhost:5000", OWN_REGISTRY), None);
    }

    #[test]
    fn only_plain_names_and_whole_digests_are_taken() {
        let pull = |target: &str| Pull::of(&target.parse().unwrap());
        assert_eq!(
            pull("/v2/team/manifests/app/manifests/1.2_b?ns=hub.test%3A5000"),
            Some(Pull {
                registry: "hub.test:5000".into(),
                repository: "team/manifests/app".into(),
                object: Object::Tag("1.2_b".into())
            })
        );
        let digest = format!("sha256:{}", "a".repeat(64));
        let blob = pull(&format!("/v2/app/blobs/{digest}?ns=a")).unwrap();
        assert_eq!(blob.object, Object::Blob(Digest::parse(&digest).unwrap()));
        for refused in [
            "/v2/app/manifests/1",
            "/v2/app/manifests/1?ns=a/b",
            "/v2/app/manifests/1?ns=-x",
            "/v2/app/../x/manifests/1?ns=a",
            "/v2/app/manifests/1,name~=.?ns=a",
            "/v2/app/blobs/sha256:..?ns=a",
            "/v2/app/tags/list?ns=a",
        ] {
            assert_eq!(pull(refused), None, "{refused}");
        }
    }
}
