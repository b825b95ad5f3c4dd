//! Measures a share beside virtiofsd's, and the network beside QEMU's own and passt, by turns.
//!
//! The peers are further devices of a Slipway machine on QEMU, so the guest is the same. Under
//! emulation that machine also has ours. With hardware virtualization, ours are on our own VMM.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use slipway_images::archive::TarWriter;
use slipway_tests::{Kit, Options, Run, Sandbox, extract, free_port, has_hardware_kvm, traffic};

const ROUNDS: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(600);
const FILES: usize = 20_000;
const FILES_TARGET: f64 = 0.8;
const DATA_TARGET: f64 = 1.2;
const DATA_MIB: usize = 512;
const NETWORK_TARGET: f64 = 1.5;

/// Stands in for QEMU, to add the peers' devices.
const QEMU: &str = r#"#!/bin/bash
PATH=${PATH#*:}
[[ -z $ON_KVM ]] || set -- "${@/#tcg,*/kvm}" -cpu host
cd "$HOME"
exec qemu-system-x86_64 "$@" \
    -chardev socket,id=peer,path=virtiofsd.sock -device vhost-user-fs-pci,chardev=peer,tag=peer,queue-size=512 \
    -netdev user,id=user,hostfwd=tcp:127.0.0.1:$USER_PORT-:7000 -device virtio-net-pci,netdev=user,romfile= \
    -chardev socket,id=passt,path=passt.sock -netdev vhost-user,id=passt,chardev=passt \
    -device virtio-net-pci,netdev=passt,romfile=
"#;
const JOIN_PEERS: &str = "mkdir /peer; mount -t virtiofs peer /peer
    ip address add 10.0.2.15/24 dev eth1; ip link set eth1 up
    ip address add 10.0.3.15/24 dev eth2; ip link set eth2 up mtu 65520";

struct Helper(Child);

impl Helper {
    fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Takes each contestant's figure by turns, prints the medians, and returns ours over the first peer's.
fn compare(what: &str, names: &[&str], mut measure: impl FnMut(usize, usize) -> f64) -> f64 {
    let mut results = vec![Vec::new(); names.len()];
    for round in 0..ROUNDS {
        results.iter_mut().enumerate().for_each(|(index, own)| own.push(measure(index, round)));
    }
    results.iter_mut().for_each(|own| own.sort_by(f64::total_cmp));
    let ratio = results[0][ROUNDS / 2] / results[1][ROUNDS / 2];
    let show = |(name, own): (&&str, &Vec<f64>)| {
        format!("{name} {:.1} ({:.1}-{:.1}); ", own[ROUNDS / 2], own[0], own[ROUNDS - 1])
    };
    println!(
        "{what}: {}ratio {ratio:.2}",
        names.iter().zip(&results).map(show).collect::<String>()
    );
    ratio
}

/// Cuts the machine's power if `work` hangs, and so fails that.
fn in_time<T>(home: &Sandbox, work: impl FnOnce() -> T) -> T {
    let mut cut = home.words("slipway down --force");
    let (_working, ended) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if ended.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
            eprintln!("A measurement has taken more than {TIME_LIMIT:?}.");
            cut.outcome();
        }
    });
    work()
}

/// The seconds that `script` takes in a directory of the guest.
fn seconds(home: &Sandbox, directory: &str, before: &str, script: &str) -> f64 {
    let script =
        format!("cd {directory}; {before}; TIMEFORMAT=%R; {{ time {script} >/dev/null; }} 2>&1");
    let seconds = in_time(home, || home.in_shared_home(&script).text());
    seconds.parse().unwrap_or_else(|_| panic!("in {directory}: {seconds:.400}"))
}

/// The files stay in the host's cache.
fn data(ours: &Sandbox, peers: &Sandbox) -> bool {
    let places = [(ours, "."), (peers, "/peer")];
    let mut ratios = Vec::new();
    for jobs in [1, 4] {
        let count = DATA_MIB / jobs;
        for (verb, before, files) in [
            ("write", "rm -f data-*", "if=/dev/zero of=data-$job"),
            ("read", "sync; echo 1 >/proc/sys/vm/drop_caches", "if=data-$job of=/dev/null"),
        ] {
            let dd = format!("dd {files} bs=1M count={count} status=none");
            let script = format!("(for job in {{1..{jobs}}}; do {dd} & done; wait)");
            let what = format!("sequential {verb}, {jobs} at once, MiB/s");
            ratios.push(compare(&what, &["slipway", "virtiofsd"], |index, _| {
                let (home, directory) = places[index];
                DATA_MIB as f64 / seconds(home, directory, before, &script)
            }));
        }
    }
    ratios.iter().all(|ratio| *ratio >= DATA_TARGET)
}

fn write_tree(home: &Sandbox) -> Result<()> {
    let mut archive = TarWriter::create(&home.path("tree.tar"))?;
    for number in 0..FILES {
        let contents = format!("line {number}\n").repeat(50 + number % 300);
        archive.file(
            &format!("{}/{}/{number}.txt", number / 1000, number / 50),
            0o644,
            contents.as_bytes(),
        )?;
    }
    Ok(archive.finish()?)
}

fn files(ours: &Sandbox, peers: &Sandbox) -> Result<bool> {
    let places = [(ours, "ours", "ours"), (peers, "peer", "/peer")];
    for (home, directory, _) in places {
        write_tree(home)?;
        extract(&slipway_tests::packages()?.0, "git", "usr/bin/git", &home.path("git"))?;
        let commit = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm tree";
        home.shell(&format!("mkdir -p {directory}/repository; cd {directory}/repository; tar -xf ~/tree.tar; sleep 2; {commit}")).text();
        home.in_shared_home("cp git tree.tar /tmp").text();
    }
    let timed = |index: usize, before: &str, script: &str| {
        let (home, _, directory) = places[index];
        seconds(home, directory, before, script)
    };
    let names = ["slipway", "virtiofsd"];
    let status = "/tmp/git -c safe.directory=* status --porcelain";
    // The first run writes the index anew for the guest's view of the files.
    for index in 0..2 {
        timed(index, "cd repository", status);
    }
    let forget = "cd repository; echo 2 >/proc/sys/vm/drop_caches";
    let cold =
        compare("git status, nothing cached, s", &names, |index, _| timed(index, forget, status));
    let again = format!("cd repository; {status} >/dev/null; sleep 2");
    let warm = compare("git status, again, s", &names, |index, _| timed(index, &again, status));
    let untar = compare("untar, s", &names, |index, round| {
        timed(index, &format!("mkdir {round}; cd {round}"), "tar -xf /tmp/tree.tar")
    });
    Ok([cold, warm, untar].iter().all(|ratio| *ratio <= FILES_TARGET))
}

/// `ports` are the host's, and lead to the guest's server by each network.
fn network(ours: &Sandbox, peers: &Sandbox, ports: [u16; 3]) -> Result<bool> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    let port = server.local_addr()?.port();
    std::thread::spawn(move || traffic::serve(&server));
    ours.in_shared_home(&format!(
        "cp probe /tmp/ours; systemd-run /tmp/ours serve 127.0.0.1:{}",
        ports[0]
    ))
    .text();
    for address in ["10.0.2.15", "10.0.3.15"] {
        peers
            .in_shared_home(&format!(
                "cp probe /tmp/{address}; systemd-run /tmp/{address} serve {address}:7000"
            ))
            .text();
    }
    let gateways = [(ours, "192.168.211.1"), (peers, "10.0.2.2"), (peers, "10.0.3.2")];
    let outward = |kind: &str, index: usize| {
        let (home, gateway) = gateways[index];
        let mut probe = home.in_shared_home(&format!("./probe traffic {kind} {gateway}:{port}"));
        in_time(home, || probe.text()).parse().expect("a number")
    };
    let inward = |kind: &str, index: usize| {
        let server = ([127, 0, 0, 1], ports[index]).into();
        in_time(gateways[index].0, || traffic::run(kind, server)).expect("traffic")
    };
    let names = ["slipway", "qemu user", "passt"];
    let ratios = [
        compare("guest dials, sends, MiB/s", &names, |index, _| outward("up", index)),
        compare("guest dials, receives, MiB/s", &names, |index, _| outward("down", index)),
        compare("host dials, sends, MiB/s", &names, |index, _| inward("up", index)),
        compare("host dials, receives, MiB/s", &names, |index, _| inward("down", index)),
    ];
    let seconds: [f64; 2] = [outward("crowd", 0), inward("crowd", 0)];
    println!(
        "{} connections at once lost no byte: outward and inward in {seconds:.1?} s",
        traffic::CROWD
    );
    Ok(ratios.iter().all(|ratio| *ratio >= NETWORK_TARGET))
}

fn main() -> Result<ExitCode> {
    let kit = Kit::prepare(Options { images: &[&[]], for_long_tests: false })?;
    kit.add_with_libraries("peers", "usr/libexec/virtiofsd", "virtiofsd")?;
    kit.add_with_libraries("peers", "usr/bin/passt.avx2", "passt.avx2")?;
    let peers = Sandbox::new(&kit);
    let own_machine = has_hardware_kvm().then(|| Sandbox::new(&kit));
    let ours = own_machine.as_ref().unwrap_or(&peers);
    let ports = [free_port(), free_port(), free_port()];
    fs::create_dir(peers.path("peer"))?;
    let helpers = [
        // With extended attributes, which ours has, and told that it may spare the guest their checks.
        // Without file handles, which need root, it needs a descriptor for each file of the trees.
        "virtiofsd --socket-path virtiofsd.sock --shared-dir peer --sandbox none --cache auto --xattr --killpriv-v2 --inode-file-handles=prefer".into(),
        format!("passt.avx2 -f -4 --vhost-user -s passt.sock --runas {} -a 10.0.3.15 -n 24 -g 10.0.3.2 -t 127.0.0.1/{}:7000", nix::unistd::getuid(), ports[2]),
    ];
    let start = |line: &String| peers.words(line).stderr(Stdio::null()).spawn().map(Helper);
    let mut helpers = helpers.iter().map(start).collect::<Result<Vec<_>, _>>()?;
    peers.eventually("the peers listen", || {
        assert!(helpers.iter_mut().all(Helper::is_running), "a peer has ended");
        ["virtiofsd.sock", "passt.sock"].iter().all(|name| peers.path(name).exists())
    });

    fs::write(kit.program("qemu-system-x86_64"), QEMU)?;
    fs::set_permissions(kit.program("qemu-system-x86_64"), Permissions::from_mode(0o755))?;
    // The guest takes the times.
    fs::write(peers.path("slipway.yaml"), "clock_slowdown: 1")?;
    let mut up = peers.words("slipway up --cpus 1 --memory 2 --backend qemu --mount ~/peer:off");
    up.env("ON_KVM", if own_machine.is_some() { "1" } else { "" })
        .env("USER_PORT", ports[1].to_string())
        .text();
    peers.in_guest(JOIN_PEERS).text();
    if let Some(home) = &own_machine {
        home.words("slipway up --cpus 1 --memory 2 --backend kvm").text();
    }

    println!(
        "{}; 1 vCPU; median of {ROUNDS} (least-most)",
        if own_machine.is_some() { "On KVM" } else { "Emulated" }
    );
    let is_wanted = |part: &str| std::env::args().nth(1).is_none_or(|wanted| wanted == part);
    let reached = [
        !is_wanted("network") || network(ours, &peers, ports)?,
        !is_wanted("data") || data(ours, &peers),
        !is_wanted("files") || files(ours, &peers)?,
    ];
    println!(
        "Targets: times at most {FILES_TARGET}, data at least {DATA_TARGET}, TCP at least {NETWORK_TARGET}."
    );
    Ok(if reached == [true; 3] { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
