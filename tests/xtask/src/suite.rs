//! `test`, `long` and `faults`: each is `cargo test` with another selection.

use anyhow::{Result, bail, ensure};

use crate::process::{Run, cargo, command, path_with_sbin};
use crate::{listing, setup, with_tool};

pub fn test(arguments: &[String]) -> Result<()> {
    setup::install(&[])?;
    if arguments.is_empty() {
        cargo("test").run()?;
        return test_changing_networks();
    }
    if let Some(list_arguments) = arguments_to_list(arguments) {
        // Most test programs rightly match nothing, so their lists are judged together.
        let list = cargo("test").args(&list_arguments).env(listing::TOOLS_VARIABLE, "1").text()?;
        ensure_some_test(&list, arguments)?;
        if !["--ignored", "--include-ignored"].iter().any(|flag| list_arguments.contains(flag)) {
            let ignored = cargo("test").args(&list_arguments).arg("--ignored").text()?;
            ensure!(
                listing::test_names(&list) != listing::test_names(&ignored),
                "only long or ignored tests match `{}`. Run them with `cargo xtask long`.",
                arguments.join(" ")
            );
        }
        for tool in listing::tools(&list) {
            provide(tool)?;
        }
    }
    cargo("test").args(arguments).replace_xtask()
}

pub fn long(backend: &str, group: &str) -> Result<()> {
    test_ignored("e2e", &format!("{backend}::{group}"))
}

pub fn faults(level: &str) -> Result<()> {
    test_ignored("promises", &format!("{level}::"))
}

fn test_ignored(suite: &str, filter: &str) -> Result<()> {
    // Cargo builds a package's programs only with one of its tests: `settings` brings Slipway, and
    // `control` the probe.
    let arguments =
        ["--test", suite, "--test", "settings", "--test", "control", "--", "--ignored", filter];
    test(&arguments.map(String::from))
}

/// These tests change the host's network, so they run in a network namespace.
fn test_changing_networks() -> Result<()> {
    let unshare = || {
        let mut unshare = command("unshare");
        unshare.args(["--map-root-user", "--net"]).env("PATH", path_with_sbin());
        unshare
    };
    if !unshare().arg("true").succeeds() {
        eprintln!(
            "SKIPPED: the tests of hosts whose network changes, since this one allows no user \
             namespace."
        );
        return Ok(());
    }
    unshare()
        .args(["cargo", "test", "--workspace", "--locked", "--test", "stack", "--", "--ignored"])
        .replace_xtask()
}

/// Makes `cargo test` list what `arguments` select. `None` if they are not meant to run tests.
fn arguments_to_list(arguments: &[String]) -> Option<Vec<&str>> {
    let mut arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if ["--no-run", "--list", "--help", "-h"].iter().any(|flag| arguments.contains(flag)) {
        return None;
    }
    if !arguments.contains(&"--") {
        arguments.push("--");
    }
    arguments.push("--list");
    Some(arguments)
}

fn ensure_some_test(list: &str, arguments: &[String]) -> Result<()> {
    ensure!(
        !listing::test_names(list).is_empty(),
        "no test matches `{}`. `cargo xtask test -- --list` shows the tests of this host.",
        arguments.join(" ")
    );
    Ok(())
}

/// Installs or builds a tool that a test declares in tests/e2e/table.rs.
fn provide(tool: &str) -> Result<()> {
    match tool {
        "act" => with_tool::install("act=0.2.87"),
        "certutil" => setup::install(&["certutil:libnss3-tools"]),
        "chromium" => setup::install(&["chromium:chromium"]),
        "examples" => cargo("build").arg("--examples").run(),
        "fakeroot" => setup::install(&["fakeroot:fakeroot"]),
        "mmdebstrap" => setup::install(&["mmdebstrap:mmdebstrap"]),
        "npm" => setup::install(&["npm:npm"]),
        "zlib" => setup::install(&["/usr/include/zlib.h:zlib1g-dev"]),
        _ => bail!("a test needs {tool}, which xtask cannot install"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn the_list_flag_goes_to_the_test_programs() {
        let listed = |line: &str| arguments_to_list(&words(line)).map(|list| list.join(" "));
        assert_eq!(listed("qemu::ssh").unwrap(), "qemu::ssh -- --list");
        assert_eq!(listed("--lib -- --ignored a").unwrap(), "--lib -- --ignored a --list");
        assert_eq!(listed("--no-run"), None);
        assert_eq!(listed("-- --list"), None);
    }

    #[test]
    fn a_selection_is_empty_only_if_no_program_lists_a_test() {
        let nothing = "0 tests, 0 benchmarks\n0 tests, 0 benchmarks\n";
        let error = ensure_some_test(nothing, &words("qemu::shh")).unwrap_err();
        assert!(error.to_string().contains("no test matches `qemu::shh`"), "{error}");
        let one_test = format!("{nothing}qemu::ssh::the_terminal_resizes: test\n{nothing}");
        ensure_some_test(&one_test, &words("qemu::ssh")).unwrap();
    }
}
