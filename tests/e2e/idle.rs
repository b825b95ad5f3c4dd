//! A machine that sleeps while nothing needs it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::lifecycle::{boot_id, state, vmm_process};
use crate::names::Background;

/// The VMM has ended, or it is a QEMU that cannot save, and has given up the RAM that it shares.
pub fn is_memory_free(home: &Sandbox) -> bool {
    let processes = home.processes().into_iter();
    let entries = processes.flat_map(|process| fs::read_dir(process.join("fd")));
    let descriptors = entries.flatten().flatten().map(|entry| entry.path());
    let mut ram = descriptors.filter(|descriptor| {
        fs::read_link(descriptor).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:"))
    });
    vmm_process(home).is_none()
        && ram.all(|memfd| fs::metadata(memfd).is_ok_and(|metadata| metadata.blocks() == 0))
}

pub fn an_idle_machine_sleeps_beside_an_ide_and_wakes_for_a_client(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    home.configure("", format!("{{backend: {}, memory: 1, idle_sleep: 30s}}", rig.backend));
    home.words("slipway up").text();
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
    let boot = boot_id(home);
    assert!(!is_memory_free(home), "the guest's RAM was not found");
    let events = File::create(home.path("events")).unwrap();
    let mut events = Background(
        home.words("docker events --format {{.Action}}").stdout(events).spawn().unwrap(),
    );
    let poll = || home.words("docker images --format {{.Repository}}").text();
    let falls_asleep =
        || home.eventually("it sleeps", || poll() == "busybox" && state(home) == "asleep");
    let sleeps = || home.words("slipway logs --supervisor").text().matches("is asleep").count();

    falls_asleep();
    home.eventually("it has been saved", || sleeps() == 1);
    home.eventually("its memory is free", || is_memory_free(home));
    assert_eq!((poll(), state(home)), ("busybox".into(), "asleep".into()));

    // The container runs for longer than the idle time, even if the guest's clock is not slowed.
    assert_eq!(
        home.words("docker run --rm busybox sh -c").arg("sleep 40; echo woken").text(),
        "woken"
    );
    assert_eq!(sleeps(), 1);
    home.eventually("the stream has the events", || {
        fs::read_to_string(home.path("events")).unwrap().contains("create\n")
    });
    assert!(events.0.try_wait().unwrap().is_none());

    falls_asleep();
    assert_eq!(boot_id(home), boot);

    // Docker doubles the pause before each restart. The tenth takes 51 s, which is past the idle time.
    home.words("docker run -d --name failing --restart always busybox busybox false").text();
    let before = sleeps();
    home.eventually("it has been restarted eleven times", || {
        assert_eq!(sleeps(), before, "it sleeps while a container waits for its restart");
        home.words("docker inspect -f {{.RestartCount}} failing").text().parse::<u32>().unwrap()
            > 10
    });
    home.words("docker rm -f failing").text();
    falls_asleep();
    home.words("slipway down").text();
    assert_eq!(state(home), "stopped");
}
