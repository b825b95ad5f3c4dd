//! State that earlier releases have stored still opens. Nothing here starts a guest.

mod common;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::slipway;
use serde_json::Value;

/// The directories of the settings and of the machines, relative to the home directory.
const PLACES: [&str; 2] = match cfg!(target_os = "macos") {
    true => ["Library/Application Support/slipway", "Library/Application Support/slipway/machines"],
    false => [".config/slipway", ".local/share/slipway/machines"],
};

/// Unpacks a fixture of `tests/stored`, and returns the directory of its machine.
fn install(fixture: &Path, home: &Path) -> PathBuf {
    assert!(
        Command::new("tar")
            .args(["-x", "-f"])
            .arg(fixture)
            .current_dir(home)
            .status()
            .unwrap()
            .success()
    );
    for (stored, place) in ["home/config", "home/machines"].into_iter().zip(PLACES) {
        fs::create_dir_all(home.join(place))
            .and_then(|()| fs::rename(home.join(stored), home.join(place)))
            .unwrap();
    }
    home.join(PLACES[1]).join("default")
}

fn fixtures() -> Vec<PathBuf> {
    let all = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored")).unwrap();
    let all: Vec<_> = all
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "gz"))
        .collect();
    assert!(!all.is_empty());
    all
}

fn holds(disk: &Path, text: &[u8]) -> bool {
    let mut disk = File::open(disk).unwrap().take(1 << 30);
    let mut block = [0; 4096];
    std::iter::from_fn(|| disk.read_exact(&mut block).ok().map(|()| block.starts_with(text)))
        .any(|is_there| is_there)
}

#[test]
fn each_stored_machine_opens() {
    for fixture in fixtures() {
        let home = tempfile::tempdir().unwrap();
        let machine = install(&fixture, home.path());
        let json = |line: &str| {
            let (code, said) = slipway(home.path(), line);
            assert_eq!(code, 0, "{said}");
            serde_json::from_str::<Value>(&said).unwrap()
        };
        let status = json("status --json");
        let settings = json("config show --json");
        assert_eq!(
            (&status["state"], &status["disk_bytes"]),
            (&"stopped".into(), &(4_u64 << 30).into())
        );
        assert_eq!(settings["env"]["GREETING"], "it's kept");
        assert_eq!(json("snapshot list --json")[0]["name"], "first");
        // This reads the disk through its layers.
        assert_eq!(slipway(home.path(), "snapshot save second").0, 0);
        assert!(holds(&machine.join("snapshots/second/data.img"), b"second\n\0"));
        // Every command above has read the lock file.
        fs::write(home.path().join(PLACES[0]).join("slipway.lock"), "?").unwrap();
        assert!(slipway(home.path(), "config show").1.contains("slipway.lock is damaged"));
    }
}

#[test]
fn a_stored_machine_opens_on_a_smaller_host_and_a_newer_one_is_refused() {
    let home = tempfile::tempdir().unwrap();
    let path = install(&fixtures()[0], home.path()).join("machine.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["settings"]["memory"] = "60TiB".into();
    record["spec"]["memory_bytes"] = (60_u64 << 40).into();
    fs::write(&path, record.to_string()).unwrap();
    let (code, output) = slipway(home.path(), "config show --memory 1");
    assert!(code == 0 && output.contains("it's kept"), "{output}");

    fs::write(&path, r#"{"format": 3}"#).unwrap();
    assert!(slipway(home.path(), "up").1.contains("from a newer Slipway"));
}

#[test]
fn a_record_that_cannot_be_opened_has_a_code_and_a_hint() {
    let home = tempfile::tempdir().unwrap();
    let path = install(&fixtures()[0], home.path()).join("machine.json");
    for (record, code, hint) in
        [(r#"{"format": 3}"#, "newer_format", "upgrade"), ("{", "damaged", "slipway delete")]
    {
        fs::write(&path, record).unwrap();
        let (_, said) = slipway(home.path(), "status --json");
        let report = serde_json::Deserializer::from_str(&said).into_iter::<Value>().next();
        let error = &report.unwrap().unwrap()["error"];
        assert_eq!(error["code"], code, "{said}");
        assert!(error["hint"].as_str().unwrap().contains(hint), "{said}");
    }
}

/// A cluster's disk is too large to store, so this is only the record that the release wrote.
#[test]
fn a_stored_cluster_is_known_with_its_settings() {
    let home = tempfile::tempdir().unwrap();
    let machine = install(&fixtures()[0], home.path());
    let record = include_str!("../../tests/stored/format-1-cluster.json");
    let record = record.replace("/tmp/slipway-stored", home.path().to_str().unwrap());
    fs::write(machine.join("machine.json"), record).unwrap();
    fs::remove_file(home.path().join(PLACES[0]).join("default.yaml")).unwrap();
    fs::write(home.path().join("kind.yaml"), "{kind: Cluster, apiVersion: kind.x-k8s.io/v1alpha4}")
        .unwrap();
    let json = |line: &str| {
        let (_, said) = slipway(home.path(), line);
        serde_json::from_str::<Value>(&said).expect(&said)
    };
    assert_eq!(json("status --json")["clusters"], serde_json::json!(["slipway"]));
    // A node image is assembled only on amd64.
    if cfg!(target_arch = "x86_64") {
        let kubernetes = &json("config show --json")["kubernetes"];
        assert!(kubernetes["enabled"] == true && kubernetes["node_image"] == "assembled");
    }
}

fn install_format_2(home: &Path) {
    install(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/format-2.tar.gz").as_ref(), home);
}

// This test relies on the `qemu` backend failing early, and macOS has no such backend.
#[cfg(target_os = "linux")]
#[test]
fn a_stored_approval_holds_until_its_file_changes() {
    let home = tempfile::tempdir().unwrap();
    install_format_2(home.path());
    let file = home.path().canonicalize().unwrap().join("slipway.yaml");
    fs::rename(home.path().join("project/slipway.yaml"), &file).unwrap();
    // An approval is named after its file's path, which differs here.
    let approvals = home.path().join(PLACES[0]).join("allowed");
    let stored = fs::read_dir(&approvals).unwrap().next().unwrap().unwrap().path();
    let name = slipway_images::sha256_of_bytes(file.as_os_str().as_encoded_bytes());
    fs::rename(stored, approvals.join(format!("{name}.json"))).unwrap();

    let asks = |verb: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
        command.args(verb.split(' ')).current_dir(&home).env_clear();
        let output = command.env("HOME", home.path()).env("PATH", "/nowhere").output().unwrap();
        String::from_utf8_lossy(&output.stderr).contains("slipway allow")
    };
    assert_eq!(["up", "run true"].map(asks), [false; 2]);
    fs::write(&file, "{backend: qemu, dns_hosts: {other.test: 192.0.2.1}}").unwrap();
    assert_eq!(["up", "run true"].map(asks), [true; 2]);
}

#[test]
fn a_stored_sandbox_is_listed_while_its_supervisor_lives() {
    let home = tempfile::tempdir().unwrap();
    install_format_2(home.path());
    let locks = home.path().join(PLACES[1]).join(".sandboxes/.locks");
    fs::create_dir(&locks).unwrap();
    let supervisor = File::create(locks.join("kept.supervisor")).unwrap();
    supervisor.lock().unwrap();
    let (_, said) = slipway(home.path(), "sandbox list --json");
    let listed = &serde_json::from_str::<Value>(&said).expect(&said)[0];
    assert_eq!([&listed["name"], &listed["directory"]], ["kept", "/tmp/slipway-stored/project"]);
    assert!(listed["expires"].as_u64() >= listed["created"].as_u64().map(|created| created + 7200));
}

/// A dashboard outlives an upgrade, and then starts the new program as its supervisor.
#[test]
fn a_resume_by_an_earlier_releases_dashboard_keeps_the_saved_memory() {
    let home = tempfile::tempdir().unwrap();
    let machine = install(&fixtures()[0], home.path());
    fs::create_dir(machine.join("resumed")).unwrap();
    fs::write(machine.join("resumed/memory"), "saved").unwrap();
    let launch = serde_json::json!({ "saved": machine.join("resumed") });
    let mut supervisor = Command::new(env!("CARGO_BIN_EXE_slipway"));
    supervisor.arg("__supervise").arg(&machine).arg(launch.to_string());
    let output = supervisor.env_clear().env("HOME", home.path()).output().unwrap();

    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("has been upgraded"), "{output:?}");
    assert_eq!(fs::read(machine.join("suspended/memory")).unwrap(), b"saved");
}
