//! Finds the resources that a running machine is low on, each with a command that fixes it.

use std::time::Duration;

use schemars::JsonSchema;
use slipway_guest::contract::Check;
use slipway_guest::protocol::{Gauge, OomKill, Usage};

use crate::agent::Agent;
use crate::engine;
use crate::model::size::Size;
use crate::store::{self, Machine, Record};
use crate::supervisor::control::{self, Request};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const NEARLY_ALL_PERCENT: u64 = 90;
const LITTLE_HOST_DISK_BYTES: u64 = 1 << 30;
const RECENT_KILL_SECONDS: u64 = 3600;

/// The result of one check.
#[derive(JsonSchema)]
#[schemars(rename = "Check")]
#[expect(dead_code, reason = "it describes the agent's type, whose crate has no schemas")]
pub struct Finding {
    name: String,
    ok: bool,
    /// What was found.
    detail: String,
    /// How to fix a failed check.
    fix: Option<String>,
}

fn problem(name: &str, detail: String, fix: String) -> Check {
    Check { name: name.into(), ok: false, detail, fix: Some(fix) }
}

fn is_nearly_all(gauge: &Gauge) -> bool {
    gauge.limit > 0
        && u128::from(gauge.used) * 100 >= u128::from(gauge.limit) * u128::from(NEARLY_ALL_PERCENT)
}

/// Returns the guest's resource usage, or an empty one if the guest does not respond.
pub async fn usage(machine: &Machine) -> Usage {
    let usage = tokio::time::timeout(ANSWER_TIMEOUT, Agent::of(machine).usage()).await;
    usage.ok().and_then(Result::ok).unwrap_or_default()
}

pub fn of_rosetta(usage: &Usage) -> Option<Check> {
    let cause = usage.rosetta_failure.as_ref()?;
    Some(problem(
        "rosetta",
        format!("QEMU runs amd64 images, more slowly, since Rosetta does not work: {cause:.300}"),
        "update macOS, or set `rosetta: false`".into(),
    ))
}

/// Checks the host's disk, and the guest if it responds.
pub async fn find(machine: &Machine, record: &Record) -> Vec<Check> {
    let is_asleep = record.spec.idle_sleep.0.is_some()
        && control::ask(machine, Request::Status)
            .await
            .is_ok_and(|status| status.phase.is_asleep());
    let usage = if is_asleep { Usage::default() } else { usage(machine).await };
    let mut problems = of_guest(machine, record, &usage);
    if let Some(free) =
        store::free_space(&machine.directory).filter(|bytes| *bytes < LITTLE_HOST_DISK_BYTES)
    {
        problems.push(problem(
            "host-disk",
            format!(
                "the host has only {} free at {}",
                Size(free).roughly(),
                machine.directory.display()
            ),
            format!(
                "free some space, for example with `slipway image prune` or `{}`",
                machine.command("snapshot delete NAME")
            ),
        ));
    }
    problems
}

fn of_guest(machine: &Machine, record: &Record, usage: &Usage) -> Vec<Check> {
    let client = engine::of(record.spec.engine).client();
    let twice =
        |flag: &str, bytes: u64| machine.command(&format!("restart --{flag} {}", Size(2 * bytes)));
    let more_memory = twice("memory", record.spec.memory_bytes);
    let free_the_disk = format!(
        "remove what `{client} system prune` and `{client} volume ls` show, or run `{}`",
        twice("disk", record.spec.disk_bytes)
    );
    let full = |gauge: Gauge| Some(gauge).filter(is_nearly_all);
    let disk = full(usage.disk_bytes).map(|Gauge { used, limit }| {
        let left = Size(limit.saturating_sub(used)).roughly();
        problem(
            "disk",
            format!("the machine's disk is nearly full, with {left} left"),
            free_the_disk.clone(),
        )
    });
    let inodes = full(usage.inodes).map(|Gauge { used, limit }| {
        problem(
            "inodes",
            format!("the machine's disk has {used} files, of at most {limit}"),
            free_the_disk.clone(),
        )
    });
    let tasks = full(usage.tasks).map(|Gauge { used, limit }| {
        problem(
            "pids",
            format!("containers have {used} processes and threads, of at most {limit}"),
            format!("find the container with `{client} stats` and stop it with `{client} kill`, or run `{more_memory}`"),
        )
    });
    let connections = full(usage.tracked_connections).map(|Gauge { used, limit }| {
        let raise = format!(
            "ssh -- sudo sysctl net.netfilter.nf_conntrack_max={}",
            limit.saturating_mul(2)
        );
        problem(
            "conntrack",
            format!("the guest tracks {used} connections, and drops new ones at {limit}"),
            format!("run `{}`", machine.command(&raise)),
        )
    });
    let kill = usage.oom_kill.as_ref().filter(|kill| kill.seconds_ago < RECENT_KILL_SECONDS);
    let kill = kill.map(|OomKill { program, container, is_of_own_limit, seconds_ago }| {
        // The guest's ID must be hexadecimal, because the user may paste it into a shell.
        let container = container.as_ref().filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let place = container.map(|id| format!(" in the container {id:.12}")).unwrap_or_default();
        let (whose, fix) = match is_of_own_limit {
            true => {
                let id = container.map_or("CONTAINER", String::as_str);
                ("its own limit of", format!("raise that limit, as with `{client} update --memory SIZE --memory-swap SIZE {id:.12}`"))
            }
            false => ("the machine's", format!("run `{more_memory}`, or stop other containers")),
        };
        let minutes = seconds_ago / 60;
        problem("memory", format!("{program:.16}{place} was killed {minutes} min ago, when {whose} memory was used up"), fix)
    });
    [kill, disk, inodes, tasks, connections, of_rosetta(usage)].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use crate::model::backend::Backend;

    fn found(usage: Usage) -> Vec<Check> {
        let record = Record::new(Backend::Kvm, Settings::default().spec());
        of_guest(&Machine::sandbox_at("/none".into()), &record, &usage)
    }

    #[test]
    fn only_what_is_nearly_used_up_is_named() {
        let names = |used, limit| {
            let gauge = Gauge { used, limit };
            let usage = Usage {
                disk_bytes: gauge,
                inodes: gauge,
                tasks: gauge,
                tracked_connections: gauge,
                ..Usage::default()
            };
            found(usage).into_iter().map(|check| check.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!([names(0, 0), names(89, 100)], ["", ""]);
        assert_eq!([names(90, 100), names(u64::MAX, u64::MAX)], ["disk inodes pids conntrack"; 2]);
    }

    #[test]
    fn a_recent_kill_names_the_limit_to_raise() {
        let fix = |container: &str, is_of_own_limit, seconds_ago| {
            let kill = OomKill {
                program: "java".into(),
                container: Some(container.into()),
                is_of_own_limit,
                seconds_ago,
            };
            found(Usage { oom_kill: Some(kill), ..Usage::default() })
                .pop()
                .and_then(|check| check.fix)
        };
        assert!(fix("0123abcd", true, 5).unwrap().ends_with("SIZE 0123abcd`"));
        assert!(fix("; reboot", true, 5).unwrap().ends_with("SIZE CONTAINER`"));
        assert!(fix("0123abcd", false, 5).unwrap().contains("slipway run --memory"));
        assert_eq!(fix("0123abcd", false, RECENT_KILL_SECONDS), None);
    }
}
