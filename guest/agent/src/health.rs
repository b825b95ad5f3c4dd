use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use procfs::{CpuTime, Current, CurrentSI, KernelStats, Meminfo, Uptime};
use slipway_guest::boot::{DATA_DISK, EngineService, UID};
use slipway_guest::protocol::{EngineState, Health};

use crate::tool;

const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// Querying systemd slows the boot, so it is done only this often.
const SECONDS_BETWEEN_INQUIRIES: u64 = 10;

pub fn measure(engine: &EngineService) -> Health {
    let uptime_seconds = Uptime::current().map_or(0, |uptime| uptime.uptime as u64);
    let disk = nix::sys::statvfs::statvfs(DATA_DISK);
    let memory = Meminfo::current().ok();
    let memory_available_bytes =
        memory.as_ref().and_then(|memory| memory.mem_available).unwrap_or(0);
    let mut disks = procfs::diskstats().unwrap_or_default();
    disks.retain(|disk| disk.name.starts_with("vd"));
    let cards = procfs::net::dev_status().unwrap_or_default();
    Health {
        engine: engine_state(engine, uptime_seconds),
        uptime_seconds,
        sectors_read: disks.iter().map(|disk| disk.sectors_read).sum(),
        sectors_written: disks.iter().map(|disk| disk.sectors_written).sum(),
        memory_available_bytes,
        disk_available_bytes: disk.map_or(0, |disk| disk.blocks_available() * disk.fragment_size()),
        memory_used_bytes: memory
            .map_or(0, |memory| memory.mem_total.saturating_sub(memory_available_bytes)),
        disk_used_bytes: disk
            .map_or(0, |disk| (disk.blocks() - disk.blocks_free()) * disk.fragment_size()),
        cpu_ticks: KernelStats::current().map_or((0, 0), |stats| busy_and_all_ticks(&stats.total)),
        received_bytes: cards.get("eth0").map_or(0, |card| card.recv_bytes),
        sent_bytes: cards.get("eth0").map_or(0, |card| card.sent_bytes),
    }
}

fn busy_and_all_ticks(cpu: &CpuTime) -> (u64, u64) {
    let elsewhere: u64 = [cpu.irq, cpu.softirq, cpu.steal].into_iter().flatten().sum();
    let busy = cpu.user + cpu.nice + cpu.system + elsewhere;
    (busy, busy + cpu.idle + cpu.iowait.unwrap_or(0))
}

fn ping(socket: &str) -> io::Result<bool> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PING_TIMEOUT))?;
    stream.write_all(b"GET /_ping HTTP/1.0\r\n\r\n")?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    // A gRPC server speaks first, with an HTTP/2 frame of type SETTINGS.
    Ok(status.ends_with(b" 200") || status[3] == 4)
}

/// Returns the unit's properties, as lines of the form `NAME=VALUE`.
fn show(properties: &str, unit: &str, is_users: bool) -> Result<String> {
    let runtime = format!("XDG_RUNTIME_DIR=/run/user/{UID}");
    let uid = format!("--reuid={UID}");
    let systemctl: &[&str] = match is_users {
        true => &["setpriv", &uid, "env", &runtime, "systemctl", "--user"],
        false => &["systemctl"],
    };
    tool::run(&[systemctl, &["show", "-p", properties, unit]].concat())
}

pub fn restarts(unit: &str, is_users: bool) -> Result<u32> {
    Ok(show("NRestarts", unit, is_users)?.trim().trim_start_matches("NRestarts=").parse()?)
}

fn is_at_work(unit: &str) -> bool {
    let processes = fs::read(format!("/sys/fs/cgroup/system.slice/{unit}/cgroup.procs"));
    processes.is_ok_and(|list| !list.is_empty())
}

fn engine_state(engine: &EngineService, now: u64) -> EngineState {
    static NEXT_INQUIRY: AtomicU64 = AtomicU64::new(SECONDS_BETWEEN_INQUIRIES);
    if ping(&engine.socket).unwrap_or(false) {
        return EngineState::Ready;
    }
    if now < NEXT_INQUIRY.load(Ordering::Relaxed) || is_at_work(&engine.unit) {
        return EngineState::Starting;
    }
    let properties = show("ActiveState,Result", &engine.unit, engine.is_rootless);
    let has_failed = |line: &str| line == "ActiveState=failed" || line == "Result=exit-code";
    if properties.is_ok_and(|text| text.lines().any(has_failed)) {
        let mut argv = vec!["journalctl", "--no-pager", "-o", "cat", "-n", "15"];
        let filter = engine.journal_filter();
        argv.extend(filter.iter().map(String::as_str));
        let log = tool::run(&argv);
        return EngineState::Failed { log: log.unwrap_or_else(|error| error.to_string()) };
    }
    NEXT_INQUIRY.store(now + SECONDS_BETWEEN_INQUIRIES, Ordering::Relaxed);
    EngineState::Starting
}
