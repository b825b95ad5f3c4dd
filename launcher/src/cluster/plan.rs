//! Clusters to make, checked as far as that can be done without a machine.

use anyhow::Result;

use super::kind_config::KindConfig;
use super::memory::Topology;
use super::{DEFAULT_NAME, NodeSource};
use crate::config::values::{Name, Version};
use crate::config::{Kubernetes, Loadable, Section, Settings};
use crate::error::bad_input;
use crate::machine::Record;

#[derive(Clone, Debug)]
pub struct Plan {
    pub name: Name,
    /// For the nodes whose image the kind configuration does not name, if there are any.
    pub source: Option<NodeSource>,
    pub(super) is_main: bool,
    pub(super) version: Option<Version>,
    pub(super) config: KindConfig,
    pub(super) load: Vec<Loadable>,
}

impl Plan {
    /// With no `name`, the kind configuration's is taken.
    pub fn new(name: Option<Name>, settings: &Kubernetes) -> Result<Self> {
        let mut config = KindConfig::read(settings.kind_config.as_deref())?;
        // As with kind's own --image.
        if settings.version.is_some() || settings.node_image.is_some() {
            config.forget_images();
        }
        let source = NodeSource::choose(settings)?;
        let lacks_image = config.images().any(|image| image.is_none());
        Ok(Self {
            name: name.or_else(|| config.name()).unwrap_or_else(|| Name(DEFAULT_NAME.into())),
            source: lacks_image.then_some(source),
            is_main: false,
            version: settings.version.clone(),
            config,
            load: settings.load.iter().flat_map(|list| list.0.clone()).collect(),
        })
    }

    /// All that `settings` ask for, the one of `--kubernetes` first.
    pub fn all(settings: &Settings, record: Option<&Record>) -> Result<Vec<Self>> {
        let made = || record.iter().flat_map(|record| &record.clusters);
        let main = settings.kubernetes.iter().map(|section| (None, section));
        let further = settings.clusters.iter().flat_map(|clusters| clusters.iter());
        let mut plans: Vec<Self> = Vec::new();
        for (key, Section(wanted)) in
            main.chain(further.map(|(name, section)| (Some(name), section)))
        {
            if !wanted.is_enabled() {
                continue;
            }
            let (mut name, mut wanted) = (key.cloned(), wanted.clone());
            // The file that a cluster was made from may be long gone.
            if let Some((own, _)) =
                made().find(|(own, cluster)| key.map_or(cluster.is_main, |key| key == *own))
                && wanted.kind_config.take_if(|path| !path.exists()).is_some()
            {
                name = Some(own.clone());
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
