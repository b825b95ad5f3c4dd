//! A node image with kind's own entrypoint, units and containerd settings, unchanged. The programs
//! under them are those of the assembled image. docs/contributing.md lists what else differs.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use slipway_images::Silent;
use slipway_images::archive::TarWriter;
use slipway_images::conda::Programs;
use slipway_images::debian::Lock;
use slipway_images::debian::deb::{self, Entry};

use super::storage::Storage;
use crate::{Kit, Run};

pub const REPOSITORIES: [&str; 3] = ["kindest/node", "envoyproxy/envoy", "library/busybox"];
pub const BALANCER_TAG: &str = "v1.36.2";
const KIND_SOURCE: &str = "pool/main/k/kind/kind_0.27.0.orig.tar.gz";
const KIND_SHA256: &str = "841dd2fdc5c194e1ea49f36204cce33a943285862303713a1baa5d2073cdb0d9";
const KIND_FILES: &str = "kind-0.27.0/images/base/files";
const UNITS: &str = "etc/systemd/system";
const ENVOY: &str = "usr/local/bin/envoy";

/// What is kept of the assembled image's top layer: Kubernetes, and the stand-ins for the preloaded
/// images, kindnet and the local path provisioner.
const KEPT: [&str; 9] = [
    "usr/bin/kube",
    "kind/version",
    "kind/every-node.tar",
    "kind/control-plane.tar",
    "kind/manifests/",
    "kind/bin/",
    "etc/systemd/system/import-images",
    "etc/systemd/system/local-volumes",
    "etc/systemd/system/pod-network",
];
const STAND_INS: [(&str, &str); 2] = [
    ("containerd", "[Unit]\nWants=import-images.service\n"),
    (
        "kubelet",
        "[Unit]\nWants=local-volumes.service pod-network.service\n\
         [Service]\nExecStartPre=systemctl start import-images.service\nTimeoutStartSec=infinity\n",
    ),
];

fn for_each_file(
    tar: impl io::Read,
    mut visit: impl FnMut(&str, u32, u64, &mut dyn io::Read) -> io::Result<()>,
) -> Result<()> {
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() {
            let path = entry.path()?.to_string_lossy().into_owned();
            visit(&path, entry.header().mode()?, entry.size(), &mut entry)?;
        }
    }
    Ok(())
}

fn add_kinds_files(layer: &mut TarWriter) -> Result<()> {
    let source = File::open(crate::debian_source(KIND_SOURCE, KIND_SHA256)?)?;
    for_each_file(flate2::read::GzDecoder::new(source), |path, _, size, contents| {
        let Some(path) = path.strip_prefix(KIND_FILES) else { return Ok(()) };
        layer.stream(&path[1..], if path.contains("/bin/") { 0o755 } else { 0o644 }, size, contents)
    })
}

/// What kind's Dockerfile does besides copying its files.
fn add_kinds_set_up(layer: &mut TarWriter, scratch: &Path) -> Result<()> {
    for unit in ["containerd", "kubelet", "undo-mount-hacks"] {
        let link = format!("{UNITS}/multi-user.target.wants/{unit}.service");
        layer.symlink(&link, &format!("/{UNITS}/{unit}.service"))?;
    }
    layer.symlink(&format!("{UNITS}/systemd-binfmt.service"), "/dev/null")?;
    for target in ["multi-user", "local-fs"] {
        layer.file(
            &format!("usr/lib/systemd/system/{target}.target.wants/.wh..wh..opq"),
            0o644,
            b"",
        )?;
    }
    layer.file(
        "usr/lib/systemd/system/sysinit.target.wants/.wh.systemd-tmpfiles-setup.service",
        0o644,
        b"",
    )?;
    layer.file("etc/systemd/journald.conf.d/kind.conf", 0o644, b"[Journal]\nReadKMsg=no\n")?;
    layer.directory("etc/kubernetes/manifests", 0o755)?;
    layer.symlink("usr/local/bin/containerd", "/usr/bin/containerd")?;
    layer.symlink("opt/cni/bin", "/usr/lib/cni")?;

    let (lock, cache) = crate::packages()?;
    for (_, package) in lock.fetch(&["kind-node"], &cache, &Silent)? {
        deb::for_each_file(&package, |path, mode, entry| match entry {
            Entry::File { size, contents } => Ok(layer.stream(path, mode, size, contents)?),
            Entry::Symlink { target } => Ok(layer.symlink(path, &target)?),
            // Podman refuses a layer that has a path twice.
            Entry::Directory => Ok(()),
        })?;
    }
    crate::extract(&Lock::built_in()?, "containerd", "usr/bin/ctr", &scratch.join("ctr"))?;
    let mut spec = Command::new(scratch.join("ctr")).args(["oci", "spec"]).json();
    spec["hooks"]["createContainer"] = json!([{ "path": "/kind/bin/mount-product-files.sh" }]);
    spec["process"].as_object_mut().context("ctr gave no process")?.remove("rlimits");
    Ok(layer.file("etc/containerd/cri-base.json", 0o644, spec.to_string().as_bytes())?)
}

/// Returns the node image's digest.
fn fill(storage: &Storage, kit: &Kit, assembled: &Path, version: &str) -> Result<String> {
    let scratch = tempfile::tempdir_in(&storage.0)?;
    let file = |name: &str| scratch.path().join(name);
    tar::Archive::new(File::open(assembled)?).unpack(&scratch)?;
    let manifest: Value = serde_json::from_slice(&fs::read(file("manifest.json"))?)?;
    let [system, top] =
        [0, 1].map(|index| file(manifest[0]["Layers"][index].as_str().unwrap_or_default()));

    let mut node = TarWriter::create(&file("node"))?;
    let mut balancer = TarWriter::create(&file("balancer"))?;
    // This hides the units that the assembled image masks.
    node.file(&format!("{UNITS}/.wh..wh..opq"), 0o644, b"")?;
    for_each_file(File::open(top)?, |path, mode, size, contents| match path {
        ENVOY => balancer.stream(path, mode, size, contents),
        _ if KEPT.iter().any(|kept| path.starts_with(kept)) => {
            node.stream(path, mode, size, contents)
        }
        _ => Ok(()),
    })?;
    for (unit, text) in STAND_INS {
        node.file(&format!("{UNITS}/{unit}.service.d/stand-ins.conf"), 0o644, text.as_bytes())?;
    }
    add_kinds_files(&mut node)?;
    add_kinds_set_up(&mut node, scratch.path())?;
    node.finish().and(balancer.finish())?;

    let system = storage.add_packed_layer(&system)?;
    let [nodes, envoy, busybox] = REPOSITORIES;
    storage.add_image(
        busybox,
        "latest",
        &[&storage.add_packed_layer(&kit.busybox_image())?],
        json!({}),
    )?;
    storage.add_image(
        envoy,
        BALANCER_TAG,
        &[&system, &storage.add_packed_layer(&file("balancer"))?],
        json!({}),
    )?;
    let config = json!({
        "Entrypoint": ["/usr/local/bin/entrypoint", "/sbin/init"], "Env": ["container=docker"], "StopSignal": "SIGRTMIN+3",
    });
    // Unpacking this one too would take an emulated guest a minute.
    storage.add_image(nodes, version, &[&system, &storage.add_plain_layer(&file("node"))?], config)
}

/// Returns the registry's directory, and the node image's name.
pub fn publish(kit: &Kit) -> Result<(PathBuf, String)> {
    let assembled =
        kit.build_images(&["--node-image", "assembled"])?.pop().context("no node image")?;
    let version = Programs::built_in()?.kubernetes;
    let mut key = DefaultHasher::new();
    let recipe = [
        include_str!("kind_node.rs"),
        include_str!("storage.rs"),
        include_str!("../../fixtures/packages.amd64.lock"),
    ];
    (assembled.parent().and_then(Path::file_name), recipe).hash(&mut key);
    let root = Kit::cached(&format!("hub-{:016x}", key.finish()), |root| {
        let digest = fill(&Storage(root.into()), kit, &assembled, &version)?;
        Ok(fs::write(root.join("digest"), digest)?)
    })?;
    let name = format!(
        "docker.io/{}:{version}@{}",
        REPOSITORIES[0],
        fs::read_to_string(root.join("digest"))?
    );
    Ok((root, name))
}
