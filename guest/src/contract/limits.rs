//! Kernel limits, judged against what a dozen nodes use.

use super::{Finding, Host, miss};

fn at_least(host: &Host, floors: &[(&str, u64)], breaks: &'static str) -> Finding {
    let mut found = Vec::new();
    let mut low = Vec::new();
    let mut hints = Vec::new();
    for (name, floor) in floors {
        let value = host.sysctl(name);
        let text =
            format!("{name} is {}", value.map_or("unknown".into(), |value| value.to_string()));
        if value.is_none_or(|value| value < *floor) {
            low.push(format!("{text}, below {floor}"));
            hints.push(format!("{name}={floor}"));
        }
        found.push(text);
    }
    if low.is_empty() {
        return Ok(found.join("; "));
    }
    let place =
        if host.is_in_container() { " on the machine that runs this container" } else { "" };
    let fix = format!("run `sysctl -w {}`{place}, and keep it in /etc/sysctl.d", hints.join(" "));
    miss(low.join("; "), breaks, fix)
}

pub fn inotify(host: &Host) -> Finding {
    at_least(
        host,
        &[("fs.inotify.max_user_instances", 1024), ("fs.inotify.max_user_watches", 524_288)],
        "larger clusters fail with `could not find a log line that matches \"Reached target \
         .*Multi-User System.*\"`",
    )
}

pub fn keyring(host: &Host) -> Finding {
    at_least(
        host,
        &[("kernel.keys.maxkeys", 2000), ("kernel.keys.maxbytes", 200_000)],
        "rootless containers fail to start with `disk quota exceeded`",
    )
}

pub fn pids(host: &Host) -> Finding {
    at_least(host, &[("kernel.pid_max", 131_072)], "nodes fail to fork under load")
}

pub fn open_files(host: &Host) -> Finding {
    at_least(
        host,
        &[("fs.file-max", 1_048_576), ("fs.nr_open", 1_048_576)],
        "pods fail with `too many open files`",
    )
}
