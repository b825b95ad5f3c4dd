use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use slipway_guest::boot::{EngineService, UID};
use slipway_guest::protocol::{EngineState, Health};

use crate::{data_disk, tool};

const PING_PATIENCE: Duration = Duration::from_secs(2);
/// Asking systemd takes time from the boot, so it is done this rarely.
const SECONDS_BETWEEN_INQUIRIES: u64 = 10;

pub fn measure(engine: &EngineService) -> Health {
    let uptime_seconds = number_in("/proc/uptime", 0);
    let disk = nix::sys::statvfs::statvfs(data_disk::MOUNT_POINT);
    Health {
        engine: engine_state(engine, uptime_seconds),
        uptime_seconds,
        sectors_read: number_in("/sys/block/vda/stat", 2) + number_in("/sys/block/vdb/stat", 2),
        // The third line, `MemAvailable: N kB`.
        memory_available_bytes: number_in("/proc/meminfo", 7) << 10,
        disk_available_bytes: disk.map_or(0, |disk| disk.blocks_available() * disk.fragment_size()),
    }
}

/// The whole part of the word at `position` in a file.
fn number_in(path: &str, position: usize) -> u64 {
    let text = fs::read_to_string(path).unwrap_or_default();
    let word = text.split_whitespace().nth(position).and_then(|word| word.split('.').next());
    word.and_then(|word| word.parse().ok()).unwrap_or(0)
}

fn ping(socket: &str) -> io::Result<bool> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PING_PATIENCE))?;
    stream.write_all(b"GET /_ping HTTP/1.0\r\n\r\n")?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    // A gRPC server speaks first, with an HTTP/2 frame of type SETTINGS.
    Ok(status.ends_with(b" 200") || status[3] == 4)
}

fn engine_state(engine: &EngineService, now: u64) -> EngineState {
    static NEXT_INQUIRY: AtomicU64 = AtomicU64::new(SECONDS_BETWEEN_INQUIRIES);
    if ping(&engine.socket).unwrap_or(false) {
        return EngineState::Ready;
    }
    if now < NEXT_INQUIRY.load(Ordering::Relaxed) {
        return EngineState::Starting;
    }
    let (runtime, uid) = (format!("XDG_RUNTIME_DIR=/run/user/{UID}"), format!("--reuid={UID}"));
    let systemctl: &[&str] = match engine.is_rootless {
        true => &["setpriv", &uid, "env", &runtime, "systemctl", "--user"],
        false => &["systemctl"],
    };
    let properties =
        tool::run(&[systemctl, &["show", "-p", "ActiveState,Result", &engine.unit]].concat());
    let has_failed = |line: &str| line == "ActiveState=failed" || line == "Result=exit-code";
    if properties.is_ok_and(|text| text.lines().any(has_failed)) {
        let (mut argv, filter) =
            (vec!["journalctl", "--no-pager", "-o", "cat", "-n", "15"], engine.journal_filter());
        argv.extend(filter.iter().map(String::as_str));
        let log = tool::run(&argv);
        return EngineState::Failed { log: log.unwrap_or_else(|error| error.to_string()) };
    }
    NEXT_INQUIRY.store(now + SECONDS_BETWEEN_INQUIRIES, Ordering::Relaxed);
    EngineState::Starting
}
