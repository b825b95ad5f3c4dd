//! Writes container images in the format of `docker save`, which every engine loads.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::archive::TarWriter;
use crate::{Architecture, digest};

const SEARCH_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An uncompressed tar file.
#[derive(Clone)]
pub struct Layer {
    path: PathBuf,
    sha256: String,
}

impl Layer {
    pub fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { sha256: digest::of_file(&path)?, path })
    }

    pub fn write(path: PathBuf, fill: impl FnOnce(&mut TarWriter) -> Result<()>) -> Result<Self> {
        let mut tar = TarWriter::create(&path)?;
        fill(&mut tar)?;
        tar.finish()?;
        Self::open(path)
    }

    fn name_in_archive(&self) -> String {
        format!("{}/layer.tar", self.sha256)
    }
}

pub struct Image {
    pub tag: String,
    pub layers: Vec<Layer>,
    pub entrypoint: Vec<&'static str>,
    pub environment: Vec<&'static str>,
    pub stop_signal: Option<&'static str>,
}

impl Image {
    pub fn new(tag: String, layers: Vec<Layer>, entrypoint: Vec<&'static str>) -> Self {
        Self { tag, layers, entrypoint, environment: vec![SEARCH_PATH], stop_signal: None }
    }

    fn configuration(&self) -> Value {
        let diff_ids: Vec<String> =
            self.layers.iter().map(|layer| format!("sha256:{}", layer.sha256)).collect();
        json!({
            "architecture": Architecture::HOST.to_string(),
            "os": "linux",
            "created": "1970-01-01T00:00:00Z",
            "config": {
                "Entrypoint": self.entrypoint,
                "Env": self.environment,
                "StopSignal": self.stop_signal,
            },
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        })
    }
}

pub fn write_archive(path: &Path, images: &[Image]) -> Result<()> {
    let mut archive = TarWriter::create(path)?;
    let mut manifest = Vec::new();
    let mut written = BTreeSet::new();
    for image in images {
        for layer in image.layers.iter().filter(|layer| written.insert(&layer.sha256)) {
            archive.copy(&layer.name_in_archive(), 0o644, &layer.path)?;
        }
        let configuration = serde_json::to_vec(&image.configuration())?;
        let name = format!("{}.json", digest::of_bytes(&configuration));
        archive.file(&name, 0o644, &configuration)?;
        let layers: Vec<String> = image.layers.iter().map(Layer::name_in_archive).collect();
        manifest.push(json!({ "Config": name, "RepoTags": [image.tag], "Layers": layers }));
    }
    archive.file("manifest.json", 0o644, &serde_json::to_vec(&manifest)?)?;
    Ok(archive.finish()?)
}
