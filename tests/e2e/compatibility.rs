//! Behaviour that files and scripts written for other tools rely on.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;

use slipway_tests::{Run, free_port};

use crate::Rig;

const RUN: &str = "docker run --rm --network none";

pub fn containers_get_the_hosts_temporary_files_and_none_of_its_sockets(rig: &Rig) {
    let home = rig.up();
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let path = |name: &str| directory.path().join(name);
    fs::write(path("f"), "hi").unwrap();
    symlink(path("f"), path("link")).unwrap();
    let server = UnixListener::bind(path("socket")).unwrap();
    server.set_nonblocking(true).unwrap();

    let dial = r#"socket(S, 1, 1, 0); connect(S, pack("Sa108", 1, "/all/socket")) or print " $!""#;
    let mounts =
        "-v $0/f:/f --mount type=bind,src=$0/link,dst=/g -v $0/new:/new -v $0:/all -v /:/guest:ro";
    let script = format!(
        r#"{RUN} {mounts} busybox sh -c 'cat /f /g; echo made >/new/file; perl -e "$0"' "$1""#
    );
    assert_eq!(
        home.shell(&script).arg(directory.path()).arg(dial).text(),
        "hihi Connection refused"
    );
    assert!(fs::read(path("new/file")).unwrap() == b"made\n" && server.accept().is_err());

    // The guest has a /tmp of its own, but a bind mount from a client in the guest still uses the
    // host's.
    let script = format!("test ! -e $0; {RUN} -v $0/f:/f busybox cat /f; rm -r $0");
    assert_eq!(home.in_guest(&script).arg(directory.path()).text(), "hi");
    assert!(path("f").exists());
}

pub fn monitors_get_their_mounts_and_the_guest_the_hosts_names_and_zone(rig: &Rig) {
    let home = &rig.customized().home;
    // These flags are from the manuals of cAdvisor and node-exporter.
    let mounts = "-v /:/rootfs:ro -v /var/run:/var/run:ro -v /sys:/sys:ro -v /var/lib/docker/:/var/lib/docker:ro \
                  -v /dev/disk/:/dev/disk:ro --privileged --device /dev/kmsg --pid host -v /:/host:ro,rslave \
                  -v /proc:/procfs:ro -v /run/udev/data:/udev:ro -v /etc/machine-id:/etc/machine-id:ro";
    let look = "test -S /var/run/docker.sock; test -d /var/lib/docker/containers; cat /procfs/1/comm /host/etc/hostname";
    assert_eq!(
        home.words(&format!("{RUN} {mounts} busybox sh -ec")).arg(look).text(),
        "systemd\nslipway"
    );

    let names = "gateway.docker.internal kubernetes.docker.internal host.lima.internal \
                 host.rancher-desktop.internal host.containers.internal api.test db.test";
    let look_up = format!(
        "for name in {names}; do busybox nslookup -type=a $name. | busybox sed -n '/^Name/{{n;p}}'; done"
    );
    assert_eq!(
        home.words("docker run --rm busybox sh -c").arg(look_up).text(),
        "Address: 192.168.211.1\n".repeat(6) + "Address: 192.0.2.7"
    );
    assert_eq!(
        home.in_guest("stat -c %F /etc/localtime; md5sum </etc/localtime").text(),
        format!("regular file\n{}", home.shell("busybox md5sum </etc/localtime").text())
    );
}

/// Connects in several ways, and prints each reply and its sender. It also serves port `$local`.
const LOOPBACK_CLIENT: &str = r#"use Socket qw(:all); ($tcp, $udp, $closed, $local) = @ARGV; $| = 1;
    sub at { pack_sockaddr_in($_[0], INADDR_LOOPBACK) }
    sub ip { inet_ntoa((unpack_sockaddr_in($_[0]))[1]) }
    socket(A, AF_INET, SOCK_STREAM, 0); connect(A, at($tcp)) or die $!; print scalar(<A>), ip(getpeername(A)), "\n";
    socket(B, AF_INET6, SOCK_STREAM, 0); connect(B, pack_sockaddr_in6($tcp, inet_pton(AF_INET6, "::ffff:127.0.0.1"))) or die $!;
    print scalar(<B>), inet_ntop(AF_INET6, (unpack_sockaddr_in6(getpeername(B)))[1]), "\n";
    socket(C, AF_INET, SOCK_DGRAM, 0); send(C, "udp ", 0, at($udp)); $from = recv(C, $data, 9, 0); print $data, ip($from), "\n";
    socket(D, AF_INET, SOCK_STREAM, 0); connect(D, at($closed)) or print "$!\n";
    socket(L, AF_INET, SOCK_STREAM, 0); bind(L, at($tcp)); listen(L, 1);
    socket(E, AF_INET, SOCK_STREAM, 0); connect(E, at($tcp)); accept(F, L); print "own tcp\n";
    socket(G, AF_INET, SOCK_DGRAM, 0); bind(G, pack_sockaddr_in($local, INADDR_ANY));
    socket(H, AF_INET, SOCK_DGRAM, 0); connect(H, at($local)); send(H, "own udp", 0);
    $from = recv(G, $data, 9, 0); send(G, $data, 0, $from); recv(H, $data, 9, 0); print $data"#;

pub fn the_host_network_reaches_the_hosts_loopback(rig: &Rig) {
    let home = rig.up();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let ports = [
        tcp.local_addr().unwrap().port(),
        udp.local_addr().unwrap().port(),
        free_port(),
        free_port(),
    ];
    std::thread::spawn(move || {
        tcp.incoming().flatten().try_for_each(|mut client| client.write_all(b"tcp "))
    });
    std::thread::spawn(move || {
        let mut datagram = [0; 9];
        let (length, client) = udp.recv_from(&mut datagram).unwrap();
        udp.send_to(&datagram[..length], client)
    });
    let mut client = home
        .words("docker run --rm --network host -v /:/guest:ro busybox busybox timeout 60 perl -e");
    assert_eq!(
        client.arg(LOOPBACK_CLIENT).args(ports.map(|port| port.to_string())).text(),
        "tcp 127.0.0.1\ntcp ::ffff:127.0.0.1\nudp 127.0.0.1\nConnection refused\nown tcp\nown udp"
    );
    let dial = format!("busybox nc 127.0.0.1 {}", ports[0]);
    home.words(&format!("docker run --rm busybox {dial}")).fails(1, &["refused"]);
    // That machine has `host_loopback: false`.
    let closed = &rig.customized().home;
    closed.words(&format!("docker run --rm --network host busybox {dial}")).fails(1, &["refused"]);
}

pub fn with_any_owner_each_user_owns_the_files(rig: &Rig) {
    let home = &rig.customized().home;
    home.shell("mkdir -p usual; chmod 700 anyones; echo host >anyones/file").text();
    let work =
        "cd /anyones; git init -q; git status -s; echo $1 >>file; : >$1; stat -c %u file 4321
        ! (: >/usual/file) 2>/dev/null";
    for user in ["4321", "5432"] {
        let mounts = r#"-v "$PWD/anyones:/anyones" -v "$PWD/usual:/usual" -v /:/guest:ro"#;
        let seen = home
            .shell(&format!(r#"{RUN} --user {user} {mounts} busybox sh -ec "$0" sh {user}"#))
            .arg(work)
            .text();
        assert!(seen.ends_with(&format!("?? file\n{user}\n{user}")), "{seen}");
    }
    assert_eq!(fs::read(home.path("anyones/file")).unwrap(), b"host\n4321\n5432\n");
    assert_eq!(
        fs::metadata(home.path("anyones/4321")).unwrap().uid(),
        nix::unistd::getuid().as_raw()
    );
    // An owner that was set with `chown` is kept.
    let given = "chown 999 anyones/file; stat -c %u anyones/file anyones/4321";
    assert_eq!(home.in_shared_home(given).text(), "999\n0");
}

/// The inner engine is the guest's own, with what the `docker:dind` image does to its cgroups.
pub fn docker_runs_in_docker(rig: &Rig) {
    let home = rig.up();
    fs::copy(rig.kit.busybox_image(), home.path("inner.tar")).unwrap();
    let inner = "mkdir -p /sys/fs/cgroup/init /run /var; ln -s /run /var/run; ln -s /guest/etc/alternatives /etc
        echo $$ >/sys/fs/cgroup/init/cgroup.procs; echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
        dockerd >/tmp/log 2>&1 &
        until docker info >/dev/null 2>&1; do kill -0 $! || { cat /tmp/log >&2; exit 1; }; sleep 1; done
        docker import /inner.tar inner >&2; docker run --rm inner echo nested";
    let run = r#"docker run --rm --privileged -v /var/lib/docker -v /:/guest:ro -v "$PWD/inner.tar:/inner.tar" busybox sh -ec "$0""#;
    assert_eq!(home.shell(run).arg(inner).text(), "nested");
}
