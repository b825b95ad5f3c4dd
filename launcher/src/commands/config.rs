//! `config` and `allow`.

use anyhow::Result;
use serde_json::json;

use super::wishes::Wishes;
use crate::cli::{ConfigCommand, MachineFlags};
use crate::config::consent::{self, Purpose};
use crate::config::{self, Size};
use crate::error::bad_input;
use crate::machine::Machine;
use crate::paths::Paths;
use crate::{ui, yaml};

pub fn allow(machine: &Machine, paths: &Paths, revoke: bool) -> Result<()> {
    let flags = &MachineFlags::default();
    // A sandbox has less to begin with, so more of the mounts count. Only a machine can do without a kind file.
    let read = |is_sandbox| Wishes::read(machine, paths, flags, is_sandbox);
    let wishes = read(true).or_else(|_| read(false))?;
    let Some(consent) = wishes.consent() else {
        bad_input!("there is no slipway.yaml here; run this in the project's directory");
    };
    let file = consent.project.file.display();
    if revoke {
        consent.revoke(paths)?;
        return ui::print(format_args!("{file} is no longer allowed."));
    }
    consent.give(paths)?;
    let mut keys = consent.reaching_keys(Purpose::Machine);
    keys.extend(
        consent.reaching_keys(Purpose::Sandbox).into_iter().filter(|own| own.0 == "sandbox_allows"),
    );
    ui::print(
        format!("{file} is allowed, until it changes.\n{}", consent::describe(&keys)).trim_end(),
    )
}

pub fn run(machine: &Machine, paths: &Paths, command: &ConfigCommand) -> Result<()> {
    match command {
        ConfigCommand::Template => ui::print(config::COMMENTED_DEFAULTS),
        ConfigCommand::Schema => ui::print(config::SCHEMA),
        ConfigCommand::Check(flags) => match Wishes::read(machine, paths, flags, false)?.file {
            Some(file) => ui::print(format_args!("{} is valid", file.display())),
            None => ui::print("There is no settings file; the other settings are valid"),
        },
        ConfigCommand::Show { flags, format } => {
            let Wishes { settings, spec, .. } = Wishes::read(machine, paths, flags, false)?;
            let kubernetes =
                settings.kubernetes.clone().map(|section| section.0).unwrap_or_default();
            let sizes = if format.json {
                [("memory_bytes", json!(spec.memory_bytes)), ("disk_bytes", json!(spec.disk_bytes))]
            } else {
                [
                    ("memory", json!(Size(spec.memory_bytes).to_string())),
                    ("disk", json!(Size(spec.disk_bytes).to_string())),
                ]
            };
            let [(memory_key, memory), (disk_key, disk)] = sizes;
            let shown = json!({
                "cpus": spec.cpus,
                memory_key: memory,
                disk_key: disk,
                "backend": spec.backend,
                "clock_slowdown": config::values::ClockSlowdown(spec.clock_slowdown),
                "rosetta": spec.rosetta,
                "kernel": config::values::Kernel(spec.kernel),
                "engine": spec.engine,
                "containerd_tools": settings.containerd_tools,
                "load": settings.load,
                "ports": spec.ports,
                "dns": spec.dns,
                "kubernetes": {
                    "enabled": kubernetes.is_enabled(),
                    "version": kubernetes.version,
                    "kind_config": kubernetes.kind_config,
                    "node_image": kubernetes.node_image,
                    "binaries": kubernetes.binaries,
                    "load": kubernetes.load,
                },
                "clusters": settings.clusters.clone().unwrap_or_default(),
                "registry": spec.registry.map_or(json!(false), |port| json!(port)),
                "registry_mirrors": spec.registry_mirrors,
                "mirrors": settings.package_mirrors(),
                "mounts": spec.mounts,
                "ca_certificates": spec.ca_certificates,
                "env": spec.env,
                "forward_agent": spec.forward_agent,
                "sandbox_allows": settings.sandbox_allows,
                "docker": spec.docker,
                "provision": settings.provision.clone().unwrap_or_default(),
            });
            if format.json { ui::print_json(&shown) } else { ui::print(yaml::to_string(&shown)) }
        }
    }
}
