//! The programs that the containerd engine gets from their makers' releases, not from Debian.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use slipway_images::{Artifact, Cache, Progress};

use super::EngineApi;
use crate::agent::Input;
use crate::config::{Settings, Tool};
use crate::engine;

/// The hashes of the archives that the guest has installed, in order.
const INSTALLED: &str = "/usr/local/slipway-tools";

pub fn wanted(settings: &Settings) -> Result<Vec<Tool>> {
    #[derive(Deserialize)]
    struct Recipe {
        tool: Vec<Tool>,
    }
    Ok(match &settings.containerd_tools {
        _ if !engine::of(settings.spec().engine).features().needs_tools => Vec::new(),
        Some(tools) => tools.clone(),
        None => toml::from_str::<Recipe>(slipway_images::CONTAINERD_TOOLS)?.tool,
    })
}

pub fn fetch(tools: &[Tool], cache: &Cache, progress: &dyn Progress) -> Result<Vec<PathBuf>> {
    let artifact = |tool: &Tool| Artifact {
        name: tool.url.0.rsplit('/').next().unwrap_or_default().into(),
        urls: vec![tool.url.0.clone()],
        sha256: tool.sha256.0.clone(),
        size: None,
    };
    cache.fetch(&tools.iter().map(artifact).collect::<Vec<_>>(), progress).context(
        "cannot download containerd's tools; `containerd_tools` in slipway.yaml can name other \
         URLs, or `[]` to use only ctr",
    )
}

/// Does nothing if exactly these tools are installed in the guest.
pub async fn install(
    api: &EngineApi,
    tools: &[Tool],
    cache: &Cache,
    progress: &dyn Progress,
) -> Result<()> {
    if tools.is_empty() {
        return Ok(());
    }
    let installed = api.agent.exec(api.engine.command(&["cat", INSTALLED]), |_| {}).await?.stdout;
    if installed.lines().eq(tools.iter().map(|tool| &tool.sha256.0)) {
        return Ok(());
    }
    let archives = fetch(tools, cache, progress)?;
    progress.step("Installing containerd's tools");
    api.agent.run(api.engine.command(&["rm", "-f", INSTALLED])).await?;
    for (tool, archive) in tools.iter().zip(archives) {
        let install = api.engine.command(&["/usr/libexec/slipway/install-tool", &tool.sha256.0]);
        (api.agent.feed(install, Input::file(&archive, progress).await?).await)
            .with_context(|| format!("cannot install {}, which must be a tar archive", tool.url))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::engine::EngineKind;

    #[test]
    fn only_containerd_gets_the_pinned_tools() {
        let of =
            |engine| wanted(&Settings { engine: Some(engine), ..Settings::default() }).unwrap();
        let tools = of(EngineKind::Containerd);
        for name in ["/nerdctl-", "/buildkit-", "/crictl-"] {
            assert!(tools.iter().any(|tool| tool.url.0.contains(name)), "{name}");
        }
        assert!(of(EngineKind::Podman).is_empty());
    }
}
