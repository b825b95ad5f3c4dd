//! `machine.json`: what a machine remembers between runs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use slipway_share::{Access, Transport};

use super::Machine;
use super::loaded::Loaded;
use crate::config::cluster::credentials::Credentials;
use crate::config::isolation::Isolation;
use crate::config::shares::Shares;
use crate::config::values::{Memory, Name};
use crate::config::{MachineSpec, Mount, Project, Settings};
use crate::model::backend::{Backend, Slowdown};
use crate::model::error::Failure;
use crate::platform::{files, paths};

/// The format version of this file, the rest of the directory, and the data disk's layout. A
/// machine keeps the format that it was created with.
const FORMAT: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// What the user chose, without defaults.
    pub settings: Settings,
    /// The project whose values apply too, until the machine stops.
    pub project: Option<Project>,
    /// The home directory that the paths in `settings` refer to.
    home: Option<PathBuf>,
    /// The spec of the latest start.
    pub spec: MachineSpec,
    pub backend: Backend,
    /// The slowdown of the latest start.
    #[serde(default)]
    pub clock_slowdown: Slowdown,
    /// How the shares of the latest start reach the guest. Saved memory depends on it.
    #[serde(default)]
    pub share_transport: Transport,
    pub shares: Shares,
    #[serde(default)]
    pub temporary_shares: Shares,
    #[serde(default)]
    pub is_sandbox: bool,
    #[serde(default)]
    pub isolation: Isolation,
    /// Set once a guest has mounted the data disk, which from then on is never formatted.
    pub has_booted: bool,
    pub clusters: BTreeMap<Name, ClusterRecord>,
    /// The cache directory of the image that the machine last booted.
    pub image: PathBuf,
    /// The images that the `load` setting has put into the engine.
    #[serde(flatten)]
    pub loaded: Loaded,
    /// The clusters of the engines that the machine ran before, by engine.
    resting_clusters: BTreeMap<String, BTreeMap<Name, ClusterRecord>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterRecord {
    /// False while the cluster is being created, or if that was interrupted.
    pub is_complete: bool,
    /// Without the default CNI, nodes are not Ready until the user has installed a pod network.
    pub has_default_network: bool,
    /// The nodes' load, in units of one worker.
    pub weight: u64,
    /// Whether this is the main cluster, which `--kubernetes` creates.
    pub is_main: bool,
    /// The `hosts.toml` of each registry for which its kind configuration has mirrors.
    pub configured_hosts: BTreeMap<String, String>,
    pub has_engine_images: bool,
    pub has_image_cache: bool,
    #[serde(flatten)]
    pub addons: Addons,
    /// The `hosts.toml` that the nodes have been given for each registry.
    pub registry_hosts: BTreeMap<String, String>,
    /// The images that the `load` setting has put into the nodes.
    #[serde(flatten)]
    pub loaded: Loaded,
    /// The inputs that kind cannot change, keyed by the name that the user sees.
    pub made_from: BTreeMap<String, String>,
    /// The host's paths of which its nodes mount copies.
    pub copies: BTreeSet<PathBuf>,
    /// The credentials, with the address in the guest. They are stored only for a sandbox, whose
    /// cluster cannot have been replaced since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
    /// The cluster is new, and is saved as soon as it can be used.
    pub awaits_first_save: bool,
    pub saved: Option<SavedCluster>,
    /// True while the nodes' files are being restored, or if that was interrupted.
    pub is_being_reset: bool,
}

/// What Slipway has installed in a cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Addons {
    /// The ingress controller's image, if the controller is installed.
    pub ingress_image: Option<String>,
    /// The controller was installed without its support for the Gateway API.
    pub lacks_gateway: bool,
    /// metrics-server's image, if it is installed.
    pub metrics_image: Option<String>,
}

/// What a [`ClusterRecord`] said when the cluster was saved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedCluster {
    /// The IDs of the nodes' containers.
    pub nodes: BTreeSet<String>,
    pub addons: Addons,
    pub registry_hosts: BTreeMap<String, String>,
}

impl Record {
    pub fn new(backend: Backend, spec: MachineSpec) -> Self {
        Self {
            format: FORMAT,
            settings: Settings::default(),
            home: paths::home().ok(),
            spec,
            backend,
            clock_slowdown: Slowdown::NONE,
            share_transport: Transport::default(),
            shares: Shares::default(),
            temporary_shares: Shares::default(),
            is_sandbox: false,
            isolation: Isolation::default(),
            has_booted: false,
            clusters: BTreeMap::new(),
            image: PathBuf::new(),
            project: None,
            loaded: Loaded::default(),
            resting_clusters: BTreeMap::new(),
        }
    }

    /// In format 1, Docker uses its classic image store. Neither store sees the other's images and
    /// containers.
    pub fn has_containerd_image_store(&self) -> bool {
        self.format >= 2
    }

    pub fn all_shares(&self) -> [&Shares; 2] {
        [&self.shares, &self.temporary_shares]
    }

    /// The cluster that a command means if it names none: the only one, else the main one.
    pub fn usual_cluster(&self) -> Option<&Name> {
        let is_alone = self.clusters.len() == 1;
        self.clusters.iter().find(|(_, cluster)| is_alone || cluster.is_main).map(|(name, _)| name)
    }

    /// Whether the user's files at `path` appear to be owned by whoever accesses them. Projects
    /// that were developed on a Mac expect that everywhere, as Apple's file server behaves so.
    pub fn is_anyones(&self, path: &Path) -> bool {
        self.backend == Backend::Vz || self.shares.has_any_owner(path)
    }

    /// Returns the guest's path for the host's `path`, if that is shared.
    pub fn in_guest(&self, path: &Path) -> Option<PathBuf> {
        self.all_shares().into_iter().find_map(|shares| shares.in_guest(path))
    }

    /// Sets the spec, and switches to the clusters of its engine. Each engine has its own clusters.
    pub fn set_spec(&mut self, spec: MachineSpec) {
        self.resting_clusters
            .insert(self.spec.engine.to_string(), std::mem::take(&mut self.clusters));
        self.clusters = self.resting_clusters.remove(&spec.engine.to_string()).unwrap_or_default();
        if self.spec.engine != spec.engine {
            self.loaded = Loaded::default();
        }
        self.spec = spec;
    }

    /// Stores `settings` for later commands, and returns whether they changed. Cluster settings are
    /// stored only once the clusters run. Otherwise a cluster that cannot be created would fail
    /// every later `up`.
    pub fn remember(&mut self, settings: &Settings, clusters_are_running: bool) -> bool {
        let mut settings = settings.clone();
        if !clusters_are_running {
            settings.kubernetes.clone_from(&self.settings.kubernetes);
            settings.clusters.clone_from(&self.settings.clusters);
        }
        let has_changed = settings != self.settings;
        self.settings = settings;
        has_changed
    }

    /// The remembered settings, merged with the project's values.
    pub fn running_settings(&self) -> Settings {
        let projects = self.project.as_ref().map(|project| project.settings.clone());
        projects.unwrap_or_default().extending(self.settings.clone())
    }

    /// `None` if the machine has not been created.
    pub fn load(machine: &Machine) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = machine.record_file();
        let Some(bytes) = files::read(&path)? else { return Ok(None) };
        let damaged = || {
            let delete = machine.command("delete");
            Failure::damaged(&path, format!("restore it, or start afresh with `{delete}`"))
        };
        let Versioned { format } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(format <= FORMAT, Failure::newer_format(path.display(), format));
        let mut stored: Value = serde_json::from_slice(&bytes).with_context(damaged)?;
        // `memory` is read without validation, because the host may now have less memory than it
        // had.
        let [users_memory, projects_memory] = ["/settings/memory", "/project/settings/memory"]
            .map(|pointer| stored.pointer_mut(pointer)?.take().as_str()?.parse().ok().map(Memory));
        let predates_withholding = stored["spec"]["withholds_agent"].is_null();
        let mut record: Self = serde_json::from_value(stored).with_context(damaged)?;
        if predates_withholding {
            record.spec.withholds_agent = record.running_settings().spec().withholds_agent;
        }
        record.settings.memory = users_memory;
        if let Some(project) = &mut record.project {
            project.settings.memory = projects_memory;
        }
        if let Ok(home) = paths::home() {
            record.follow_home(home);
        }
        Ok(Some(record))
    }

    /// A machine may move to a host where the home directory has another path. A remembered
    /// `~/.ssh:off` must then hide the new `~/.ssh`.
    fn follow_home(&mut self, home: PathBuf) {
        let old_home = self.home.replace(home.clone()).filter(|old_home| *old_home != home);
        let (Some(old_home), Some(mounts)) = (old_home, &mut self.settings.mounts) else { return };
        for mount in std::mem::take(&mut mounts.0) {
            let below_home = mount.path.strip_prefix(&old_home).ok();
            let Some(below_home) = below_home.filter(|_| mount.access != Access::Writable) else {
                mounts.0.push(mount);
                continue;
            };
            let path = home.join(below_home).components().collect();
            mounts.0.push(Mount { path, ..mount.clone() });
            // Another share may still contain the old path.
            if mount.path.exists() {
                mounts.0.push(mount);
            }
        }
    }

    pub fn save(&self, machine: &Machine) -> Result<()> {
        files::replace(&machine.record_file(), &serde_json::to_vec_pretty(self)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::backend::Backend;
    use crate::model::engine::EngineKind;

    #[test]
    fn an_earlier_releases_record_keeps_the_ssh_agent_withheld() {
        let scratch = tempfile::tempdir().unwrap();
        let [config, machines, cache, helper] = [(); 4].map(|()| scratch.path().to_owned());
        let paths = crate::platform::paths::Paths { config, machines, cache, helper };
        let machine = Machine::new(&paths, Name("old".into()));
        let forward_agent = Some(crate::config::Switch(false));
        let settings = Settings { forward_agent, ..Settings::default() };
        let mut record = Record::new(Backend::Kvm, settings.spec());
        record.settings = settings;
        let mut stored = serde_json::to_value(&record).unwrap();
        stored["spec"].as_object_mut().unwrap().remove("withholds_agent").unwrap();
        std::fs::create_dir_all(&machine.directory).unwrap();
        std::fs::write(machine.record_file(), stored.to_string()).unwrap();
        assert_eq!(Record::load(&machine).unwrap().unwrap().spec, record.spec);
    }

    #[test]
    fn restrictions_follow_the_home_directory_to_another_path() {
        let mut record = Record::new(Backend::Kvm, Settings::default().spec());
        let mounts = ["/old:ro", "/old/.ssh:off", "/old/work:rw", "/data:ro"];
        record.settings.mounts =
            Some(crate::config::Several(mounts.map(|mount| mount.parse().unwrap()).into()));
        record.home = Some("/old".into());
        for _ in 0..2 {
            record.follow_home("/new".into());
            let mounts: Vec<String> =
                record.settings.mount_list().iter().map(Mount::to_string).collect();
            assert_eq!(mounts, ["/new:ro", "/new/.ssh:off", "/old/work:rw", "/data:ro"]);
        }
    }

    #[test]
    fn an_engines_clusters_come_back_with_it() {
        let spec = |engine| Settings { engine: Some(engine), ..Settings::default() }.spec();
        let mut record = Record::new(Backend::Kvm, spec(EngineKind::Docker));
        record.clusters.insert(Name("kept".into()), ClusterRecord::default());
        for (engine, count) in
            [(EngineKind::Docker, 1), (EngineKind::Podman, 0), (EngineKind::Docker, 1)]
        {
            record.set_spec(spec(engine));
            record = serde_json::from_value(serde_json::to_value(&record).unwrap()).unwrap();
            assert_eq!(record.clusters.len(), count, "{engine}");
        }
    }
}
