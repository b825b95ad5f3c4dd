//! What the guest does for each node of a cluster: it blocks the cluster's ranges, and installs the
//! [image service](crate::node_images). The data disk records both, in a directory for each node.

mod ranges;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::{AGENT_PATH, DATA_DISK};
use slipway_guest::clusters::{NODE_RECORDS, Wanted};

use self::ranges::Range;
use crate::{host_route, images};

pub const KUBEADM_CONFIGURATION: &str = "/kind/kubeadm.conf";
const INSTALL_IMAGE_SERVICE: &str = include_str!("image-service.sh");
const ADD_HOST_ROUTE: &str = include_str!("host-route.sh");
/// The files in a node's directory.
const RANGES: &str = "ranges";
const IMAGE_SERVICE: &str = "image-service";

fn directory() -> PathBuf {
    Path::new(DATA_DISK).join(NODE_RECORDS)
}

fn known_nodes() -> Vec<String> {
    let entries = fs::read_dir(directory()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

fn recorded(node: &str, file: &str) -> String {
    fs::read_to_string(directory().join(node).join(file)).unwrap_or_default()
}

fn record(node: &str, file: &str, text: &str) -> io::Result<()> {
    let place = directory().join(node);
    fs::create_dir_all(&place)?;
    fs::write(place.join(file), text)?;
    File::open(place.join(file))?.sync_all()
}

fn recorded_ranges() -> BTreeSet<Range> {
    let lists: Vec<String> = known_nodes().iter().map(|node| recorded(node, RANGES)).collect();
    lists.iter().flat_map(|list| list.lines()).filter_map(Range::parse).collect()
}

/// Runs at boot, before the engine starts the nodes.
pub fn block_recorded_ranges() -> Result<()> {
    recorded_ranges().into_iter().try_for_each(Range::block)
}

/// `configuration` is the node's kubeadm configuration.
pub fn block_ranges(client: &Path, node: &str, configuration: &str) -> Result<()> {
    let ranges = Range::all_in(configuration);
    ranges.iter().copied().try_for_each(Range::block)?;
    let [network, _] = crate::boot_config()?.networks;
    if ranges.iter().any(|range| host_route::is_covering(range.0, &network)) {
        let subnet = network.subnet().to_string();
        run_client(
            client,
            &["exec", node, "sh", "-c", ADD_HOST_ROUTE, "slipway", &subnet],
            Stdio::null(),
        )?;
    }
    let lines: Vec<String> = ranges.iter().map(Range::to_string).collect();
    Ok(record(node, RANGES, &lines.join("\n"))?)
}

/// Unblocks the node's ranges, unless another node has them too.
pub fn forget(node: &str) -> Result<()> {
    let before = recorded_ranges();
    match fs::remove_dir_all(directory().join(node)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        outcome => outcome?,
    }
    for range in before.difference(&recorded_ranges()) {
        // The user may have removed the route already.
        let _ = range.unblock();
    }
    Ok(())
}

/// Runs the engine's client, and returns what it printed.
fn run_client(client: &Path, arguments: &[&str], input: Stdio) -> Result<String> {
    let output = Command::new(client).args(arguments).stdin(input).output();
    let output = output.with_context(|| format!("cannot run {}", client.display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Does nothing if the node has this agent already.
pub fn install_image_service(client: &Path, node: &str) -> Result<()> {
    let path = format!("/{AGENT_PATH}");
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&path)?);
    let version = format!("{:x}", hasher.finish());
    if recorded(node, IMAGE_SERVICE) != version {
        let agent = File::open(path)?;
        run_client(client, &["exec", "-i", node, "sh", "-c", INSTALL_IMAGE_SERVICE], agent.into())?;
        record(node, IMAGE_SERVICE, &version)?;
    }
    Ok(())
}

/// Reads the desired state, a [`Wanted`], from standard input and applies it.
pub fn settle() -> Result<()> {
    let wanted: Wanted = serde_json::from_reader(io::stdin().lock())?;
    let client = Path::new(&wanted.client);
    for node in known_nodes().iter().filter(|node| !wanted.existing_nodes.contains(node)) {
        forget(node).with_context(|| format!("cannot forget the node {node}"))?;
    }
    let listed = wanted.listed_images.join("\n");
    if fs::read_to_string(images::listed_path()).unwrap_or_default() != listed {
        fs::write(images::listed_path(), listed).context("cannot store the images of `load`")?;
    }
    for node in &wanted.running_nodes {
        if recorded(node, RANGES).is_empty() {
            run_client(client, &["exec", node, "cat", KUBEADM_CONFIGURATION], Stdio::null())
                .and_then(|configuration| block_ranges(client, node, &configuration))
                .with_context(|| format!("cannot block the Service and pod ranges of {node}"))?;
        }
        if wanted.installs_image_service {
            install_image_service(client, node)
                .with_context(|| format!("cannot install the image service in {node}"))?;
        }
    }
    Ok(())
}
