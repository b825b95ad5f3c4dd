//! The stored approval of a project's file.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::error::Failure;
use crate::platform::files;

const FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Approval {
    format: u32,
    file: String,
    /// The digest of the approved settings.
    pub sha256: String,
    /// The digest of each key and value that a prompt has shown. It is absent if the whole file is
    /// approved, as it always is in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shown: Option<BTreeSet<String>>,
}

/// Each item of a list has its own digest, because flags can shorten the list.
fn digests((key, value): &(&str, Value)) -> Vec<String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let digest = |item| slipway_images::sha256_of_bytes(json!([key, item]).to_string().as_bytes());
    items.iter().map(digest).collect()
}

impl Approval {
    pub fn of_whole(file: &Path, sha256: String) -> Self {
        Self { format: FORMAT, file: file.to_string_lossy().into(), sha256, shown: None }
    }

    pub fn of_nothing(file: &Path, sha256: String) -> Self {
        Self { shown: Some(BTreeSet::new()), ..Self::of_whole(file, sha256) }
    }

    /// A damaged approval counts as none, so the user is asked again.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let stored: Value = files::read(path)?
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default();
        let format = stored["format"].as_u64().unwrap_or_default();
        ensure!(format <= FORMAT.into(), Failure::newer_format(path.display(), format));
        Ok(serde_json::from_value(stored).ok())
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::replace(path, &serde_json::to_vec(self)?)
    }

    pub fn covers(&self, key: &(&str, Value)) -> bool {
        self.shown.as_ref().is_none_or(|shown| digests(key).iter().all(|item| shown.contains(item)))
    }

    pub fn add(&mut self, keys: &[(&str, Value)]) {
        if let Some(shown) = &mut self.shown {
            shown.extend(keys.iter().flat_map(digests));
        }
    }
}
