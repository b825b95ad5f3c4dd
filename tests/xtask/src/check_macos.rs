//! `check-macos`: checks on Linux what a Mac builds.

use std::env;

use anyhow::{Result, ensure};

use crate::process::{Run, tee, with_target};
use crate::setup;

pub const PARTS: [&str; 3] = ["aarch64", "x86_64", "agent"];

/// What the agent prints when it is started on a host.
const AGENT_MESSAGE: &str = "slipway-agent runs only inside a Slipway guest";

pub fn run(parts: &[String]) -> Result<()> {
    for part in parts {
        match part.as_str() {
            "agent" => link_agent()?,
            processor => run_clippy(processor)?,
        }
    }
    Ok(())
}

/// Clippy links nothing, so it needs neither the agent nor the C libraries, which need Apple's SDK.
fn run_clippy(processor: &str) -> Result<()> {
    let target = format!("{processor}-apple-darwin");
    let mut clippy = with_target(&target);
    clippy.args(["cargo", "clippy", "--locked", "--ignore-rust-version", "--target"]).arg(&target);
    for library in ["lzma", "zstd", "ring_core_0_17_14_"] {
        clippy.arg("--config").arg(format!("target.{target}.{library}.rustc-link-lib=[]"));
    }
    clippy.args(["--workspace", "--exclude", "slipway-agent", "--exclude", "slipway-probe"]);
    clippy.args(["--all-targets", "--", "-D", "warnings"]);
    // Any file can stand in for the agent.
    clippy.env("SLIPWAY_AGENT", env::current_dir()?.join("LICENSE")).run()
}

/// Links the agent with the target and flags that launcher/build.rs uses on a Mac, and runs it.
fn link_agent() -> Result<()> {
    setup::install(&["musl-gcc:musl-tools"])?;
    let target = format!("{}-unknown-linux-musl", env::consts::ARCH);
    let mut agent = with_target(&target);
    agent.args(["cargo", "run", "--locked", "--ignore-rust-version", "--package", "slipway-agent"]);
    agent.args(["--profile", "agent", "--target", target.as_str()]);
    agent.env("RUSTFLAGS", "-Ctarget-feature=+crt-static -Clinker=rust-lld");
    // The agent fails outside a guest, so only its message shows that it has started.
    let mut output: Vec<u8> = Vec::new();
    tee(agent, &mut output)?;
    let has_started = String::from_utf8_lossy(&output).lines().any(|line| line == AGENT_MESSAGE);
    ensure!(has_started, "the agent does not run when it is linked as on a Mac");
    Ok(())
}
