//! Assembles a kind node image from Debian packages and a set of Kubernetes binaries.

mod container;
mod preload;

use std::fs::{File, OpenOptions};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::container::{Image, Layer};
use crate::builder::Installation;
use crate::conda::{self, Programs};
use crate::debian::Lock;
use crate::kernel::KernelFlavor;
use crate::{BuilderVm, Cache, Progress, RecipeFile, digest, recipe_files};

/// Raise this when a change to the code, rather than to a recipe, changes what is assembled.
const REVISION: &str = "1";
const FINISH: &str = include_str!("../../recipes/node/finish.sh");
const ON_THE_NODE: [&str; 3] = ["kubeadm", "kubelet", "kubectl"];
const IN_PODS: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];

const FILES: &[RecipeFile] = recipe_files! { "node":
    "containerd.conf" => "etc/systemd/system/containerd.service.d/node.conf", 0o644;
    "containerd.toml" => "etc/containerd/config.toml", 0o644;
    "default-cni.yaml" => "kind/manifests/default-cni.yaml", 0o644;
    "default-storage.yaml" => "kind/manifests/default-storage.yaml", 0o644;
    "entrypoint.sh" => "usr/local/bin/entrypoint", 0o755;
    "envoy.sh" => "usr/local/bin/envoy", 0o755;
    "import-images.service" => "etc/systemd/system/import-images.service", 0o644;
    "import-images.sh" => "kind/bin/import-images", 0o755;
    "init-scope.conf" => "etc/systemd/system/init.scope.d/node.conf", 0o644;
    "kubelet.service" => "etc/systemd/system/kubelet.service", 0o644;
    "kubelet.slice" => "etc/systemd/system/kubelet.slice", 0o644;
    "kubernetes.target" => "etc/systemd/system/kubernetes.target", 0o644;
    "local-volumes.service" => "etc/systemd/system/local-volumes.service", 0o644;
    "local-volumes.sh" => "kind/bin/local-volumes", 0o755;
    "patient-probes.json" => "kind/patient-probes/etcd+json.json", 0o644;
    "patient-probes.json" => "kind/patient-probes/kube-apiserver+json.json", 0o644;
    "patient-probes.json" => "kind/patient-probes/kube-controller-manager+json.json", 0o644;
    "patient-probes.json" => "kind/patient-probes/kube-scheduler+json.json", 0o644;
    "pod-network.service" => "etc/systemd/system/pod-network.service", 0o644;
    "pod-network.sh" => "kind/bin/pod-network", 0o755;
    "targets.conf" => "etc/systemd/system/multi-user.target.d/node.conf", 0o644;
};

/// All that goes into a node image but its packages and binaries.
pub(crate) fn recipe() -> impl Iterator<Item = &'static str> {
    let scripts = [
        REVISION,
        FINISH,
        conda::RECIPE,
        preload::ETCD_WRAPPER,
        preload::COREDNS_WRAPPER,
        preload::IPTABLES_WRAPPER,
    ];
    scripts.into_iter().chain(FILES.iter().flat_map(|file| [file.path, file.contents]))
}

/// Where a node's Kubernetes comes from.
#[derive(Clone, Debug)]
pub enum Binaries {
    /// The pinned release of conda-forge.
    CondaForge,
    /// A directory such as `server/bin` of a Kubernetes release. `version` is like `v1.34.3`.
    Directory { path: PathBuf, version: String },
}

struct Sources<'a> {
    lock: &'a Lock,
    cache: &'a Cache,
    progress: &'a dyn Progress,
}

impl Binaries {
    pub fn version(&self) -> Result<String> {
        Ok(match self {
            Self::CondaForge => Programs::built_in()?.kubernetes,
            Self::Directory { version, .. } => version.clone(),
        })
    }

    fn path(&self, name: &str, from: &Sources) -> Result<PathBuf> {
        match self {
            Self::CondaForge => Programs::built_in()?.fetch(name, from.cache, from.progress),
            Self::Directory { path, .. } => Ok(path.join(name)),
        }
    }

    /// The SHA-256 of each of a directory's programs.
    pub fn fingerprints(&self) -> Result<Vec<String>> {
        let Self::Directory { path, .. } = self else { return Ok(Vec::new()) };
        let names = [&ON_THE_NODE[..], &IN_PODS].concat();
        let fingerprint = |name: &&str| {
            digest::of_file(&path.join(name)).with_context(|| {
                format!(
                    "cannot read {name} in {}, which must hold {}",
                    path.display(),
                    names.join(", ")
                )
            })
        };
        names.iter().map(fingerprint).collect()
    }
}

#[derive(Clone, Debug)]
pub struct NodeImage {
    /// The name that the engine knows it by once it has loaded the archive.
    pub tag: String,
    pub archive: PathBuf,
}

impl NodeImage {
    /// The image for `binaries`, assembled unless the cache has it.
    pub fn ensure(
        binaries: &Binaries,
        vm: &dyn BuilderVm,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let lock = cache.packages()?;
        let system = Installation {
            flavor: KernelFlavor::Cloud,
            title: "the node image",
            lock: &lock,
            sets: &["node"],
            finish_script: FINISH,
            with_kernel_modules: false,
            excerpt: None,
        };
        let version = binaries.version()?;
        let system_key = system.cache_key();
        let fingerprints = binaries.fingerprints()?;
        let key = digest::cache_key(
            [version.as_str(), &system_key]
                .into_iter()
                .chain(recipe().map(|text| -> &str { text }))
                .chain(lock.select(&preload::SETS).into_iter().map(|p| p.sha256.as_str()))
                .chain(fingerprints.iter().map(String::as_str)),
        );
        let tag = format!("slipway.local/node:{}-{key}", version.replace('+', "_"));
        let from = Sources { lock: &lock, cache, progress };

        let directory = cache.entry(&format!("node-{key}"), progress, |directory| {
            // The system does not depend on the Kubernetes version, so it is cached by itself.
            let base = cache.entry(&format!("node-base-{system_key}"), progress, |base| {
                system.run(&base.join("layer.tar"), vm, cache, progress)?;
                trim_to_archive(&base.join("layer.tar"))
            })?;
            let scratch = tempfile::tempdir_in(directory)?;
            let top = kubernetes_layer(scratch.path(), binaries, &version, &from)?;
            let layers = vec![Layer::open(base.join("layer.tar"))?, top];
            let entrypoint = vec!["/usr/local/bin/entrypoint", "/sbin/init"];
            let mut image = Image::new(tag.clone(), layers, entrypoint);
            image.environment.push("container=docker");
            // systemd's signal for an orderly halt.
            image.stop_signal = Some("SIGRTMIN+3");
            container::write_archive(&directory.join("image.tar"), &[image])
        })?;
        Ok(Self { tag, archive: directory.join("image.tar") })
    }
}

fn kubernetes_layer(
    scratch: &Path,
    binaries: &Binaries,
    version: &str,
    from: &Sources,
) -> Result<Layer> {
    preload::write_archives(scratch, binaries, from)?;
    from.progress.step(&format!("Assembling the node image for Kubernetes {version}"));
    Layer::write(scratch.join("kubernetes.tar"), |tar| {
        for name in ON_THE_NODE {
            tar.copy(&format!("usr/bin/{name}"), 0o755, &binaries.path(name, from)?)?;
        }
        for name in preload::ARCHIVES {
            tar.copy(&format!("kind/{name}"), 0o644, &scratch.join(name))?;
        }
        tar.file("kind/version", 0o644, version.as_bytes())?;
        Ok(tar.recipe_files(FILES)?)
    })
}

/// Cuts the builder's output disk down to the tar archive on it.
fn trim_to_archive(disk: &Path) -> Result<()> {
    let mut end = 0;
    for entry in tar::Archive::new(File::open(disk)?).entries_with_seek()? {
        let entry = entry.context("the builder machine wrote a damaged archive")?;
        end = entry.raw_file_position() + entry.size().next_multiple_of(512);
    }
    let end_marker = 1024;
    Ok(OpenOptions::new().write(true).open(disk)?.set_len(end + end_marker)?)
}
