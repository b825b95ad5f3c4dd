//! Builds the guest agent as a static Linux program, for the launcher to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo has not set {name}"))
}

fn main() {
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("..");
    let (target, output) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    // Beside the profiles' directories, so that tests, clippy and releases share one agent build.
    let profile =
        output.ancestors().find(|dir| dir.ends_with("build")).and_then(|dir| dir.parent());
    let target_directory =
        profile.and_then(|dir| dir.parent()).unwrap_or(&output).join("agent-build");

    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--locked",
            "--package",
            "slipway-guest",
            "--profile",
            "agent",
            "--target",
            &target,
        ])
        .arg("--target-dir")
        .arg(&target_directory)
        .current_dir(&workspace)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(
        status.success(),
        "cannot build the guest agent, which needs the C library's static archive (libc.a)"
    );

    let agent = target_directory.join(target).join("agent/slipway-agent");
    std::fs::copy(agent, output.join("agent")).expect("cannot copy the guest agent");
    for input in ["guest/src", "guest/Cargo.toml", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
}
