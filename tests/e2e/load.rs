//! The host's side under load. Each test prints what it has measured.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::json;
use slipway_tests::{Run, Sandbox, free_port, traffic};

use crate::Rig;
use crate::lifecycle::has_processes;

/// Allows for memory that the allocator keeps, and for buffers that are touched for the first time.
const SLACK_MIB: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
struct Usage {
    /// The supervisor's anonymous memory, which excludes the guest's RAM.
    memory_mib: u64,
    descriptors: usize,
}

/// The supervisor's directory in `/proc`.
fn supervisor(home: &Sandbox) -> PathBuf {
    let is_supervisor = |process: &PathBuf| {
        fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains("__supervise"))
    };
    home.processes().into_iter().find(is_supervisor).expect("a running supervisor")
}

fn usage(home: &Sandbox) -> Usage {
    let status = fs::read_to_string(supervisor(home).join("status")).unwrap();
    let kib = status.lines().find_map(|line| {
        line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    let count = |process: PathBuf| fs::read_dir(process.join("fd")).map_or(0, Iterator::count);
    let descriptors = home.processes().into_iter().map(count).sum();
    Usage { memory_mib: kib.unwrap() >> 10, descriptors }
}

/// Streams take a moment to close, and memory goes back twice a minute.
fn check_returns_to(home: &Sandbox, before: Usage) {
    let start = Instant::now();
    let is_back = |now: Usage| {
        now.descriptors <= before.descriptors && now.memory_mib <= before.memory_mib + SLACK_MIB
    };
    while !is_back(usage(home)) && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_secs(1));
    }
    let after = usage(home);
    println!("before: {before:?}, after: {after:?}");
    assert!(is_back(after), "{}", open_files(home));
}

fn open_files(home: &Sandbox) -> String {
    let directories = home.processes().into_iter().map(|process| process.join("fd"));
    home.words("ls -l").args(directories).outcome().stdout
}

pub fn a_hundred_containers(rig: &Rig) {
    let home = rig.up();
    let before = usage(home);
    for index in 0..100 {
        let network = if index % 10 == 0 { "-p 127.0.0.1::80" } else { "--network none" };
        home.words(&format!("docker run -d {network} busybox sleep 1d")).text();
    }
    assert_eq!(home.words("docker ps -q").text().lines().count(), 100);
    assert_eq!(home.words("slipway status --json").json()["ports"].as_array().unwrap().len(), 10);
    let running = usage(home);
    println!("with all running: {running:?}");
    assert!(
        running.memory_mib <= before.memory_mib + SLACK_MIB
            && running.descriptors <= before.descriptors + 20
    );
    home.shell("docker rm -f $(docker ps -q)").text();
    check_returns_to(home, before);
}

pub fn five_thousand_connections(rig: &Rig) {
    let home = rig.up();
    let port = SocketAddr::from(([127, 0, 0, 1], free_port()));
    home.in_shared_home(&format!(
        "cp probe /tmp; systemd-run -p TasksMax=infinity -u crowd /tmp/probe serve {port}"
    ))
    .text();
    home.eventually("the port appears", || TcpStream::connect(port).is_ok());
    let before = usage(home);
    for _ in 0..2 {
        traffic::crowd(port, 5000, || {
            let is_connected = || {
                home.in_guest("ls /proc/$(pgrep -x probe)/fd | wc -l")
                    .text()
                    .parse::<usize>()
                    .unwrap()
                    > 5000
            };
            home.eventually("all reach the server", is_connected);
            println!("with all open: {:?}", usage(home));
        })
        .unwrap();
        check_returns_to(home, before);
    }
    home.in_guest("systemctl stop crowd").text();
}

pub fn a_load_of_five_gigabytes_beside_a_reader_that_has_stalled(rig: &Rig) {
    // The image is built outside the home, whose share keeps descriptors for recently used files.
    let home = rig.up();
    let image = Sandbox::new(&rig.kit);
    image
        .shell(
            "truncate -s 5000000000 zeros; tar -c zeros | cp --sparse=always /dev/stdin layer.tar",
        )
        .text();
    let layer =
        format!("sha256:{}", slipway_images::sha256_of_file(&image.path("layer.tar")).unwrap());
    let architecture = rig.kit.architecture.to_string();
    let config = json!({ "architecture": architecture, "os": "linux", "rootfs": { "type": "layers", "diff_ids": [layer] } });
    let manifest =
        json!([{ "Config": "config.json", "RepoTags": ["large:latest"], "Layers": ["layer.tar"] }]);
    fs::write(image.path("config.json"), config.to_string()).unwrap();
    fs::write(image.path("manifest.json"), manifest.to_string()).unwrap();

    let before = usage(home);
    let mut most = Usage::default();
    let mut stalled = home
        .words("docker run --name stalled --log-driver none --network none busybox cat /dev/zero");
    let mut stalled = stalled.stdout(Stdio::piped()).spawn().unwrap();
    let mut load = home.shell("tar -c manifest.json config.json layer.tar | docker load");
    let mut load = load.current_dir(image.path("")).spawn().unwrap();
    while load.try_wait().unwrap().is_none() {
        most = [most, usage(home)].into_iter().max_by_key(|usage| usage.memory_mib).unwrap();
        std::thread::sleep(Duration::from_secs(1));
    }
    println!("at most: {most:?}");
    assert!(
        most.memory_mib <= before.memory_mib + SLACK_MIB && stalled.try_wait().unwrap().is_none()
    );
    // containerd's image store counts the layer's archive, the configuration and the manifest.
    let size: u64 = home.words("docker image inspect -f {{.Size}} large").text().parse().unwrap();
    let layer_size = fs::metadata(image.path("layer.tar")).unwrap().len();
    assert!((layer_size..layer_size + 4096).contains(&size), "{size}");
    stalled.kill().and_then(|()| stalled.wait()).unwrap();
    home.shell("docker rm -f stalled; docker rmi large").text();
    check_returns_to(home, before);
}

/// Each cycle has a new supervisor, so only processes and files can leak between cycles.
pub fn fifty_cycles_of_up_and_down(rig: &Rig) {
    let home = &rig.home;
    let mut files = Vec::new();
    for _ in 0..50 {
        home.words(&format!("slipway up --backend {}", rig.backend)).text();
        assert!(has_processes(home));
        home.words("slipway down").text();
        home.eventually("the processes end", || !has_processes(home));
        files.push(home.shell("find . | LC_ALL=C sort").text());
    }
    // The second cycle is the first to rotate the logs.
    assert!(files[1].contains("machine.json"), "{}", files[1]);
    assert_eq!(files[49], files[1]);

    check_one_supervisor_does_not_grow(rig.up());
}

/// A leak of one descriptor for each command or container adds up to fifty here.
fn check_one_supervisor_does_not_grow(home: &Sandbox) {
    let round = "slipway up; slipway status; slipway ssh -- true
        docker run --rm -p 127.0.0.1::80 busybox echo";
    // The first round opens the connections and buffers that are kept.
    home.shell(round).text();
    let process = supervisor(home);
    let before = usage(home);
    for _ in 0..50 {
        home.shell(round).text();
    }
    assert_eq!(supervisor(home), process);
    check_returns_to(home, before);
}
