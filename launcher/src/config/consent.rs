//! A project's `slipway.yaml` is untrusted. Its keys that reach the host take effect only after the
//! user has approved the file with exactly these contents.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::approval::Approval;
use super::cluster::plan::Plan;
use super::{Allowed, Kernel, Kubernetes, Loadable, Mount, Names, Project, Settings};
use crate::model::error::bad_input;
use crate::model::ports::Exposure;
use crate::model::text;
use crate::platform::paths::{Paths, resolved};
use crate::platform::reporter::Reporter;

const READ_FOR_IMAGES: [&str; 4] = ["binaries", "ca_certificates", "containerd_tools", "mirrors"];
const MAX_SHOWN_CHARACTERS: usize = 400;

/// What the settings are read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Machine,
    Sandbox,
    Images,
}

pub struct Consent<'a> {
    pub project: &'a Project,
    /// The settings without the project's.
    pub users: &'a Settings,
    pub outside_mounts: &'a [Mount],
    /// The egress that the project allows a sandbox beyond the user's own `allow`.
    pub further_egress: &'a [Allowed],
    pub plans: &'a [Plan],
}

/// Removes unset keys, so that adding a setting to Slipway does not invalidate an approval.
fn pruned(mut value: Value) -> Value {
    match &mut value {
        Value::Object(map) => {
            map.retain(|_, child| !child.is_null());
            map.values_mut().for_each(|child| *child = pruned(child.take()));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| *item = pruned(item.take())),
        _ => {}
    }
    value
}

impl Consent<'_> {
    fn is_outside(&self, path: &Path) -> bool {
        !resolved(path).starts_with(resolved(&self.project.file.with_file_name("")))
    }

    fn clusters(&self) -> impl Iterator<Item = &Kubernetes> {
        self.project.settings.cluster_sections()
    }

    fn archives(&self) -> impl Iterator<Item = &PathBuf> {
        let lists = self
            .project
            .settings
            .load
            .iter()
            .chain(self.clusters().flat_map(|cluster| &cluster.load));
        lists.flat_map(|list| &list.0).filter_map(|item| match item {
            Loadable::Archive(path) => Some(path),
            Loadable::Image(_) => None,
        })
    }

    /// The plans whose kind configuration the project names.
    fn project_plans(&self) -> impl Iterator<Item = &Plan> {
        let is_of_project = |plan: &&Plan| {
            plan.kind_file.is_some()
                && self.clusters().any(|cluster| cluster.kind_config == plan.kind_file)
        };
        self.plans.iter().filter(is_of_project)
    }

    /// Returns each key that reaches the host, with its value. A machine shares the home directory
    /// and outlives the command, so for a machine this includes every key that chooses what runs as
    /// root in the guest.
    pub fn reaching_keys(&self, purpose: Purpose) -> Vec<(&'static str, Value)> {
        let is_sandbox = purpose != Purpose::Machine;
        // No `..`, so that a new setting does not compile until it is classified here.
        let Settings {
            cpus: _,
            memory: _,
            disk: _,
            backend: _,
            clock_slowdown: _,
            rosetta: _,
            full_sync,
            engine: _,
            registry: _,
            names,
            idle_sleep: _,
            clusters_sleep: _,
            mounts: _,
            kubernetes: _,
            clusters: _,
            kernel,
            containerd_tools,
            ports,
            dns,
            dns_hosts,
            host_loopback: _,
            registry_mirrors,
            mirrors,
            ca_certificates,
            env,
            load: _,
            forward_agent,
            sandbox_allows,
            allow: _,
            allow_preparing: _,
            secrets,
            cache: _,
            docker,
            provision,
        } = &self.project.settings;
        let archives = self.archives().filter(|path| self.is_outside(path));
        let is_reaching = |path: &&PathBuf| !is_sandbox || self.is_outside(path);
        let kind_files = self.project_plans().filter_map(|plan| {
            let file = plan.kind_file.as_ref()?;
            (self.is_outside(file) || !is_sandbox && plan.config.chooses_programs()).then_some(file)
        });
        let extra_mounts =
            self.project_plans().flat_map(|plan| plan.config.mounts()).map(|(source, _)| source);
        // A sandbox's ports stay on the loopback, whatever the setting says.
        let users_ports = self.users.ports.unwrap_or(Exposure::usual());
        let opens_ports = |wanted: &Exposure| match is_sandbox {
            true => *wanted > users_ports && users_ports == Exposure::None,
            false => *wanted > users_ports.min(Exposure::Loopback),
        };
        let ports = ("ports", json!(ports.filter(opens_ports)));
        let opens_names =
            |wanted: &Names| *wanted != Names::Off && self.users.names == Some(Names::Off);
        let mut keys = vec![
            ("mounts", json!(self.outside_mounts)),
            ("forward_agent", json!(forward_agent.as_ref().filter(|switch| switch.0))),
            ("dns", json!(dns)),
            ("dns_hosts", json!(dns_hosts)),
            ("ca_certificates", json!(ca_certificates)),
            ("mirrors", json!(mirrors)),
            ("registry_mirrors", json!(registry_mirrors)),
            ("containerd_tools", json!(containerd_tools)),
            ("kernel", json!(kernel.as_ref().and_then(Kernel::directory).filter(is_reaching))),
            ("load", json!(archives.collect::<Vec<_>>())),
            (
                "binaries",
                json!(
                    self.clusters()
                        .flat_map(|cluster| &cluster.binaries)
                        .filter(is_reaching)
                        .collect::<Vec<_>>()
                ),
            ),
            ("kind_config", json!(kind_files.collect::<Vec<_>>())),
            ("extraMounts", json!(extra_mounts.collect::<Vec<_>>())),
        ];
        let images = self.clusters().flat_map(|cluster| &cluster.node_image);
        let controllers: Vec<_> =
            self.clusters().flat_map(|cluster| &cluster.ingress_image).collect();
        let metrics_servers: Vec<_> =
            self.clusters().flat_map(|cluster| &cluster.metrics_image).collect();
        let images: Vec<_> =
            images.filter(|name| !name.0.eq_ignore_ascii_case("assembled")).collect();
        match purpose {
            Purpose::Images => keys.retain(|(key, _)| READ_FOR_IMAGES.contains(key)),
            Purpose::Sandbox => keys.extend([
                ("sandbox_allows", json!(sandbox_allows)),
                ("allow", json!(self.further_egress)),
                ("secrets", json!(secrets)),
                ports,
            ]),
            Purpose::Machine => keys.extend([
                ("full_sync", json!(full_sync.as_ref().filter(|switch| !switch.0))),
                ("provision", json!(provision)),
                ("env", json!(env)),
                ("docker", json!(docker)),
                ("node_image", json!(images)),
                ("ingress_image", json!(controllers)),
                ("metrics_image", json!(metrics_servers)),
                ports,
                ("names", json!(names.filter(opens_names))),
            ]),
        }
        let keys = keys.into_iter().map(|(key, value)| (key, pruned(value)));
        keys.filter(|(_, value)| ![json!(null), json!([]), json!({})].contains(value)).collect()
    }

    /// The path of the project's approval, in a directory that no guest can write.
    fn file(&self, paths: &Paths) -> PathBuf {
        let name =
            slipway_images::sha256_of_bytes(self.project.file.as_os_str().as_encoded_bytes());
        paths.config.join("allowed").join(format!("{name}.json"))
    }

    /// Returns the digest and the mounts of each kind file that the project names, whether or not
    /// this command's flags use it. A plan's copy is preferred, because the file may have changed
    /// since the plan read it.
    fn kind_files(&self) -> Vec<(String, Vec<PathBuf>)> {
        let describe = |file: &PathBuf| {
            let planned =
                self.plans.iter().find(|plan| plan.kind_file.as_ref() == Some(file)).cloned();
            let alone = Kubernetes { kind_config: Some(file.clone()), ..Kubernetes::default() };
            let plan = planned.or_else(|| Plan::new(None, &alone).ok())?;
            Some((
                plan.config_digest,
                plan.config.mounts().flat_map(|(source, _)| std::path::absolute(source)).collect(),
            ))
        };
        self.clusters().flat_map(|cluster| &cluster.kind_config).filter_map(describe).collect()
    }

    /// Hashes the settings, the kind configurations and the target of each path, because a symbolic
    /// link can be changed.
    fn digest(&self) -> String {
        let settings = &self.project.settings;
        let (kind, extra_mounts): (Vec<_>, Vec<_>) = self.kind_files().into_iter().unzip();
        let mounts = settings.mount_list().iter().map(|mount| &mount.path);
        let named = mounts.chain(self.archives()).chain(extra_mounts.iter().flatten());
        let targets: Vec<String> =
            named.map(|path| resolved(path).to_string_lossy().into()).collect();
        let whole = json!([pruned(json!(settings)), targets, kind]).to_string();
        slipway_images::sha256_of_bytes(whole.as_bytes())
    }

    /// Approves the whole file.
    pub fn give(&self, paths: &Paths) -> Result<()> {
        Approval::of_whole(&self.project.file, self.digest()).write(&self.file(paths))
    }

    pub fn revoke(&self, paths: &Paths) -> Result<()> {
        let file = self.file(paths);
        if !file.exists() {
            return Ok(());
        }
        fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))
    }

    /// Prompts for approval in an interactive session, and otherwise fails. A yes approves only the
    /// keys that were shown.
    pub fn require(&self, paths: &Paths, purpose: Purpose, reporter: &Reporter) -> Result<()> {
        let mut keys = self.reaching_keys(purpose);
        if keys.is_empty() {
            return Ok(());
        }
        let digest = self.digest();
        let stored = Approval::read(&self.file(paths))?;
        let has_changed = stored.as_ref().is_some_and(|approval| approval.sha256 != digest);
        let current = stored.filter(|_| !has_changed);
        let mut approval =
            current.unwrap_or_else(|| Approval::of_nothing(&self.project.file, digest));
        keys.retain(|key| !approval.covers(key));
        if keys.is_empty() {
            return Ok(());
        }
        let file = self.project.file.display();
        let state = if has_changed { "has changed, and " } else { "" };
        let question =
            format!("{file} {state}reaches your host through these keys:\n{}", describe(&keys));
        if reporter.is_interactive() && reporter.confirm(&format!("{question}\nAllow that?"))? {
            approval.add(&keys);
            return approval.write(&self.file(paths));
        }
        bad_input!(
            "{question}\nIf you trust the file, run `slipway allow` in its directory, or name it with -f"
        )
    }
}

pub fn describe(keys: &[(&str, Value)]) -> String {
    let line = |(key, value): &(&str, Value)| {
        let value = text::printable(&value.to_string());
        let more = if value.chars().count() > MAX_SHOWN_CHARACTERS { " and more" } else { "" };
        format!("  {key}: {value:.MAX_SHOWN_CHARACTERS$}{more}")
    };
    keys.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_not_set_is_no_part_of_a_consent() {
        assert_eq!(
            pruned(json!({ "a": null, "b": [{ "c": null, "d": 1 }] })),
            json!({ "b": [{ "d": 1 }] })
        );
    }

    #[test]
    fn a_value_that_is_cut_short_says_so() {
        let is_cut =
            |length| describe(&[("env", "x".repeat(length).into())]).ends_with(" and more");
        assert_eq!([0, 2].map(|quotes| is_cut(MAX_SHOWN_CHARACTERS - quotes)), [true, false]);
    }
}
