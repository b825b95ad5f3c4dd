//! Measures an engine's images, and removes them.
//!
//! With containerd's store, Docker's `SharedSize` leaves out the compressed layers, and no engine says
//! which images share a layer. So the layers are told apart by each image's history.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::EngineApi;
use super::storage::{EngineStorage, StoredItem, item, size};
use crate::engine::http::escaped;
use crate::model::json::{elements, text};

pub struct MeasuredImages {
    pub items: Vec<StoredItem>,
    /// The total size, with each layer counted once.
    pub bytes: u64,
    /// The size of the layers that only unused images have.
    pub unused_bytes: u64,
}

struct Image {
    item: StoredItem,
    /// The bytes of each layer, by a hash of the history up to it.
    layers: BTreeMap<u64, u64>,
}

/// The sorted references in `RepoTags` or `RepoDigests`.
fn references(list: &Value) -> Vec<&str> {
    let mut all: Vec<&str> = elements(list).iter().map(text).collect();
    all.retain(|reference| !reference.starts_with("<none>"));
    all.sort_unstable();
    all
}

/// History has only unpacked sizes, so the image's `bytes` are divided in their proportion.
fn layers(id: &str, bytes: u64, history: &Value) -> BTreeMap<u64, u64> {
    let steps = elements(history);
    let unpacked: u128 = steps.iter().map(|step| u128::from(size(&step["Size"]))).sum();
    let mut hasher = DefaultHasher::new();
    if unpacked == 0 {
        id.hash(&mut hasher);
        return [(hasher.finish(), bytes)].into();
    }
    let mut layers = BTreeMap::new();
    for step in steps.iter().rev() {
        let step_bytes = size(&step["Size"]);
        (step["Created"].as_i64(), text(&step["CreatedBy"]), step_bytes).hash(&mut hasher);
        let share = u128::from(bytes) * u128::from(step_bytes) / unpacked;
        layers.insert(hasher.finish(), share as u64);
    }
    layers
}

fn tally(images: Vec<Image>) -> MeasuredImages {
    #[derive(Default)]
    struct Layer {
        bytes: u64,
        images: usize,
        is_used: bool,
    }
    let mut all: BTreeMap<u64, Layer> = BTreeMap::new();
    for image in &images {
        for (key, bytes) in &image.layers {
            let layer = all.entry(*key).or_default();
            layer.bytes = layer.bytes.max(*bytes);
            layer.images += 1;
            layer.is_used |= !image.item.is_unused;
        }
    }
    let mut measured = MeasuredImages { items: Vec::new(), bytes: 0, unused_bytes: 0 };
    for layer in all.values() {
        measured.bytes = measured.bytes.saturating_add(layer.bytes);
        if !layer.is_used {
            measured.unused_bytes = measured.unused_bytes.saturating_add(layer.bytes);
        }
    }
    for Image { item, layers } in images {
        let unshared = layers.iter().filter(|(key, _)| all[*key].images == 1);
        let bytes = unshared.map(|(_, bytes)| *bytes).sum();
        measured.items.push(StoredItem { bytes, ..item });
    }
    measured
}

impl EngineApi {
    /// An image is unused if no container has it, and `is_wanted` accepts none of its tags and digests.
    pub async fn measure_images(
        &self,
        storage: &EngineStorage,
        is_wanted: impl Fn(&str) -> bool,
    ) -> MeasuredImages {
        // Podman lists an image once for each tag, and without its name.
        let listed = elements(&storage.usage["Images"]).iter();
        let by_id: BTreeMap<&str, &Value> =
            listed.map(|summary| (text(&summary["Id"]), summary)).collect();
        let mut images = Vec::new();
        for (id, summary) in by_id {
            // An image that cannot be inspected counts as used, since its tags are unknown.
            let inspection = self.inspect_image(id).await.unwrap_or_default();
            let path = format!("/images/{}/history", escaped(id));
            let history = self.get(&path, "read the image's history").await.unwrap_or_default();
            let tags = references(&inspection["RepoTags"]);
            let digests = references(&inspection["RepoDigests"]);
            let is_unused = summary["Containers"] == 0
                && !inspection.is_null()
                && !tags.iter().chain(&digests).any(|reference| is_wanted(reference));
            images.push(Image {
                item: item(id, &tags.join(", "), 0, is_unused),
                layers: layers(id, size(&summary["Size"]), &history),
            });
        }
        let measured = tally(images);
        MeasuredImages { bytes: measured.bytes.max(size(&storage.usage["LayersSize"])), ..measured }
    }

    /// Removes an image tag by tag. The engine would otherwise need force, which also removes an
    /// image that is in use.
    pub async fn remove_image(&self, listed: &StoredItem) -> Result<()> {
        let id = listed.id.as_str();
        // The image may have been removed along with one that was built on it.
        let Ok(inspection) = self.inspect_image(id).await else { return Ok(()) };
        let tags = references(&inspection["RepoTags"]);
        ensure!(
            item(id, &tags.join(", "), 0, true).name == listed.name,
            "its tags have changed since it was listed"
        );
        for name in if tags.is_empty() { vec![id] } else { tags } {
            self.free(&format!("DELETE /images/{}", escaped(name)), "remove the image").await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Four images on one base. Each takes twice its unpacked size, as in containerd's store.
    fn measure(used: &str) -> MeasuredImages {
        let image = |id: &str| {
            let history = json!([{"CreatedBy": id, "Size": 1}, {"CreatedBy": "base", "Size": 20}]);
            Image { item: item(id, id, 0, id != used), layers: layers(id, 42, &history) }
        };
        tally(["a", "b", "c", "d"].map(image).into())
    }

    #[test]
    fn a_shared_base_counts_once_and_is_freed_only_with_all_its_images() {
        let all_unused = measure("none");
        assert_eq!((all_unused.bytes, all_unused.unused_bytes), (48, 48));
        assert!(all_unused.items.iter().all(|image| image.bytes == 2));
        assert_eq!(measure("a").unused_bytes, 6);
    }
}
