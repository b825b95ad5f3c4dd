//! Shares as a Mac has them: the portable file server, behind the guest's relay.

use std::fs;
use std::sync::Arc;

use slipway_tests::{Run, Sandbox};

use crate::{Rig, saves_memory};

/// A rig with a machine of its own, whose shares are relayed.
pub fn rig_like(rig: &Rig) -> Rig {
    let home = Sandbox::new(&rig.kit).with_relayed_shares();
    Rig { home, ..Rig::new("qemu", Arc::clone(&rig.kit)) }
}

pub fn relayed_shares_outlast_the_agent_and_lose_no_request_in_a_restore(rig: &Rig) {
    let home = &rig_like(rig).home;
    fs::create_dir_all(home.path("secret")).unwrap();
    home.words("slipway up --backend qemu --mount ~/secret:off").text();
    let look = "stat -f -c %T .; test ! -e secret; mkdir made";
    assert!(home.in_shared_home(look).text().starts_with("fuse"));

    // A request that was carried out twice would fail, and one that was lost would hang.
    let writer = r#"until (-e "stop") { ++$n; mkdir "made/$n" and rmdir "made/$n" and open F, ">>count" and print F "$n\n" and close F or die "$n: $!" }"#;
    fs::write(home.path("writer.pl"), writer).unwrap();
    home.in_shared_home("systemd-run --same-dir --unit writer perl writer.pl").text();
    let lines = || fs::read_to_string(home.path("count")).unwrap_or_default();
    let await_progress = |what: &str| {
        let before = lines().len();
        home.eventually(what, || lines().len() > before + 100);
    };
    await_progress("the writer starts");
    home.in_guest("systemd-run --on-active 1ms systemctl restart slipway-agent").outcome();
    await_progress("the writer goes on without the agent");
    for _ in (0..3).filter(|_| saves_memory("qemu")) {
        home.words("slipway down --suspend").text();
        home.words("slipway up").text();
        await_progress("the writer goes on after a restore");
    }
    fs::write(home.path("stop"), "").unwrap();
    home.eventually("the writer ends", || {
        home.in_guest("! systemctl -q is-active writer").outcome().code == Some(0)
    });
    home.in_guest("! systemctl -q is-failed writer").text();
    let text = lines();
    assert!(text.lines().map(|line| line.parse::<usize>().unwrap()).eq(1..=text.lines().count()));
    home.words("slipway down").text();
}
