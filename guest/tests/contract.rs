//! The contract, held against trees of `/proc` and `/sys` files like those of real hosts.

use std::fs;

use slipway_guest::contract::{self, Host};

const MOUNTS: &str = "proc/self/mountinfo";
const CONTROLLERS: &str =
    "sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/cgroup.controllers";
const ROOT: &str = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n";
const CGROUP2: &str = "2 1 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

/// The misses, as `name: detail; fix`, of a sound host with `changes` made to it.
fn misses(changes: &[(&str, &str)]) -> Vec<String> {
    let root = tempfile::tempdir().unwrap();
    let mounts = [ROOT, CGROUP2].concat();
    let modules = "/br_netfilter.ko /ip_tables.ko /ip6_tables.ko /iptable_nat.ko /ip6table_nat.ko \
                   /nf_tables.ko /overlay.ko";
    let sound = [
        (MOUNTS, mounts.as_str()),
        (CONTROLLERS, "cpuset cpu io memory pids\n"),
        ("etc/resolv.conf", "nameserver 192.0.2.1\n"),
        ("lib/modules/6.1.0-1/modules.builtin", modules),
        ("lib/modules/6.1.0-1/modules.dep", ""),
        ("proc/1/comm", "systemd\n"),
        ("proc/filesystems", "\text4\nnodev\toverlay\n"),
        ("proc/self/ns/cgroup", ""),
        ("proc/sys/fs/file-max", "9223372036854775807\n"),
        ("proc/sys/fs/inotify/max_user_instances", "8192\n"),
        ("proc/sys/fs/inotify/max_user_watches", "1048576\n"),
        ("proc/sys/fs/nr_open", "1048576\n"),
        ("proc/sys/kernel/keys/maxbytes", "2000000\n"),
        ("proc/sys/kernel/keys/maxkeys", "20000\n"),
        ("proc/sys/kernel/osrelease", "6.1.0-1\n"),
        ("proc/sys/kernel/pid_max", "4194304\n"),
        ("sys/module/tun/refcnt", "0\n"),
        ("var/lib/systemd/linger/ann", ""),
    ];
    for (path, contents) in sound.iter().chain(changes) {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    let host = Host {
        root: root.path().into(),
        user: "ann".into(),
        uid: 1000,
        home: "/home/ann".into(),
        storage: "/home/ann/storage".into(),
        search_path: vec!["/home/ann/bin".into(), "/usr/bin".into()],
    };
    let missed = contract::check(&host).into_iter().filter(|check| !check.ok);
    missed
        .map(|check| format!("{}: {}; {}", check.name, check.detail, check.fix.unwrap()))
        .collect()
}

#[track_caller]
fn assert_misses(changes: &[(&str, &str)], expected: &[(&str, &str)]) {
    let misses = misses(changes);
    let fits = |(miss, (name, words)): (&String, &(&str, &str))| {
        miss.starts_with(name) && miss.contains(words)
    };
    assert!(misses.len() == expected.len() && misses.iter().zip(expected).all(fits), "{misses:#?}");
}

#[test]
fn a_sound_host_misses_nothing() {
    assert_misses(&[], &[]);
}

#[test]
fn zfs_without_acls() {
    let mounts =
        |options: &str| format!("{ROOT}{CGROUP2}3 1 0:3 / /home rw - zfs tank/home {options}\n");
    assert_misses(
        &[(MOUNTS, &mounts("rw,xattr,noacl")), ("sys/module/zfs/version", "2.1.5-1")],
        &[("file-system", "acltype=posixacl"), ("native-overlay", "OpenZFS 2.2")],
    );
    assert_misses(
        &[(MOUNTS, &mounts("rw,xattr,posixacl")), ("sys/module/zfs/version", "2.2.2-1")],
        &[],
    );
}

#[test]
fn alpine_with_openrc_and_musl() {
    let mounts = format!("{ROOT}2 1 0:2 / /sys/fs/cgroup rw - tmpfs cgroup_root rw\n");
    assert_misses(
        &[
            (MOUNTS, &mounts),
            ("proc/1/comm", "init"),
            ("etc/rc.conf", ""),
            ("lib/ld-musl-x86_64.so.1", ""),
        ],
        &[("systemd", "/init.scope"), ("cgroup-v2", "rc_cgroup_mode"), ("glibc-resolver", "musl")],
    );
}

#[test]
fn rootless_podman_with_two_controllers_and_vfs() {
    assert_misses(
        &[(CONTROLLERS, "memory pids"), ("home/ann/storage/vfs-layers/layers.json", "")],
        &[
            ("native-overlay", "vfs"),
            ("delegation", "ann: cpu, cpuset, io: rootless workers never join"),
        ],
    );
    let storage = "[storage.options.overlay]\n#driver = \"vfs\"\nmount_program = \
                   \"/usr/bin/fuse-overlayfs\"\n";
    assert_misses(
        &[("etc/containers/storage.conf", storage)],
        &[("native-overlay", "mount_program")],
    );
}

#[test]
fn low_inotify_limits_inside_a_container() {
    assert_misses(
        &[("proc/sys/fs/inotify/max_user_instances", "128"), ("run/.containerenv", "")],
        &[("inotify", "max_user_instances=1024` on the machine that runs this container")],
    );
}

#[test]
fn podman_with_a_kind_that_names_dockers_resolver() {
    let old = ("usr/bin/kind", "\x7fELF resolvers docker\n  nameserver dns 127.0.0.11:53\n");
    let podman = ("usr/bin/podman", "");
    assert_misses(&[old, podman], &[("load-balancer", "several control planes never answers")]);
    assert_misses(&[old], &[]);
    assert_misses(&[old, podman, ("home/ann/bin/kind", "\x7fELF type: STRICT_DNS")], &[]);
}
