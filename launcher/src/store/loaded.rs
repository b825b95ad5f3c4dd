//! What the `load` setting has put into an engine or a cluster, so that only changed items are
//! loaded again.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::config::Loadable;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Loaded {
    loaded: Vec<Loadable>,
    /// For each item, the SHA-256 of the archive or the ID of the image.
    loaded_contents: BTreeMap<String, String>,
    /// The tags that came from a registry, which can move them.
    pub pulled_tags: BTreeSet<String>,
}

impl Loaded {
    /// Whether `item` is loaded with these `contents`. An item whose source is gone has no
    /// `contents`, and counts as unchanged.
    pub fn has(&self, item: &Loadable, contents: &Option<String>) -> bool {
        self.loaded.contains(item)
            && (contents.is_none()
                || self.loaded_contents.get(&item.to_string()) == contents.as_ref())
    }

    /// The images that `is_wanted` selects, and the pinned ones without their digests.
    pub fn image_names(&self, is_wanted: impl Fn(&Loadable) -> bool) -> Vec<String> {
        let name = |item: &Loadable| match item {
            Loadable::Image(image) => match image.0.split_once('@') {
                Some((name, _)) => Some(name.to_owned()),
                None => is_wanted(item).then(|| image.0.clone()),
            },
            Loadable::Archive(_) => None,
        };
        self.loaded.iter().filter_map(name).collect()
    }

    pub fn add(&mut self, item: &Loadable, contents: Option<String>) {
        self.loaded.retain(|other| other != item);
        self.loaded.push(item.clone());
        self.loaded_contents.extend(contents.map(|contents| (item.to_string(), contents)));
    }
}
