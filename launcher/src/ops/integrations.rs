//! `import` and `autostart`.

use std::path::PathBuf;

use anyhow::Result;

use super::Slipway;
use crate::integrations::autostart::{self, ServiceManager};
use crate::integrations::import;
use crate::integrations::import::colima::{self, ColimaImport};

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
        let record = super::running(&self.machine).await?;
        import::docker::import(&self.machine, &record, socket, on_item, &self.reporter).await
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
