//! Settings and bad input, through the real binary. Nothing here starts a guest.

mod common;

use std::fs;

use serde_json::Value;

use crate::common::slipway;

fn with_file(contents: impl AsRef<[u8]>, arguments: &str) -> (i32, String) {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("slipway.yaml"), contents).unwrap();
    let outcome = slipway(home.path(), arguments);
    assert_eq!(fs::read_dir(&home).unwrap().count(), 1, "something was written");
    outcome
}

fn shown(contents: impl AsRef<[u8]>, flags: &str) -> Value {
    let (code, output) = with_file(contents, &format!("config show --json{flags}"));
    assert_eq!(code, 0, "{output}");
    let mut settings: Value = serde_json::from_str(&output).unwrap();
    // The origins name the settings file, whose path differs in each call.
    settings["origins"].take();
    settings
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "cpus: 2\nmemory: 1.5\ndisk: 4\nbackend: qemu\nkubernetes:\n  version: 1.34\n";
    let expected = shown(clean, "");
    assert_eq!(
        (&expected["cpus"], &expected["memory_bytes"], &expected["disk_bytes"]),
        (&2.into(), &(3_u64 << 29).into(), &(4_u64 << 30).into())
    );
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let mut variants: Vec<Vec<u8>> = vec![
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        clean.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        clean.replace("qemu", "QEMU").replace("2\n", "'2'\n").replace("1.34", "v1.34").into(),
        format!("---\n{clean}\n...\n").into(),
    ];
    variants.extend(
        ["4G", "4GB", "4GiB", "4 gib", "4096m"]
            .map(|size| clean.replace("disk: 4", &format!("disk: {size}")).into()),
    );
    for variant in variants {
        assert_eq!(shown(&variant, ""), expected);
    }
}

#[test]
fn flags_win_over_the_file_and_the_template_is_valid_throughout() {
    assert_eq!(shown("cpus: 2\nkubernetes: true", " --cpus 3 --kubernetes=false")["cpus"], 3);
    assert_eq!(shown("kubernetes: yes", " --kubernetes=false")["kubernetes"]["enabled"], false);

    let plain = shown("{kubernetes: 'Yes', clusters: {bare: }, clock_slowdown: 8, disk: 8T}", "");
    assert!(
        plain["kubernetes"]["enabled"] == true && plain["clusters"]["bare"]["enabled"] == "true"
    );
    assert_eq!(plain["clock_slowdown"], "8");
    assert_eq!(shown("disk: 1", "")["disk_bytes"], 1 << 30);
    assert_eq!(shown("", "")["disk_bytes"], 100_u64 << 30);

    let template = with_file("", "config template").1;
    assert_eq!(shown(&template, ""), shown("", ""));
    let is_setting =
        |line: &&str| line.starts_with("#  ") || line.starts_with('#') && !line.starts_with("# ");
    let names_a_file = |line: &&str| {
        ["kind_config", "binaries:", "ca_certificates:"].iter().any(|key| line.contains(key))
    };
    let active: Vec<&str> = template
        .lines()
        .filter(is_setting)
        .filter(|line| !names_a_file(line))
        .map(|line| &line[1..])
        .collect();
    let settings = shown(active.join("\n"), " --memory 2");
    assert_eq!(settings["kubernetes"]["node_image"], "assembled");
    assert_eq!(settings["env"]["TZ"], "Europe/Lisbon");
    let home = tempfile::tempdir().unwrap();
    let show = |text: &str| {
        fs::write(home.path().join("slipway.yaml"), text).unwrap();
        let (code, text) = slipway(home.path(), "config show --memory 2");
        (code, text.split("\n#").next().unwrap().to_owned())
    };
    let first = show(&active.join("\n"));
    assert_eq!((first.0, show(&first.1)), (0, first));
}

#[test]
fn a_bad_file_exits_2_with_its_line_and_the_nearest_choice() {
    let bomb = (1..9).fold("a0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))
    });
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(600_000), "*a, ".repeat(3));
    for (contents, words) in [
        ("cpus: 2\nmemroy: 4", &["slipway.yaml:2:1", "`memroy`", "did you mean `memory`?"][..]),
        ("CPUs: 2", &[":1:1", "did you mean `cpus`?"]),
        ("kubernetes:\n  kindConfig: x", &[":2:3", "did you mean `kind_config`?"]),
        ("\ncpus: [2]", &[":2:7", "a number of CPUs"]),
        ("cpus: many", &[":1:7", "from 1 to 64"]),
        ("cpus: 0", &[":1:7", "the nearest is 1"]),
        ("cpus: 1\ncpus: 2", &["duplicate", "cpus"]),
        ("cpus: 1\nmemory: 4 MB", &[":2:9", "nearest valid size is 512MiB"]),
        ("memory: 409600", &[":1:9", "did you mean 409600MiB?"]),
        ("disk: -1", &[":1:7", "not a size"]),
        ("backend: qemo", &[":1:10", "did you mean `qemu`?"]),
        ("kubernetes: 1.34", &[":1:13", "a section with keys such as `version`"]),
        ("kubernetes:\n\tversion: 1.34", &[":2:1", "tab"]),
        ("kubernetes: {kind_config: missing.yaml}", &["missing.yaml"]),
        ("cpus: 1\nmemory:\u{a0}1\ndisk: 2", &["line 2 has a no-break space"]),
        ("```yaml\ncpus: 1", &["Markdown fence"]),
        ("engine: podman_rootless", &[":1:9", "did you mean `podman-rootless`?"]),
        ("clusters:\n  dev:\n  DEV:", &["`dev` is given twice"]),
        ("clusters: [dev]", &[":1:11", "`NAME: ...`"]),
        ("clusters:\n  dev: {verison: 1.34}", &[":2:9", "did you mean `version`?"]),
        ("kubernetes: true\nclusters: {slipway: true}", &["a cluster slipway; rename"]),
        ("memory: 2\nclusters: {a: true, b: true, c: true}", &["3 control plane", "--memory 3GiB"]),
        ("registry: 70000", &[":1:11", "from 1 to 65535"]),
        ("registry_mirrors: {../x: 'http://a'}", &["not a registry's name"]),
        ("registry_mirrors: {docker.io: [mirror.test]}", &["not an http:// or https:// URL"]),
        ("containerd_tools: [{url: 'http://a', sha256: abc}]", &["64 hexadecimal digits"]),
        ("- cpus", &[":1:1", "`cpus: 4`"]),
        (&"#".repeat((1 << 20) + 1), &["larger than the limit of 1 MiB"]),
        (&"[".repeat(1 << 19), &["nest deeper"]),
        (&bomb, &["aliases expand past the limit of 1 MiB"]),
        (&wide, &["aliases expand past the limit of 1 MiB"]),
    ] {
        let (code, output) = with_file(contents, "up");
        assert!(
            code == 2 && words.iter().all(|word| output.contains(word)),
            "{:.60}: {code} {output}",
            contents
        );
    }
    assert!(with_file(b"cpus: \xff", "up").1.contains("save it as UTF-8"));
}

#[test]
fn bad_flags_exit_2() {
    for (arguments, words) in [
        ("up --memory 4X", "not a size"),
        ("up --kubernetes=latest", "not a Kubernetes version"),
        ("up --kubernetes=1.2", "choose one of"),
        ("up --kubernetes --memory 1", "--memory 2GiB"),
        ("up -f /dev/zero", "larger than the limit"),
        ("doctor --kubernetes", "add --selftest"),
        ("up --profile ../x", "not a valid name"),
    ] {
        let (code, output) = with_file("", arguments);
        assert!(code == 2 && output.contains(words), "{arguments}: {code} {output}");
    }
}

#[test]
fn any_home_gets_a_short_and_plain_socket_path() {
    for name in [&"long".repeat(25), "Application Support", "José", "100%"] {
        let home = tempfile::Builder::new().prefix(name).tempdir().unwrap();
        let status: Value = serde_json::from_str(&slipway(home.path(), "status --json").1).unwrap();
        let url = status["docker_host"].as_str().unwrap();
        assert!(url.starts_with("unix:///var/tmp/slipway-") && url.len() < 70, "{url}");
        assert!(slipway(home.path(), "doctor").1.contains("ok    socket-paths"));
        assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
    }
}

#[test]
fn doctor_gives_every_miss_a_fix() {
    let report: Value = serde_json::from_str(&with_file("", "doctor --json").1).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let of_linux = ["native-overlay", "delegation", "load-balancer", "inotify"];
    for name in of_linux.into_iter().filter(|_| cfg!(target_os = "linux")).chain(["virtualization"])
    {
        assert!(checks.iter().any(|check| check["name"] == name), "{name}");
    }
    let has_fix = |check: &Value| check["fix"].as_str().is_some_and(|fix| !fix.is_empty());
    assert!(checks.iter().all(|check| check["ok"] != has_fix(check)), "{checks:?}");
}

#[test]
fn a_machine_that_does_not_exist_has_a_state_and_a_hint() {
    let home = tempfile::tempdir().unwrap();
    let status: Value = serde_json::from_str(&slipway(home.path(), "status --json").1).unwrap();
    assert!(
        status["state"] == "absent"
            && ["backend", "docker_host", "kubeconfig"].iter().all(|key| status.get(key).is_some())
    );
    assert_eq!(slipway(home.path(), "list --json"), (0, "[]\n".into()));
    for command in ["env", "logs", "ssh", "ssh-config", "kubeconfig", "cluster list"] {
        let (code, output) = slipway(home.path(), &format!("-p Work {command}"));
        assert!(code == 1 && output.contains("`slipway --profile work up`"), "{command}: {output}");
    }
    assert_eq!((slipway(home.path(), "down").0, slipway(home.path(), "delete").0), (0, 0));
}

#[test]
fn the_schema_and_the_template_have_every_key() {
    let schema: Value = serde_json::from_str(&with_file("", "config schema").1).unwrap();
    let keys = |section: &Value| {
        section["properties"].as_object().unwrap().keys().cloned().collect::<Vec<_>>()
    };
    let definitions = &schema["$defs"];
    assert_eq!(definitions["SeveralMount"]["anyOf"][1]["type"], "array");
    assert!(definitions["LineByVariable"]["propertyNames"]["pattern"].is_string());
    let template = with_file("", "config template").1;
    for (file, section) in
        [("zzz: 1", &schema), ("kubernetes: {zzz: 1}", &schema["$defs"]["cluster"])]
    {
        let complaint = with_file(file, "config check").1;
        assert_eq!(
            complaint.trim().split_once("The keys here are ").unwrap().1,
            keys(section).join(", ")
        );
        assert!(keys(section).iter().all(|key| template.contains(&format!("{key}:"))));
    }
}

#[test]
fn a_flags_mounts_are_added_to_the_files() {
    let mounts = shown("mounts: [/tmp:ro, /var/tmp]", " --mount /tmp/../tmp/:OFF")["mounts"].take();
    assert_eq!(mounts, serde_json::json!(["/tmp:off", "/var/tmp:rw"]));
}

#[test]
fn what_the_guest_could_not_be_given_is_refused() {
    for (file, words) in [
        ("mounts: /not/there", "cannot share /not/there: No such file"),
        ("mounts: [/]", "the guest's own files"),
        ("env: {A B: c}", "not a variable's name"),
        ("env: {A: \"b\\nc\"}", "line break"),
        ("dns_hosts: {'a b': c}", "not a host's name"),
        ("mounts: {a: b}", "one item, or a list"),
        ("docker: {hosts: []}", "`hosts`"),
        ("provision: [{mode: root, script: x}]", "system, user"),
        ("ca_certificates: slipway.yaml", "no certificate in PEM or DER"),
    ] {
        let (code, output) = with_file(file, "config check");
        assert!(code == 2 && output.contains(words), "{file}: {output}");
    }
}

#[test]
fn an_own_kernel_must_be_whole_and_debians_undoes_it() {
    let home = tempfile::tempdir().unwrap();
    let show = |value: &str| {
        fs::write(home.path().join("slipway.yaml"), format!("kernel: {value}")).unwrap();
        slipway(home.path(), "config show --json")
    };
    let (code, said) = show("own");
    assert!(code == 2 && said.contains("holds no `vmlinux`"), "{said}");
    fs::create_dir_all(home.path().join("own/lib/modules")).unwrap();
    fs::write(home.path().join("own/vmlinux"), "").unwrap();
    assert!(show("own").1.contains("/own\""));
    assert!(show("Debian").1.contains("\"kernel\": \"debian\""));
}
