use std::fs;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::terminal::Terminal;

pub fn state(home: &Sandbox) -> serde_json::Value {
    home.words("slipway status --json").json()["state"].take()
}

fn stored_mib(home: &Sandbox) -> u64 {
    home.words("slipway list --json").json()[0]["disk_stored_bytes"].as_u64().unwrap() >> 20
}

pub fn has_processes(home: &Sandbox) -> bool {
    match crate::IS_MAC {
        true => home.words("ps -axww").text().contains(&home.mark()),
        false => !home.processes().is_empty(),
    }
}

pub fn vmm_process(home: &Sandbox) -> Option<PathBuf> {
    home.processes().into_iter().find(|path| {
        fs::read_to_string(path.join("comm")).is_ok_and(|name| name.trim() == "slipway-vmm")
    })
}

/// Signals our VMM or QEMU, whichever runs the machine.
pub fn signal_the_vmm(home: &Sandbox, signal: Signal) {
    signal_the_process(home, &["__vmm", "qemu-system"], signal);
}

/// Signals this home's process that has one of `words` in its arguments.
fn signal_the_process(home: &Sandbox, words: &[&str], signal: Signal) {
    let is_wanted =
        |line: &&str| line.contains(&home.mark()) && words.iter().any(|word| line.contains(word));
    let processes = home.words("ps -Ao pid,args").env("COLUMNS", "9999").text();
    let number = processes.lines().find(is_wanted).unwrap().split_whitespace().next().unwrap();
    kill(Pid::from_raw(number.parse().unwrap()), signal).unwrap();
}

pub fn boot_id(home: &Sandbox) -> String {
    let id = home.words("slipway ssh -- cat /proc/sys/kernel/random/boot_id").text();
    assert_eq!(id.len(), 36, "not a UUID: {id}");
    id
}

pub fn up_gives_a_guest_that_keeps_the_contract(rig: &Rig) {
    rig.home.words("slipway down").text();
    rig.home.words("docker context create earlier --docker host=unix:///nowhere").text();
    rig.home.words("docker context use earlier").text();
    // Past 4 GiB, so that memory lies on both sides of the MMIO gap.
    rig.home.words(&format!("slipway up --backend {} --cpus 2 --memory 5GiB", rig.backend)).text();
    let home = rig.up();
    let status = home.words("slipway status --json").json();
    assert_eq!(
        (status["state"].as_str(), status["backend"].as_str()),
        (Some("running"), Some(rig.backend))
    );
    assert_eq!(status["ports"], serde_json::json!([]));
    assert!(home.words("slipway list").text().contains("running"));

    let checks = home.words("slipway doctor --guest --json").json();
    assert_eq!(
        checks["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == true).count(),
        15
    );

    // The contract's checks read files. This uses what they promise, as an unprivileged user.
    let rootless_overlay = "cd; mkdir -p o/{lower,upper,work,merged} && unshare -Urm mount -t overlay \
                            -o userxattr,lowerdir=o/lower,upperdir=o/upper,workdir=o/work none \
                            o/merged";
    home.command(&["slipway", "ssh", "--", "bash", "-c", rootless_overlay]).text();
    let facts = home
        .in_guest(
            "nproc; awk '/MemTotal/ { print int($2 / 2^20) }' /proc/meminfo; cat \
             /sys/block/vda/ro; head -c 64 /dev/hwrng | wc -c; systemctl is-system-running",
        )
        .text();
    assert_eq!(facts, "2\n4\n1\n64\nrunning");
}

pub fn a_second_up_changes_nothing(rig: &Rig) {
    let home = rig.up();
    let before = boot_id(home);
    let mut terminal = Terminal::run(home.words("slipway up"));
    terminal.expect(&format!("is running on {}", rig.backend));
    assert_eq!(terminal.exit_code(), Some(0));
    home.words("slipway up --cpus 63").fails(1, &["cpus", "slipway restart"]);
    home.words("slipway up --disk 2").fails(2, &["cannot shrink"]);
    assert_eq!(boot_id(home), before);
}

pub fn freed_memory_and_disk_return_to_the_host(rig: &Rig) {
    let home = rig.up();
    let vmm = vmm_process(home).expect("the VMM's process");
    let resident_mib = || {
        fs::read_to_string(vmm.join("statm"))
            .unwrap()
            .split(' ')
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >> 8
    };
    home.in_guest("head -c 300M /dev/zero >/dev/shm/ballast").text();
    let full = resident_mib();
    home.in_guest("rm /dev/shm/ballast").text();
    home.eventually("the memory returns", || resident_mib() + 200 < full);

    home.in_guest("head -c 64M /dev/zero >/srv/ballast; sync").text();
    let full = stored_mib(home);
    assert!(full < 1024, "the data disk is not sparse: {full} MiB");
    home.in_guest("rm /srv/ballast; sync").text();
    home.eventually("the disk space returns", || stored_mib(home) + 48 < full);
}

/// An emulator keeps its translation of a page that a device has overwritten behind its back.
pub fn a_program_runs_as_itself_in_pages_that_another_has_left(rig: &Rig) {
    let script = "cd $(mktemp -dp /var/lib/docker); cp /usr/bin/{grep,sed,sort,tar,gzip} .; sync
        for round in {1..5}; do for program in *; do
            echo 1 >/proc/sys/vm/drop_caches; timeout 120 ./$program --version >/dev/null; echo -n +
        done; done; rm -r $PWD";
    assert_eq!(rig.up().in_guest(script).text(), "+".repeat(25));
}

pub fn data_survives_down_and_up(rig: &Rig) {
    let home = rig.up();
    home.words("docker volume create kept").text();
    home.in_guest("echo precious >/var/lib/docker/volumes/kept/_data/file").text();
    let earlier = if home.words("docker context ls -q").text().contains("earlier") {
        "earlier"
    } else {
        "default"
    };

    home.words("slipway down").text();
    assert_eq!(state(home), "stopped");
    assert!(home.words("slipway logs").text().ends_with("reboot: Power down"));
    assert_eq!(home.words("docker context show").text(), earlier);
    assert!(!home.words("docker context ls -q").text().contains("slipway"));
    home.words("slipway ssh -- true").fails(1, &["not running", "slipway up"]);

    // On a terminal, where progress is drawn. One CPU makes the later tests faster on an emulated host.
    let before = stored_mib(home);
    let mut terminal = Terminal::run(home.words("slipway up --disk 120GiB --cpus 1"));
    terminal.expect("✓ Starting the machine");
    assert_eq!(terminal.exit_code(), Some(0));
    assert_eq!(
        home.words("docker run --rm --network none -v kept:/data busybox cat /data/file").text(),
        "precious"
    );
    assert_eq!(
        home.in_guest("dumpe2fs -h /dev/vdb 2>&1 | awk '/^Block count/ { print $3 / 2^18 }'")
            .text(),
        "120"
    );
    // The new inode tables would be 320 MiB. The thread that would write them first sleeps a random time.
    home.eventually("ext4's lazy initialization ends", || {
        home.in_guest("ps -e | grep -c ext4lazyinit || true; sync").text() == "0"
    });
    assert!(stored_mib(home) < before + 100);
}

pub fn the_guest_can_reboot(rig: &Rig) {
    let home = rig.up();
    let before = boot_id(home);
    // `Rig::up` imports `busybox` again if it is lost, so the image gets a tag of its own.
    home.words("docker tag busybox rebooted").text();
    let run = "docker run --rm --pull never --network none -v rebooted:/data rebooted";
    home.words(&format!("{run} sh -c")).arg("echo precious >/data/file").text();
    home.in_guest("systemctl reboot").outcome();
    let old_log = || fs::read_to_string(home.machine_file("console.log.old")).unwrap_or_default();
    home.eventually("the guest restarts", || old_log().contains("Restarting system"));
    assert_ne!(boot_id(rig.up()), before);
    assert_eq!(home.words(&format!("{run} cat /data/file")).text(), "precious");
    home.shell("docker volume rm rebooted; docker rmi rebooted").text();
}

pub fn delete_leaves_nothing(rig: &Rig) {
    let home = rig.up();
    assert!(has_processes(home));
    assert_eq!(home.words("slipway delete").feed(b"yes\n").code, Some(0));
    assert_eq!(state(home), "absent");
    assert!(!home.machine_file("").exists());
    assert!(!home.words("docker context ls -q").text().contains("slipway"));
    home.eventually("the processes end", || !has_processes(home));
}

pub fn only_an_emulated_clock_is_slowed(rig: &Rig) {
    let slowdown =
        |home: &Sandbox| home.words("slipway status --json").json()["clock_slowdown"].as_f64();
    assert_eq!(slowdown(rig.up()), Some(1.0), "a machine without a cluster keeps the true rate");

    let home = &Sandbox::new(&rig.kit);
    home.configure("", format!("{{backend: {}, clock_slowdown: 4}}", rig.backend));
    home.words("slipway up").text();
    let is_slowed = rig.backend == "qemu" && cfg!(target_arch = "x86_64");
    let factor = slowdown(home).unwrap();
    assert_eq!(factor, if is_slowed { 4.0 } else { 1.0 });
    // A slow host can only lengthen the sleep, so there is no upper bound.
    let start = std::time::Instant::now();
    home.in_guest("sleep 2").text();
    assert!(start.elapsed().as_secs_f64() > 1.9 * factor);

    // The guest's date keeps up even while the supervisor sends no corrections.
    let script = "touch begun; until [ -e stopped ]; do sleep 0.1; done
        before=$(date +%s); sleep 3; echo $(($(date +%s) - before))";
    let seconds: f64 = std::thread::scope(|scope| {
        let guest = scope.spawn(|| home.in_shared_home(script).text());
        home.eventually("the script has begun", || home.path("begun").exists());
        signal_the_process(home, &["__supervise"], Signal::SIGSTOP);
        fs::write(home.path("stopped"), "").unwrap();
        let said = guest.join();
        signal_the_process(home, &["__supervise"], Signal::SIGCONT);
        said.unwrap().parse().unwrap()
    });
    assert!(seconds >= 2.0 * factor, "{seconds}");
}

pub fn a_slow_shutdown_suggests_no_power_cut(rig: &Rig) {
    let home = rig.up();
    // As the first process of its namespace, `sleep` ignores SIGTERM.
    home.words("docker run -d --rm --stop-timeout 16 busybox sleep 600").text();
    let said = home.shell("slipway down 2>&1").text();
    assert!(said.contains("note: the guest is waiting for") && !said.contains("--force"), "{said}");
}
