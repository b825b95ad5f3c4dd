use std::fs;
use std::process::Stdio;

use slipway_tests::{Run, Sandbox};

use crate::Rig;

pub fn check_copies(home: &Sandbox) {
    let fill = "cd /v; echo row >'a b'; busybox chown 999:7 'a b'; busybox ln -s /etc out";
    home.words("docker run --rm -v one:/v busybox sh -c").arg(fill).text();
    let copies = "mkdir -p seed/deep; echo seed >seed/deep/file; slipway volume cp seed one:/
        slipway volume export one one.tgz; slipway volume import two one.tgz
        slipway volume cp two: back; cat back/seed/deep/file 'back/a b'";
    assert_eq!(home.shell(copies).text(), "seed\nrow");
    assert_eq!(
        home.words("slipway volume ls two --json").json()[0],
        serde_json::json!({"mode": "-rw-r--r--", "user": 999, "group": 7, "bytes": 4, "name": "a b"})
    );
    home.words("slipway volume cp seed one:out/").fails(1, &["leads out of the volume"]);
    home.words("slipway volume import two one.tgz").fails(1, &["not empty"]);
    home.words("slipway volume export absent one.tgz").fails(1, &["no volume absent"]);
    home.shell(
        "slipway volume ls | grep '^two '; slipway volume ls -q | grep -x two; docker volume rm one two; rm -r seed back one.tgz",
    )
    .text();
}

pub fn files_go_in_and_out_and_an_archive_keeps_owners(rig: &Rig) {
    let home = rig.up();
    check_copies(home);
    check_owners_are_kept(home);
    check_export_pauses_writers(home);
}

fn check_owners_are_kept(home: &Sandbox) {
    let in_volume = |script: &str| {
        home.words("docker run --rm --network none -v owned:/v -w /v busybox sh -ec")
            .arg(script)
            .text()
    };
    in_volume("busybox mkdir db; echo >db/old; busybox chown 999:7 db; busybox chown 5:6 db/old");
    home.shell(
        "mkdir -p owned/db/deep; echo new | tee owned/top owned/db/old owned/db/deep/new
        slipway volume cp owned/. owned:/; slipway volume cp owned/top owned:/db/made/; rm -r owned",
    )
    .text();
    let owners = in_volume(
        "echo $(busybox stat -c %u:%g top db db/old db/deep/new db/made db/made/top; cat db/old)",
    );
    assert_eq!(owners, "0:0 999:7 5:6 999:7 999:7 999:7 new");
    home.words("docker volume rm owned").text();
}

fn check_export_pauses_writers(home: &Sandbox) {
    // At any one moment, the two counters differ by at most one.
    let count =
        "i=0; while :; do i=$((i + 1)); echo $i >>a; echo $i >>z; busybox usleep 5000; done";
    home.words("docker run -d --name writer --network none -v live:/v -w /v busybox sh -c")
        .arg(format!("busybox dd if=/dev/urandom of=m bs=1M count=32; {count}"))
        .text();
    home.eventually("the writer counts", || {
        home.words("slipway volume ls live:z").outcome().code == Some(0)
    });
    let state = || home.words("docker inspect -f {{.State.Status}} writer").text();

    home.shell("slipway volume export live live.tar; mkdir live; tar -xf live.tar -C live").text();
    assert_eq!(state(), "running");
    let lines = |name: &str| fs::read_to_string(home.path(name)).unwrap().lines().count();
    assert!(lines("live/a").abs_diff(lines("live/z")) <= 1);
    let pauses = "docker events --since 1 --until 0s -f container=writer -f event=pause --format {{.Action}}";
    assert_eq!(home.words(pauses).text(), "pause");

    // Compressing this takes long enough for the kill to arrive during the export.
    home.words("docker exec writer busybox dd if=/dev/urandom of=large bs=1M count=128").text();
    let mut export = home.words("slipway volume export live live.tgz").spawn().unwrap();
    home.eventually("the writer is paused", || {
        assert!(export.try_wait().unwrap().is_none(), "the export ended before it was killed");
        state() == "paused"
    });
    export.kill().unwrap();
    export.wait().unwrap();
    home.eventually("the writer runs again", || state() == "running");

    let export = home.words("slipway volume export live torn.tgz").stderr(Stdio::piped()).spawn();
    home.eventually("the archive is begun", || {
        home.in_guest("pgrep -x gzip").outcome().code == Some(0)
    });
    home.words("docker run --rm --network none -v live:/v busybox busybox touch /v/late").text();
    let refusal = String::from_utf8(export.unwrap().wait_with_output().unwrap().stderr).unwrap();
    assert!(refusal.contains("written meanwhile") && !home.path("torn.tgz").exists(), "{refusal}");
    home.shell(
        "docker rm -f writer; docker volume rm live; rm -rf live live.tar .slipway-unfinished-*",
    )
    .text();
}
