//! Only a program that is signed with an entitlement may run a guest. `cargo install` does not
//! sign, and the installed file may not be ours to change, so a copy is signed ad hoc.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub const CODESIGN: &str = "/usr/bin/codesign";
const HINT: &str = "run `xcode-select --install`, and then the command again";
const ENTITLEMENTS: &str = r#"<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0"><dict><key>com.apple.security.virtualization</key><true/></dict></plist>
"#;

/// `helper` must be an absolute path with no file at it: macOS remembers a file's old signature.
pub fn make_helper(program: &Path, helper: &Path, codesign: &Path) -> Result<()> {
    let entitlements = helper.with_extension("entitlements");
    let write = || -> io::Result<()> {
        // Copy only the bytes, without a download's quarantine attribute.
        let mut copy = File::options().write(true).create_new(true).mode(0o755).open(helper)?;
        io::copy(&mut File::open(program)?, &mut copy)?;
        fs::write(&entitlements, ENTITLEMENTS)
    };
    write().with_context(|| format!("cannot copy Slipway to {}", helper.display()))?;
    let mut sign = Command::new(codesign);
    sign.args(["--force", "--sign", "-", "--entitlements"]).args([&entitlements, helper]);
    let output = sign.output().with_context(|| format!("cannot run codesign; {HINT}"))?;
    ensure!(
        output.status.success(),
        "codesign failed to sign the machine's helper: {}; {HINT}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_signed_and_a_refusal_is_explained() {
        let root = tempfile::Builder::new().prefix("it's $5,").tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        fs::write(path("slipway"), "program").unwrap();
        let mock = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/codesign");

        make_helper(&path("slipway"), &path("helper"), &mock).unwrap();
        assert_eq!(fs::read_to_string(path("helper")).unwrap(), format!("program{ENTITLEMENTS}"));
        assert_eq!(fs::read_to_string(path("slipway")).unwrap(), "program");

        fs::write(path("slipway"), "").unwrap();
        for (name, codesign, words) in
            [("a", mock, "is empty"), ("b", path("missing"), "cannot run")]
        {
            let error = make_helper(&path("slipway"), &path(name), &codesign).unwrap_err();
            assert!([words, HINT].iter().all(|part| error.to_string().contains(part)), "{error}");
        }
    }
}
