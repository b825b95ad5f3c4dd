//! `lock`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::config::Settings;
use crate::config::values::ImageName;
use crate::engine::EngineApi;
use crate::model::error::{ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::lifecycle::up::{self, Occasion};
use crate::ops::sandbox::run::with_sandbox;
use crate::ops::settings::resolve::Overrides;
use crate::platform::reporter::Reporter;
use crate::store::Machine;
use crate::store::pins::{self, Pins};

impl Slipway {
    /// Pins the guest's packages and the settings' images in `slipway.lock`.
    pub async fn lock(&self, overrides: &Overrides) -> Result<()> {
        let Self { paths, reporter, .. } = self;
        let overrides = Overrides { locked: true, ..overrides.clone() };
        let mut resolved = self.resolve_for_our_commands(&overrides)?.for_preparing();
        let settings = resolved.settings.clone();
        let plans = std::mem::take(&mut resolved.clusters);
        let loose = pins::loose_images(&settings, &plans);
        let mut images = BTreeMap::new();
        if !loose.is_empty() {
            // The engine is asked, since it knows the mirrors, the proxy and the CA certificates.
            resolved.settings.load = None;
            // With these keys, which need no approval in a sandbox, an untrusted project could
            // intercept registry credentials.
            let is_shaped_by_a_project = resolved.project.as_ref().is_some_and(|project| {
                let Settings { docker, env, kernel, provision, .. } = &project.settings;
                docker.is_some() || env.is_some() || kernel.is_some() || provision.is_some()
            });
            let remark = match is_shaped_by_a_project {
                true => " (to use your registry login, add `-f slipway.yaml`)",
                false => "",
            };
            let resolve = async |machine: &Machine| {
                let record =
                    up::bring_up(machine, paths, &resolved, Occasion::Up, reporter).await?;
                let api = EngineApi::of(machine, &record);
                let api = if is_shaped_by_a_project { api } else { api.with_logins() };
                for name in loose {
                    let pinned = digest_of(&api, &name, reporter)
                        .await
                        .with_context(|| format!("cannot pin {name}{remark}"))?;
                    images.insert(name, pinned);
                }
                Ok(0)
            };
            with_sandbox(paths, None, reporter, resolve).await?;
        }
        let path = pins::path_for(resolved.file.as_deref())?;
        Pins::new(&settings, &plans, images, &path)?.write(&path)?;
        reporter.say(&format!("{} is written.", path.display()));
        Ok(())
    }
}

async fn digest_of(api: &EngineApi, name: &str, reporter: &Reporter) -> Result<ImageName> {
    if !api.has_image(name).await? {
        api.pull(name, reporter).await?;
    }
    let inspect =
        ["image", "inspect", "--format", "{{range .RepoDigests}}{{println .}}{{end}}", name];
    let answer = api.agent.run(api.engine.client_command(&inspect)).await?;
    let digest =
        answer.lines().find_map(|line| line.trim().rsplit_once('@')).map(|(_, digest)| digest);
    let digest = digest.with_context(|| {
        Failure::new(
            ErrorCode::Unsupported,
            "the image is not from a registry",
            "save it as an archive, and list that file instead",
        )
    })?;
    format!("{name}@{digest}").parse().map_err(anyhow::Error::msg)
}
