use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slipway_tests::Run;

use crate::Rig;
use crate::lifecycle::{state, vmm_process};

pub fn a_panic_is_reported_with_the_console(rig: &Rig) {
    let home = rig.up();
    home.in_guest("sync; echo c >/proc/sysrq-trigger").outcome();
    home.eventually("the machine stops", || state(home) == "stopped");
    let status = home.words("slipway status").text();
    assert!(
        status.contains("kernel panicked: sysrq triggered crash")
            && status.contains("last console lines"),
        "{status}"
    );
}

pub fn a_hang_is_reported_and_ended(rig: &Rig) {
    let home = rig.up();
    home.words("slipway down").text();
    fs::write(home.machine_file("console.log"), "").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let has_spoken = || {
                fs::read_to_string(home.machine_file("console.log"))
                    .is_ok_and(|log| log.contains("mounting"))
            };
            home.eventually("the guest speaks", has_spoken);
            let pid =
                vmm_process(home).unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap();
            kill(Pid::from_raw(pid), Signal::SIGSTOP).unwrap();
        });
        let words = [
            "no progress for 25 s",
            "SLIPWAY_STALL_SECONDS",
            "slipway-agent: mounting the system disk",
        ];
        home.words("slipway up").env("SLIPWAY_STALL_SECONDS", "25").fails(1, &words);
    });
    assert_eq!(state(home), "stopped");
}

pub fn a_damaged_data_disk_is_never_formatted(rig: &Rig) {
    let home = rig.up();
    home.words("slipway down").text();
    let [disk, layers] = ["data.img", "layers"].map(|name| home.machine_file(name));
    let is_there = |path: &&PathBuf| path.exists();
    let whole = [&layers, &disk].into_iter().find(is_there).unwrap();
    fs::rename(whole, home.machine_file("aside")).unwrap();
    fs::write(&disk, [1; 4096]).unwrap();
    File::options().write(true).open(&disk).unwrap().set_len(1 << 30).unwrap();
    home.words("slipway up")
        .fails(1, &["holds no ext4 file system", "e2fsck", "last console lines"]);
    let mut after = [0; 4096];
    File::open(&disk).unwrap().read_exact_at(&mut after, 0).unwrap();
    assert_eq!(after, [1; 4096]);
    fs::remove_file(disk.as_path()).unwrap();
    fs::rename(home.machine_file("aside"), whole).unwrap();
}

pub fn a_full_disk_is_named(rig: &Rig) {
    let small = std::env::var("SLIPWAY_TEST_SMALL_DISK").unwrap();
    rig.up()
        .words("slipway up")
        .env("SLIPWAY_HOME", &small)
        .fails(1, &["The disk is full", "SLIPWAY_HOME"]);

    // Repeat with no free space at all, so that the very first write fails.
    assert!(fs::write(Path::new(&small).join("ballast"), vec![1; 16 << 20]).is_err());
    let mut up = rig.home.words("slipway up");
    up.env("DOCKER_CONFIG", &small).fails(1, &["The disk is full"]);
    assert!(!Path::new(&small).join("config.json").exists());
}

/// One image cannot be pulled, as nothing listens at its port. The other, BusyBox, is no node
/// image.
pub fn a_cluster_that_cannot_be_made_is_explained_and_removed(rig: &Rig) {
    let home = rig.up();
    let words = ["cannot pull 127.0.0.1:9/node", "connection refused", "--node-image assembled"];
    home.words("slipway up --node-image 127.0.0.1:9/node").fails(1, &words);
    let words = ["at the step \"Preparing nodes\"", "cluster-broken.log"];
    home.words("slipway cluster create broken --node-image busybox").fails(1, &words);
    assert_eq!(home.words("slipway cluster list --json").text(), "[]");
    // The settings of a failed `up` are not remembered.
    home.words("slipway up").text();
}

pub fn a_dead_engine_or_agent_is_restarted(rig: &Rig) {
    let home = rig.up();
    let restarts = || {
        let status = home.words("slipway status --json").json();
        (status["engine_restarts"].as_u64(), status["agent_restarts"].as_u64())
    };
    assert_eq!(restarts(), (Some(0), Some(0)));
    home.in_guest("systemctl kill -s KILL --kill-whom main docker slipway-agent").outcome();
    home.eventually("both are back", || restarts() == (Some(1), Some(1)));
    assert!(home.words("slipway status").text().contains("engine restarts"));
    assert!(home.ping_docker());
}
