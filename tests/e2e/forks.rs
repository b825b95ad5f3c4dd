//! Sandboxes with names, copies of the working directory, and caches.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::json;
use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::lifecycle::has_processes;
use crate::sandboxes::{is_clean, project, run, start};

fn sandbox(home: &Sandbox, words: &str) -> Command {
    let mut command = home.words(&format!("slipway sandbox {words}"));
    command.current_dir(home.path("project"));
    command
}

fn exec(home: &Sandbox, name: &str, script: &str) -> String {
    sandbox(home, &format!("exec {name} -- sh -ec")).arg(script).text()
}

pub fn a_fork_has_all_but_the_identity_of_its_source_and_can_be_reset(rig: &Rig) {
    let home = &project(rig);
    let has_memory = crate::saves_memory(rig.backend);
    sandbox(home, "create base").text();
    fs::write(home.path("outside"), "given\n").unwrap();
    sandbox(home, "cp ../outside base:/srv").text();
    exec(
        home,
        "base",
        "touch /run/in-memory; docker run -d --name job --network none busybox sleep 1d",
    );
    sandbox(home, "fork base one").text();
    let identity = "cat /etc/machine-id; ssh-keygen -y -f /etc/ssh/ssh_host_ed25519_key";
    let identities = ["base", "one"].map(|name| exec(home, name, identity));
    assert_eq!(BTreeSet::from_iter(identities.iter().flat_map(|text| text.lines())).len(), 4);

    let look = "cat /srv/outside; test ! -e /run/in-memory || docker ps --format '{{.Names}}'";
    let forked = if has_memory { "given\njob" } else { "given" };
    assert_eq!(exec(home, "one", look), forked);
    exec(home, "one", "echo changed >/srv/outside; docker rm -f job; ln -s /etc/passwd /srv/link");
    assert_eq!(exec(home, "base", look), "given\njob");
    let outcome = sandbox(home, "cp one:/srv ../back").outcome();
    assert!(
        outcome.stderr.contains("back/link stayed") && !home.path("back/link").is_symlink(),
        "{outcome:?}"
    );
    assert_eq!(fs::read(home.path("back/outside")).unwrap(), b"changed\n");
    // The host follows no link that the guest has put in the shared directory.
    sandbox(home, "exec one -- ln -s").arg(home.path("outside")).arg("planted").text();
    sandbox(home, "cp planted one:/srv/stolen").fails(1, &["No such file"]);
    sandbox(home, "cp one:/srv/outside planted").outcome();
    assert_eq!(fs::read(home.path("outside")).unwrap(), b"given\n");

    sandbox(home, "delete base").text();
    sandbox(home, "reset one").text();
    assert_eq!(exec(home, "one", look), forked);
    assert!(exec(home, "one", "journalctl --no-pager -u docker").contains("dockerd"));
    sandbox(home, "exec one -- sh -c")
        .arg("echo c >/proc/sysrq-trigger")
        .fails(1, &["has ended", "panicked"]);
    sandbox(home, "delete one").text();
    home.eventually("nothing is left", || !has_processes(home));
}

pub fn a_copy_gives_back_only_its_outputs_and_a_cache_lasts(rig: &Rig) {
    let home = &project(rig);
    let path = |name: &str| home.path("project").join(name);
    let mut settings: serde_json::Value =
        serde_json::from_slice(&fs::read(path("slipway.yaml")).unwrap()).unwrap();
    settings["cache"] = "/var/cache/build".into();
    settings["mounts"] = ".".into();
    settings["provision"][0]["script"] = format!(
        "{}; test -e '{}' || :",
        settings["provision"][0]["script"].as_str().unwrap(),
        path("nothing").to_string_lossy().replace('\'', r"'\''")
    )
    .into();
    home.configure("project", settings);
    fs::create_dir(path("source")).unwrap();
    fs::write(path("source/file"), "mine").unwrap();

    let script = r#"echo theirs >source/file; mv source moved; touch stray
        for share in /.slipway/shares/*; do test -d "$share"; mount -o remount,rw "$share" || :; touch "$share/escaped" 2>/dev/null || :; done
        mkdir -p out/.git; cp moved/file out; ln -s file out/near; ln -s "$0" out/far
        docker run --network none -v /var/cache/build:/cache -v "$PWD/out:/out" busybox sh -c 'echo kept >/cache/entry; touch /out/built'"#;
    let outcome = run(home, "--in-guest --workdir copy --output out", script)
        .arg(home.path(".ssh"))
        .outcome();
    assert!(outcome.code == Some(0) && outcome.stderr.contains("and 1 more stayed"), "{outcome:?}");
    let tree = || home.shell("cd project; echo $(find . -mindepth 1 | sort)").text();
    assert_eq!(
        tree(),
        "./out ./out/built ./out/file ./out/near ./root.tar ./slipway.yaml ./source ./source/file"
    );
    assert_eq!(
        [path("source/file"), path("out/near")].map(|file| fs::read_to_string(file).unwrap()),
        ["mine", "theirs\n"]
    );

    // A stranger's project may hold any link.
    std::os::unix::fs::symlink(home.path("project/source"), path("planted")).unwrap();
    sandbox(home, "create copy --workdir copy").text();
    sandbox(home, "cp planted/file copy:/srv")
        .fails(2, &["is a symbolic link in a shared directory"]);
    sandbox(home, "delete copy").text();

    // The `provision` scripts looked for this file, and it did not exist then.
    fs::write(path("nothing"), "new\n").unwrap();
    let script = "echo $SLIPWAY_SHARD $(cat nothing /var/cache/build/entry) >report; echo done; echo $SLIPWAY_SHARD >/var/cache/build/entry";
    assert_eq!(
        run(home, "--in-guest --workdir copy --output report --shards 2", script).text(),
        "done\ndone"
    );
    assert_eq!(home.shell("cat project/shard-?/report").text(), "1 new kept\n2 new kept");
    assert!(is_clean(home) && home.words("slipway image list").text().contains("cache-"));
}

pub fn with_any_owner_each_user_owns_a_copys_files(rig: &Rig) {
    let home = &project(rig);
    let path = |name: &str| home.path("project").join(name);
    fs::create_dir_all(path("out/deep")).unwrap();
    for name in ["out/file", "out/deep/file", "out/deleted"] {
        fs::write(path(name), "old\n").unwrap();
    }
    fs::hard_link(path("out/deleted"), path("out/linked")).unwrap();
    fs::hard_link(path("out/deleted"), path("out/other")).unwrap();
    let script = r#"ls -l out >/dev/null; flock out/linked sh -c 'echo linked >out/linked'
        as() { docker run --rm --network none -u "$1" -v "$PWD/out:/out" -w /out/deep busybox sh -ec "$2"; }
        as 1000 'stat -c %u . file; echo first >>file; chmod 755 file; echo new >new; rm ../deleted'
        as 2000 'stat -c %u . file new; echo second >>new; mv ../file ../moved; pwd'"#;
    let mut command =
        run(home, "--in-guest --workdir copy --mount .:any-owner --output out", script);
    assert_eq!(command.text(), "1000\n1000\n2000\n2000\n2000\n/out/deep");
    let files = home.shell("cd project/out; test -x deep/file; grep -r . | LC_ALL=C sort").text();
    assert_eq!(
        files,
        "deep/file:first\ndeep/file:old\ndeep/new:new\ndeep/new:second\nlinked:linked\nmoved:old\nother:old"
    );

    // A fork sees what the user has changed since its source looked.
    sandbox(home, "create base --workdir copy --mount .:any-owner").text();
    let look = "touch out/own; cd out; cat moved added 2>/dev/null || :; ls";
    assert_eq!(exec(home, "base", look), "old\ndeep\nlinked\nmoved\nother\nown");
    home.shell("cd project/out; echo replaced >new; mv new moved; echo added >added; rm -r deep")
        .text();
    sandbox(home, "fork base fork").text();
    assert_eq!(exec(home, "fork", look), "replaced\nadded\nadded\nlinked\nmoved\nother\nown");
    sandbox(home, "delete fork base").text();
}

pub fn an_output_applies_the_changes_of_the_run_and_keeps_the_users(rig: &Rig) {
    let home = &project(rig);
    let path = |name: &str| home.path("project/src").join(name);
    fs::create_dir_all(path("before")).unwrap();
    for name in ["both", "users", "runs", "deleted", "before/file"] {
        fs::write(path(name), "old\n").unwrap();
    }
    let script =
        "cd src; cat users >/dev/null; echo run | tee both >runs; rm deleted; mv before after
        echo waiting; read -r line";
    let mut command = run(home, "--in-guest --workdir copy --output src", script);
    let (mut child, _) = start(command.stdin(Stdio::piped()).stderr(Stdio::piped()));
    for name in ["both", "users", "added"] {
        fs::write(path(name), "the user\n").unwrap();
    }
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let outcome = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&outcome.stderr);
    assert!(outcome.status.code() == Some(1) && said.contains("both.sandbox-1"), "{said}");
    let expected = [
        "added:the user",
        "after/file:old",
        "both.sandbox-1:run",
        "both:the user",
        "runs:run",
        "users:the user",
    ];
    let files = home.shell("cd project/src; grep -r . | LC_ALL=C sort").text();
    assert_eq!(files, expected.join("\n"));
    assert!(!path("before").exists());
}

pub fn the_changes_of_an_expired_copy_can_be_fetched(rig: &Rig) {
    let home = &project(rig);
    sandbox(home, "create copy --workdir copy").text();
    exec(home, "copy", "echo unsaved >work");
    sandbox(home, "extend copy --ttl 1s").text();
    home.eventually("the sandbox is suspended", || !has_processes(home));
    sandbox(home, "cp copy:work ../saved").text();
    assert_eq!(fs::read(home.path("saved")).unwrap(), b"unsaved\n");
    sandbox(home, "delete copy").text();
    home.eventually("nothing is left", || !has_processes(home));
}

pub fn what_provision_wrote_is_no_unsaved_work_and_replaces_no_later_edit(rig: &Rig) {
    let home = &project(rig);
    let directory = home.path("project").to_string_lossy().replace('\'', r"'\''");
    let script = format!(
        "cd '{directory}'; mkdir -p out; rm -f out/built out/edited; echo prepared | tee out/built out/edited"
    );
    let provision = json!([{ "script": script }]);
    home.configure(
        "project",
        json!({ "backend": rig.backend, "cpus": 1, "memory": "1G", "provision": provision }),
    );
    sandbox(home, "create copy --workdir copy --ttl 1s").text();
    home.eventually("the sandbox is deleted", || !sandbox(home, "list").text().contains("copy"));

    let output = || run(home, "--in-guest --workdir copy --output out", "true").text();
    output();
    // The host has `out` now, which `provision` had found missing, so this prepares again.
    output();
    fs::write(home.path("project/out/edited"), "the user\n").unwrap();
    let last = run(home, "--in-guest --workdir copy --output out", "true").outcome();
    assert!(last.code == Some(0) && !last.stderr.contains("Preparing"), "{last:?}");
    assert_eq!(home.shell("cat project/out/built project/out/edited").text(), "prepared\nthe user");
}

pub fn a_fork_gets_published_ports_of_its_own(rig: &Rig) {
    let home = &project(rig);
    let docker = |name: &str, words: &str| {
        sandbox(home, &format!("exec {name} --on-host -- docker {words}")).text()
    };
    let answer = |name: &str| {
        let addresses = docker(name, "port db 5432");
        let port = addresses.lines().next().unwrap().rsplit(':').next().unwrap();
        let mut said = String::new();
        home.eventually("the container answers", || {
            let stream = TcpStream::connect(format!("127.0.0.1:{port}"));
            stream
                .and_then(|mut stream| stream.read_to_string(&mut said))
                .is_ok_and(|count| count > 0)
        });
        said
    };
    sandbox(home, "create base").text();
    let server = "busybox busybox nc -ll -p 5432 -e busybox cat /name";
    docker("base", &format!("run -d --name db -p 5432 {server}"));
    exec(home, "base", "docker exec db busybox sh -c 'echo base >/name'");
    sandbox(home, "fork base two").text();
    // The engine treats the port that Slipway picked as fixed, and the source sandbox still holds
    // it.
    docker("two", "kill db");
    docker("two", "start db");
    exec(home, "two", "docker exec db busybox sh -c 'echo two >/name'");
    assert_eq!(["base", "two"].map(answer), ["base\n", "two\n"]);
    sandbox(home, "delete base two").text();
}

pub fn each_of_two_hundred_forks_works(rig: &Rig) {
    let home = &project(rig);
    for round in 0..50 {
        let images = run(home, "--shards 4", "docker images -q busybox").text();
        assert_eq!(images.lines().count(), 4, "in round {round}");
    }
    assert!(is_clean(home));
}

/// `cargo xtask long` builds the example, which forks a cluster and changes the fork.
pub fn the_example_gives_each_test_a_cluster(rig: &Rig) {
    let home = Sandbox::new(&rig.kit);
    fs::create_dir(home.path("project")).unwrap();
    home.configure(
        "project",
        format!("{{backend: {}, kubernetes: {{node_image: assembled}}}}", rig.backend),
    );
    let example = std::env::current_exe().unwrap().with_file_name("../examples/forked_cluster");
    home.command(&[example.to_str().unwrap()]).current_dir(home.path("project")).text();
    let left = home.words("slipway sandbox list --json").json();
    assert!(left.as_array().unwrap().iter().all(|sandbox| sandbox["parent"].is_null()), "{left}");
}
