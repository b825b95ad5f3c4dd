use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::time::UNIX_EPOCH;

use serde_json::Value;
use slipway_tests::{Run, Sandbox, free_port};

use crate::Rig;
use crate::lifecycle::{boot_id, state};
use crate::network::round_trip;

/// Works in a shared directory with a file open there, and answers each line with a count of them.
const COUNTER: &str = r#"mkdir -p counted; cd counted; exec 3>>log 4>>idle; mkfifo /run/ask /run/answer
    (count=0; while read -r _ </run/ask; do
        count=$((count + 1)); echo $count >&3 || echo $count >&4; echo "$count $(<note)" >/run/answer
    done) </dev/null >/dev/null 2>&1 &"#;

fn ask_the_counter(home: &Sandbox) -> String {
    home.in_guest("echo >/run/ask; cat /run/answer").text()
}

fn write_to_the_disk(home: &Sandbox, text: &str) {
    home.in_guest(&format!("echo {text} >/srv/mark")).text();
}

fn check_sizes_count_shared_data_once(home: &Sandbox) {
    let storage = home.words("slipway df --json").json();
    let groups = storage["groups"].as_array().unwrap();
    let snapshots = groups.iter().find(|group| group["kind"] == "snapshots").unwrap();
    let reported =
        snapshots["bytes"].as_u64().unwrap() + storage["disk_stored_bytes"].as_u64().unwrap();
    // With the images first, `du` leaves out of the machine's line what the cache shares.
    let script = r#"du -sk "$SLIPWAY_CACHE"/images/guest-* "$0" | tail -n 1"#;
    let du = home.shell(script).arg(home.machine_file("")).text();
    let kibibytes: u64 = du.split_whitespace().next().unwrap().parse().unwrap();
    assert!(reported <= kibibytes << 10, "{storage} is more than {du}");
}

pub fn a_running_machine_comes_back_with_all_that_it_had(rig: &Rig) {
    let home = rig.up();
    let port = free_port();
    home.words(&format!("docker run -di --name kept -p 127.0.0.1:{port}:7 busybox sh -c"))
        .arg("busybox nc -ll -p 7 -e cat & exec cat")
        .text();
    home.in_shared_home(COUNTER).text();
    fs::write(home.path("counted/note"), "old").unwrap();
    write_to_the_disk(home, "saved");
    let boot = boot_id(home);
    let mut attach = home.words("docker attach kept");
    let mut attached = attach.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut echo = BufReader::new(attached.stdout.take().unwrap()).lines();
    let mut say = |line: &str| {
        writeln!(attached.stdin.as_ref().unwrap(), "{line}").unwrap();
        assert_eq!(echo.next().unwrap().unwrap(), line);
    };
    say("before");
    let idle_client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    (&idle_client).write_all(b"?").and_then(|()| (&idle_client).read_exact(&mut [0])).unwrap();
    assert_eq!(ask_the_counter(home), "1 old");
    home.words("slipway snapshot save first").text();
    say("a save ends no stream");
    check_sizes_count_shared_data_once(home);
    assert_eq!(ask_the_counter(home), "2 old");
    write_to_the_disk(home, "later");
    fs::write(home.path("counted/note"), "edited").unwrap();

    home.words("slipway snapshot restore first").text();
    attached.wait().unwrap();
    let facts = "date +%s; cat /srv/mark; dmesg | grep -c 'virtual machine fork' || :";
    let facts = home.in_guest(facts).text();
    let (time, rest) = facts.split_once('\n').unwrap();
    assert!(UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(time.parse().unwrap()) < 5, "{time}");
    // Only our own VMM has VMGENID.
    let expected = if rig.backend == "kvm" { "saved\n1" } else { "saved\n0" };
    assert_eq!((boot_id(home), rest), (boot.clone(), expected));
    assert_eq!(ask_the_counter(home), "2 edited");
    // The file that has changed since the save is stale to its writer, and the other is not.
    assert_eq!(home.shell("cat counted/log; echo; cat counted/idle").text(), "1\n2\n\n2");
    home.eventually("the server has lost the client that it had at the save", || {
        !home.words("docker exec kept busybox netstat -tn").text().contains("ESTABLISHED")
    });
    assert!(round_trip(&TcpStream::connect(("127.0.0.1", port)).unwrap()));

    // The machine's disk is now a layer over the snapshot's, and must survive its deletion.
    home.words("slipway snapshot delete first").text();
    home.words("slipway down --suspend").text();
    home.words("slipway down").text();
    assert_eq!(state(home), "suspended");
    home.words("slipway up --cpus 63").fails(1, &["suspended", "cpus", "slipway restart"]);
    assert_eq!((ask_the_counter(rig.up()).as_str(), boot_id(home)), ("3 edited", boot));

    let stoppable = "trap 'echo asked; exit' TERM; sleep 1d & wait";
    home.words("docker run -d --name polite --network none busybox sh -c").arg(stoppable).text();
    home.shell("docker rm -f kept; slipway down --suspend; slipway restart").text();
    assert_eq!(home.shell("docker logs polite; docker rm polite").text(), "asked\npolite");
}

pub fn a_disk_comes_back_where_memory_cannot(rig: &Rig) {
    let home = rig.up();
    write_to_the_disk(home, "saved");
    home.words("slipway snapshot save").text();
    write_to_the_disk(home, "later");
    let listed = home.words("slipway snapshot list --json").json();
    assert_eq!((listed[0]["name"].as_str(), listed[1].is_null()), (Some("latest"), true));
    home.words("slipway snapshot restore other").fails(1, &["no snapshot other"]);
    let boot = boot_id(home);
    let mut restore = home.words("slipway snapshot restore");
    if rig.backend == "kvm" {
        let path = home.machine_file("snapshots/latest/state.json");
        let mut saved: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let model = &mut saved["processor"];
        *model.pointer_mut(if model.is_array() { "/0" } else { "/identity/0" }).unwrap() =
            if cfg!(target_arch = "aarch64") { "other".into() } else { 0.into() };
        fs::write(path, saved.to_string()).unwrap();
        restore.fails(1, &["another processor", "restore latest --cold"]);
        assert_eq!(boot_id(home), boot);
    } else if rig.backend == "qemu" && crate::saves_memory(rig.backend) {
        let stream = home.machine_file("snapshots/latest/qemu.state");
        fs::File::options().write(true).open(stream).unwrap().set_len(2000).unwrap();
        restore.fails(1, &["load of migration failed", "restore latest --cold"]);
        assert_eq!(boot_id(home), boot);
    } else if listed[0]["has_memory"] == false {
        let refusal = home.words("slipway down --suspend").outcome().stderr;
        assert!(refusal.starts_with("error: ") && refusal.contains("slipway down"), "{refusal}");
    }
    restore.arg("--cold").text();
    assert_eq!(home.in_guest("cat /srv/mark").text(), "saved");
    assert_ne!(boot_id(home), boot);
    let of_deleted =
        || home.words("slipway list --json").json()[0]["deleted_snapshot_bytes"].as_u64().unwrap();
    assert_eq!(of_deleted(), 0);
    home.words("slipway snapshot delete latest").text();
    home.eventually("the layers are merged", || !home.machine_file("layers").exists());
    write_to_the_disk(home, "merged");
    let read = "sync; echo 3 >/proc/sys/vm/drop_caches; cat /srv/mark";
    assert_eq!((of_deleted(), home.in_guest(read).text().as_str()), (0, "merged"));
}

pub fn the_ssh_agent_serves_the_first_client_after_a_resume(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let agent = UnixListener::bind(home.path("agent")).unwrap();
    std::thread::spawn(move || {
        agent.incoming().flatten().try_for_each(|mut client| client.write_all(b"keys"))
    });
    let up = format!("slipway up --backend {} --cpus 1 --ssh-agent", rig.backend);
    let client =
        r#"socket(S, 1, 1, 0); connect(S, pack("Sa108", 1, $ENV{SSH_AUTH_SOCK})); print <S>"#;
    for _ in 0..3 {
        home.words(&up).env("SSH_AUTH_SOCK", home.path("agent")).text();
        assert_eq!(home.words("slipway ssh -- perl -e").arg(client).text(), "keys");
        home.words("slipway down --suspend").text();
    }
}
