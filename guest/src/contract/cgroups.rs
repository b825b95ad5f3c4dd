use std::path::Path;

use super::{Finding, Host, miss};

const CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "io", "memory", "pids"];

pub fn systemd(host: &Host) -> Finding {
    match host.read("/proc/1/comm").as_str() {
        "systemd" => Ok("PID 1 is systemd".into()),
        other => miss(
            format!("PID 1 is {other:?}, not systemd"),
            "nodes exit at once, or with `Failed to create /init.scope`",
            "boot with systemd; with OpenRC, set rc_cgroup_mode=\"unified\" in /etc/rc.conf and \
             enable the cgroups service, which fixes only some of this",
        ),
    }
}

pub fn unified_hierarchy(host: &Host) -> Finding {
    match host.mount_of(Path::new("/sys/fs/cgroup")) {
        Some(mount) if mount.file_system == "cgroup2" => Ok("only cgroup v2 is mounted".into()),
        _ => miss(
            "/sys/fs/cgroup is not cgroup v2",
            "rootless nodes cannot run, and current Kubernetes refuses to start",
            if host.has("/etc/rc.conf") {
                "set rc_cgroup_mode=\"unified\" in /etc/rc.conf, and reboot"
            } else {
                "add systemd.unified_cgroup_hierarchy=1 to the kernel's command line, and reboot"
            },
        ),
    }
}

pub fn namespaces(host: &Host) -> Finding {
    if host.has("/proc/self/ns/cgroup") && host.sysctl("user.max_cgroup_namespaces") != Some(0) {
        return Ok("containers can have private cgroup namespaces".into());
    }
    miss(
        "cgroup namespaces are not available",
        "a node's systemd fights the host's over one cgroup tree",
        "use a kernel with cgroup namespaces, and keep user.max_cgroup_namespaces above 0",
    )
}

pub fn delegation(host: &Host) -> Finding {
    let uid = host.uid;
    if uid == 0 {
        return Ok("root needs no delegation".into());
    }
    let slice = format!("/sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service");
    let delegated = host.read(format!("{slice}/cgroup.controllers"));
    let missing: Vec<&str> = CONTROLLERS
        .into_iter()
        .filter(|name| !delegated.split(' ').any(|controller| controller == *name))
        .collect();
    if missing.is_empty() {
        return Ok(format!("{} are delegated to {}", CONTROLLERS.join(", "), host.user));
    }
    miss(
        format!("not delegated to {}: {}", host.user, missing.join(", ")),
        "rootless workers never join",
        format!(
            "put `[Service]` and `Delegate={}` in \
             /etc/systemd/system/user@.service.d/delegate.conf, and reboot",
            CONTROLLERS.join(" ")
        ),
    )
}

pub fn lingering(host: &Host) -> Finding {
    let user = &host.user;
    if host.uid == 0 || host.has(format!("/var/lib/systemd/linger/{user}")) {
        return Ok(format!("{user}'s services keep running after logout"));
    }
    miss(
        format!("lingering is not enabled for {user}"),
        "rootless containers stop at logout",
        format!("run `loginctl enable-linger {user}`"),
    )
}
