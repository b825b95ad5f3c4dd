//! With default settings nothing is lost, opened again, or passed off as fresh.

use std::fs;

use serde_json::Value;
use serde_json::json;
use slipway_tests::Run;

use super::users_files;
use super::world::World;

fn shell(world: &World, script: &str) -> std::process::Command {
    let mut command = world.command("sh -ec");
    command.arg(script);
    command
}

/// What the running machine shares, with `~` for the home.
fn shared(world: &World) -> String {
    let record: Value =
        serde_json::from_slice(&fs::read(world.home.machine_file("machine.json")).unwrap())
            .unwrap();
    let home = world.home.path("").to_string_lossy().trim_end_matches('/').to_owned();
    let show = |share: &Value| {
        format!(
            "{}:{}",
            share["path"].as_str().unwrap().replace(&home, "~"),
            share["access"].as_str().unwrap()
        )
    };
    record["shares"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(" ")
}

/// Lets the machine start from any directory.
fn move_the_settings_to_the_profile(world: &World) {
    shell(
        world,
        "mkdir -p .ssh project .config/slipway; cp slipway.lock project
        mv slipway.lock .config/slipway; mv slipway.yaml .config/slipway/default.yaml",
    )
    .text();
}

pub fn a_project_needs_consent_and_its_values_do_not_outlast_it(world: &World) {
    move_the_settings_to_the_profile(world);
    shell(world, "slipway up --mount ~/.ssh:off; slipway down").text();
    let in_project = |script: &str| shell(world, &format!("cd project; {script}"));
    let started =
        in_project("echo 'mounts: [., ~/.ssh]' >slipway.yaml; slipway allow; slipway up 2>&1")
            .text();
    assert!(started.contains("project/slipway.yaml."), "{started}");
    assert_eq!(shared(world), "~:writable ~/.ssh:hidden ~/project:writable");

    let provisioned =
        |script: &str| shell(world, &format!("{script} 2>&1")).text().contains("Provisioning");
    in_project("echo '{cpus: 2, provision: [{script: id}]}' >slipway.yaml; slipway restart")
        .fails(2, &["has changed", "provision", "slipway allow"]);
    assert!(provisioned("cd project; slipway allow; slipway restart"));
    world.command("slipway up").text();
    assert!(!provisioned("slipway down; slipway up"));
    assert_eq!(shared(world), "~:writable ~/.ssh:hidden");
    in_project("slipway allow --revoke; slipway restart").fails(2, &["provision"]);
}

pub fn a_restore_widens_nothing_and_keeps_the_contexts(world: &World) {
    move_the_settings_to_the_profile(world);
    shell(world, "slipway up --ssh-agent; slipway snapshot save; slipway restart --mount ~/.ssh:off --ssh-agent=false").text();
    shell(world, "sed -i 's/^{/{names: false, /' .config/slipway/default.yaml").text();
    let before = fs::metadata(world.home.path(".kube/config")).unwrap().modified().unwrap();
    for line in ["slipway snapshot restore", "slipway restart"] {
        world.command(line).text();
        assert_eq!(shared(world), "~:writable ~/.ssh:hidden", "{line}");
        assert_eq!(world.command("slipway config show --json").json()["forward_agent"], false);
        let record = fs::read(world.home.machine_file("machine.json")).unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&record).unwrap()["spec"]["names"],
            "false",
            "{line}"
        );
    }
    assert_eq!(fs::metadata(world.home.path(".kube/config")).unwrap().modified().unwrap(), before);
}

pub fn no_other_cluster_becomes_current_and_a_chosen_one_stays(world: &World) {
    let current = || users_files::read(&world.home)[0]["current-context"].clone();
    let said = shell(world, "slipway up; slipway down 2>&1").text();
    assert!(
        said.contains("kubectl now has no context")
            && said.contains("docker's context is now default"),
        "{said}"
    );
    assert_eq!(current(), "");

    world.command("slipway up").text();
    let mut chosen = users_files::read(&world.home)[0].take();
    chosen["current-context"] = "work".into();
    fs::write(world.home.path(".kube/config"), chosen.to_string()).unwrap();
    assert!(shell(world, "slipway up 2>&1").text().contains("kubectl stays on the context work"));
    assert_eq!(current(), "work");
}

pub fn nothing_is_deleted_without_a_yes(world: &World) {
    world.command("slipway up").text();
    for (script, said) in [
        ("echo n | slipway delete", "Nothing was deleted."),
        ("slipway delete </dev/null", "--force"),
    ] {
        shell(world, script).fails(1, &[said]);
    }
    assert_eq!(world.command("slipway status --json").json()["state"], "running");
    shell(world, "echo Y | slipway delete").text();
    assert!(!world.home.machine_file("").exists());
}

pub fn what_has_changed_is_loaded_again_or_named(world: &World) {
    let home = &world.home;
    let unshared = slipway_tests::unshared_directory();
    let mut settings: Value =
        serde_json::from_slice(&fs::read(home.path("slipway.yaml")).unwrap()).unwrap();
    settings["load"] = "app.tar".into();
    settings["kubernetes"] = serde_json::json!({ "kind_config": "kind.yaml", "load": "app.tar" });
    fs::write(home.path("own.yaml"), settings.to_string()).unwrap();
    let write_kind_file = |is_read_only: bool, further: &str| {
        let mount = serde_json::json!({ "hostPath": unshared.path(), "containerPath": "/m", "readOnly": is_read_only });
        let text = format!(
            "{{kind: Cluster, apiVersion: v, nodes: [{{extraMounts: [{mount}]}}{further}]}}"
        );
        fs::write(home.path("kind.yaml"), text).unwrap();
    };
    let count = |line: &str, word: &str| {
        shell(world, &format!("slipway {line} 2>&1")).text().matches(word).count()
    };
    write_kind_file(true, "");
    for (contents, loads) in [("one", 2), ("one", 0), ("two", 2)] {
        // The modification time stays the same, as in a reproducible build.
        shell(world, &format!("echo {contents} >app.tar; touch -d @0 app.tar")).text();
        assert_eq!(count("up -f own.yaml", "Loading"), loads, "{contents}");
        assert_eq!(count("run -f own.yaml true", "Preparing"), loads / 2, "{contents}");
    }
    fs::write(unshared.path().join("new"), "").unwrap();
    assert_eq!(count("run -f own.yaml true", "Preparing"), 1);

    write_kind_file(true, ", {role: worker}");
    world
        .command("slipway up -f own.yaml")
        .fails(1, &["another kind configuration", "cluster delete"]);
    write_kind_file(false, "");
    let create = || world.command("slipway cluster create other --kind-config kind.yaml");
    create().fails(2, &["extraMounts", "is not shared", "--mount"]);
    write_kind_file(true, "");
    shell(world, &format!("slipway restart --mount {}:off", unshared.path().display())).outcome();
    create().fails(2, &["extraMounts", "is not shared"]);
}

pub fn a_remembered_setting_has_its_origin_and_can_be_forgotten(world: &World) {
    world.command("slipway up --registry=false --ssh-agent --disk 101").text();
    let shown = |flags: &str| world.command(&format!("slipway config show --json{flags}")).json();
    let origins = shown(" --engine podman")["origins"].take();
    let file = world.home.path("slipway.yaml");
    assert_eq!(
        ["engine", "cpus", "forward_agent", "ports"].map(|key| origins[key].clone()),
        [json!(["flag"]), json!([file]), json!(["remembered"]), json!(["default"])]
    );
    let text = world.command("slipway config show").text();
    assert!(text.contains("config forget KEY`: disk, forward_agent, registry\n"), "{text}");

    world
        .command("slipway config forget registry forward_agnet")
        .fails(2, &["did you mean `forward_agent`"]);
    world.command("slipway config forget disk").fails(2, &["cannot shrink"]);
    world.command("slipway config forget forward-agent memory").text();
    let after = shown("");
    assert_eq!(
        (&after["forward_agent"], &after["origins"]["registry"]),
        (&json!(false), &json!(["remembered"]))
    );
    world.command("slipway up").fails(1, &["forward_agent", "slipway restart"]);
}

pub fn activate_false_adds_the_contexts_and_switches_to_none(world: &World) {
    world.command("slipway up --kubernetes --activate=false").text();
    let [kube, docker] = super::users_files::read(&world.home);
    assert!(kube["contexts"].to_string().contains("slipway"), "{kube}");
    assert_eq!(kube["current-context"], "work");
    assert_eq!(docker["currentContext"], Value::Null);
}
