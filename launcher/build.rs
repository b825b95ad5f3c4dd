//! Builds the guest agent as a static Linux program, for the launcher to embed.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Names an agent that is built already, for a toolchain that cannot build one.
const PREBUILT: &str = "SLIPWAY_AGENT";

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo has not set {name}"))
}

fn main() {
    if let Err(cause) = embed_agent() {
        cause.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn embed_agent() -> Result<(), String> {
    let system = variable("CARGO_CFG_TARGET_OS");
    let processor = variable("CARGO_CFG_TARGET_ARCH");
    let target = match (system.as_str(), processor.as_str()) {
        ("linux", "x86_64" | "aarch64") => variable("TARGET"),
        ("macos", "x86_64" | "aarch64") => format!("{processor}-unknown-linux-musl"),
        _ => {
            return Err(format!(
                "Slipway runs on Linux and macOS, on x86-64 and aarch64, and not on {system} on \
                 {processor}; on Windows, install it inside WSL 2"
            ));
        }
    };
    let output = PathBuf::from(variable("OUT_DIR"));
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    let agent = match env::var_os(PREBUILT) {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            path.into()
        }
        None => build_agent(&target, &output)?,
    };
    (fs::read(&agent).and_then(|bytes| fs::write(output.join("agent"), bytes)))
        .map_err(|error| format!("cannot copy the guest agent {}: {error}", agent.display()))
}

/// Has rustup add the target if the toolchain lacks it, so that a plain `cargo install` is enough.
fn ensure_target(target: &str) -> Result<(), String> {
    let is_installed = || {
        let mut rustc = Command::new(variable("RUSTC"));
        let answer = rustc.args(["--print", "target-libdir", "--target", target]).output();
        answer
            .is_ok_and(|answer| Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir())
    };
    if !is_installed() && env::var_os("CARGO_NET_OFFLINE").is_none() {
        println!("cargo::warning=running `rustup target add {target}`, for the guest agent");
        let _ = Command::new("rustup").args(["target", "add", target]).status();
    }
    if is_installed() {
        Ok(())
    } else {
        Err(format!(
            "the guest agent is a Linux program; install Rust with rustup, and run `rustup target \
             add {target}`"
        ))
    }
}

fn build_agent(target: &str, output: &Path) -> Result<PathBuf, String> {
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("..");
    for input in ["guest", "share/src", "share/Cargo.toml", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    // The agent is built beside the profiles' directories, so that tests, clippy and releases share
    // one build of it.
    let profile = output.ancestors().find(|dir| dir.ends_with("build")).and_then(Path::parent);
    let directory = profile.and_then(Path::parent).unwrap_or(output).join("agent-build");
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    if target != variable("TARGET") {
        ensure_target(target)?;
        // Apple's linker cannot write ELF. The musl target includes everything else that rust-lld
        // needs.
        flags.push("-Clinker=rust-lld".into());
    } else if let Ok(linker) = env::var("RUSTC_LINKER") {
        flags.push(format!("-Clinker={linker}"));
    }

    // The launcher's own build has checked the compiler's version, or was told not to.
    let build = Command::new(variable("CARGO"))
        .args([
            "build",
            "--quiet",
            "--locked",
            "--ignore-rust-version",
            "--package",
            "slipway-agent",
        ])
        .args(["--profile", "agent", "--target", target, "--target-dir"])
        .arg(&directory)
        .current_dir(&workspace)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .output()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !build.status.success() {
        return Err(format!(
            "{}cannot build the guest agent, which needs the C library's static archive, libc.a; \
             on Fedora install glibc-static, and on Alpine musl-dev",
            String::from_utf8_lossy(&build.stderr)
        ));
    }
    Ok(directory.join(target).join("agent/slipway-agent"))
}
