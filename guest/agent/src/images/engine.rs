//! The engine's images, in the form that a registry serves.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use slipway_guest::images::Store;
use tokio::sync::Mutex;

use super::blobs::{self, Digest};
use super::origins::{self, Origin, Origins};
use super::reference::Reference;
use super::{IMAGE_MANIFEST, output};

pub const CONTENT_STORE: &str = "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256";

pub enum Manifest {
    Stored(Digest),
    /// The image with this ID must be exported first.
    ToBeSaved(Digest),
}

pub struct Found {
    pub manifest: Manifest,
    /// The image was built, loaded or tagged here, so it takes precedence over the registry's.
    pub is_local: bool,
    pub named_at: Option<u64>,
}

pub struct Engine {
    store: Store,
    /// For each image ID, the digests of its manifest and then its other blobs. Locked during a
    /// save.
    saved: Mutex<HashMap<Digest, Vec<Digest>>>,
}

/// The names under which the engine may have what a pod asks for.
fn names(registry: &str, repository: &str, tag: &str, prefixes_localhost: bool) -> Vec<String> {
    let short = repository.strip_prefix("library/").unwrap_or(repository);
    let built =
        (prefixes_localhost && registry == "docker.io").then(|| format!("localhost/{short}:{tag}"));
    built.into_iter().chain([format!("{registry}/{repository}:{tag}")]).collect()
}

fn recorded_origin(origins: &Origins, image: &Reference, id: &Digest) -> Option<Origin> {
    if origins::is_listed(image) { Some(Origin::Local) } else { origins.of(image, id) }
}

/// Whether containerd has pulled or pushed a blob under the image's repository. In `table`, from
/// `ctr content list`, commas separate both the labels and the repositories within one label.
fn has_source_label(table: &str, image: &Reference) -> bool {
    let host = image.registry.split(':').next().unwrap_or_default();
    let key = format!("containerd.io/distribution.source.{host}=");
    let Some((_, rest)) = table.split_once(&key) else { return false };
    let mut repositories = rest.split([',', '\t', '\n']).take_while(|word| !word.contains('='));
    repositories.any(|repository| repository == image.repository)
}

/// Like `has_source_label`, for Docker's classic store. `answer` lists the repository digests,
/// separated by spaces.
fn has_repository_digest(answer: &str, image: &Reference) -> bool {
    let names = answer.split(' ').filter_map(|word| Reference::parse(word.split_once('@')?.0));
    names.map(|name| Reference { tag: image.tag.clone(), ..name }).any(|name| name == *image)
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// Adds the blobs that `save` has written to the cache. The layers are uncompressed, so the image's
/// configuration has their hashes.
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

    async fn find_in_containerd(&self, image: &Reference) -> Result<Option<Found>> {
        let filter = format!("name==\"{image}\"");
        let table = output(&self.client(&["images", "list", &filter])).await?;
        let Some(digest) = table.split_whitespace().find_map(Digest::parse) else {
            return Ok(None);
        };
        let origins = Origins::read();
        let is_local = match recorded_origin(&origins, image, &digest) {
            Some(origin) => origin == Origin::Local,
            None => {
                let filter = format!("digest==\"{digest}\"");
                !has_source_label(
                    &output(&self.client(&["content", "list", &filter])).await?,
                    image,
                )
            }
        };
        let named_at = origins.named_at(image, &digest);
        Ok(Some(Found { manifest: Manifest::Stored(digest), is_local, named_at }))
    }

    pub async fn find(&self, image: &Reference) -> Result<Option<Found>> {
        let Store::Unpacked { prefixes_localhost, .. } = self.store else {
            return self.find_in_containerd(image).await;
        };
        let format = "--format={{.Id}}{{range .RepoDigests}} {{.}}{{end}}";
        let mut all = Vec::new();
        for name in names(&image.registry, &image.repository, &image.tag, prefixes_localhost) {
            let inspect = self.client(&["image", "inspect", format, &name]);
            let Ok(answer) = output(&inspect).await else { continue };
            let id = answer.split(' ').next().and_then(Digest::of_id);
            let id = id.with_context(|| format!("the engine gives {name} no ID"))?;
            let origins = Origins::read();
            let is_local = match recorded_origin(&origins, image, &id) {
                _ if name.starts_with("localhost/") => true,
                Some(origin) => origin == Origin::Local,
                // Podman gives every image a digest, also one that no registry has.
                None => prefixes_localhost || !has_repository_digest(&answer, image),
            };
            let named_at = Reference::parse(&name).and_then(|name| origins.named_at(&name, &id));
            all.push(Found { manifest: Manifest::ToBeSaved(id), is_local, named_at });
        }
        // Podman's client and Docker's give one build different names. The first name wins a tie.
        Ok(all.into_iter().rev().max_by_key(|found| (found.is_local, found.named_at)))
    }

    /// Exports an image to the blob cache unless it is there, and returns its manifest's digest.
    pub async fn save(&self, id: &Digest) -> Result<Digest> {
        let mut saved = self.saved.lock().await;
        let is_whole = |all: &&Vec<Digest>| all.iter().all(|digest| blobs::open(digest).is_some());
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
        let digests = outcome?;
        let manifest = digests[0].clone();
        saved.insert(id.clone(), digests);
        Ok(manifest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_counts_as_pulled_only_under_the_repository_that_it_came_from() {
        let table = "DIGEST\tSIZE\tAGE\tLABELS\nsha256:1\t1B\t2 days\t\
            containerd.io/distribution.source.docker.io=library/a,team/b,\
            containerd.io/distribution.source.hub.test=c,d";
        let answer = "sha256:1 a@sha256:2 team/b@sha256:2 hub.test:5000/d@sha256:2";
        for (name, is_pulled) in [
            ("a:1", true),
            ("team/b", true),
            ("hub.test:5000/d", true),
            ("b", false),
            ("ghcr.io/team/b", false),
        ] {
            let image = Reference::parse(name).unwrap();
            assert_eq!(has_source_label(table, &image), is_pulled, "{name}");
            assert_eq!(has_repository_digest(answer, &image), is_pulled, "{name}");
        }
    }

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
