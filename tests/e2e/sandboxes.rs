use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::customized::Customized;
use crate::lifecycle::has_processes;
use crate::terminal::Terminal;

pub fn project(rig: &Rig) -> Sandbox {
    let home = Sandbox::new(&rig.kit);
    fs::create_dir(home.path("project")).unwrap();
    fs::copy(rig.kit.busybox_image(), home.path("project/root.tar")).unwrap();
    let provision = format!(
        "docker import '{}' busybox",
        home.path("project/root.tar").to_string_lossy().replace('\'', r"'\''")
    );
    let settings = serde_json::json!({ "backend": rig.backend, "cpus": 1, "memory": "1G", "provision": [{ "script": provision }] });
    home.configure("project", settings);
    home
}

pub fn run(home: &Sandbox, flags: &str, script: &str) -> Command {
    let mut command = home.words(format!("slipway run {flags}").trim());
    command.args(["--", "sh", "-ec", script]).current_dir(home.path("project"));
    command
}

/// Returns when the command has printed its first line.
pub fn start(command: &mut Command) -> (Child, String) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    (child, line)
}

fn send(child: &mut Child, signal: Signal) -> Option<i32> {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
    child.wait().unwrap().code()
}

pub fn is_clean(home: &Sandbox) -> bool {
    let sandboxes = home.machine_file("").with_file_name(".run");
    let count = |directory| fs::read_dir(directory).unwrap().count();
    !has_processes(home) && count(sandboxes.join(".locks")) == 0 && count(sandboxes) == 1
}

pub fn a_command_gets_a_machine_of_its_own(rig: &Rig) {
    let home = &project(rig);
    fs::create_dir_all(home.path("project/.git/hooks")).unwrap();
    let script = "docker run --name job --network none -v \"$PWD:/src\" busybox sh -c 'echo made >/src/file; echo said >&2
            touch /src/.git/hooks/pre-commit /src/.git/config 2>/dev/null || :'
        ! docker create -v /tmp:/tmp busybox echo || exit; exit 7";
    run(home, "--logs ../logs", script).fails(7, &["Preparing a snapshot", "/tmp is not shared"]);
    assert_eq!(fs::read(home.path("logs/container-job.log")).unwrap(), b"said\n");
    assert_eq!(fs::read(home.path("project/file")).unwrap(), b"made\n");
    assert_eq!(home.words("find project/.git -type f").text(), "");
    assert!(fs::read_to_string(home.path("logs/journal.log")).unwrap().contains("dockerd"));
    assert!(is_clean(home) && !home.path(".docker").exists() && !home.path(".kube").exists());
    assert_eq!(home.words("slipway list --json").text(), "[]");
    check_no_spinner_erases_a_prompt(home);
}

fn check_no_spinner_erases_a_prompt(home: &Sandbox) {
    // A spinner would be drawn ten times during the sleep.
    let script = "printf 'Your name: '; read name; sleep 1; echo hello $name";
    let mut terminal = Terminal::run(run(home, "", script));
    terminal.expect("Your name: ");
    terminal.type_in("Ada\n");
    terminal.expect("hello Ada");
    let seen = terminal.seen_after("Your name: ");
    assert!(seen.starts_with("Ada\r\nhello Ada"), "{seen:?}");
    assert_eq!(terminal.exit_code(), Some(0));
}

pub fn forks_run_side_by_side_and_leave_nothing(rig: &Rig) {
    let home = &project(rig);
    let serve =
        "docker run -d --name web -P --expose 7 busybox busybox nc -ll -p 7 -e cat >/dev/null
        trap 'exit 5' TERM; docker port web 7 | sed 's/0.0.0.0/127.0.0.1/; q'; while :; do sleep 1; done";
    let [(mut one, first), (mut other, second)] =
        [(); 2].map(|()| start(&mut run(home, "", serve)));
    assert!(
        first != second
            && [first, second].iter().all(|address| TcpStream::connect(address).is_ok())
    );
    assert_eq!(
        (send(&mut one, Signal::SIGTERM), send(&mut other, Signal::SIGKILL)),
        (Some(5), None)
    );
    home.eventually("the killed one's machine goes", || is_clean(home));

    fs::write(home.path("project/input"), "new").unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let dial = format!(
        "bash -c ': </dev/tcp/192.168.211.1/{}' 2>/dev/null",
        server.local_addr().unwrap().port()
    );
    let look = format!(
        "trap 'exit 6' USR1; echo $(cat input; docker ps -aq; {dial} || echo +offline; ls ..); while :; do sleep 1; done"
    );
    let (mut inside, seen) = start(&mut run(home, "--in-guest --no-network", &look));
    assert_eq!(
        (seen.as_str(), send(&mut inside, Signal::SIGUSR1)),
        ("new+offline project", Some(6))
    );

    let outcome = run(home, "--timeout 1s", "exec sleep 600").outcome();
    assert!(outcome.code == Some(124) && !outcome.stderr.contains("Preparing"), "{outcome:?}");
    assert!(is_clean(home) && home.words("slipway image list").text().contains("sandbox-"));
}

/// A project that loads an image, a way to push another under its tag, and a script that tells which it has.
fn with_a_moving_image(rig: &Rig) -> (Sandbox, impl Fn(&str), String) {
    let Customized { home: corporate, registry, .. } = rig.customized();
    let publish = move |mark: &str| {
        let mut import = corporate.words(&format!("docker import -c LABEL\tmark={mark}"));
        import.arg(rig.kit.busybox_image()).arg(format!("{registry}/moving")).text();
        corporate.words(&format!("docker push {registry}/moving")).text();
    };
    let home = project(rig);
    let registry = registry.replace("localhost", "192.168.211.1");
    let settings = serde_json::json!({
        "backend": rig.backend, "load": format!("{registry}/moving"), "docker": { "insecure-registries": [registry] },
        "sandbox_allows": registry.replace("192.168.211.1", "host"),
    });
    home.configure("project", settings);
    let mark = format!("docker image inspect -f '{{{{.Config.Labels.mark}}}}' {registry}/moving");
    (home, publish, mark)
}

pub fn a_lock_holds_an_image_to_its_digest(rig: &Rig) {
    let (home, publish, mark) = &with_a_moving_image(rig);
    publish("first");
    home.words("slipway lock").current_dir(home.path("project")).text();
    publish("second");
    assert_eq!(run(home, "--locked", mark).text(), "first");
}

pub fn a_moved_tag_prepares_another_snapshot_and_a_taken_port_fails_the_run(rig: &Rig) {
    let (home, publish, mark) = &with_a_moving_image(rig);
    for (label, flags) in [("first", ""), ("second", ""), ("third", "--on-host --no-network")] {
        publish(label);
        assert_eq!(run(home, flags, mark).text(), label);
    }
    assert!(!run(home, "", "true").outcome().stderr.contains("Preparing"));

    // Stay below the ephemeral range, whose ports are assumed to be the engine's.
    let taken =
        (20_000..30_000).find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok()).unwrap();
    let address = taken.local_addr().unwrap();
    let serve = format!(
        "docker run -d --network host $(docker images -q) busybox nc -ll -p {} -e cat; exec sleep 600",
        address.port()
    );
    run(home, "", &serve).fails(1, &[&format!("the sandbox serves {address}"), "another sandbox"]);
}
