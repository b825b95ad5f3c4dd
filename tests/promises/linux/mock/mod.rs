//! This program, when Slipway has started it as QEMU. It answers as the agent, the engine and a
//! cluster would, and writes the machine's disk through Slipway's own device.

mod disk;
mod servers;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use anyhow::{Context, Result};
use serde_json::json;
use slipway_guest::protocol::{self, Hello, Reply, Request, Target};

use self::disk::Disk;
pub use self::servers::serve;
use super::ledger;

/// Names the directory with its certificates, and with the file that holds its API server's port.
pub const VARIABLE: &str = "SLIPWAY_TEST_MOCK";
pub const PORT_FILE: &str = "port";
/// While this file exists, the node ends as soon as it starts, and the file is its log.
pub const DEAD_NODE_FILE: &str = "dead-node";
/// The next boots hang, each after printing one line of this file.
pub const CRASHES_FILE: &str = "crashes";
/// The same for builders with more than one processor.
pub const BUILDER_CRASHES_FILE: &str = "builder-crashes";
/// The cluster that the mock has from the start.
const FIRST_CLUSTER: &str = "slipway";

struct Mock {
    clusters: Mutex<Vec<String>>,
    directory: PathBuf,
    port: u16,
    /// The disk, and whether it is frozen.
    disk: Mutex<(Disk, bool)>,
    thawed: Condvar,
}

/// The paths at the end of those of QEMU's options that begin with `start`.
fn paths(start: &str, key: &str) -> Vec<PathBuf> {
    let path =
        |word: String| Some(word.strip_prefix(start)?.split_once(key)?.1.replace(",,", ",").into());
    std::env::args().filter_map(path).collect()
}

pub fn main(directory: &Path) -> ExitCode {
    if std::env::args().any(|word| word == "--version") {
        // The mock has no monitor, so it claims a QEMU version that Slipway never asks to save.
        println!("QEMU emulator version 7.2.0");
        return ExitCode::SUCCESS;
    }
    let outcome = match paths("socket,id=disk1", "path=").first() {
        Some(disk) => be_a_machine(directory, disk),
        None => be_a_builder(directory),
    };
    outcome.map_or_else(
        |error| {
            println!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn be_a_builder(directory: &Path) -> Result<()> {
    let output = File::options()
        .write(true)
        .open(paths("if=none,id=disk1", "file=").first().context("no disk")?)?;
    if std::env::args()
        .skip_while(|word| word != "-smp")
        .nth(1)
        .is_some_and(|cpus| !cpus.starts_with("1,"))
    {
        crash_if_due(&directory.join(BUILDER_CRASHES_FILE))?;
    }
    thread::sleep(Duration::from_millis(10));
    output.write_all_at(&[1; 64 << 12], 0)?;
    // EROFS's magic number, the size of a block, and their number.
    for (at, word) in [(0, 0xe0f5_e1e2_u32), (12, 12), (36, 64)] {
        output.write_all_at(&word.to_le_bytes(), 1024 + at)?;
    }
    println!("slipway-builder: done");
    Ok(())
}

fn crash_if_due(crashes: &Path) -> Result<()> {
    if let Some((last_words, later)) =
        fs::read_to_string(crashes).unwrap_or_default().split_once('\n')
    {
        fs::write(crashes, later)?;
        println!("{last_words}");
        thread::sleep(Duration::MAX);
    }
    Ok(())
}

fn be_a_machine(directory: &Path, disk: &Path) -> Result<()> {
    crash_if_due(&directory.join(CRASHES_FILE))?;
    let mock = Mock {
        clusters: Mutex::new(vec![FIRST_CLUSTER.into()]),
        directory: directory.into(),
        port: fs::read_to_string(directory.join(PORT_FILE))?.parse()?,
        disk: Mutex::new((Disk::connect(disk)?, false)),
        thawed: Condvar::new(),
    };
    // The mock replaces the vsock device, which exits once a front end connects and disconnects.
    let socket = disk.with_file_name("agent.sock");
    let staged = disk.with_file_name("staged.sock");
    let _ = fs::remove_file(&staged);
    let listener = UnixListener::bind(&staged)?;
    fs::rename(staged, socket)?;
    UnixStream::connect(disk.with_file_name("vsock.sock"))?;
    thread::scope(|scope| {
        for host in listener.incoming().flatten() {
            scope.spawn(|| mock.answer(host));
        }
    });
    Ok(())
}

fn hold_open(mut host: &UnixStream) -> Result<()> {
    Ok(io::copy(&mut host, &mut io::sink()).map(drop)?)
}

impl Mock {
    fn answer(&self, host: UnixStream) -> Result<()> {
        let say = |reply: Reply| protocol::write(&host, &reply);
        match protocol::read::<Hello>(&host)?.request {
            Request::Health => {
                let health = json!({ "health": {
                    "engine": "ready", "uptime_seconds": 1, "sectors_read": 1, "memory_available_bytes": 1, "disk_available_bytes": 1,
                    "memory_used_bytes": 1, "disk_used_bytes": 1, "cpu_ticks": [0, 0],
                } });
                protocol::write(&host, &health)?
            }
            Request::Clock(_) => say(Reply::Clock(UNIX_EPOCH.elapsed()?.as_micros() as i64))?,
            Request::TakeIdentity(_) => say(Reply::IdentityTaken)?,
            Request::Listeners => {
                say(Reply::Listeners(Vec::new()))?;
                hold_open(&host)?
            }
            Request::Replay(_) => {
                say(Reply::Connected)?;
                hold_open(&host)?
            }
            Request::Connect(Target::Unix(_)) => {
                say(Reply::Connected)?;
                self.be_the_engine(&host)?
            }
            Request::Connect(_) => {
                say(Reply::Connected)?;
                self.be_the_api_server(&host)?
            }
            Request::Exec(command) => {
                io::copy(&mut io::Read::take(&host, command.input_bytes), &mut io::sink())?;
                self.run(&command.argv, |line| say(Reply::Stdout(line)))?;
                say(Reply::Exited(0))?
            }
            Request::Shutdown => {
                say(Reply::ShuttingDown)?;
                thread::sleep(Duration::from_millis(10));
                std::process::exit(0)
            }
            other => say(Reply::Error(format!("the mock does not know {other:?}")))?,
        }
        Ok(())
    }

    /// An unknown command succeeds and prints nothing.
    fn run(&self, argv: &[String], print: impl Fn(String) -> io::Result<()>) -> Result<()> {
        let disk = || self.disk.lock().expect("no panic");
        match argv.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [.., ledger::WRITE, first] => {
                for number in first.parse()?.. {
                    let mut turn = self
                        .thawed
                        .wait_while(disk(), |(_, is_frozen)| *is_frozen)
                        .expect("no panic");
                    turn.0.store(number)?;
                    drop(turn);
                    print(number.to_string())?;
                    thread::sleep(Duration::from_millis(2));
                }
            }
            [.., ledger::READ, end] => {
                let numbers = disk().0.stored(end.parse()?)?;
                numbers.into_iter().try_for_each(|number| print(number.to_string()))?
            }
            ["fsfreeze", flag, _] => {
                disk().1 = flag == "--freeze";
                self.thawed.notify_all();
            }
            [.., "logs", _, _] => print(self.last_words_of_node().unwrap_or_default())?,
            [.., "create", "cluster", _, _, _, name] => {
                self.clusters.lock().expect("no panic").push(name.into())
            }
            [.., "get", "kubeconfig", _, FIRST_CLUSTER] if self.last_words_of_node().is_some() => {}
            [.., "get", "kubeconfig", _, _] => print(self.kubeconfig()?)?,
            [.., "/proc/sys/kernel/random/boot_id"] => print(servers::BOOT_ID.into())?,
            _ => {}
        }
        Ok(())
    }
}
