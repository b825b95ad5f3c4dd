//! What a user of another tool does first. Nothing here starts a guest.

mod common;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::slipway;

const COLIMA: &str = "cpu: 3
memory: 1.5
disk: 60
arch: host
runtime: docker
hostname: ''
vmType: krunkit
rosetta: false
kubernetes: {enabled: true, version: v1.31.2+k3s1, k3sArgs: [--disable=servicelb]}
network: {address: true, dns: [192.0.2.53], dnsHosts: {db.test: 192.0.2.7}}
forwardAgent: true
docker: {features: {buildkit: true}, hosts: [tcp://0.0.0.0:2375]}
env: {PORT: 8080, ANSWER: 'no', EMPTY: }
provision:
  - {mode: user, script: 'echo \"$HOME\"'}
  - {mode: dependency, script: date}
  - {mode: system, script: 'date && sudo snap install htop'}
mounts:
  - {location: ~/code, writable: true}
  - {location: ~/notes, mountPoint: /notes}
  - {location: ~/gone}
";

/// The settings that result, and the keys that were not carried.
fn import(contents: &[u8]) -> (Value, Vec<String>) {
    let home = tempfile::tempdir().unwrap();
    for directory in [".colima/default", "code", "notes"] {
        fs::create_dir_all(home.path().join(directory)).unwrap();
    }
    fs::write(home.path().join(".colima/default/colima.yaml"), contents).unwrap();
    let (code, output) = slipway(home.path(), "import colima");
    let listed: Value = serde_json::from_str(&slipway(home.path(), "list --json").1).unwrap();
    assert_eq!((code, &listed[0]["state"]), (0, &json!("absent")), "{output}");
    let left =
        output.lines().filter_map(|line| line.strip_prefix("Not carried: ")?.split(':').next());
    let shown =
        slipway(home.path(), "config show --json").1.replace(home.path().to_str().unwrap(), "~");
    (serde_json::from_str(&shown).expect(&shown), left.map(String::from).collect())
}

#[test]
fn each_of_colimas_settings_is_carried_or_listed() {
    let (settings, left) = import(COLIMA.as_bytes());
    let expected = json!({
        "cpus": 3, "memory_bytes": 3_u64 << 29, "disk_bytes": 60_u64 << 30, "engine": "docker",
        "dns": ["192.0.2.53:53"], "forward_agent": true, "docker": {"features": {"buildkit": true}},
        "env": {"ANSWER": "no", "EMPTY": "", "PORT": "8080"}, "provision": [{"mode": "user", "script": "echo \"$HOME\""}],
        "mounts": ["~:off", "~/code:rw,any-owner", "~/notes:ro,any-owner"], "dns_hosts": {"db.test": "192.0.2.7"},
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(settings[key], *value, "{key}"));
    assert_eq!(settings["kubernetes"]["metrics"], "true");
    assert_eq!(
        (&settings["kubernetes"]["enabled"], &settings["kubernetes"]["version"]),
        (&json!(true), &json!("v1.31"))
    );
    assert_eq!(
        left,
        [
            "vmType",
            "kubernetes.k3sArgs",
            "network.address",
            "docker.hosts",
            "provision",
            "provision",
            "mounts.mountPoint",
            "mounts"
        ]
    );

    let windows = format!("\u{feff}{}", COLIMA.replace('\n', "\r\n").replace("cpu:", "CPU:"));
    assert_eq!(
        import(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
        (settings, left)
    );
}

#[test]
fn a_value_that_slipway_lacks_leaves_the_default() {
    let (settings, left) =
        import(b"arch: s390x\nruntime: incus\nmounts: []\nkubernetes: {enabled: true, version: v1.24.4+k3s1}");
    assert_eq!(left, ["arch", "runtime", "kubernetes.version"]);
    assert_eq!(
        (&settings["mounts"], &settings["kubernetes"]["enabled"]),
        (&json!(["~:rw,any-owner"]), &json!(true))
    );
    assert_eq!(
        import(b"mounts: [{location: ~, writable: true}]").0["mounts"],
        json!(["~:rw,any-owner"])
    );
}

#[test]
fn colimas_defaults_are_not_reported() {
    let defaults = "arch: host\nhostname: null\nautoActivate: true\nvmType: qemu\nnestedVirtualization: false
kubernetes: {enabled: false, version: v1.23.6+k3s1, k3sArgs: [--disable=traefik], port: 0}
network: {address: false, mode: shared, dnsHosts: {host.docker.internal: host.lima.internal}}
mountType: sshfs\nmountInotify: false\ncpuType: host\nsshConfig: true\nsshPort: 0\nrootDisk: 20\nmounts: []";
    let (settings, left) = import(defaults.as_bytes());
    assert_eq!((&settings["dns_hosts"], left), (&json!({}), Vec::new()));
    assert_eq!(import(defaults.replace("sshfs", "9p").as_bytes()).1, ["mountType"]);
}

#[test]
fn a_mistyped_profile_gets_the_nearest_name() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("colima.yaml"), "cpu: 1").unwrap();
    slipway(home.path(), "-p work import colima colima.yaml");
    for command in ["status", "down", "delete", "ssh", "snapshot save"] {
        let suggests = |name| {
            slipway(home.path(), &format!("-p {name} {command}"))
                .1
                .contains("Did you mean `--profile work`?")
        };
        assert_eq!(["wrok", "work", "other"].map(suggests), [true, false, false], "{command}");
    }
}

#[test]
fn no_list_of_mounts_shares_nothing_and_other_empty_keys_leave_the_default() {
    for text in ["mounts: null", "Mounts:", "cpu: 1"] {
        assert_eq!(import(text.as_bytes()).0["mounts"], json!(["~:off"]), "{text}");
    }
    let (defaults, _) = import(b"mounts: []");
    for empty in ["null", "''", "[]", "{}"] {
        let keys = "cpu memory disk runtime forwardAgent kubernetes network docker env provision portForwarder";
        let text: String = keys.split(' ').map(|key| format!("{key}: {empty}\n")).collect();
        assert_eq!(import(format!("{text}mounts: []").as_bytes()), (defaults.clone(), Vec::new()));
    }
    assert_eq!(import(b"portForwarder: none").0["ports"], "none");
}

#[test]
fn an_import_replaces_nothing_unasked() {
    let home = tempfile::tempdir().unwrap();
    let run = |line: &str| slipway(home.path(), line);
    assert!(matches!(run("import colima"), (2, text) if text.contains("give the path")));
    for (name, text) in [("one", "cpu: 1"), ("two", "cpu: 2"), ("list", "- 1")] {
        fs::write(home.path().join(name), text).unwrap();
    }
    assert_eq!(
        [run("import colima list").0, run("import colima one").0, run("import colima one").0],
        [2, 0, 0]
    );
    assert!(matches!(run("import colima two"), (1, text) if text.contains("--force")));
    assert!(run("config show").1.starts_with("cpus: 1\n"));
    assert_eq!(run("import colima two --force").0, 0);
    assert!(run("config show").1.starts_with("cpus: 2\n"));
}

#[test]
fn colimas_commands_and_flags_are_understood() {
    let home = tempfile::tempdir().unwrap();
    let shown = slipway(
        home.path(),
        "config show --cpu 3 --memory 1 --disk 7 --runtime containerd --mount none",
    )
    .1;
    assert!(
        shown.starts_with("cpus: 3\n")
            && shown.contains("engine: containerd")
            && shown.contains(":off"),
        "{shown}"
    );
    assert!(slipway(home.path(), "start --cpu 0").1.contains("from 1 to 64"));
    assert_eq!(slipway(home.path(), "stop"), (0, "slipway is not running.\n".into()));
}

#[test]
fn a_shell_completes_commands_and_each_has_a_manual_page() {
    let home = tempfile::tempdir().unwrap();
    let script = slipway(home.path(), "completions bash").1;
    fs::write(home.path().join("completions"), &script).unwrap();
    let complete = ". ./completions; COMP_WORDS=(slipway up --mo); COMP_CWORD=2; _slipway slipway --mo up; echo $COMPREPLY";
    let output = Command::new("bash").args(["-c", complete]).current_dir(&home).output().unwrap();
    assert_eq!((&output.stdout[..], script.contains("__supervise")), (&b"--mount\n"[..], false));
    assert!(slipway(home.path(), "completions fish").1.contains("-l mount"));
    assert!(slipway(home.path(), "man").1.contains(".TH slipway 1"));
    slipway(home.path(), "man pages");
    assert!(
        fs::read_to_string(home.path().join("pages/slipway-cluster-load.1"))
            .unwrap()
            .contains("archives")
    );
}

#[test]
fn autostart_writes_a_service_and_removes_only_its_own() {
    let home = tempfile::Builder::new().prefix("it's <$5> & 100%").tempdir().unwrap();
    let run = |action: &str, manager: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
        command.args(["-p", "work", "autostart", action, "--with", manager]).env_clear();
        command
            .env("HOME", home.path())
            .env("SLIPWAY_HOME", home.path().join("own"))
            .output()
            .unwrap()
            .status
            .code()
    };
    for (manager, file, wanted) in [
        (
            "systemd",
            ".config/systemd/user/default.target.wants/slipway-work.service",
            "it's <$5> & 100%%",
        ),
        ("openrc", ".config/rc/runlevels/default/slipway-work", r"it'\''s <$5> & 100%"),
        ("launchd", "Library/LaunchAgents/dev.slipway-work.plist", "it's &lt;$5&gt; &amp; 100%"),
    ] {
        let file = home.path().join(file);
        assert_eq!([run("enable", manager), run("enable", manager)], [Some(0); 2]);
        assert!(fs::read_to_string(&file).unwrap().contains(wanted), "{manager}");
        if manager == "launchd" {
            let job = fs::read_to_string(&file).unwrap();
            assert!(job.contains("<key>ProcessType</key><string>Interactive</string>"));
            assert!(job.contains("/Library/Logs/slipway-work.log</string>"));
        }
        if manager == "openrc" {
            let stop = Command::new("sh")
                .args(["-c", ". \"$0\"; stop"])
                .arg(&file)
                .env("HOME", home.path())
                .output();
            assert_eq!(stop.unwrap().stderr, b"slipway-work is not running.\n");
            assert!(home.path().join("own/machines").exists());
        }
        let real = file.canonicalize().unwrap();
        assert_eq!(
            (run("disable", manager), file.is_symlink(), real.exists()),
            (Some(0), false, false)
        );
        fs::write(&real, "the user's own").unwrap();
        assert_eq!([run("enable", manager), run("disable", manager)], [Some(1); 2]);
    }
}
