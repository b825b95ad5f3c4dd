//! The guest's debugging tools, in containers and in the guest itself.

use slipway_tests::{Run, Sandbox};

use crate::Rig;

pub fn check_shells(home: &Sandbox) {
    let script =
        "echo written >/own; echo mounted >/data/file; exec busybox httpd -f -p 8123 -h /data";
    home.words("docker run -d --stop-timeout 0 --name patient -v /data busybox sh -c")
        .arg(script)
        .text();
    let debug =
        |script: &str| home.command(&["slipway", "debug", "patient", "--", "sh", "-ec", script]);
    home.eventually("the server listens", || debug("ss -ltn").text().contains(":8123"));
    // Docker lists the changes in a new order each time.
    let changes = || home.shell("docker diff patient | sort").text();
    let before = changes();
    assert!(before.contains("A /own"), "{before}");
    let looks = "curl -s localhost:8123/file; ps -o comm= 1; cat own; which vi nano less dig strace tcpdump | wc -l";
    assert_eq!(debug(looks).text(), "mounted\nbusybox\nwritten\n6");
    debug("touch data/new").fails(1, &["Read-only"]);

    home.words("docker stop patient").text();
    let outcome = debug("cat own data/file; touch new || exit 7").outcome();
    assert_eq!(
        (outcome.code, outcome.stdout.as_str()),
        (Some(7), "written\nmounted\n"),
        "{outcome:?}"
    );
    assert_eq!(changes(), before);
    home.words("docker rm -v patient").text();
    debug("true").fails(1, &["cannot debug patient", "pod/NAME"]);
}

pub fn a_shell_has_tools_in_a_running_or_stopped_container_and_changes_nothing(rig: &Rig) {
    check_shells(rig.up());
}

pub fn installed_packages_outlast_a_restart(rig: &Rig) {
    let home = rig.up();
    let restart = || home.words("slipway restart").text();
    home.in_guest("apt-get update; apt-get install -y tree hello; echo passing >/etc/passing")
        .text();
    restart();
    assert_eq!(
        home.in_guest("test ! -e /etc/passing; apt-get purge -y tree >&2; hello").text(),
        "Hello, world!"
    );
    restart();
    assert_eq!(home.in_guest("command -v hello tree || :").text(), "/usr/bin/hello");

    // Pretend that an upgrade of Slipway has changed the system disk.
    home.in_guest("echo another >/.slipway/data/packages/current/system-disk").text();
    restart();
    let after =
        home.in_guest("systemctl start slipway-packages; command -v hello tree || :").text();
    assert_eq!(after, "/usr/bin/hello");
}
