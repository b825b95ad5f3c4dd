//! A machine that runs out of something names it, and works afterwards.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use slipway_tests::{Run, Sandbox};

use crate::Rig;

const RUN: &str = "docker run --network none --stop-signal KILL";

/// `first` is run in the shell that then starts the machine.
fn machine(rig: &Rig, first: &str, flags: &str) -> Sandbox {
    let home = Sandbox::new(&rig.kit);
    let up = format!(
        "{first}; slipway up --backend {} {flags}; docker import \"$0\" busybox",
        rig.backend
    );
    home.shell(&up).arg(rig.kit.busybox_image()).text();
    home
}

/// The detail and the fix of a problem that both `status` and `doctor` come to name.
fn problem(home: &Sandbox, name: &str) -> String {
    let among = |checks: &serde_json::Value| {
        checks.as_array().unwrap().iter().find(|check| check["name"] == name).cloned()
    };
    let mut found = None;
    home.eventually(name, || {
        found = among(&home.words("slipway status --json").json()["problems"]);
        found.is_some() && among(&home.words("slipway doctor --json").json()["checks"]).is_some()
    });
    let found = found.unwrap();
    let text = format!("{}; {}", found["detail"].as_str().unwrap(), found["fix"].as_str().unwrap());
    println!("{text}");
    text
}

fn works(home: &Sandbox) {
    assert_eq!(home.words(&format!("{RUN} --rm busybox echo works")).text(), "works");
}

pub fn a_full_disk_leaves_a_way_out(rig: &Rig) {
    let home = &machine(rig, ":", "--disk 1");
    // Each filler takes any space that becomes free, and restarts with the engine.
    let blocks = "while :; do busybox fallocate -l 20M /v/$RANDOM$RANDOM || cat /dev/zero >>/v/rest || sleep 1; done";
    let inodes = r#"perl -e 'while (1) { open(F, ">", "/v/" . rand) or sleep 1 }'"#;
    for (name, filler, is_full) in [("disk", blocks, "%a"), ("inodes", inodes, "%d")] {
        let flags = "-d --name filler --restart always --privileged -v full:/v -v /:/guest:ro";
        home.words(&format!("{RUN} {flags} busybox sh -c")).arg(filler).text();
        let left = format!("sleep 2; stat -fc {is_full} /var/lib/docker");
        home.eventually("nothing is left", || {
            home.in_guest(&left).text().parse::<u32>().unwrap() < 2
        });
        assert!(problem(home, name).contains("slipway restart --disk 2GiB"));
        home.shell("slipway down; slipway up; docker rm -f filler; docker volume rm full").text();
        works(home);
    }
    assert_eq!(home.words("slipway status --json").json()["problems"], serde_json::json!([]));
}

pub fn containers_cannot_starve_the_engine(rig: &Rig) {
    let home = &machine(rig, ":", "--memory 1");
    home.eventually("there is swap", || home.in_guest("cat /proc/swaps").text().contains("zram0"));
    let hoard = "-v /:/guest:ro busybox perl -e push(@all,'x'x1e6)while(1)";
    home.words(&format!("{RUN} --rm --memory 16m {hoard}")).fails(137, &[]);
    assert!(problem(home, "memory").contains("its own limit"));
    home.words(&format!("{RUN} --rm {hoard}")).fails(137, &[]);
    let kill = problem(home, "memory");
    assert!(kill.starts_with("perl in the container") && kill.contains("restart --memory 2GiB"));

    // The first fork bomb uses up all process IDs and then sleeps. The second never sleeps.
    let sleepers = "while(1){$child=fork;defined($child)&&!$child?exec('/bin/sleep','1d'):defined($child)||sleep(1)}";
    home.words(&format!("{RUN} -d --name bomb -v /:/guest:ro busybox perl -e {sleepers}")).text();
    assert!(problem(home, "pids").contains("docker kill"));
    home.words("docker rm -f bomb").text();
    let kills = || {
        home.in_guest("awk '/^oom_kill / { print $2 }' /proc/vmstat").text().parse::<u32>().unwrap()
    };
    let earlier = kills();
    home.words(&format!(
        "{RUN} -d --name bomb -v /:/guest:ro busybox perl -e fork,$hoard.='x'x9999while(1)"
    ))
    .text();
    home.eventually("the bomb has used all memory", || kills() > earlier);
    assert_eq!(home.words("slipway status --json").json()["state"], "running");
    home.shell("docker ps | grep -q bomb; docker rm -f bomb").text();
    works(home);

    let flood = r#"sysctl -q net.netfilter.nf_conntrack_max=200 net.netfilter.nf_conntrack_udp_timeout=900
        for port in {1..200}; do echo >/dev/udp/127.0.0.1/$port; done 2>/dev/null || true"#;
    home.in_guest(flood).text();
    let advice = problem(home, "conntrack");
    home.shell(advice.split('`').nth(1).unwrap()).text();
    assert!(!home.words("slipway status").text().contains("connections"));
}

pub fn each_engine_limits_its_containers_and_their_logs(rig: &Rig) {
    let chatter = r#"$line = "x" x 15000 . "\n"; print $line for 1 .. 3500"#;
    for engine in ["docker", "podman", "podman-rootless"] {
        rig.kit.add_images(&["--engine", engine]).unwrap();
        let home = &machine(rig, ":", &format!("--engine {engine}"));
        home.words(&format!("{RUN} -d --name idle busybox sleep 1d")).text();
        let limits =
            "slice=$(dirname $(find /sys/fs/cgroup -name \"*-$0.scope\" ! -name '*conmon*'))
            cat $slice/{memory.max,pids.max,cpu.weight}";
        let id = home.words("docker inspect -f {{.Id}} idle").text();
        let limits = home.in_guest(limits).arg(id).text();
        assert!(!limits.contains("max") && limits.ends_with("\n50"), "{engine}: {limits}");

        home.words(&format!("{RUN} -d --name talker -v /:/guest:ro busybox perl -e"))
            .arg(chatter)
            .text();
        assert_eq!(home.words("docker wait talker").text(), "0");
        let kept: u32 = home.shell("docker logs talker | wc -c").text().parse().unwrap();
        assert!((1..=30 << 20).contains(&kept), "{engine}: {kept}");
    }
}

pub fn too_many_clients_are_refused_and_all_else_goes_on(rig: &Rig) {
    let home = &machine(rig, "ulimit -n 256", "");
    let follow = |_| {
        let mut stream = UnixStream::connect(home.socket("docker.sock")).unwrap();
        let _ = stream.write_all(b"GET /events HTTP/1.1\r\nHost: a\r\n\r\n");
        stream
    };
    let streams: Vec<UnixStream> = (0..150).map(follow).collect();
    let is_served = |mut stream: &UnixStream| {
        let mut status = [0; 12];
        stream.read_exact(&mut status).is_ok() && status.ends_with(b"200")
    };
    let served = streams.iter().filter(|stream| is_served(stream)).count();
    assert!((10..100).contains(&served), "{served}");
    let more: Vec<UnixStream> =
        (0..served).map(follow).filter(|stream| is_served(stream)).collect();

    home.words("docker ps").fails(1, &["limit of 256 open files", "ulimit"]);
    assert_eq!(home.words("slipway status --json").json()["state"], "running");
    home.in_shared_home("for name in {1..20}; do exec {file}>$name; done; ls").text();
    assert!(home.words("slipway logs --supervisor").text().contains("clients are refused"));
    drop((streams, more));
    home.eventually("there is room", || home.ping_docker());
    works(home);
}

pub fn a_killed_client_leaves_no_socket(rig: &Rig) {
    let home = rig.up();
    home.words(&format!("{RUN} -d --name deaf busybox sleep 1d")).text();
    // The host has two sockets for each client: proxy to client, and vsock device to proxy.
    let status = home.words("slipway status --json").json();
    let url = status["docker_host"].as_str().unwrap();
    let sockets = url.trim_start_matches("unix://").trim_end_matches("docker.sock");
    let on_the_host = || {
        let table = fs::read_to_string("/proc/net/unix").unwrap_or_default();
        table.lines().filter(|line| line.contains(sockets)).count()
    };
    let in_the_guest =
        || home.in_guest("ss -xpH | grep -c '\"agent\"'").text().parse::<u32>().unwrap();
    let guest_before = in_the_guest();
    let host_before = on_the_host();
    assert!(crate::IS_MAC || host_before > 0, "no socket is listed below {sockets}");
    for _ in 0..3 {
        let mut client = home.words("docker exec -i deaf sh -c");
        client
            .arg("echo; sleep 1d")
            .stdin(fs::File::open("/dev/zero").unwrap())
            .stdout(Stdio::piped());
        let mut client = client.spawn().unwrap();
        client.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        std::thread::sleep(std::time::Duration::from_secs(2));
        client.kill().and_then(|()| client.wait()).unwrap();
    }
    home.eventually("the host's sockets close", || on_the_host() <= host_before);
    home.words("docker rm -f deaf").text();
    home.eventually("the agent's do too", || in_the_guest() <= guest_before);
}
