//! The engine's images, in the form that a registry serves.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use slipway_guest::images::Store;
use tokio::sync::Mutex;

use super::blobs::{self, Digest};
use super::{IMAGE_MANIFEST, output};

const CONTENT_STORE: &str = "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256";

pub enum Manifest {
    Stored(Digest),
    /// With the image's ID.
    ToBeSaved(Digest),
}

pub struct Engine {
    store: Store,
    /// For each image's ID, its manifest and then the other blobs. Locked for the time of a save.
    saved: Mutex<HashMap<Digest, Vec<Digest>>>,
}

/// The names under which the engine may have what a pod asks for.
fn names(registry: &str, repository: &str, tag: &str, prefixes_localhost: bool) -> Vec<String> {
    let short = repository.strip_prefix("library/").unwrap_or(repository);
    let built =
        (prefixes_localhost && registry == "docker.io").then(|| format!("localhost/{short}:{tag}"));
    built.into_iter().chain([format!("{registry}/{repository}:{tag}")]).collect()
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// Takes the blobs of what `save` has written. Its layers are plain, so the configuration has their hashes.
async fn adopt(archive: &Path) -> Result<Vec<Digest>> {
    let contents = read_json(&archive.join("manifest.json"))?[0].take();
    let path = |name: &Value| archive.join(name.as_str().unwrap_or_default());
    let mut all = Vec::new();
    let mut describe = |file: &Path, digest: Digest, kind: &str| -> Result<Value> {
        let size = blobs::add(file, &digest)?;
        let kind = format!("application/vnd.oci.image.{kind}");
        let descriptor = json!({ "mediaType": kind, "digest": digest.to_string(), "size": size });
        all.push(digest);
        Ok(descriptor)
    };
    let file = path(&contents["Config"]);
    let config = describe(&file, Digest::of_file(&file).await?, "config.v1+json")?;
    let hashes = read_json(&file)?["rootfs"]["diff_ids"].take();
    let mut layers = Vec::new();
    for (index, name) in contents["Layers"].as_array().into_iter().flatten().enumerate() {
        let digest =
            hashes[index].as_str().and_then(Digest::parse).context("a layer has no hash")?;
        layers.push(describe(&path(name), digest, "layer.v1.tar")?);
    }
    let manifest = json!({ "schemaVersion": 2, "mediaType": IMAGE_MANIFEST, "config": config, "layers": layers });
    let file = archive.join("served.json");
    fs::write(&file, manifest.to_string())?;
    let digest = Digest::of_file(&file).await?;
    blobs::add(&file, &digest)?;
    Ok([vec![digest], all].concat())
}

impl Engine {
    pub fn new(store: Store) -> Self {
        Self { store, saved: Mutex::default() }
    }

    pub fn open(&self, digest: &Digest) -> Option<File> {
        match self.store {
            Store::Containerd { .. } => {
                File::open(Path::new(CONTENT_STORE).join(digest.hash())).ok()
            }
            Store::Unpacked { .. } => blobs::open(digest),
        }
    }

    fn client<'a>(&'a self, arguments: &[&'a str]) -> Vec<&'a str> {
        let client = match &self.store {
            Store::Containerd { namespace } => vec!["ctr", "--namespace", namespace],
            Store::Unpacked { client, .. } => client.iter().map(String::as_str).collect(),
        };
        [&client, arguments].concat()
    }

    pub async fn find(
        &self,
        registry: &str,
        repository: &str,
        tag: &str,
    ) -> Result<Option<Manifest>> {
        let Store::Unpacked { prefixes_localhost, .. } = self.store else {
            let filter = format!("name==\"{registry}/{repository}:{tag}\"");
            let table = output(&self.client(&["images", "list", &filter])).await?;
            return Ok(table.split_whitespace().find_map(Digest::parse).map(Manifest::Stored));
        };
        for name in names(registry, repository, tag, prefixes_localhost) {
            if let Ok(id) =
                output(&self.client(&["image", "inspect", "--format={{.Id}}", &name])).await
            {
                return Ok(
                    Digest::of_hash(id.trim_start_matches("sha256:")).map(Manifest::ToBeSaved)
                );
            }
        }
        Ok(None)
    }

    /// Puts an image among the blobs unless it is there, and returns its manifest.
    pub async fn save(&self, id: &Digest) -> Result<Digest> {
        let mut saved = self.saved.lock().await;
        let is_whole = |all: &&Vec<Digest>| all.iter().all(|own| blobs::open(own).is_some());
        if let Some(all) = saved.get(id).filter(is_whole) {
            return Ok(all[0].clone());
        }
        let archive = blobs::unfinished(id)?.with_extension("saved");
        let place = archive.to_string_lossy();
        let unpack =
            ["bash", "-o", "pipefail", "-c", r#"mkdir "$0" && "$@" | tar -x -C "$0""#, &place];
        let save = async {
            output(&[&unpack[..], &self.client(&["save", id.hash()])].concat()).await?;
            adopt(&archive).await
        };
        let outcome = save.await.with_context(|| format!("cannot save the image {id}"));
        let _ = fs::remove_dir_all(&archive).and_then(|()| blobs::trim());
        Ok(saved.entry(id.clone()).insert_entry(outcome?).get()[0].clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_podman_has_built_is_found_by_its_short_name() {
        assert_eq!(
            names("docker.io", "library/app", "dev", true),
            ["localhost/app:dev", "docker.io/library/app:dev"]
        );
        assert_eq!(names("docker.io", "team/app", "1", true)[0], "localhost/team/app:1");
        assert_eq!(names("ghcr.io", "app", "1", true), ["ghcr.io/app:1"]);
        assert_eq!(names("docker.io", "library/app", "1", false), ["docker.io/library/app:1"]);
    }
}
