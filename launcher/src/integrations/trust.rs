//! Installs our CA certificate in the trust stores of the user's browsers or of the system.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::clients::is_on_the_path;
use crate::model::error::{ErrorCode, Failure};
use crate::platform::host::IS_MAC;
use crate::platform::reporter::Reporter;
use crate::platform::{files, paths};
use crate::store::authority::Authority;

/// Chromium's NSS databases. It uses the first if that exists.
const OF_CHROMIUM: [&str; 4] = [
    ".pki/nssdb",
    ".local/share/pki/nssdb",
    "snap/chromium/current/.pki/nssdb",
    "snap/chromium/current/.local/share/pki/nssdb",
];
/// Firefox's directories, each with a subdirectory for each profile.
const OF_FIREFOX: [&str; 4] = [
    ".mozilla/firefox",
    ".config/mozilla/firefox",
    "snap/firefox/common/.mozilla/firefox",
    ".var/app/org.mozilla.firefox/.mozilla/firefox",
];
/// The CA directories of Debian and Alpine, Fedora, Arch and openSUSE, each with its update
/// command.
const OF_SYSTEMS: [(&str, &str); 4] = [
    ("/usr/local/share/ca-certificates", "update-ca-certificates"),
    ("/etc/pki/ca-trust/source/anchors", "update-ca-trust"),
    ("/etc/ca-certificates/trust-source/anchors", "update-ca-trust"),
    ("/etc/pki/trust/anchors", "update-ca-certificates"),
];

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command
        .stdin(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

fn set_in_keychain(authority: &Authority, is_trusted: bool) -> Result<()> {
    let security = || Command::new("security");
    if is_trusted {
        let keychain = paths::home()?.join("Library/Keychains/login.keychain-db");
        return run(security()
            .args(["add-trusted-cert", "-p", "ssl", "-k"])
            .arg(keychain)
            .arg(&authority.certificate_file));
    }
    match run(security().args(["find-certificate", "-c", &authority.name])) {
        Ok(()) => run(security().args(["delete-certificate", "-t", "-c", &authority.name])),
        Err(_) => Ok(()),
    }
}

fn set_in_system(authority: &Authority, is_trusted: bool) -> Result<()> {
    let (directory, update) =
        OF_SYSTEMS.into_iter().find(|(path, _)| Path::new(path).is_dir()).with_context(|| {
            Failure::new(
                ErrorCode::Unsupported,
                "cannot find this system's trust store",
                "add the CA certificate from `slipway trust --print` by hand",
            )
        })?;
    let file = Path::new(directory).join(authority.name.replace(' ', "-") + ".crt");
    let change = if is_trusted { r#"install -m 644 "$1" "$2""# } else { r#"rm -f "$2""# };
    let as_root = match nix::unistd::geteuid().is_root() {
        true => "env",
        false if !is_on_the_path("sudo") && is_on_the_path("doas") => "doas",
        false => "sudo",
    };
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {change}; {update}");
    run(Command::new(as_root)
        .args(["sh", "-ec", &script, "sh"])
        .args([&authority.certificate_file, &file]))
}

fn certutil(database: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new("certutil");
    command
        .arg("-d")
        .arg([OsStr::new("sql:"), database.as_os_str()].join(OsStr::new("")))
        .args(arguments);
    command
}

/// The browsers' NSS databases. With `may_create`, one is created for a Chromium that has never
/// run.
fn databases(may_create: bool) -> Result<Vec<PathBuf>> {
    let home = paths::home()?;
    let is_database = |directory: &PathBuf| directory.join("cert9.db").exists();
    let of_chromium = OF_CHROMIUM.map(|path| home.join(path));
    if may_create && !of_chromium[..2].iter().any(is_database) {
        files::create_private_directory(&of_chromium[0])?;
        run(&mut certutil(&of_chromium[0], &["-N", "--empty-password"]))?;
    }
    let profiles =
        OF_FIREFOX.iter().flat_map(|path| fs::read_dir(home.join(path))).flatten().flatten();
    Ok(of_chromium
        .into_iter()
        .chain(profiles.map(|entry| entry.path()))
        .filter(is_database)
        .collect())
}

fn set_in_browsers(authority: &Authority, is_trusted: bool) -> Result<()> {
    which::which("certutil").ok().with_context(|| {
        Failure::new(
            ErrorCode::MissingTool,
            "changing the browsers' trust stores needs certutil",
            "install libnss3-tools or nss-tools, or import the CA certificate from `slipway \
             trust --print` in the browser's settings",
        )
    })?;
    for database in databases(is_trusted)? {
        let named = |action: &str| certutil(&database, &[action, "-n", &authority.name]);
        match is_trusted {
            true => run(named("-A").args(["-t", "C,,", "-i"]).arg(&authority.certificate_file)),
            false if run(&mut named("-L")).is_ok() => run(&mut named("-D")),
            false => Ok(()),
        }
        .with_context(|| format!("cannot change {}", database.display()))?;
    }
    Ok(())
}

pub fn set(
    authority: &Authority,
    is_trusted: bool,
    in_system: bool,
    reporter: &Reporter,
) -> Result<()> {
    let (change, who): (fn(&Authority, bool) -> Result<()>, _) = match in_system {
        _ if IS_MAC => (set_in_keychain, "your keychain"),
        true => (set_in_system, "this system"),
        false => (set_in_browsers, "your browsers"),
    };
    change(authority, is_trusted)?;
    let place = if is_trusted { "is now trusted by" } else { "is removed from" };
    reporter.say(&format!("The CA certificate \"{}\" {place} {who}.", authority.name));
    if is_trusted && !in_system && !IS_MAC {
        reporter.say("Restart a browser that is open. For curl and other programs, run `slipway trust --system`.");
    }
    Ok(())
}
