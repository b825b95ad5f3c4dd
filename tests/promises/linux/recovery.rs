//! A machine whose files or processes have come to harm says so, and can be ended.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use serde_json::Value;
use slipway_tests::Run;
use slipway_vmm::VmConfig;

use super::mock::{BUILDER_CRASHES_FILE, CRASHES_FILE, DEAD_NODE_FILE};
use super::world::World;

const OOPS: &str = "[   10.687468] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI\n";

fn status(world: &World) -> Value {
    world.command("slipway status --json").json()
}

fn signal_all(world: &World, word: &str, signal: Signal) {
    let processes = world.processes(word);
    assert!(!processes.is_empty(), "no process has {word:?} in its arguments");
    for process in processes {
        kill(process, signal).unwrap();
    }
}

pub fn a_machine_ends_when_its_directory_is_deleted(world: &World) {
    for (deleted, next) in [
        ("", "slipway down"),
        ("../..", "slipway delete --force"),
        ("", "slipway up; slipway down"),
    ] {
        world.command("slipway up").text();
        fs::remove_dir_all(world.home.machine_file(deleted).canonicalize().unwrap()).unwrap();
        world.command("sh -ec").arg(next).text();
        world.check_nothing_is_left();
    }
}

pub fn what_does_not_answer_is_called_that_and_can_be_ended(world: &World) {
    let mut settings: Value =
        serde_json::from_slice(&fs::read(world.home.path("slipway.yaml")).unwrap()).unwrap();
    settings["clock_slowdown"] = 1.into();
    world.home.configure("", settings);
    world.command("slipway up").text();
    world.home.eventually("the supervisor has heard the guest", || {
        signal_all(world, "\0-nodefaults\0", Signal::SIGCONT);
        std::thread::sleep(std::time::Duration::from_secs(1));
        signal_all(world, "\0-nodefaults\0", Signal::SIGSTOP);
        status(world)["state"] == "unresponsive"
    });
    world
        .command("slipway ssh")
        .env("SLIPWAY_STALL_SECONDS", "1")
        .fails(1, &["does not answer", "down --force"]);
    let said = world.command("slipway down").outcome();
    let note = "note: the guest does not answer; `slipway down --force` powers it off at once";
    assert!(
        said.code == Some(0)
            && said.stderr.contains(note)
            && said.stderr.contains("powered off by force"),
        "{said:?}"
    );
    world.check_nothing_is_left();

    world.command("slipway up").text();
    signal_all(world, "\0__supervise\0", Signal::SIGSTOP);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(status(world)["state"], "unresponsive"));
        world.command("slipway down").fails(1, &["supervisor does not answer", "down --force"]);
    });
    world.command("slipway down --force").text();
    world.check_nothing_is_left();
}

pub fn up_leaves_a_machine_alone_whose_supervisor_is_silent(world: &World) {
    world.command("slipway up").text();
    signal_all(world, "\0__supervise\0", Signal::SIGSTOP);
    let outcome = std::thread::scope(|scope| {
        let up = scope.spawn(|| world.command("slipway up").outcome());
        // A little longer than a command waits for an answer.
        std::thread::sleep(std::time::Duration::from_secs(18));
        signal_all(world, "\0__supervise\0", Signal::SIGCONT);
        up.join().unwrap()
    });
    assert!(!outcome.stderr.contains("Stopping"), "{outcome:?}");
    assert!(outcome.code == Some(0) || outcome.stderr.contains("does not answer"), "{outcome:?}");
    assert_eq!(status(world)["state"], "running");
}

pub fn the_hint_after_a_crash_names_the_profile(world: &World) {
    world.command("slipway up --profile other").text();
    signal_all(world, "\0-nodefaults\0", Signal::SIGKILL);
    let said = || world.command("slipway status --profile other").outcome().stdout;
    world.home.eventually("the crash is known", || said().contains("killed"));
    assert!(said().contains("`slipway --profile other up`"), "{}", said());
}

/// Starts a save that gets no further until the devices are continued or killed.
fn begin_a_stalled_save(world: &World) -> Child {
    world.command("slipway up").text();
    signal_all(world, "\0__devices\0", Signal::SIGSTOP);
    let mut save = world.command("slipway snapshot save").stderr(Stdio::piped()).spawn().unwrap();
    world.home.eventually("the save has begun", || {
        let mut find = world.command("find");
        find.arg(world.home.machine_file("")).args(["-mindepth", "2", "-name", "machine.json"]);
        save.try_wait().unwrap().is_some() || !find.outcome().stdout.is_empty()
    });
    save
}

pub fn a_save_names_the_death_of_the_devices(world: &World) {
    let save = begin_a_stalled_save(world);
    signal_all(world, "\0__devices\0", Signal::SIGKILL);
    let said = String::from_utf8(save.wait_with_output().unwrap().stderr).unwrap();
    assert!(said.contains("killed by another program") && said.contains("slipway up"), "{said}");
}

pub fn a_shutdown_waits_for_the_save_of_an_interrupted_command(world: &World) {
    let mut save = begin_a_stalled_save(world);
    save.kill().and_then(|()| save.wait()).unwrap();
    let guest_was_running = std::thread::scope(|scope| {
        scope.spawn(|| world.command("slipway down").text());
        // The mock ends within milliseconds of being told to.
        std::thread::sleep(std::time::Duration::from_secs(1));
        let guests = world.processes("\0-nodefaults\0");
        signal_all(world, "\0__devices\0", Signal::SIGCONT);
        !guests.is_empty()
    });
    assert!(guest_was_running);
    world.command("slipway snapshot restore").text();
}

pub fn a_boot_that_the_emulator_crashes_is_repeated_once(world: &World) {
    fs::write(world.home.path(CRASHES_FILE), OOPS.repeat(3)).unwrap();
    world.command("slipway up").fails(1, &["fault of its emulator", "slipway up", "cpus: 1"]);
    assert_eq!(fs::read_to_string(world.home.path(CRASHES_FILE)).unwrap(), OOPS);
    world.command("slipway up").text();
    assert_eq!(status(world)["state"], "running");
}

pub fn a_supervisors_failure_keeps_its_code_and_hint(world: &World) {
    fs::write(world.home.path(CRASHES_FILE), OOPS.repeat(2)).unwrap();
    let outcome = world.command("slipway sandbox create crashing --json").outcome();
    let report: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(report["error"]["code"], "emulator_crashed", "{report}");
    assert!(report["error"]["hint"].as_str().unwrap().contains("cpus: 1"), "{report}");
}

pub fn a_machine_keeps_the_port_of_its_names(world: &World) {
    let port = || status(world)["names"]["port"].as_u64().unwrap() as u16;
    world.command("slipway up").text();
    let first = port();
    world.command("slipway down").text();
    let other_program = std::net::TcpListener::bind(("127.0.0.1", first));
    world.command("slipway up").text();
    let second = port();
    assert_ne!(second, first);
    drop(other_program);
    for line in ["slipway snapshot save", "slipway snapshot restore", "slipway restart"] {
        world.command(line).text();
        assert_eq!(port(), second, "{line}");
    }
}

pub fn a_build_that_the_emulator_crashes_is_repeated_on_one_processor(world: &World) {
    fs::write(world.home.path(BUILDER_CRASHES_FILE), OOPS.repeat(2)).unwrap();
    world.command("slipway up").text();
    assert_eq!(fs::read_to_string(world.home.path(BUILDER_CRASHES_FILE)).unwrap(), OOPS);
    assert_eq!(status(world)["state"], "running");
}

/// Anything that the devices print would be reported as the reason why the machine stopped.
pub fn devices_whose_supervisor_dies_before_their_answer_end_quietly(world: &World) {
    let config = VmConfig {
        cpus: 1,
        memory_bytes: 0,
        kernel: PathBuf::new(),
        initramfs: PathBuf::new(),
        command_line: String::new(),
        disks: Vec::new(),
        network: None,
        vsock: None,
        shares: Vec::new(),
        save_directory: None,
    };
    let devices = |is_answer_read: bool| {
        let (supervisor, input) = UnixStream::pair().unwrap();
        slipway_guest::protocol::write(&supervisor, &"Ping").unwrap();
        let how = if is_answer_read { std::net::Shutdown::Write } else { std::net::Shutdown::Both };
        supervisor.shutdown(how).unwrap();
        let output = world
            .command("slipway __devices")
            .arg(serde_json::to_string(&config).unwrap())
            .stdin(OwnedFd::from(input))
            .output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
            (Some(0), "")
        );
        supervisor
    };
    let answer: Result<(), String> = slipway_guest::protocol::read(&devices(true)).unwrap();
    assert_eq!(answer, Ok(()));
    devices(false);
}

pub fn damage_to_one_file_is_named_and_spares_the_rest(world: &World) {
    world
        .command("sh -ec")
        .arg("umask 777; slipway up; slipway snapshot save; slipway down")
        .text();
    let [layered, raw] = ["layers/top", "data.img"].map(|name| world.home.machine_file(name));
    let disk = if layered.exists() { layered } else { raw };
    assert_eq!(world.command("stat -c %a").arg(&disk).text(), "600");

    File::options().write(true).open(&disk).unwrap().set_len(5 << 20).unwrap();
    world.command("slipway up").fails(1, &["cut short to 5", "snapshot restore"]);
    assert_eq!(fs::metadata(&disk).unwrap().len(), 5 << 20);
    world.command("slipway snapshot restore").text();

    let damaged = world.home.machine_file("../other/machine.json");
    fs::create_dir(damaged.with_file_name("")).and_then(|()| fs::write(damaged, "{")).unwrap();
    let list = world.command("slipway list --json").json();
    assert_eq!([&list[0]["state"], &list[1]["state"]], ["running", "failed"]);
    assert!(world.command("slipway list").text().contains("other/machine.json is damaged"));
    world.command("slipway -p other delete --force").text();
}

pub fn a_cluster_is_made_beside_one_that_is_broken(world: &World) {
    world.command("slipway up").text();
    fs::write(world.home.path(DEAD_NODE_FILE), "").unwrap();
    world.command("slipway up").fails(1, &["slipway-control-plane has stopped"]);
    world.command("slipway cluster create second").text();
    assert!(world.command("slipway kubeconfig").text().contains("slipway.second"));
}

pub fn a_nearly_full_disk_of_the_host_is_named(world: &World) {
    world.command("slipway up").text();
    assert_eq!(status(world)["problems"], serde_json::json!([]));
    world.disk.leave_only(500 << 20);
    for command in ["slipway status", "slipway doctor"] {
        let said = world.command(command).text();
        assert!(
            said.contains("the host has only") && said.contains("slipway image prune"),
            "{said}"
        );
    }
}
