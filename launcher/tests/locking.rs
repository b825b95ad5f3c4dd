//! `slipway.lock`. Nothing here starts a guest.

mod common;

use std::fs;

use common::slipway;

const SETTINGS: &str = "load: [./app.tar, 'busybox@sha256:00']\nkubernetes: {version: 1.34}\n";

fn locked_project() -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("slipway.yaml"), SETTINGS).unwrap();
    fs::write(home.path().join("app.tar"), "one").unwrap();
    assert!(slipway(home.path(), "config check --locked").1.contains("run `slipway lock`"));
    assert_eq!(slipway(home.path(), "lock").0, 0);
    home
}

#[test]
fn each_kind_of_drift_is_named_but_only_when_locked() {
    let home = locked_project();
    let lock = fs::read_to_string(home.path().join("slipway.lock")).unwrap();
    assert!(
        ["linux-image-", "name = \"kind\"", "kindest/node:v1.34.", "\"app.tar\""]
            .iter()
            .all(|part| lock.contains(part))
    );
    for (file, text, words) in [
        ("app.tar", "two".into(), "app.tar has changed"),
        ("slipway.yaml", SETTINGS.replace("@sha256:00", ""), "the image busybox is not pinned"),
        ("slipway.yaml", SETTINGS.replace("1.34", "1.35"), "Kubernetes v1.35"),
        ("slipway.lock", lock.replace("recipe = \"", "recipe = \"0"), "in another way"),
    ] {
        let path = home.path().join(file);
        let before = fs::read(home.path().join(file)).unwrap();
        assert_eq!(slipway(home.path(), "config check --locked").0, 0);
        fs::write(&path, text).unwrap();
        let (code, said) = slipway(home.path(), "config check --locked");
        assert!(code == 2 && said.contains(words), "{said}");
        assert_eq!(slipway(home.path(), "config check").0, 0);
        fs::write(path, before).unwrap();
    }
}

#[test]
fn a_lock_as_git_may_leave_it_is_read_or_its_fault_is_named() {
    let home = locked_project();
    let path = home.path().join("slipway.lock");
    let lock = fs::read_to_string(&path).unwrap();
    for (text, code, words) in [
        (format!("\u{feff}{}", lock.replace('\n', "\r\n")), 0, "valid"),
        (format!("<<<<<<< HEAD\n{lock}"), 2, "is damaged"),
        (lock.replacen("format = 1", "format = 2", 1), 2, "newer Slipway"),
        (lock.replace("\nsha256 = \"", "\nsha256 = \"../"), 2, "is damaged"),
        (lock.replace("docker.io/kindest/", "evil.test/"), 2, "does not begin with docker.io"),
        (lock.repeat(60), 2, "limit of 4 MiB"),
    ] {
        fs::write(&path, text).unwrap();
        let outcome = slipway(home.path(), "config check --locked");
        assert!(outcome.0 == code && outcome.1.contains(words), "{outcome:?}");
    }
}
