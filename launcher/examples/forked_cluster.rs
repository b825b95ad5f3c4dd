//! Tests that each take a cluster of their own, forked from one that is set up once. They need `slipway`
//! and `kubectl` on the path.
//!
//!     cargo test --example forked_cluster

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway::config::{Kubernetes, Name, Section, Switch};
use slipway::{Observer, Overrides, SandboxOptions, SandboxSummary, Slipway, block_on};

/// A killed test's sandbox is deleted after this long.
const TIME_TO_LIVE: Option<Duration> = Some(Duration::from_secs(15 * 60));

static BASE: LazyLock<Cluster> = LazyLock::new(|| {
    let base = Cluster::create().expect("a cluster");
    // A real suite installs its operator here.
    base.kubectl(&["create", "configmap", "operator"]).expect("the operator");
    base
});

struct Quiet;

impl Observer for Quiet {}

fn slipway() -> Result<Slipway> {
    // A test's own program cannot be the helper, since it does not begin with `run_helper`.
    Slipway::new(name(slipway::DEFAULT_PROFILE)?, which::which("slipway")?, Quiet)
}

fn name(text: &str) -> Result<Name> {
    text.parse().map_err(anyhow::Error::msg)
}

struct Cluster {
    name: Name,
    kubeconfig: PathBuf,
}

impl Cluster {
    fn of(sandbox: SandboxSummary) -> Result<Self> {
        Ok(Self {
            name: sandbox.name,
            kubeconfig: sandbox.kubeconfig.context("it has no cluster")?,
        })
    }

    fn create() -> Result<Self> {
        let mut overrides = Overrides::default();
        let cluster = Kubernetes { enabled: Some(Switch(true)), ..Kubernetes::default() };
        overrides.settings.kubernetes = Some(Section(cluster));
        let options = SandboxOptions { time_to_live: TIME_TO_LIVE, ..SandboxOptions::default() };
        let name = name(&format!("suite-{}", std::process::id()))?;
        Self::of(block_on(slipway()?.create_sandbox(&name, &overrides, &options))?)
    }

    fn fork(&self, test: &str) -> Result<Self> {
        let names = [name(&format!("{}-{test}", self.name))?];
        Self::of(block_on(slipway()?.fork_sandbox(&self.name, &names, TIME_TO_LIVE))?.remove(0))
    }

    fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let output =
            Command::new("kubectl").args(arguments).env("KUBECONFIG", &self.kubeconfig).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = slipway().and_then(|slipway| block_on(slipway.delete_sandbox(&self.name)));
    }
}

/// This would fail if it ran twice in the same cluster.
fn remove_the_operator(test: &str) -> Result<()> {
    let cluster = BASE.fork(test)?;
    cluster.kubectl(&["delete", "configmap", "operator"])?;
    ensure!(!cluster.kubectl(&["get", "configmaps"])?.contains("operator"));
    Ok(())
}

#[test]
fn one_test_removes_the_operator() -> Result<()> {
    remove_the_operator("one")
}

#[test]
fn so_does_another() -> Result<()> {
    remove_the_operator("another")
}

fn main() -> Result<()> {
    remove_the_operator("main")
}
