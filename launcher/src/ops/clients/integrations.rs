//! `import`, `trust`, `tools` and `autostart`.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::consent::Purpose;
use crate::integrations::autostart::{self, ServiceManager};
use crate::integrations::import::colima::{self, ColimaImport};
use crate::integrations::{clients, import, trust};
use crate::ops::Slipway;
use crate::ops::settings::resolve::Overrides;
use crate::store::authority::Authority;

impl Slipway {
    /// Turns a `colima.yaml` into the profile's settings, which it replaces only with `force`.
    /// `file` defaults to the file of the Colima profile with the same name.
    pub fn import_colima(&self, file: Option<PathBuf>, force: bool) -> Result<ColimaImport> {
        colima::import(&self.machine, &self.paths, file, force)
    }

    /// Copies another engine's images and volumes into the running machine. `on_item` gets a line
    /// about each.
    pub async fn import_docker(
        &self,
        socket: &str,
        on_item: &dyn Fn(String) -> Result<()>,
    ) -> Result<()> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        import::docker::import(&self.machine, &record, socket, on_item, &self.reporter).await
    }

    /// The CA certificate for `https://NAME.slipway.localhost`, in PEM.
    pub fn authority_file(&self) -> Result<PathBuf> {
        Ok(Authority::open(&self.paths.authority())?.certificate_file)
    }

    /// Adds the CA certificate to the trust stores of the user's browsers, or removes it. With
    /// `in_system`, changes the system's trust store instead, using `sudo`.
    pub fn set_trust(&self, is_trusted: bool, in_system: bool) -> Result<()> {
        if !is_trusted && !Authority::exists_in(&self.paths.authority()) {
            self.reporter.say("There is no CA certificate to remove.");
            return Ok(());
        }
        trust::set(
            &Authority::open(&self.paths.authority())?,
            is_trusted,
            in_system,
            &self.reporter,
        )
    }

    /// Downloads the named clients that the user lacks. Empty `names` means all clients.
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
