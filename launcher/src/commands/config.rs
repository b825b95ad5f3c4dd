//! `config`, and the reading of settings that `up` shares with it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use slipway_images::Cache;
use slipway_net::Reach;

use crate::backend::{self, Backend, Selection, Slowdown};
use crate::cli::{ConfigCommand, MachineFlags};
use crate::cluster::Plan;
use crate::config::values::{ImageName, Name};
use crate::config::{self, MachineSpec, Settings, Size};
use crate::error::bad_input;
use crate::machine::{Machine, Record};
use crate::paths::{self, Paths};
use crate::pins::{self, Pins};
use crate::shares::Shares;
use crate::ui::{self, Ui};
use crate::yaml;

/// All that the user has asked for, checked.
pub struct Wishes {
    pub file: Option<PathBuf>,
    pub settings: Settings,
    pub spec: MachineSpec,
    pub clusters: Vec<Plan>,
    pub shares: Shares,
    pub cache: Cache,
    /// From `slipway.lock`: images' names, each with the one that it stands for.
    pub pinned_images: Vec<(String, ImageName)>,
    pub reach: Reach,
}

impl Wishes {
    /// Changes nothing.
    pub fn gather(machine: &Machine, paths: &Paths, flags: &MachineFlags) -> Result<Self> {
        let file = config::file_for(flags.file.as_deref(), &machine.profile, paths);
        let record = Record::load(machine)?;
        let remembered = record.as_ref().map(|record| record.settings.clone()).unwrap_or_default();
        let settings = flags.settings()?.layered(file.as_deref(), remembered)?;
        let wishes = Self::of(settings, record.as_ref(), paths::home().ok().as_deref(), paths)?;
        machine.check_disk_size(wishes.spec.disk_bytes)?;
        Self { file, ..wishes }.pinned(flags)
    }

    /// It remembers nothing, and has the working directory in place of the home directory.
    /// It is not pinned yet.
    pub fn of_a_sandbox(profile: &Name, paths: &Paths, flags: &MachineFlags) -> Result<Self> {
        let file = config::file_for(flags.file.as_deref(), profile, paths);
        let settings = flags.settings()?.layered(file.as_deref(), Settings::default())?;
        let (directory, home) = (std::env::current_dir()?, paths::home());
        let holds_home = home.is_ok_and(|home| paths::resolved(&home).starts_with(&directory));
        let allowed = settings.sandbox_allows.iter().flat_map(|list| &list.0);
        let reach = Reach::Fenced(allowed.map(|allowance| allowance.0).collect());
        Ok(Self {
            file,
            reach,
            ..Self::of(settings, None, (!holds_home).then_some(&directory), paths)?
        })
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

    /// To be just as it last was.
    pub fn as_recorded(record: &Record, paths: &Paths) -> Result<Self> {
        let settings = record.settings.clone();
        Ok(Self {
            file: None,
            spec: record.spec.clone(),
            clusters: Plan::all(&settings, Some(record))?,
            shares: record.shares.clone(),
            cache: settings.cache(paths)?,
            pinned_images: Vec::new(),
            reach: Reach::Everything,
            settings,
        })
    }

    fn of(
        settings: Settings,
        record: Option<&Record>,
        shared: Option<&Path>,
        paths: &Paths,
    ) -> Result<Self> {
        let (spec, clusters) = (settings.spec(), Plan::all(&settings, record)?);
        if let Some(kernel) = spec.own_kernel().filter(|kernel| !kernel.is_whole()) {
            bad_input!(
                "{} holds no `vmlinux` and `lib/modules`; build a kernel there, or set `kernel: \
                 debian`",
                kernel.0.display()
            );
        }
        let (shares, cache) = (Shares::resolve(shared, &spec.mounts)?, settings.cache(paths)?);
        Ok(Self {
            file: None,
            settings,
            spec,
            clusters,
            shares,
            cache,
            pinned_images: Vec::new(),
            reach: Reach::Everything,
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

pub fn run(machine: &Machine, paths: &Paths, command: &ConfigCommand) -> Result<()> {
    match command {
        ConfigCommand::Template => ui::print(config::COMMENTED_DEFAULTS),
        ConfigCommand::Schema => ui::print(config::SCHEMA),
        ConfigCommand::Check(flags) => match Wishes::gather(machine, paths, flags)?.file {
            Some(file) => ui::print(format_args!("{} is valid", file.display())),
            None => ui::print("There is no settings file; the other settings are valid"),
        },
        ConfigCommand::Show { flags, format } => {
            let Wishes { settings, spec, .. } = Wishes::gather(machine, paths, flags)?;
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
