//! Runs a program for the host, passing on its output line by line.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use slipway_guest::protocol::{self, Command, Reply};
use socket2::Socket;

use crate::tool;

/// Longer lines arrive in pieces.
const MAX_LINE_BYTES: u64 = 256 << 10;

pub fn run(host: &Socket, command: &Command) -> Result<i32> {
    let (program, arguments) = command.argv.split_first().context("the command is empty")?;
    let mut child = process::Command::new(program)
        .args(arguments)
        .env_clear()
        .envs([("PATH", tool::SEARCH_PATH), ("HOME", "/root")])
        .envs(command.environment.iter().cloned())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let group = Pid::from_raw(child.id() as i32);
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.context("no pipes to the program")?;
    let (writer, finished) = (Mutex::new(host), AtomicBool::new(false));

    thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(command.stdin.as_bytes()));
        scope.spawn(|| {
            // The host sends nothing more, so this returns when it has gone.
            let _ = (&*host).read(&mut [0]);
            if !finished.load(Ordering::SeqCst) {
                let _ = killpg(group, Signal::SIGKILL);
            }
        });
        let errors = scope.spawn(|| forward(stderr, &writer, Reply::Stderr));
        forward(stdout, &writer, Reply::Stdout);
        let _ = errors.join();
        let status = child.wait();
        finished.store(true, Ordering::SeqCst);
        let _ = host.shutdown(Shutdown::Read);
        let status = status?;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
    })
}

fn forward(output: impl Read, host: &Mutex<&Socket>, reply: fn(String) -> Reply) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)).into_owned();
        if !host.lock().is_ok_and(|host| protocol::write(*host, &reply(text)).is_ok()) {
            return;
        }
        line.clear();
    }
}
