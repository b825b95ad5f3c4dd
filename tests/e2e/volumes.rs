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
        "slipway volume ls | grep -x two; docker volume rm one two; rm -r seed back one.tgz",
    )
    .text();
}

pub fn files_go_in_and_out_and_an_archive_keeps_owners(rig: &Rig) {
    check_copies(rig.up());
}
