//! Each device with no vCPU, through its real virtqueues: beside its peer by vhost-user, and beside the
//! host's own calls, which are the limit. No emulation enters into these figures.

pub mod block;
pub mod files;
mod frontend;
pub mod tcp;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use slipway_tests::{Kit, Sandbox, free_port};
use slipway_vmm::{Disk, VmConfig, Vsock};

use crate::peers::{self, Helper};
use crate::report::Row;

const TIME: Duration = Duration::from_secs(1);
const MIB: usize = 1 << 20;
/// The size of the disk and of each share's file. They stay in the host's page cache.
const FILE_BYTES: usize = 256 * MIB;

fn mib_per_second(bytes: usize, start: Instant) -> f64 {
    bytes as f64 / MIB as f64 / start.elapsed().as_secs_f64()
}

/// The offset of the request with this number. Small requests are scattered.
fn offset(number: usize, length: usize) -> u64 {
    let stride = if length < MIB { 40_503 } else { 1 };
    (number * stride * length % FILE_BYTES) as u64
}

fn hosts_own_rate(file: &File, length: usize, writes: bool) -> f64 {
    let (mut buffer, start, mut count) = (vec![7; length], Instant::now(), 0);
    while start.elapsed() < TIME {
        let at = offset(count, length);
        if writes { file.write_all_at(&buffer, at) } else { file.read_exact_at(&mut buffer, at) }
            .expect("the host's file");
        count += 1;
    }
    mib_per_second(count * length, start)
}

/// Starts our devices and the peers for `measure`.
pub fn with_devices(kit: &Kit, measure: fn(&Sandbox) -> Result<Vec<Row>>) -> Result<Vec<Row>> {
    let home = &Sandbox::new(kit);
    let _peers = peers::start_helpers(kit, home, [free_port(), free_port()])?;
    fs::create_dir(home.path("ours"))?;
    for name in ["disk", "ours/data", "peer/data"] {
        fs::write(home.path(name), vec![1; FILE_BYTES])?;
        File::open(home.path(name))?.sync_all()?;
    }
    let share = slipway_share::Config::new(
        "ours",
        home.path("ours"),
        slipway_share::Access::Writable,
        "ours.sock".into(),
    );
    let wide_share = slipway_share::Config {
        tag: "wide".into(),
        transport: slipway_share::Transport::Virtio { queues: 2 },
        changes_socket: "wide.sock".into(),
        ..share.clone()
    };
    let config = json!(VmConfig {
        cpus: 1,
        memory_bytes: 0,
        kernel: PathBuf::new(),
        initramfs: PathBuf::new(),
        command_line: String::new(),
        disks: vec![Disk { path: "disk".into(), read_only: false }],
        network: Some(slipway_net::Config::default()),
        vsock: Some(Vsock { socket: "agent.sock".into(), guest_port: 1024 }),
        shares: vec![share, wide_share],
        save_directory: None,
    });
    // Closing this socket would stop the devices.
    let (_commands, input) = UnixStream::pair()?;
    let mut command = home.command(&["slipway", "__devices", &config.to_string()]);
    let _ours = Helper(command.stdin(OwnedFd::from(input)).spawn()?);
    home.eventually("our devices listen", || home.path("wide.vu").exists());
    measure(home)
}
