//! Resolves flags and settings files into the configuration of a machine or a sandbox.

use std::path::PathBuf;

use anyhow::Result;
use slipway_images::Cache;

use crate::config::cluster::plan::Plan;
use crate::config::consent::{Consent, Purpose};
use crate::config::isolation::Isolation;
use crate::config::shares::Shares;
use crate::config::values::{ImageName, Name};
use crate::config::{
    Allowed, Layers, MachineSpec, Mount, Origin, Origins, Project, Resolved, Settings, SettingsFile,
};
use crate::driver::{self, Selection};
use crate::model::backend::{Backend, Slowdown};
use crate::model::error::bad_input;
use crate::ops::Slipway;
use crate::platform::paths::{self, Paths};
use crate::platform::reporter::Reporter;
use crate::store::Record;
use crate::store::pins::{self, Pins};

/// What a caller sets over the settings file and over what the machine remembers.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// With absolute paths. The machine remembers these.
    pub settings: Settings,
    /// Replaces `./slipway.yaml`, and the profile's file but for its restrictions. It needs no
    /// consent.
    pub file: Option<PathBuf>,
    /// Refuses anything that `slipway.lock` does not pin.
    pub locked: bool,
}

/// The validated configuration. It is resolved once and passed down to the lower layers.
#[derive(Clone)]
pub struct ResolvedConfig {
    /// The settings file with the highest precedence. The lock file is next to it.
    pub file: Option<PathBuf>,
    /// The profile's file, if it applies too.
    profile_file: Option<PathBuf>,
    /// The profile's grants, which a sandbox does not get.
    withheld_keys: Vec<String>,
    pub settings: Settings,
    pub origins: Origins,
    /// The settings that the machine remembers, which exclude the project's values.
    pub to_remember: Settings,
    pub project: Option<Project>,
    pub(in crate::ops) outside_mounts: Vec<Mount>,
    pub(in crate::ops) further_egress: Vec<Allowed>,
    pub spec: MachineSpec,
    pub clusters: Vec<Plan>,
    pub shares: Shares,
    pub temporary_shares: Shares,
    pub cache: Cache,
    /// From `slipway.lock`: each image name with its pinned reference.
    pub pinned_images: Vec<(String, ImageName)>,
    pub isolation: Isolation,
    /// Whether the file server logs which of the host's files the guest uses.
    pub logs_file_use: bool,
}

impl Slipway {
    /// Resolves the settings. The only side effect is recording consent. A sandbox shares the
    /// working directory instead of the home directory, inherits only restrictions from the
    /// machine's remembered settings, and is not pinned yet.
    pub(in crate::ops) fn resolve(
        &self,
        overrides: &Overrides,
        purpose: Purpose,
    ) -> Result<ResolvedConfig> {
        self.with_consent(self.resolve_unasked(overrides, purpose == Purpose::Sandbox)?, purpose)
    }

    /// Resolves the settings for `up`. A running or suspended machine keeps the values of the
    /// project that it was started in.
    pub(in crate::ops) fn resolve_to_go_on(&self, overrides: &Overrides) -> Result<ResolvedConfig> {
        let machine = &self.machine;
        let found = SettingsFile::find(overrides.file.as_deref())?;
        let project = Record::load(machine)?.and_then(|record| record.project);
        match project.filter(|_| found.is_none()) {
            Some(Project { file: path, settings })
                if machine.suspension().exists() || machine.try_supervisor_lock()?.is_none() =>
            {
                let file = SettingsFile { path, origin: Origin::Project, settings };
                self.with_consent(
                    self.resolve_with(overrides, Some(file), false)?,
                    Purpose::Machine,
                )
            }
            _ => self.resolve(overrides, Purpose::Machine),
        }
    }

    /// Asks for no consent, so nothing may be started or fetched with the result.
    pub(in crate::ops) fn resolve_unasked(
        &self,
        overrides: &Overrides,
        is_sandbox: bool,
    ) -> Result<ResolvedConfig> {
        self.resolve_with(overrides, SettingsFile::find(overrides.file.as_deref())?, is_sandbox)
    }

    /// Resolves the settings of a sandbox that runs only Slipway's own commands. It gets the
    /// profile's grants, such as access to the user's proxy, unless a project could make use of
    /// them.
    pub(in crate::ops) fn resolve_for_our_commands(
        &self,
        overrides: &Overrides,
    ) -> Result<ResolvedConfig> {
        let mut overrides = overrides.clone();
        if SettingsFile::find(overrides.file.as_deref())?.is_none() {
            overrides.file = self.profile_file();
        }
        self.resolve(&overrides, Purpose::Sandbox)
    }

    fn profile_file(&self) -> Option<PathBuf> {
        Some(SettingsFile::of_profile(&self.machine.profile, &self.paths))
            .filter(|path| path.exists())
    }

    pub(in crate::ops) fn profile_settings(&self) -> Result<Settings> {
        self.profile_file().map_or_else(|| Ok(Settings::default()), |path| Settings::read(&path))
    }

    fn with_consent(&self, resolved: ResolvedConfig, purpose: Purpose) -> Result<ResolvedConfig> {
        if let Some(consent) = resolved.consent() {
            consent.require(&self.paths, purpose, &self.reporter)?;
        }
        Ok(resolved)
    }

    fn resolve_with(
        &self,
        overrides: &Overrides,
        file: Option<SettingsFile>,
        is_sandbox: bool,
    ) -> Result<ResolvedConfig> {
        let Self { machine, paths, .. } = self;
        let record = Record::load(machine)?;
        let layers = Layers {
            flags: overrides.settings.clone(),
            file,
            profile_file: self.profile_file(),
            profile: self.profile_settings()?,
            remembered: record.as_ref().map(|record| record.settings.clone()).unwrap_or_default(),
            home: paths::home().ok(),
            working_directory: if is_sandbox { std::env::current_dir()? } else { PathBuf::new() },
            temporary_directories: if is_sandbox {
                Vec::new()
            } else {
                paths::temporary_directories()
            },
            is_sandbox,
            is_locked: overrides.locked,
        };
        let resolved = ResolvedConfig::of_layers(&layers, record.as_ref(), paths)?;
        if is_sandbox {
            return Ok(resolved);
        }
        machine.check_disk_size(resolved.spec.disk_bytes)?;
        resolved.pinned(overrides.locked)
    }
}

impl ResolvedConfig {
    pub(in crate::ops) fn of_layers(
        layers: &Layers,
        record: Option<&Record>,
        paths: &Paths,
    ) -> Result<Self> {
        let is_sandbox = layers.is_sandbox;
        let Resolved { settings, to_remember, project, outside_mounts } = layers.resolve()?;
        let made = record.iter().filter(|_| !is_sandbox).flat_map(|record| &record.clusters);
        let made = made.map(|(name, cluster)| (name.clone(), cluster.is_main)).collect();
        let spec = settings.spec();
        let clusters = Plan::all(&settings, &made)?;
        if let Some(kernel) = spec.own_kernel().filter(|kernel| !kernel.is_whole()) {
            bad_input!(
                "{} holds no `vmlinux` and `lib/modules`; build a kernel there, or set `kernel: \
                 debian`",
                kernel.0.display()
            );
        }
        let shares = Shares::resolve(layers.usual_share(), &spec.mounts)?;
        shares.refuse_state(paths)?;
        let file = layers.file.as_ref().map(|file| file.path.clone());
        // Only the host downloads from these mirrors, so it can use credentials that a sandbox does
        // not get.
        let of_profile = layers.profile.mirrors.clone().filter(|_| !layers.replaces_the_profile());
        let for_the_host =
            Settings { mirrors: settings.mirrors.clone().or(of_profile), ..settings.clone() };
        let resolved = Self {
            shares,
            temporary_shares: Shares::temporary(
                &layers.temporary_directories,
                layers.home.as_deref(),
                &spec.mounts,
            ),
            origins: layers.origins(),
            file: file.or(layers.profile_file.clone()),
            profile_file: layers.profile_file.clone().filter(|_| !layers.replaces_the_profile()),
            withheld_keys: layers.withheld_keys(),
            logs_file_use: false,
            cache: for_the_host.cache(paths)?,
            pinned_images: Vec::new(),
            isolation: Isolation::default(),
            further_egress: Vec::new(),
            settings,
            to_remember,
            project,
            outside_mounts,
            spec,
            clusters,
        };
        if is_sandbox { resolved.isolated(layers) } else { Ok(resolved) }
    }

    pub fn consent(&self) -> Option<Consent<'_>> {
        let outside_mounts = &self.outside_mounts;
        let plans = &self.clusters;
        self.project.as_ref().map(|project| Consent {
            project,
            users: &self.to_remember,
            outside_mounts,
            further_egress: &self.further_egress,
            plans,
        })
    }

    pub fn name_the_file(&self, reporter: &Reporter) {
        let Some(file) = &self.file else { return };
        let lower = self.profile_file.as_ref().filter(|profile| *profile != file);
        let lower = lower.map(|profile| format!("{} and ", profile.display())).unwrap_or_default();
        reporter.say(&format!("The settings are those of {lower}{}.", file.display()));
        if !self.withheld_keys.is_empty() {
            reporter.say(&format!(
                "note: a sandbox does not get what your profile grants with `{}`; to grant it, use a flag \
                 or a file named with -f.",
                self.withheld_keys.join("`, `")
            ));
        }
    }

    /// Applies the pins in `slipway.lock`, if that file exists.
    pub fn pinned(mut self, is_locked: bool) -> Result<Self> {
        let path = pins::path_for(self.file.as_deref())?;
        let pins = Pins::read(&path)?;
        if is_locked {
            Pins::refuse_drift(pins.as_ref(), &self.settings, &self.clusters, &path)?;
        }
        let Some(pins) = pins else { return Ok(self) };
        pins.pin_nodes(&mut self.clusters);
        let pin = |name: String| pins.images.get(&name).cloned().map(|pinned| (name, pinned));
        self.pinned_images = pins::loose_images(&self.settings, &self.clusters)
            .into_iter()
            .filter_map(pin)
            .collect();
        if let Some(packages) = pins.packages() {
            self.cache = self.cache.with_packages(packages.clone());
        }
        Ok(self)
    }

    /// Returns the configuration that the machine last ran with. It adds no clusters or images.
    pub fn as_recorded(record: &Record, paths: &Paths) -> Result<Self> {
        let settings = Settings { load: None, ..record.running_settings() };
        Ok(Self {
            file: record.project.as_ref().map(|project| project.file.clone()),
            profile_file: None,
            withheld_keys: Vec::new(),
            logs_file_use: false,
            to_remember: record.settings.clone(),
            project: record.project.clone(),
            outside_mounts: Vec::new(),
            spec: record.spec.clone(),
            clusters: Vec::new(),
            shares: record.shares.clone(),
            temporary_shares: record.temporary_shares.clone(),
            origins: Origins::new(),
            cache: settings.cache(paths)?,
            pinned_images: Vec::new(),
            isolation: record.isolation.clone(),
            further_egress: Vec::new(),
            settings,
        })
    }

    pub fn clock_slowdown(&self, backend: Backend, record: &Record) -> Slowdown {
        if !driver::of(backend).features().can_slow_clock {
            return Slowdown::NONE;
        }
        let is_planned = |name: &Name| self.clusters.iter().any(|plan| plan.name == *name);
        let stored = record.clusters.iter().filter(|(name, _)| !is_planned(name));
        let weight =
            self.clusters.iter().map(Plan::weight).chain(stored.map(|(_, cluster)| cluster.weight));
        self.spec
            .clock_slowdown
            .unwrap_or_else(|| Slowdown::for_nodes(weight.sum(), self.spec.cpus))
    }

    pub fn choose_backend(&self, reporter: &Reporter) -> Result<Backend> {
        let Selection { backend, slow_because } = driver::select(self.spec.backend)?;
        if self.spec.kernel.is_some() && !driver::of(backend).features().boots_own_kernel {
            bad_input!("the {backend} backend boots only Debian's kernel; set `kernel: debian`");
        }
        if let Some(reason) = slow_because {
            reporter.say(&format!(
                "note: QEMU will emulate the machine, which is many times slower than KVM, because \
                 {reason}."
            ));
        }
        Ok(backend)
    }
}

#[cfg(test)]
mod tests;
