//! Measures the use of the resources that containers can run out of.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::statvfs::statvfs;
use procfs::{Current, Uptime};
use slipway_guest::boot::{DATA_DISK, EngineService};
use slipway_guest::protocol::{Gauge, OomKill, Usage};

const CONTAINER_ID_LENGTH: usize = 64;

pub fn measure(engine: &EngineService) -> Usage {
    let disk = statvfs(DATA_DISK).ok();
    let disk_bytes = disk.map(|disk| {
        let used = (disk.blocks() - disk.blocks_free()) * disk.fragment_size();
        Gauge { used, limit: used + disk.blocks_available() * disk.fragment_size() }
    });
    let inodes =
        disk.map(|disk| Gauge { used: disk.files() - disk.files_free(), limit: disk.files() });
    Usage {
        disk_bytes: disk_bytes.unwrap_or_default(),
        inodes: inodes.unwrap_or_default(),
        tasks: gauge(&format!("{}/pids.", engine.containers_cgroup()), "current"),
        tracked_connections: gauge("/proc/sys/net/netfilter/nf_conntrack_", "count"),
        oom_kill: latest_oom_kill(),
        rosetta_failure: crate::emulators::rosetta_failure(),
    }
}

/// Reads the gauge from the files `{prefix}{used}` and `{prefix}max`.
fn gauge(prefix: &str, used: &str) -> Gauge {
    let read = |end: &str| fs::read_to_string(format!("{prefix}{end}")).ok()?.trim().parse().ok();
    read(used).zip(read("max")).map(|(used, limit)| Gauge { used, limit }).unwrap_or_default()
}

fn latest_oom_kill() -> Option<OomKill> {
    procfs::vmstat().ok()?.get("oom_kill").filter(|count| **count > 0)?;
    let now = Uptime::current().ok()?.uptime as u64;
    let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
    let records = BufReader::new(log).lines().map_while(Result::ok);
    records.filter_map(|record| oom_kill_in(&record, now)).last()
}

/// `record` is a line of `/dev/kmsg`: a priority, a number, microseconds, flags and then the text.
fn oom_kill_in(record: &str, now: u64) -> Option<OomKill> {
    let (head, facts) = record.split_once(";oom-kill:")?;
    let microseconds: u64 = head.split(',').nth(2)?.parse().ok()?;
    let fact = |key: &str| facts.split(',').find_map(|field| field.strip_prefix(key));
    let mut names = fact("task_memcg=")?.split(['/', '-', '.']);
    let id = names.find(|name| name.len() == CONTAINER_ID_LENGTH);
    Some(OomKill {
        program: facts.split_once(",task=")?.1.rsplit_once(",pid=")?.0.into(),
        container: id.map(|id| format!("{id:.12}")),
        is_of_own_limit: fact("oom_memcg=").is_some_and(|group| group.contains(".scope")),
        seconds_ago: now.saturating_sub(microseconds / 1_000_000),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_has_its_program_its_container_and_the_limit_that_was_reached() {
        let scope = format!("/machine.slice/docker-{}.scope", "ab".repeat(32));
        let kill = |limit: &str, group: &str| {
            let facts = format!("mems_allowed=0,{limit},task_memcg={group},task=a,b,pid=7,uid=0");
            oom_kill_in(&format!("6,900,12500000,-;oom-kill:constraint=X,{facts}"), 20).unwrap()
        };
        let expected = OomKill {
            program: "a,b".into(),
            container: Some("abababababab".into()),
            is_of_own_limit: true,
            seconds_ago: 8,
        };
        assert_eq!(kill(&format!("oom_memcg={scope}"), &scope), expected);
        assert!(!kill("oom_memcg=/machine.slice", &scope).is_of_own_limit);
        assert_eq!(kill("global_oom", "/system.slice/own.service").container, None);
        assert_eq!(oom_kill_in("6,1,5,-;Linux version", 20), None);
    }
}
