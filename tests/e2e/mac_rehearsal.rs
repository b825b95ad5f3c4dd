//! All of the `vz` backend but Apple's own part, for which QEMU stands in: a console on virtio, the
//! network on a datagram socket, streams in frames, and changes heard from outside the file server.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use slipway_guest::boot::{BootConfig, CONFIG_PATH, ROOT_OVERLAY};
use slipway_guest::protocol::{self, EngineState, Hello, Reply, Request, Target, VSOCK_PORT};
use slipway_images::cpio::Initramfs;
use slipway_tests::{Run, Sandbox, traffic};
use slipway_vmm::virtio::{Device, Fs, Vsock, vhost_user};
use slipway_vz::description::{Network, Share};
use slipway_vz::services;

use crate::{Rig, coherence, files, locks, posix, relay};

const MAX_CACHED_FILES: u64 = 1000;

fn serve_by_vhost_user(name: &str, device: impl Device + 'static, home: &Sandbox) -> String {
    let listener = UnixListener::bind(home.path(name)).unwrap();
    thread::spawn(move || {
        vhost_user::Backends::default().add(Box::new(device)).serve(listener.accept()?.0)
    });
    format!("socket,id={name},path={name}")
}

/// Makes the machine's boot files those of a Mac, and returns the directory of its image.
fn prepare(rig: &Rig, home: &Sandbox) -> PathBuf {
    fs::create_dir_all(home.path("shared/watched")).unwrap();
    fs::create_dir_all(home.path("shared/state/keys")).unwrap();
    fs::copy(rig.kit.program("slipway-probe"), home.path("shared/probe")).unwrap();
    home.words("slipway up --backend qemu --mount none --mount shared").text();
    let config = home.in_guest(&format!("cat /{CONFIG_PATH}")).json();
    home.words("slipway down").text();
    let config = BootConfig {
        has_foreign_file_server: true,
        has_rosetta: true,
        covered: vec![home.path("shared/state")],
        max_cached_files: Some(MAX_CACHED_FILES),
        ..serde_json::from_value(config).unwrap()
    };
    fs::create_dir(home.path("rosetta")).unwrap();
    fs::write(home.path("rosetta/rosetta"), "#!/bin/sh\necho no DT_HASH >&2; kill -ABRT $$")
        .unwrap();
    home.words("chmod +x rosetta/rosetta").text();
    let mut more = Initramfs::new(
        fs::File::options().append(true).open(home.machine_file("initramfs")).unwrap(),
    );
    more.file(
        &format!("{ROOT_OVERLAY}/{CONFIG_PATH}"),
        0o644,
        &serde_json::to_vec(&config).unwrap(),
    )
    .unwrap();
    more.finish().unwrap();
    home.words("slipway image build --backend qemu").text().into()
}

fn mock(home: &Sandbox, image: &Path) -> Command {
    let vsock = |name| slipway_vmm::Vsock { socket: home.path(name), guest_port: VSOCK_PORT };
    let raw = vsock("raw.sock");
    let share = |tag: &str, root: &str| {
        let config = slipway_share::Config::new(
            tag,
            home.path(root),
            slipway_share::Access::Writable,
            home.path(&format!("{tag}.unheard")),
        );
        let chardev = serve_by_vhost_user(&format!("{tag}.vu"), Fs::open(&config).unwrap(), home);
        let device = format!("vhost-user-fs-pci,chardev={tag}.vu,tag={tag},queue-size=512");
        ["-chardev".into(), chardev, "-device".into(), device]
    };
    let mut qemu = home.words(
        "qemu-system-x86_64 -nodefaults -display none -no-reboot -cpu max -m 2G -M q35,memory-backend=ram \
         -object memory-backend-memfd,id=ram,share=on,size=2G -device virtio-serial-pci \
         -chardev file,id=console,path=console -device virtconsole,chardev=console \
         -drive if=virtio,format=raw,readonly=on,file=system -drive if=virtio,format=raw,file=data \
         -netdev dgram,id=net,local.type=fd,local.str=0 -device virtio-net-pci,netdev=net,mac=02:53:4c:50:00:02",
    );
    for (link, target) in
        [("system", image.join("system.erofs")), ("data", home.machine_file("data.img"))]
    {
        std::os::unix::fs::symlink(target, home.path(link)).unwrap();
    }
    qemu.args(["-chardev", &serve_by_vhost_user("vsock", Vsock::listen(&raw).unwrap(), home)])
        .args(["-device", "vhost-user-vsock-pci,chardev=vsock"])
        .args([share("share0", "shared"), share("rosetta", "rosetta")].concat())
        .args(["-global", &format!("virtio-net-device.host_mtu={}", slipway_net::cable::MTU)])
        .args(["-append", "console=hvc0 panic=0 quiet mitigations=off", "-kernel"])
        .arg(slipway_images::kernel::as_shipped(&image.join("vmlinux")))
        .arg("-initrd")
        .arg(home.machine_file("initramfs"));

    let network = Network { mac_address: String::new(), stack: Default::default() };
    qemu.stdin(Stdio::from(OwnedFd::from(services::network(&network).unwrap())));
    services::vsock(&vsock("agent.sock"), move |_| Ok(UnixStream::connect(&raw.socket)?)).unwrap();
    let root = home.path("shared");
    let changes_socket = home.path("changes.sock");
    services::changes(&Share { tag: "share0".into(), root, read_only: false, changes_socket })
        .unwrap();
    qemu
}

fn send(home: &Sandbox, request: Request) -> UnixStream {
    let stream = UnixStream::connect(home.path("agent.sock")).unwrap();
    let _ = protocol::write(&stream, &Hello { version: protocol::VERSION, request });
    stream
}

fn ask(home: &Sandbox, request: Request) -> (Option<Reply>, UnixStream) {
    let stream = send(home, request);
    (protocol::read(&stream).ok(), stream)
}

fn script(text: String) -> Request {
    Request::Exec(protocol::Command {
        argv: vec!["bash".into(), "-ec".into(), text],
        ..Default::default()
    })
}

pub fn a_guest_works_through_the_services_of_the_vz_backend(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let mut qemu = mock(home, &prepare(rig, home)).spawn().unwrap();
    home.eventually("docker answers", || {
        assert_eq!(qemu.try_wait().unwrap(), None);
        let (reply, _) = ask(home, Request::Health);
        matches!(reply, Some(Reply::Health(health)) if health.engine == EngineState::Ready)
    });
    let in_share = |text: &str| script(format!("cd /.slipway/shares/share0; {text}"));

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("192.168.211.1:{}", server.local_addr().unwrap().port());
    thread::spawn(move || traffic::serve(&server));
    let all_ways =
        format!("for kind in up down crowd; do ./probe traffic $kind {address} >/dev/null; done");
    assert_eq!(ask(home, in_share(&all_ways)).0, Some(Reply::Exited(0)));

    let output = |text: &str| ask(home, in_share(text)).0;
    assert_eq!(output("cat /sys/class/net/eth0/mtu"), Some(Reply::Stdout("65520".into())));
    let as_a_container_would = "mkdir /tmp/w; mount --rbind /tmp/it*/shared /tmp/w; cd /tmp/w";
    let is_covered = format!("{as_a_container_would}; test -d state -a ! -e state/keys");
    assert_eq!(output(&is_covered), Some(Reply::Exited(0)));
    assert_eq!(ask(home, Request::Reseed([7; 32])).0, Some(Reply::Reseeded));
    let Some(Reply::Usage(usage)) = ask(home, Request::Usage).0 else { panic!("no usage") };
    let failure = usage.rosetta_failure.unwrap();
    assert!(failure.contains("SIGABRT") && failure.ends_with("no DT_HASH"), "{failure}");
    assert_eq!(output("test -e /proc/sys/fs/binfmt_misc/rosetta"), Some(Reply::Exited(1)));

    // Our server has a watch for each directory that the guest knows, as Apple's has a descriptor.
    let known = || {
        let tables = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
        let tables = tables.flat_map(|table| fs::read_to_string(table.path()));
        tables.map(|table| table.matches("inotify wd:").count() as u64).sum::<u64>()
    };
    for (count, is_kept) in [(MAX_CACHED_FILES / 2, true), (3 * MAX_CACHED_FILES, false)] {
        (0..count).for_each(|name| {
            fs::create_dir_all(home.path(&format!("shared/many/{name}"))).unwrap()
        });
        let look = format!("seq -f many/%g 0 {} | xargs stat >/dev/null; sleep 1", count - 1);
        assert_eq!(output(&look), Some(Reply::Exited(0)));
        assert!(
            if is_kept { known() >= count } else { known() <= MAX_CACHED_FILES },
            "{}",
            known()
        );
    }

    // This server answers only after the end of the question.
    let _server = ask(home, in_share("./probe serve 127.0.0.1:7 & sleep 2; echo ready; wait"));
    let (_, mut echo) = ask(home, Request::Connect(Target::Tcp("127.0.0.1:7".parse().unwrap())));
    let question = crate::docker::noise(3 << 20);
    let mut answer = Vec::new();
    echo.write_all(&[b"e", &question[..]].concat())
        .and_then(|()| echo.shutdown(Shutdown::Write))
        .unwrap();
    assert!(echo.read_to_end(&mut answer).is_ok() && answer == question);

    let (_, mut guest) = ask(home, Request::Replay("share0".into()));
    let changes = UnixStream::connect(home.path("changes.sock")).unwrap();
    thread::spawn(move || std::io::copy(&mut &changes, &mut guest));
    let (_, events) = ask(home, in_share("cd watched; exec ../probe watch"));
    fs::write(home.path("shared/watched/page"), "saved").unwrap();
    // The new name is a change of the directory too, and either may come first.
    let mut heard = std::iter::from_fn(|| protocol::read::<Reply>(&events).ok());
    let of_the_file = heard.find(|event| *event != Reply::Stdout("IN_MODIFY ".into()));
    assert_eq!(of_the_file, Some(Reply::Stdout("IN_MODIFY page".into())));
    assert_eq!(fs::read(home.path("shared/watched/page")).unwrap(), b"saved");

    // The agent kills a program whose stream is closed.
    let _crash = send(home, script("sync; echo c >/proc/sysrq-trigger".into()));
    home.eventually("the console has the guest's last words", || {
        let console = BufReader::new(fs::File::open(home.path("console")).unwrap());
        console.lines().map_while(Result::ok).any(|line| line.contains("---[ end Kernel panic"))
    });
    qemu.kill().and_then(|()| qemu.wait()).unwrap();
}

pub fn the_tests_of_shares_pass_through_the_relay(rig: &Rig) {
    let rig = &relay::rig_like(rig);
    for test in [
        files::a_share_behaves_like_a_disk,
        files::a_share_has_birth_times_unnamed_files_and_acls,
        files::an_overlay_volume_keeps_its_changes_on_a_share,
        files::the_hosts_edits_raise_events_and_show_at_once,
        files::a_burst_raises_the_events_that_are_watched,
        coherence::a_container_that_starts_after_a_burst_sees_the_hosts_tree,
        coherence::a_running_process_opens_what_the_host_has_just_written,
        coherence::appends_and_renames_from_both_sides_lose_nothing,
        coherence::a_file_that_the_host_keeps_making_and_removing_can_always_be_opened,
        locks::a_lock_binds_both_sides_and_a_wait_can_be_interrupted,
        locks::sqlite_stays_whole_beside_the_host,
        posix::every_case_of_pjdfstest_passes,
    ] {
        test(rig);
    }
}
