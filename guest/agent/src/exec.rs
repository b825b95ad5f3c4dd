//! Runs a program for the host, passing on its output line by line.

use std::io::{self, BufRead, BufReader, Read};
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

pub fn run(host: &Socket, command: &Command, environment: &[(String, String)]) -> Result<i32> {
    let (program, arguments) = command.argv.split_first().context("the command is empty")?;
    // `choom` keeps the program from inheriting the agent's immunity to the OOM killer.
    let mut child = process::Command::new("/usr/bin/choom")
        .args(["-n", "0", "--", program])
        .args(arguments)
        .env_clear()
        .envs(environment.iter().cloned())
        .envs([("PATH", tool::SEARCH_PATH), ("HOME", tool::ROOTS_HOME)])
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
    let writer = Mutex::new(host);
    let finished = AtomicBool::new(false);

    thread::scope(|scope| {
        scope.spawn(|| {
            let mut input = BufReader::with_capacity(256 << 10, host.take(command.input_bytes));
            let _ = io::copy(&mut input, &mut stdin);
            drop(stdin);
            // This returns when the host disconnects.
            let _ = io::copy(&mut &*host, &mut io::sink());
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
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)).into_owned();
        if !host.lock().is_ok_and(|host| protocol::write(*host, &reply(text)).is_ok()) {
            return;
        }
        line.clear();
    }
}
