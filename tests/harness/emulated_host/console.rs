//! Follows an emulator whose standard output is its host's console.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const EXIT_REPORT: &str = "emulated-host: exit ";

/// Returns the exit code of the host's command, and all that the console has shown.
pub fn follow(emulator: &mut Command, silence_limit: Duration) -> Result<(u8, String)> {
    let program = emulator.get_program().to_owned();
    let child = emulator.stdout(Stdio::piped()).spawn();
    let mut child =
        child.with_context(|| format!("cannot run {}; install it", program.display()))?;
    let (progress, watchdog) = mpsc::channel::<()>();
    let pid = Pid::from_raw(child.id() as i32);
    std::thread::spawn(move || {
        let end =
            std::iter::repeat_with(|| watchdog.recv_timeout(silence_limit)).find_map(Result::err);
        if end == Some(RecvTimeoutError::Timeout) {
            let _ = kill(pid, Signal::SIGKILL);
        }
    });
    let mut console = child.stdout.take().context("no console")?;
    let mut transcript = Vec::new();
    let mut buffer = [0; 4096];
    while let count @ 1.. = console.read(&mut buffer)? {
        let _ = progress.send(());
        transcript.extend_from_slice(&buffer[..count]);
        std::io::stdout().write_all(&buffer[..count]).and_then(|()| std::io::stdout().flush())?;
    }
    drop(progress);
    let status = child.wait()?;
    let transcript = String::from_utf8_lossy(&transcript);
    let code: Option<u8> = transcript
        .rsplit_once(EXIT_REPORT)
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    let code = code.with_context(|| {
        format!(
            "the emulated host ended before its command did ({status}); it is killed after \
             {silence_limit:?} of silence"
        )
    })?;
    Ok((code, transcript.into()))
}
