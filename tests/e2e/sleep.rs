//! A laptop that sleeps while its machine runs.

use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use slipway_tests::{Run, Sandbox, cluster};

use crate::Rig;
use crate::lifecycle::{signal_the_vmm, state};

const SLEEP: Duration = Duration::from_secs(600);

pub fn a_cluster_carries_on_after_ten_minutes_of_standstill(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let up = format!("slipway up --backend {} --kubernetes --node-image assembled", rig.backend);
    assert!(home.words(&up).status().unwrap().success());
    let units = "systemd-journald.service docker.service containerd.service slipway-agent.service";
    let show =
        |property: &str| home.in_guest(&format!("systemctl show -P {property} {units}")).text();
    // An emulated guest's clock is slowed, and so does not jump far enough to show this.
    assert_eq!(show("WatchdogUSec").split_whitespace().collect::<Vec<_>>(), ["0"; 4]);
    let before = show("MainPID");
    // systemd prints 0 for a unit that is stopped or unknown.
    assert_eq!(before.split_whitespace().filter(|pid| *pid != "0").count(), 4, "{before}");

    signal_the_vmm(home, Signal::SIGSTOP);
    std::thread::sleep(SLEEP);
    signal_the_vmm(home, Signal::SIGCONT);

    home.eventually("the date is right", || {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        home.in_guest("date +%s").text().parse::<u64>().unwrap().abs_diff(now) < 60
    });
    cluster::prove_working(home, 1, None);
    assert_eq!(show("MainPID"), before);
    assert_eq!(state(home), "running");
}
