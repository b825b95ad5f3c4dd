//! A missing prerequisite of the host is reported before anything is downloaded.
#![cfg(target_os = "linux")]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

#[test]
fn an_old_qemu_is_refused_with_the_hint() {
    let home = tempfile::tempdir().unwrap();
    let qemu = home.path().join(format!("qemu-system-{}", std::env::consts::ARCH));
    fs::write(&qemu, "#!/bin/sh\necho 'QEMU emulator version 6.2.0 (Debian 1:6.2+dfsg-2ubuntu6)'")
        .unwrap();
    fs::set_permissions(&qemu, Permissions::from_mode(0o755)).unwrap();
    let mut up = Command::new(env!("CARGO_BIN_EXE_slipway"));
    up.args(["up", "--backend", "qemu"]).current_dir(&home).env_clear();
    let output = up.env("HOME", home.path()).env("PATH", home.path()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("QEMU 6.2 is too old; install QEMU 7.2 or later"), "{said}");
    assert!(!output.status.success() && !home.path().join(".cache").exists());
}
