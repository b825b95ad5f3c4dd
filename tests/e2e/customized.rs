//! A second machine, with every setting that changes what the guest has.

use std::fs;
use std::process::{Child, Command, Stdio};

use serde_json::json;
use slipway_tests::corporate_proxy::{CorporateProxy, SERVER};
use slipway_tests::{Run, Sandbox, free_port};

use crate::Rig;

const AWKWARD: &str = r#"it's "$HOME" \ 100%h #"#;

pub struct Customized {
    pub home: Sandbox,
    pub registry: String,
    corporate: CorporateProxy,
    extra: tempfile::TempDir,
    ssh_agent: Child,
}

impl Drop for Customized {
    fn drop(&mut self) {
        let _ = self.ssh_agent.kill().and_then(|()| self.ssh_agent.wait());
    }
}

impl Customized {
    fn start(rig: &Rig) -> Self {
        let home = Sandbox::new(&rig.kit);
        let extra = slipway_tests::unshared_directory();
        let port = free_port();
        let corporate = CorporateProxy::open(&home).unwrap();
        home.shell(
            "mkdir -p secret parent/fixed anyones; echo x >secret/key; echo x >parent/fixed/file",
        )
        .text();
        let settings = json!({
            "backend": rig.backend,
            "registry": port,
            "mounts": if crate::IS_MAC { ["~/secret", "parent/fixed", "anyones"] } else { ["~/secret:off", "parent/fixed:ro", "anyones:any-owner"] },
            "host_loopback": false,
            "dns_hosts": { "db.test": "192.0.2.7", "api.test": "host.lima.internal" },
            "ca_certificates": "office.pem",
            "env": { "AWKWARD": AWKWARD },
            "docker": { "labels": ["from=settings"] },
            "provision": [
                { "script": "echo \"$(id -un) $AWKWARD\" >>/tmp/provisioned; chmod 666 /tmp/provisioned; sleep 1d &" },
                { "mode": "user", "script": "#!/bin/sh\nid -un >>/tmp/provisioned; test -e /tmp/mended || { echo broken; exit 7; }" },
            ],
        });
        home.configure("", settings);
        let ssh_agent = home.words("ssh-agent -D -a agent").stdout(Stdio::null()).spawn().unwrap();
        let machine =
            Self { registry: format!("localhost:{port}"), home, corporate, extra, ssh_agent };

        let mut start = machine.command("slipway start --runtime docker --ssh-agent --mount");
        start
            .arg(machine.extra.path())
            .fails(1, &["script 2 of `provision` exited with 7", "broken"]);
        machine.home.in_guest("touch /tmp/mended").text();
        machine.command("slipway up --mount").arg(machine.extra.path()).text();
        machine.home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
        machine
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.home.words(line);
        command
            .env("https_proxy", &self.corporate.proxy)
            .env("SSH_AUTH_SOCK", self.home.path("agent"));
        command
    }
}

impl Rig {
    pub fn customized(&self) -> &Customized {
        self.customized.get_or_init(|| Customized::start(self))
    }
}

pub fn settings_reach_the_guest(rig: &Rig) {
    let home = &rig.customized().home;
    let script = "cat /tmp/provisioned; echo \"$AWKWARD\"; sudo cat /proc/$(pidof dockerd)/environ | grep -z AWKWARD=";
    assert_eq!(
        home.command(&["slipway", "ssh", "--", "sh", "-c", script]).text(),
        format!("root {AWKWARD}\nslipway\nslipway\n{AWKWARD}\nAWKWARD={AWKWARD}\0")
    );
    assert_eq!(home.words("docker info -f {{.Labels}}").text(), "[from=settings]");

    let status = home.words("slipway status --json").json();
    let number = |key: &str| status[key].as_u64().unwrap();
    assert!(status["cpu_percent"].is_u64());
    // The disk is sparse, and holds at least its file system's own tables.
    assert!((1 << 20..number("disk_bytes") / 10).contains(&number("disk_stored_bytes")));
    assert!((1..number("memory_bytes")).contains(&number("memory_used_bytes")));
    assert!((1..number("disk_bytes")).contains(&number("disk_used_bytes")));
    let mounts = status["mounts"].as_array().unwrap().iter();
    assert_eq!(mounts.filter(|mount| mount["is_temporary"] == false).count(), 5);

    // The guest has a systemd that can verify the unit, which names a program in the shared home.
    fs::copy(rig.kit.program("slipway"), home.path("slipway")).unwrap();
    home.shell("./slipway autostart enable --with systemd").text();
    let unit = ".config/systemd/user/default.target.wants/slipway.service";
    let mut verify = home.in_shared_home(&format!(
        "cp {unit} /tmp; systemd-analyze verify /tmp/slipway.service 2>&1"
    ));
    assert_eq!(verify.text(), "");

    // Set the clock back, as if the host had slept.
    home.in_guest("date -s '-1 hour'").text();
    home.eventually("the clock is right", || {
        let guests: u64 = home.words("slipway ssh -- date +%s").text().parse().unwrap();
        std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(guests) < 60
    });
}

pub fn narrowed_shares_hold_against_the_guests_root(rig: &Rig) {
    let Customized { home, extra, .. } = rig.customized();
    home.in_guest("echo reached >\"$0/file\"").arg(extra.path()).text();
    assert_eq!(fs::read(extra.path().join("file")).unwrap(), b"reached\n");

    let attempts = "umount parent/fixed; mknod device c 1 3
        for attempt in 'cat secret/key' 'mv secret open' 'touch parent/fixed/file' 'rm parent/fixed/file' \
            'mv parent other' 'ln parent/fixed/file link' 'cat device'; do
            ! $attempt 2>/dev/null || echo $attempt
        done
        ! ls \"/host_mnt$PWD\" 2>/dev/null || echo by the temporary directory
        ls | grep secret || cat parent/fixed/file";
    assert_eq!(home.in_shared_home(attempts).text(), "x");
    assert!(home.path("device").is_file(), "the host gets no device node");
}

pub fn a_corporate_proxy_and_authority_reach_downloads_and_the_engine(rig: &Rig) {
    let machine = rig.customized();
    machine.home.words(&format!("docker pull {SERVER}/engines")).outcome();
    assert!(machine.corporate.has_read("/v2/engines/manifests/latest"));

    let tools =
        format!("containerd_tools: [{{url: 'https://{SERVER}/tools.tar', sha256: '{:064}'}}]", 0);
    for (settings, words) in [
        ("", if crate::IS_MAC { "certificate" } else { "UnknownIssuer" }),
        ("ca_certificates: office.pem", "HTTP status 404"),
    ] {
        fs::write(machine.home.path("other.yaml"), format!("{tools}\n{settings}")).unwrap();
        machine
            .command("slipway -p other image build --engine containerd -f other.yaml")
            .fails(1, &[words]);
    }
}

pub fn the_ssh_agent_and_rsync_work(rig: &Rig) {
    let machine = rig.customized();
    let home = &rig.customized().home;
    home.command(&["ssh-keygen", "-qt", "ed25519", "-N", "", "-C", "forwarded", "-f", "key"])
        .text();
    machine.command("ssh-add key").text();
    assert!(home.words("slipway ssh -- ssh-add -l").text().contains("forwarded"));
    let in_container = "docker run --rm --network none -v /:/guest:ro -v \"$PWD/agent:/agent\" \
                        -e SSH_AUTH_SOCK=/agent busybox ssh-add -l";
    assert!(home.shell(in_container).text().contains("forwarded"));

    let there_and_back = "slipway ssh-config >config; export RSYNC_RSH='ssh -F config'
        rsync -a parent slipway:; rsync -a slipway:parent/ returned; cat returned/fixed/file";
    assert_eq!(home.shell(there_and_back).text(), "x");
}

pub fn images_and_volumes_are_imported(rig: &Rig) {
    let from = rig.up();
    let to = &rig.customized().home;
    from.shell(
        "docker tag busybox moved/image:1
        docker run --name mover --network none -v moved:/v -v /anonymous busybox sh -c 'echo data >/v/file; busybox chown -R 9:8 /v'
        docker volume create written
        docker run -di --network none --name user -v busy:/v busybox cat",
    )
    .text();
    let import = || to.words("slipway import docker").arg(from.socket("docker.sock")).outcome();
    let first = import();
    assert_eq!(first.code, Some(1), "{first:?}");
    for line in [
        "image moved/image:1: copied",
        "volume moved: copied",
        "(/anonymous of mover): copied",
        "volume busy: NOT copied: a running container",
    ] {
        assert!(first.stdout.contains(line), "{first:?}");
    }
    to.shell(
        "docker volume create busy; docker create --name slipway-import.busy moved/image:1 none",
    )
    .text();
    from.words("docker rm -f user").text();
    let second = import();
    assert!(second.code == Some(0) && second.stdout.contains("volume busy: copied"), "{second:?}");
    assert!(second.stdout.contains("volume moved: one of this name is here"));

    // The marker is what an interrupted import leaves.
    to.shell(
        "docker create --name slipway-import.written moved/image:1 none
        echo newer >newer; slipway volume cp newer written:/",
    )
    .text();
    let third = import();
    assert!(
        third.stdout.contains("volume written: NOT copied: an import of it was interrupted"),
        "{third:?}"
    );
    assert!(to.words("slipway volume ls written").text().contains("newer"));
    to.words("docker volume rm written").text();
    assert!(import().stdout.contains("volume written: copied"));

    let read = "docker run --rm --network none -v moved:/v moved/image:1 sh -c 'busybox stat -c %u:%g /v /v/file; cat /v/file'";
    assert_eq!(to.shell(read).text(), "9:8\n9:8\ndata");
    // A kill at any moment leaves the marker, if it leaves the volume.
    let events = to.shell("docker events --since 1 --until 0s -f event=create -f event=destroy --format '{{.Action}} {{.Actor.ID}} {{.Actor.Attributes.name}}' | grep -E '[ .]moved'").text();
    let ends = [events.lines().next().unwrap(), events.lines().last().unwrap()];
    assert!(ends.iter().all(|event| event.ends_with(" slipway-import.moved")), "{events}");
    for home in [from, to] {
        assert!(
            !home
                .shell("docker ps -a; docker images; docker volume ls")
                .text()
                .contains("slipway-import")
        );
    }
}
