//! Clusters to make, checked as far as that can be done without a machine.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use slipway_images::node::Binaries;

use super::kind_config::KindConfig;
use super::node_image::NodeSource;
use super::topology::Topology;
use crate::config::values::{Name, Version};
use crate::config::{Kubernetes, Loadable, Section, Settings};
use crate::model::error::bad_input;

/// The name of a cluster that is given none.
pub const DEFAULT_NAME: &str = "slipway";
/// The load balancer that the locked version of kind puts in front of several control planes.
const BALANCER_IMAGE: &str = "docker.io/envoyproxy/envoy:v1.36.2";

const INGRESS_IMAGE: &str = "docker.io/library/traefik:v3.7.1@sha256:6b9cbca6fac42ab0075f5437d8dc1685cfd188626d8d515839ea94f8b6271c42";
const METRICS_IMAGE: &str = "registry.k8s.io/metrics-server/metrics-server:v0.8.0@sha256:89258156d0e9af60403eafd44da9676fd66f600c7934d468ccc17e42b199aee2";

pub const KIND_CONFIGURATION: &str = "kind configuration";

#[derive(Clone, Debug)]
pub struct Plan {
    pub name: Name,
    /// The image for nodes that have none in the kind configuration. `None` if all nodes have one.
    pub source: Option<NodeSource>,
    /// Whether Slipway chose `source` from kind's published images.
    is_published: bool,
    pub is_main: bool,
    pub version: Option<Version>,
    pub config: KindConfig,
    pub kind_file: Option<PathBuf>,
    /// The digest of the configuration as it was read, without its comments and layout.
    pub config_digest: String,
    pub load: Vec<Loadable>,
    /// If one of these four is unset, an existing cluster keeps its current value.
    pub engine_images: Option<bool>,
    pub image_cache: Option<bool>,
    pub ingress: Option<bool>,
    pub metrics: Option<bool>,
    pub ingress_image: String,
    pub metrics_image: String,
}

impl Plan {
    /// If `name` is `None`, the name comes from the kind configuration.
    pub fn new(name: Option<Name>, settings: &Kubernetes) -> Result<Self> {
        let mut config = KindConfig::read(settings.kind_config.as_deref())?;
        let config_digest = slipway_images::sha256_of_bytes(config.text().as_bytes());
        // These settings override the configuration's images, as kind's `--image` does.
        if settings.version.is_some() || settings.node_image.is_some() {
            config.forget_images();
        }
        let source = NodeSource::choose(settings)?;
        let lacks_image = config.images().any(|image| image.is_none());
        Ok(Self {
            name: name.or_else(|| config.name()).unwrap_or_else(|| Name(DEFAULT_NAME.into())),
            is_published: lacks_image
                && settings.node_image.is_none()
                && settings.binaries.is_none(),
            source: lacks_image.then_some(source),
            is_main: false,
            version: settings.version.clone(),
            config,
            kind_file: settings.kind_config.clone(),
            config_digest,
            load: settings.load.iter().flat_map(|list| list.0.clone()).collect(),
            engine_images: settings.engine_images.as_ref().map(|switch| switch.0),
            image_cache: settings.image_cache.as_ref().map(|switch| switch.0),
            ingress: settings.ingress.as_ref().map(|switch| switch.0),
            metrics: settings.metrics.as_ref().map(|switch| switch.0),
            metrics_image: settings
                .metrics_image
                .as_ref()
                .map_or(METRICS_IMAGE, |image| &image.0)
                .into(),
            ingress_image: settings
                .ingress_image
                .as_ref()
                .map_or(INGRESS_IMAGE, |image| &image.0)
                .into(),
        })
    }

    /// The inputs that kind cannot change in an existing cluster, keyed by the name that the user
    /// sees. The configuration is always included, and the node image only if the user chose it.
    pub fn ingredients(&self) -> Result<BTreeMap<String, String>> {
        let image = match &self.source {
            Some(NodeSource::Named(name)) if !self.is_published => Some(name.clone()),
            Some(NodeSource::Assembled(binaries @ Binaries::Directory { path, .. }))
                if path.exists() =>
            {
                Some(binaries.fingerprints()?.join(" "))
            }
            _ => None,
        };
        let all = [(KIND_CONFIGURATION, Some(self.config_digest.clone())), ("node image", image)];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
    }

    pub fn weight(&self) -> u64 {
        self.config.topology().weight()
    }

    /// The version as it was asked for, if Slipway has chosen the image for it.
    pub fn published_version(&self) -> Option<String> {
        self.is_published
            .then(|| self.version.as_ref().map_or("default".into(), Version::to_string))
    }

    /// The images of nodes and of the load balancer that come from a registry.
    pub fn named_images(&self) -> impl Iterator<Item = &str> {
        let image = match &self.source {
            Some(NodeSource::Named(name)) => Some(name.as_str()),
            _ => None,
        };
        let is_assembled = matches!(self.source, Some(NodeSource::Assembled(_)));
        let balancer = self.config.topology().needs_balancer() && !is_assembled;
        self.config.images().flatten().chain(image).chain(balancer.then_some(BALANCER_IMAGE))
    }

    /// An assembled node reads `hosts.toml` files without a patch. Patches are avoided because kind
    /// restarts containerd after any patch, and that restarts the node's image import.
    pub fn needs_containerd_patched(&self) -> bool {
        !matches!(self.source, Some(NodeSource::Assembled(_)))
            || self.config.images().any(|image| image.is_some())
            || self.config.has_containerd_patches()
    }

    /// Plans every cluster in `settings`, starting with the main one. `made` maps each existing
    /// cluster to whether it is the main one.
    pub fn all(settings: &Settings, made: &BTreeMap<Name, bool>) -> Result<Vec<Self>> {
        let main = settings.kubernetes.iter().map(|section| (None, section));
        let further = settings.clusters.iter().flat_map(|clusters| clusters.iter());
        let mut plans: Vec<Self> = Vec::new();
        for (key, Section(wanted)) in
            main.chain(further.map(|(name, section)| (Some(name), section)))
        {
            if !wanted.is_enabled() {
                continue;
            }
            let mut name = key.cloned();
            let mut wanted = wanted.clone();
            // The kind file of an existing cluster may have been deleted since.
            if let Some((existing, _)) =
                made.iter().find(|(name, is_main)| key.map_or(**is_main, |key| key == *name))
                && wanted.kind_config.take_if(|path| !path.exists()).is_some()
            {
                name = Some(existing.clone());
            }
            let plan = Self { is_main: key.is_none(), ..Self::new(name, &wanted)? };
            if plans.iter().any(|other| other.name == plan.name) {
                bad_input!(
                    "both `kubernetes` and `clusters` describe a cluster {}; rename one",
                    plan.name
                );
            }
            plans.push(plan);
        }
        let nodes =
            plans.iter().fold(Topology::default(), |sum, plan| sum + plan.config.topology());
        nodes.check_fits(settings.spec().memory_bytes)?;
        Ok(plans)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_control_planes_need_the_balancers_image_too() {
        let kind = tempfile::NamedTempFile::new().unwrap();
        let images = |nodes: &str| {
            std::fs::write(&kind, format!("{{kind: Cluster, apiVersion: v, nodes: {nodes}}}"))
                .unwrap();
            let settings =
                Kubernetes { kind_config: Some(kind.path().into()), ..Kubernetes::default() };
            let plan = Plan::new(None, &settings).unwrap();
            plan.named_images()
                .filter(|name| !name.contains('@'))
                .map(String::from)
                .collect::<Vec<_>>()
        };
        assert_eq!(images("[{}, {}]"), [BALANCER_IMAGE]);
        assert!(images("[{}, {role: worker}]").is_empty());
    }

    #[test]
    fn containerd_is_left_alone_only_if_every_node_is_assembled_and_the_user_has_no_patch() {
        let kind = tempfile::NamedTempFile::new().unwrap();
        let is_patched = |source: NodeSource, keys: &str| {
            std::fs::write(&kind, format!("{{kind: Cluster, apiVersion: v, {keys}}}")).unwrap();
            let settings =
                Kubernetes { kind_config: Some(kind.path().into()), ..Kubernetes::default() };
            Plan { source: Some(source), ..Plan::new(None, &settings).unwrap() }
                .needs_containerd_patched()
        };
        let assembled = || NodeSource::Assembled(Binaries::CondaForge);
        assert!(!is_patched(assembled(), "nodes: [{}, {role: worker}]"));
        assert!(is_patched(NodeSource::Named("other".into()), "nodes: [{}]"));
        for keys in [
            "nodes: [{}, {image: other}]",
            "containerdConfigPatches: ['debug = {}']",
            "containerdConfigPatchesJSON6902: ['[]']",
        ] {
            assert!(is_patched(assembled(), keys), "{keys}");
        }
    }

    #[test]
    fn a_kind_configuration_gives_the_name_and_images_unless_the_settings_do() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("slipway.yaml");
        let kind = directory.path().join("kind.yaml");
        std::fs::write(&kind, "{kind: Cluster, apiVersion: v, name: own, nodes: [{image: mine}]}")
            .unwrap();
        let text = "memory: 2\nkubernetes: {kind_config: kind.yaml}\n\
                    clusters: {named: {kind_config: kind.yaml, version: 1.34}, unwanted: false}";
        std::fs::write(&file, text).unwrap();
        let settings = Settings::read(&file).unwrap();
        let planned = |made: &BTreeMap<Name, bool>| -> Result<Vec<(String, bool)>> {
            let plans = Plan::all(&settings, made)?.into_iter();
            Ok(plans.map(|plan| (plan.name.0, plan.config.images().eq([Some("mine")]))).collect())
        };
        assert_eq!(
            planned(&BTreeMap::new()).unwrap(),
            [("own".into(), true), ("named".into(), false)]
        );

        // Existing clusters no longer need the file.
        std::fs::remove_file(kind).unwrap();
        assert!(planned(&BTreeMap::new()).is_err());
        let made = [(Name("own".into()), true), (Name("named".into()), false)].into();
        assert_eq!(planned(&made).unwrap(), [("own".into(), false), ("named".into(), false)]);
    }

    fn plan(settings: &str) -> Plan {
        Plan::new(None, &crate::platform::yaml::parse(settings.as_bytes(), 999).unwrap().unwrap())
            .unwrap()
    }

    #[test]
    fn only_an_image_that_the_user_has_named_binds_a_cluster() {
        let image = |settings| plan(settings).ingredients().unwrap().remove("node image");
        assert_eq!(
            [image("version: '1.34'"), image("node_image: own")],
            [None, Some("own".into())]
        );
        assert_eq!(plan("{}").weight(), 2);
        assert!(plan("node_image: own").named_images().eq(["own"]));
        let versions = ["{}", "version: '1.34'", "node_image: own"]
            .map(|settings| plan(settings).published_version());
        assert_eq!(versions, [Some("default".into()), Some("v1.34".into()), None]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn binaries_bind_a_cluster_while_they_are_there() {
        let directory = tempfile::tempdir().unwrap();
        let planned = plan(&format!("{{binaries: {:?}, version: 1.34.3}}", directory.path()));
        assert!(planned.ingredients().is_err() && planned.published_version().is_none());
        drop(directory);
        assert_eq!(planned.ingredients().unwrap().len(), 1);
    }
}
