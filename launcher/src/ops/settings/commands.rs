//! `config` and `allow`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use crate::config::consent::{self, Purpose};
use crate::config::{self, MountRules, Origins};
use crate::model::error::bad_input;
use crate::model::size::Size;
use crate::ops::Slipway;
use crate::ops::settings::resolve::{Overrides, ResolvedConfig};
use crate::store::binds::Binds;

impl Slipway {
    /// Checks the settings that `up` would use, and returns their file if there is one.
    pub fn check_settings(&self, overrides: &Overrides) -> Result<Option<PathBuf>> {
        let resolved = self.resolve_unasked(overrides, false)?;
        let binds = Binds::new(&resolved.shares, MountRules::of(&resolved.spec.mounts))
            .with_temporary_shares(&resolved.temporary_shares);
        resolved.clusters.iter().try_for_each(|plan| plan.check_mounts(&self.machine, &binds))?;
        Ok(resolved.file)
    }

    /// The settings that `up` would use, with every default filled in. Without `sizes_in_bytes`
    /// they can be saved as a settings file.
    pub fn settings(&self, overrides: &Overrides, sizes_in_bytes: bool) -> Result<Value> {
        let ResolvedConfig { settings, spec, .. } = self.resolve_unasked(overrides, false)?;
        let kubernetes = settings.kubernetes.clone().map(|section| section.0).unwrap_or_default();
        let sizes = if sizes_in_bytes {
            [("memory_bytes", json!(spec.memory_bytes)), ("disk_bytes", json!(spec.disk_bytes))]
        } else {
            [
                ("memory", json!(Size(spec.memory_bytes).to_string())),
                ("disk", json!(Size(spec.disk_bytes).to_string())),
            ]
        };
        let [(memory_key, memory), (disk_key, disk)] = sizes;
        let mut defaults_filled_in = json!({
            "cpus": spec.cpus,
            memory_key: memory,
            disk_key: disk,
            "backend": spec.backend,
            "clock_slowdown": config::values::ClockSlowdown(spec.clock_slowdown),
            "rosetta": spec.rosetta,
            "full_sync": spec.full_sync,
            "kernel": settings.kernel.clone().unwrap_or(config::values::Kernel::Debian),
            "engine": spec.engine,
            "ports": spec.ports,
            "dns": spec.dns,
            "dns_hosts": spec.dns_hosts,
            "host_loopback": !spec.has_private_loopback,
            "kubernetes": kubernetes,
            "clusters": settings.clusters.clone().unwrap_or_default(),
            "registry": spec.registry.map_or(json!(false), |port| json!(port)),
            "registry_mirrors": spec.registry_mirrors,
            "mirrors": settings.package_mirrors(),
            "mounts": spec.mounts,
            "ca_certificates": spec.ca_certificates,
            "env": spec.env,
            "forward_agent": spec.forward_agent,
            "docker": spec.docker,
            "provision": settings.provision.clone().unwrap_or_default(),
        });
        defaults_filled_in["kubernetes"]["enabled"] = kubernetes.is_enabled().into();
        let given = serde_json::to_value(&settings)?;
        let given = given.as_object().into_iter().flatten();
        let given =
            given.filter(|(key, _)| !sizes_in_bytes || !["memory", "disk"].contains(&key.as_str()));
        let all = given.chain(defaults_filled_in.as_object().into_iter().flatten());
        Ok(all.map(|(key, value)| (key, value.clone())).collect())
    }

    /// Returns where each setting comes from.
    pub fn origins_of_settings(&self, overrides: &Overrides) -> Result<Origins> {
        Ok(self.resolve_unasked(overrides, false)?.origins)
    }

    /// Makes the machine forget what it remembers of these keys, such as `cpus` or
    /// `kubernetes.version`.
    pub async fn forget_settings(&self, keys: &[String]) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        let _lock = machine.lock(reporter).await?;
        let mut record = crate::ops::existing(machine)?;
        let mut outcomes = Vec::new();
        for key in keys {
            outcomes.push(match record.settings.unset(key)? {
                true => format!(
                    "{key} is forgotten. A running machine keeps it until `{}`.",
                    machine.command("restart")
                ),
                false => format!("The machine does not remember {key}."),
            });
        }
        machine.check_disk_size(record.settings.spec().disk_bytes)?;
        record.save(machine)?;
        outcomes.iter().for_each(|outcome| reporter.say(outcome));
        Ok(())
    }

    /// Gives or revokes the consent to the working directory's `slipway.yaml`, and says what that
    /// covers.
    pub fn allow(&self, revoke: bool) -> Result<String> {
        let read = |is_sandbox| self.resolve_unasked(&Overrides::default(), is_sandbox);
        // Some settings are valid only for a machine, or only for a sandbox.
        let (for_machine, for_sandbox) = match (read(false), read(true)) {
            (Ok(machine), Ok(sandbox)) => (machine, sandbox),
            (Ok(either), Err(_)) | (Err(_), Ok(either)) => (either.clone(), either),
            (Err(cause), Err(_)) => return Err(cause),
        };
        let Some((consent, of_sandbox)) = for_machine.consent().zip(for_sandbox.consent()) else {
            bad_input!("there is no slipway.yaml here; run this in the project's directory");
        };
        let file = consent.project.file.display();
        if revoke {
            consent.revoke(&self.paths)?;
            return Ok(format!("{file} is no longer allowed."));
        }
        consent.give(&self.paths)?;
        let mut keys = consent.reaching_keys(Purpose::Machine);
        for key in of_sandbox.reaching_keys(Purpose::Sandbox) {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Ok(format!("{file} is allowed, until it changes.\n{}", consent::describe(&keys))
            .trim_end()
            .into())
    }
}
