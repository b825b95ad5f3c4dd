//! From flags and files to all that a machine or a sandbox is started with.

use std::path::PathBuf;

use anyhow::Result;
use slipway_images::Cache;
use slipway_net::Reach;

use crate::backend::{self, Backend, Selection, Slowdown};
use crate::cli::MachineFlags;
use crate::cluster::Plan;
use crate::config::consent::{Consent, Purpose};
use crate::config::values::{ImageName, Name};
use crate::config::{
    Layers, MachineSpec, Mount, Origin, Project, Resolved, Settings, SettingsFile,
};
use crate::error::bad_input;
use crate::machine::{Machine, Record};
use crate::paths::{self, Paths};
use crate::pins::{self, Pins};
use crate::shares::Shares;
use crate::ui::Ui;

/// All that the user has asked for, checked.
#[derive(Clone)]
pub struct Wishes {
    pub file: Option<PathBuf>,
    pub settings: Settings,
    /// Without the project's values.
    pub to_remember: Settings,
    pub project: Option<Project>,
    outside_mounts: Vec<Mount>,
    pub spec: MachineSpec,
    pub clusters: Vec<Plan>,
    pub shares: Shares,
    pub cache: Cache,
    /// From `slipway.lock`: images' names, each with the one that it stands for.
    pub pinned_images: Vec<(String, ImageName)>,
    pub reach: Reach,
}

impl Wishes {
    /// For a machine that is about to be started. It changes nothing but a consent.
    pub fn gather(machine: &Machine, paths: &Paths, flags: &MachineFlags) -> Result<Self> {
        Self::read(machine, paths, flags, false)?.allowed(paths, Purpose::Machine)
    }

    /// For `up`. A machine that goes on keeps the values of the project that it was started in.
    pub fn to_go_on(machine: &Machine, paths: &Paths, flags: &MachineFlags) -> Result<Self> {
        let found = SettingsFile::find(flags.file.as_deref(), &machine.profile, paths)?;
        let project = Record::load(machine)?.and_then(|record| record.project);
        match project.filter(|_| found.is_none_or(|(_, origin)| origin == Origin::Profile)) {
            Some(Project { file: path, settings })
                if machine.suspension().exists() || machine.try_supervisor_lock()?.is_none() =>
            {
                let file = SettingsFile { path, origin: Origin::Project, settings };
                Self::with_file(machine, paths, flags, Some(file), false)?
                    .allowed(paths, Purpose::Machine)
            }
            _ => Self::gather(machine, paths, flags),
        }
    }

    /// It has the working directory in place of the home directory, and of what the profile's machine
    /// remembers only what is closed. It is not pinned yet.
    pub fn of_a_sandbox(profile: &Name, paths: &Paths, flags: &MachineFlags) -> Result<Self> {
        Self::read(&Machine::new(paths, profile.clone()), paths, flags, true)?
            .allowed(paths, Purpose::Sandbox)
    }

    /// Asks for no consent, so nothing may be started or fetched with the result.
    pub fn read(
        machine: &Machine,
        paths: &Paths,
        flags: &MachineFlags,
        is_sandbox: bool,
    ) -> Result<Self> {
        let found = SettingsFile::find(flags.file.as_deref(), &machine.profile, paths)?;
        let read = |(path, origin): (PathBuf, _)| {
            Settings::read(&path).map(|settings| SettingsFile { path, origin, settings })
        };
        Self::with_file(machine, paths, flags, found.map(read).transpose()?, is_sandbox)
    }

    fn with_file(
        machine: &Machine,
        paths: &Paths,
        flags: &MachineFlags,
        file: Option<SettingsFile>,
        is_sandbox: bool,
    ) -> Result<Self> {
        let (record, home) = (Record::load(machine)?, paths::home().ok());
        let of_profile =
            Some(SettingsFile::of_profile(&machine.profile, paths)).filter(|own| own.exists());
        let holds_home = |directory: &PathBuf| {
            home.as_ref().is_some_and(|home| paths::resolved(home).starts_with(directory))
        };
        let layers = Layers {
            flags: flags.settings()?,
            file,
            profile_mounts: of_profile
                .map(|own| Settings::read(&own))
                .transpose()?
                .unwrap_or_default()
                .mount_list()
                .into(),
            remembered: record.as_ref().map(|record| record.settings.clone()).unwrap_or_default(),
            usual_share: match is_sandbox {
                true => Some(std::env::current_dir()?).filter(|own| !holds_home(own)),
                false => home.clone(),
            },
            home,
            is_sandbox,
        };
        let Resolved { settings, to_remember, project, outside_mounts } = layers.resolve()?;
        let (spec, clusters) =
            (settings.spec(), Plan::all(&settings, record.as_ref().filter(|_| !is_sandbox))?);
        if let Some(kernel) = spec.own_kernel().filter(|kernel| !kernel.is_whole()) {
            bad_input!(
                "{} holds no `vmlinux` and `lib/modules`; build a kernel there, or set `kernel: \
                 debian`",
                kernel.0.display()
            );
        }
        let allowed =
            settings.sandbox_allows.iter().flat_map(|list| &list.0).map(|allowance| allowance.0);
        let wishes = Self {
            shares: Shares::resolve(layers.usual_share.as_deref(), &spec.mounts)?,
            file: layers.file.map(|file| file.path),
            cache: settings.cache(paths)?,
            pinned_images: Vec::new(),
            reach: if is_sandbox { Reach::Fenced(allowed.collect()) } else { Reach::Everything },
            settings,
            to_remember,
            project,
            outside_mounts,
            spec,
            clusters,
        };
        if is_sandbox {
            return Ok(wishes);
        }
        machine.check_disk_size(wishes.spec.disk_bytes)?;
        wishes.pinned(flags)
    }

    pub fn consent(&self) -> Option<Consent<'_>> {
        let (outside_mounts, plans) = (&self.outside_mounts, &self.clusters);
        self.project.as_ref().map(|project| Consent { project, outside_mounts, plans })
    }

    pub fn allowed(self, paths: &Paths, purpose: Purpose) -> Result<Self> {
        self.consent().map(|consent| consent.require(paths, purpose)).transpose()?;
        Ok(self)
    }

    pub fn name_the_file(&self, ui: &Ui) {
        if let Some(file) = &self.file {
            ui.say(&format!("The settings are those of {}.", file.display()));
        }
    }

    /// Takes what `slipway.lock` says, if there is one.
    pub fn pinned(mut self, flags: &MachineFlags) -> Result<Self> {
        let path = pins::path_for(self.file.as_deref())?;
        let pins = Pins::read(&path)?;
        if flags.locked {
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
            cache: settings.cache(paths)?,
            pinned_images: Vec::new(),
            reach: Reach::Everything,
            settings,
        })
    }

    pub fn clock_slowdown(&self, backend: Backend, record: &Record) -> Slowdown {
        if !backend.can_slow_clock() {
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

    pub fn choose_backend(&self, ui: &Ui) -> Result<Backend> {
        let Selection { backend, slow_because } = backend::select(self.spec.backend)?;
        self.shares.check(backend)?;
        if self.spec.kernel.is_some() && !backend.boots_an_own_kernel() {
            bad_input!("the {backend} backend boots only Debian's kernel; set `kernel: debian`");
        }
        if let Some(reason) = slow_because {
            ui.say(&format!(
                "note: QEMU will emulate the machine, which is many times slower than KVM, because \
                 {reason}."
            ));
        }
        Ok(backend)
    }
}
