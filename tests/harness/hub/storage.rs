//! Writes images into the directory that the registry serves.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use slipway_images::{Architecture, sha256_of_file};

const MEDIA: &str = "application/vnd.oci.image";
const SEARCH_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Storage(pub PathBuf);

pub struct Layer {
    descriptor: Value,
    /// Of the plain tar file.
    diff_id: String,
}

impl Storage {
    fn place(&self, path: &str) -> Result<PathBuf> {
        let path = self.0.join("docker/registry/v2").join(path);
        fs::create_dir_all(path.with_file_name(""))?;
        Ok(path)
    }

    /// Moves `file` in, and returns its descriptor.
    fn add_blob(&self, file: &Path, kind: &str) -> Result<Value> {
        let hash = sha256_of_file(file)?;
        let size = file.metadata()?.len();
        fs::rename(file, self.place(&format!("blobs/sha256/{}/{hash}/data", &hash[..2]))?)?;
        Ok(
            json!({ "mediaType": format!("{MEDIA}.{kind}"), "digest": format!("sha256:{hash}"), "size": size }),
        )
    }

    fn add_document(&self, document: &Value, kind: &str) -> Result<Value> {
        let file = self.0.join("document");
        fs::write(&file, document.to_string())?;
        self.add_blob(&file, kind)
    }

    /// Moves the tar file in.
    pub fn add_plain_layer(&self, tar: &Path) -> Result<Layer> {
        let diff_id = format!("sha256:{}", sha256_of_file(tar)?);
        Ok(Layer { descriptor: self.add_blob(tar, "layer.v1.tar")?, diff_id })
    }

    pub fn add_packed_layer(&self, tar: &Path) -> Result<Layer> {
        let diff_id = format!("sha256:{}", sha256_of_file(tar)?);
        let file = self.0.join("packed");
        let mut packed = GzEncoder::new(File::create(&file)?, Compression::fast());
        io::copy(&mut File::open(tar)?, &mut packed)?;
        packed.finish()?;
        Ok(Layer { descriptor: self.add_blob(&file, "layer.v1.tar+gzip")?, diff_id })
    }

    /// As on the hub, the tag names an index of several platforms. Returns its digest.
    pub fn add_image(
        &self,
        repository: &str,
        tag: &str,
        layers: &[&Layer],
        mut config: Value,
    ) -> Result<String> {
        let link = |directory: &str, descriptor: &Value| -> Result<String> {
            let digest = descriptor["digest"].as_str().unwrap_or_default();
            let directory = directory.replace("DIGEST", &digest.replace(':', "/"));
            fs::write(self.place(&format!("repositories/{repository}/{directory}/link"))?, digest)?;
            Ok(digest.into())
        };
        let variables = config["Env"].as_array().into_iter().flatten().cloned();
        config["Env"] = variables.chain([SEARCH_PATH.into()]).collect();
        let diff_ids: Vec<&String> = layers.iter().map(|layer| &layer.diff_id).collect();
        let layers: Vec<&Value> = layers.iter().map(|layer| &layer.descriptor).collect();
        let mut manifests = Vec::new();
        for architecture in Architecture::ALL.map(|architecture| architecture.to_string()) {
            let config = json!({
                "architecture": architecture, "os": "linux", "config": config,
                "rootfs": { "type": "layers", "diff_ids": diff_ids },
            });
            let config = self.add_document(&config, "config.v1+json")?;
            layers
                .iter()
                .copied()
                .chain([&config])
                .try_for_each(|blob| link("_layers/DIGEST", blob).map(drop))?;
            let manifest = json!({
                "schemaVersion": 2, "mediaType": format!("{MEDIA}.manifest.v1+json"), "config": config, "layers": layers,
            });
            let mut manifest = self.add_document(&manifest, "manifest.v1+json")?;
            link("_manifests/revisions/DIGEST", &manifest)?;
            manifest["platform"] = json!({ "architecture": architecture, "os": "linux" });
            manifests.push(manifest);
        }
        let index = json!({ "schemaVersion": 2, "mediaType": format!("{MEDIA}.index.v1+json"), "manifests": manifests });
        let index = self.add_document(&index, "index.v1+json")?;
        link("_manifests/revisions/DIGEST", &index)?;
        link(&format!("_manifests/tags/{tag}/current"), &index)
    }
}
