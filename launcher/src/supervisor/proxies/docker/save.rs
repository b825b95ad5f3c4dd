//! With containerd's image store, `docker save` writes an index of all of an image's platforms,
//! even if only one was pulled. `kind load` fails on the missing ones, so the proxy saves only the
//! pulled platform.

use serde_json::Value;

use crate::engine::{EngineApi, http};

/// The first API version that can save a single platform, and report which platforms are present.
const API: &str = "/v1.48";

/// The query of a request to save images by name, unless it chooses a platform or holds a digest,
/// which is that of the whole index.
fn query_of_a_save(target: &str) -> Option<&str> {
    let (path, query) = target.split_once('?')?;
    let is_plain =
        |part: &str| part.starts_with("names=") && !part.contains('@') && !part.contains("%40");
    (path.ends_with("/images/get")
        && path.matches('/').count() <= 3
        && query.split('&').all(is_plain))
    .then_some(query)
}

/// The one platform that all of `images` have, if they list others too.
fn only_platform(images: &[Value]) -> Option<&Value> {
    let manifests = images.iter().filter_map(|image| image["Manifests"].as_array()).flatten();
    let (present, absent): (Vec<&Value>, Vec<&Value>) = manifests
        .filter(|manifest| manifest["Kind"] == "image")
        .partition(|manifest| manifest["Available"] == true);
    let platform = &present.first()?["ImageData"]["Platform"];
    let is_shared = present.iter().all(|manifest| manifest["ImageData"]["Platform"] == *platform);
    (is_shared && present.len() == images.len() && !absent.is_empty()).then_some(platform)
}

/// The request target to send instead of `target`, if it needs to change.
pub async fn narrowed(api: &EngineApi, target: &str) -> Option<String> {
    let query = query_of_a_save(target)?;
    let mut images = Vec::new();
    for name in query.split('&').filter_map(|part| part.strip_prefix("names=")) {
        images.push(
            api.get(&format!("{API}/images/{name}/json?manifests=1"), "find the image")
                .await
                .ok()?,
        );
    }
    let platform = http::escaped(&only_platform(&images)?.to_string());
    Some(format!("{API}/images/get?{query}&platform={platform}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_save_by_plain_names_is_looked_at() {
        assert_eq!(
            query_of_a_save("/v1.45/images/get?names=a%3A1&names=b"),
            Some("names=a%3A1&names=b")
        );
        for other in [
            "/images/get?names=a&platform=x",
            "/images/get?names=a%40sha256",
            "/images/json?names=a",
        ] {
            assert_eq!(query_of_a_save(other), None);
        }
    }

    #[test]
    fn no_platform_that_is_there_is_left_out() {
        let image = |platforms: &[(&str, bool)]| {
            let manifest = |&(platform, is_there): &(&str, bool)| json!({"Kind": "image", "Available": is_there, "ImageData": {"Platform": platform}});
            json!({"Manifests": platforms.iter().map(manifest).collect::<Vec<_>>()})
        };
        let pulled = || image(&[("arm", false), ("amd", true)]);
        assert_eq!(only_platform(&[pulled(), image(&[("amd", true)])]), Some(&json!("amd")));
        assert_eq!(only_platform(&[pulled(), image(&[("arm", true)])]), None);
        assert_eq!(only_platform(&[image(&[("arm", true), ("amd", true), ("ppc", false)])]), None);
        assert_eq!(only_platform(&[image(&[("amd", true)])]), None);
        assert_eq!(only_platform(&[json!({})]), None);
    }
}
