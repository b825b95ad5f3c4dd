//! From flags and files to all that a machine or a sandbox is started with.

use std::path::PathBuf;

use anyhow::Result;
use slipway_images::Cache;

use super::Slipway;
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
use crate::platform::paths::{self, Paths};
use crate::platform::reporter::Reporter;
use crate::store::Record;
use crate::store::pins::{self, Pins};

/// What a caller sets over the settings file and over what the machine remembers.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// With absolute paths. The machine remembers these.
    pub settings: Settings,
    /// In place of `./slipway.yaml`, or else the profile's own file. It needs no consent.
    pub file: Option<PathBuf>,
    /// Refuses anything that `slipway.lock` does not pin.
    pub locked: bool,
}

/// All that the user has asked for, checked. It is resolved once, and only flows down.
#[derive(Clone)]
pub struct ResolvedConfig {
    pub file: Option<PathBuf>,
    pub settings: Settings,
    pub origins: Origins,
    /// Without the project's values.
    pub to_remember: Settings,
    pub project: Option<Project>,
    pub(super) outside_mounts: Vec<Mount>,
    pub(super) further_egress: Vec<Allowed>,
    pub spec: MachineSpec,
    pub clusters: Vec<Plan>,
    pub shares: Shares,
    pub temporary_shares: Shares,
    pub cache: Cache,
    /// From `slipway.lock`: images' names, each with the one that it stands for.
    pub pinned_images: Vec<(String, ImageName)>,
    pub isolation: Isolation,
}

impl Slipway {
    /// It changes nothing but a consent. A sandbox has the working directory in place of the home
    /// directory, takes of what the machine remembers only what is closed, and is not pinned yet.
    pub(super) fn resolve(
        &self,
        overrides: &Overrides,
        purpose: Purpose,
    ) -> Result<ResolvedConfig> {
        self.with_consent(self.resolve_unasked(overrides, purpose == Purpose::Sandbox)?, purpose)
    }

    /// For `up`. A machine that goes on keeps the values of the project that it was started in.
    pub(super) fn resolve_to_go_on(&self, overrides: &Overrides) -> Result<ResolvedConfig> {
        let Self { machine, paths, .. } = self;
        let found = SettingsFile::find(overrides.file.as_deref(), &machine.profile, paths)?;
        let project = Record::load(machine)?.and_then(|record| record.project);
        match project.filter(|_| found.is_none_or(|(_, origin)| origin == Origin::Profile)) {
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
    pub(super) fn resolve_unasked(
        &self,
        overrides: &Overrides,
        is_sandbox: bool,
    ) -> Result<ResolvedConfig> {
        let found =
            SettingsFile::find(overrides.file.as_deref(), &self.machine.profile, &self.paths)?;
        let read = |(path, origin): (PathBuf, _)| {
            Settings::read(&path).map(|settings| SettingsFile { path, origin, settings })
        };
        self.resolve_with(overrides, found.map(read).transpose()?, is_sandbox)
    }

    fn with_consent(&self, resolved: ResolvedConfig, purpose: Purpose) -> Result<ResolvedConfig> {
        resolved
            .consent()
            .map(|consent| consent.require(&self.paths, purpose, &self.reporter))
            .transpose()?;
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
        let home = paths::home().ok();
        let of_profile =
            Some(SettingsFile::of_profile(&machine.profile, paths)).filter(|own| own.exists());
        let of_profile =
            of_profile.map(|own| Settings::read(&own)).transpose()?.unwrap_or_default();
        let holds_home = |directory: &PathBuf| {
            home.as_ref().is_some_and(|home| paths::resolved(home).starts_with(directory))
        };
        let layers = Layers {
            flags: overrides.settings.clone(),
            file,
            profile_mounts: of_profile.mount_list().into(),
            remembered: record.as_ref().map(|record| record.settings.clone()).unwrap_or_default(),
            usual_share: match is_sandbox {
                true => Some(std::env::current_dir()?).filter(|own| !holds_home(own)),
                false => home.clone(),
            },
            temporary_directories: if is_sandbox {
                Vec::new()
            } else {
                paths::temporary_directories()
            },
            home,
            is_sandbox,
        };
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
        let resolved = ResolvedConfig {
            shares: Shares::resolve(layers.usual_share.as_deref(), &spec.mounts)?,
            temporary_shares: Shares::temporary(
                &layers.temporary_directories,
                layers.home.as_deref(),
                &spec.mounts,
            ),
            origins: layers.origins(),
            file: layers.file.map(|file| file.path),
            cache: settings.cache(paths)?,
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
        if is_sandbox {
            return resolved.isolated(&overrides.settings, of_profile);
        }
        machine.check_disk_size(resolved.spec.disk_bytes)?;
        resolved.pinned(overrides.locked)
    }
}

impl ResolvedConfig {
    pub fn consent(&self) -> Option<Consent<'_>> {
        let outside_mounts = &self.outside_mounts;
        let plans = &self.clusters;
        self.project.as_ref().map(|project| Consent {
            project,
            outside_mounts,
            further_egress: &self.further_egress,
            plans,
        })
    }

    pub fn name_the_file(&self, reporter: &Reporter) {
        if let Some(file) = &self.file {
            reporter.say(&format!("The settings are those of {}.", file.display()));
        }
    }

    /// Takes what `slipway.lock` says, if there is one.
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

    /// To be just as it last was, with the clusters and images that it has.
    pub fn as_recorded(record: &Record, paths: &Paths) -> Result<Self> {
        let settings = Settings { load: None, ..record.running_settings() };
        Ok(Self {
            file: record.project.as_ref().map(|project| project.file.clone()),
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
            self.clusters.iter().map(Plan::weight).chain(stored.map(|(_, own)| own.weight));
        self.spec
            .clock_slowdown
            .unwrap_or_else(|| Slowdown::for_nodes(weight.sum(), self.spec.cpus))
    }

    pub fn choose_backend(&self, reporter: &Reporter) -> Result<Backend> {
        let Selection { backend, slow_because } = driver::select(self.spec.backend)?;
        self.shares.check(driver::of(backend).features())?;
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
