//! `import`, `trust`, `tools` and `autostart`.

use std::path::PathBuf;

use anyhow::Result;

use super::Slipway;
use super::resolve::Overrides;
use crate::config::consent::Purpose;
use crate::integrations::autostart::{self, ServiceManager};
use crate::integrations::import::colima::{self, ColimaImport};
use crate::integrations::{clients, import, trust};
use crate::store::authority::Authority;

impl Slipway {
    /// Turns a `colima.yaml` into the profile's settings, which it replaces only with `force`. With no
    /// `file` it takes that of Colima's profile of the same name.
    pub fn import_colima(&self, file: Option<PathBuf>, force: bool) -> Result<ColimaImport> {
        colima::import(&self.machine, &self.paths, file, force)
    }

    /// Copies another engine's images and volumes into the running machine. `on_item` gets a line about each.
    pub async fn import_docker(
        &self,
        socket: &str,
        on_item: &dyn Fn(String) -> Result<()>,
    ) -> Result<()> {
        let (record, _awake) = super::running(&self.machine).await?;
        import::docker::import(&self.machine, &record, socket, on_item, &self.reporter).await
    }

    /// The certificate of the authority behind `https://NAME.slipway.localhost`, in PEM.
    pub fn authority_file(&self) -> Result<PathBuf> {
        Ok(Authority::open(&self.paths.authority())?.certificate_file)
    }

    /// Makes the user's browsers trust that authority, or cease to. With `in_system` it is the system's
    /// store that is changed, by `sudo`.
    pub fn set_trust(&self, is_trusted: bool, in_system: bool) -> Result<()> {
        if !is_trusted && !Authority::exists_in(&self.paths.authority()) {
            self.reporter.say("There is no authority to remove.");
            return Ok(());
        }
        trust::set(
            &Authority::open(&self.paths.authority())?,
            is_trusted,
            in_system,
            &self.reporter,
        )
    }

    /// Fetches those of the named clients, or with no name of all, that the user lacks.
    pub fn install_clients(&self, names: &[String]) -> Result<()> {
        let settings = self.resolve(&Overrides::default(), Purpose::Images)?;
        clients::install(names, &settings.cache, &self.reporter)
    }

    /// Writes or removes a service that runs `up` at login, and returns its file.
    pub fn set_autostart(
        &self,
        is_enabled: bool,
        manager: Option<ServiceManager>,
    ) -> Result<PathBuf> {
        autostart::set(&self.machine, is_enabled, manager, &self.paths.helper)
    }
}
