use super::{Finding, Host, miss};

const MOVE_STORAGE: &str = "keep the engine's storage on ext4 or XFS";

pub fn file_system(host: &Host) -> Finding {
    const BREAKS: &str =
        "a control plane never starts, with `stat /pause: operation not supported`";
    let path = host.storage.display();
    let Some(mount) = host.mount_of(&host.storage) else {
        return miss(format!("no mount holds {path}"), BREAKS, "mount /proc");
    };
    let kind = mount.file_system.as_str();
    let lacks_attributes = ["noacl", "noxattr", "nouser_xattr"].iter().any(|off| mount.has(off));
    match kind {
        "zfs" if lacks_attributes || !mount.has("posixacl") => miss(
            format!("{path} is on ZFS without POSIX ACLs and extended attributes"),
            BREAKS,
            "run `zfs set acltype=posixacl xattr=sa DATASET` for that dataset",
        ),
        "ext4" | "xfs" | "btrfs" | "f2fs" if lacks_attributes => miss(
            format!("{path} is mounted without POSIX ACLs or extended attributes"),
            BREAKS,
            "remove `noacl` and `nouser_xattr` from its mount options",
        ),
        "ext4" | "xfs" | "btrfs" | "f2fs" | "zfs" => {
            Ok(format!("{path} is on {kind}, with POSIX ACLs and extended attributes"))
        }
        _ => miss(format!("{path} is on {kind}"), BREAKS, MOVE_STORAGE),
    }
}

/// The first two numbers of a version such as `6.12.1-cloud`.
fn major_minor(version: &str) -> (u32, u32) {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// The setting in Podman's `storage.conf` that turns native overlay off, if there is one.
fn podman_override(host: &Host) -> Option<(String, String)> {
    let files =
        [host.home.join(".config/containers/storage.conf"), "/etc/containers/storage.conf".into()];
    let file = files.iter().find(|file| host.has(file))?;
    let text = host.read(file);
    let line = text.lines().map(str::trim).find(|line| {
        let (key, value) = line.split_once('=').unwrap_or_default();
        let value = value.trim().trim_matches(['"', '\'']);
        match key.trim() {
            "driver" => value == "vfs",
            "mount_program" => !value.is_empty(),
            _ => false,
        }
    })?;
    Some((file.display().to_string(), line.to_owned()))
}

pub fn native_overlay(host: &Host) -> Finding {
    const BREAKS: &str =
        "the engine falls back to fuse-overlayfs or vfs, on which nodes are slow or never join";
    let release = host.kernel_release();
    if !host.read("/proc/filesystems").split_whitespace().any(|name| name == "overlay") {
        return miss("the kernel has no overlayfs loaded", BREAKS, "run `modprobe overlay`");
    }
    if major_minor(&release) < (5, 13) {
        return miss(
            format!("Linux {release} has no rootless overlayfs"),
            BREAKS,
            "use Linux 5.13 or later",
        );
    }
    for switch in ["user.max_user_namespaces", "kernel.unprivileged_userns_clone"] {
        if host.sysctl(switch) == Some(0) {
            return miss(format!("{switch} is 0"), BREAKS, format!("raise {switch} with sysctl"));
        }
    }
    match host.mount_of(&host.storage).map(|mount| mount.file_system).as_deref() {
        Some("zfs") if major_minor(&host.read("/sys/module/zfs/version")) < (2, 2) => {
            let fix = format!("use OpenZFS 2.2 or later, or {MOVE_STORAGE}");
            return miss("this ZFS does not support overlayfs", BREAKS, fix);
        }
        Some(kind @ ("overlay" | "nfs" | "nfs4" | "ecryptfs")) => {
            return miss(format!("{kind} does not support overlayfs"), BREAKS, MOVE_STORAGE);
        }
        _ => {}
    }
    if let Some((file, line)) = podman_override(host) {
        let fix = format!(
            "remove that line from {file}, and run `podman system reset`, which deletes its \
             containers"
        );
        return miss(format!("{file} says `{line}`"), BREAKS, fix);
    }
    if host.has(host.storage.join("vfs-layers")) && !host.has(host.storage.join("overlay-layers")) {
        let fix = "set `driver = \"overlay\"` in storage.conf, and run `podman system reset`, \
                   which deletes its containers";
        return miss("Podman's storage uses the vfs driver", BREAKS, fix);
    }
    Ok(format!("Linux {release} has overlayfs, also for rootless engines"))
}
