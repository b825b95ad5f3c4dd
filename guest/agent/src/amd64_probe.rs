//! Tests whether an emulator can run amd64 programs. An ARM guest has none, so this generates one.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

const EXIT_CODE: u8 = 42;
/// `mov edi, EXIT_CODE; mov eax, SYS_exit_group; syscall`
const CODE: [u8; 12] = [0xbf, EXIT_CODE, 0, 0, 0, 0xb8, 231, 0, 0, 0, 0x0f, 0x05];

/// A static ELF executable, with one segment that holds the whole file.
fn program() -> Vec<u8> {
    const ADDRESS: u64 = 0x40_0000;
    const HEADER: u16 = 64;
    const SEGMENT_HEADER: u16 = 56;
    let code_offset = u64::from(HEADER + SEGMENT_HEADER);
    let length = code_offset + CODE.len() as u64;
    [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
        [libc::ET_EXEC, libc::EM_X86_64, 1, 0].map(u16::to_le_bytes).as_flattened(),
        [ADDRESS + code_offset, HEADER.into(), 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, HEADER, SEGMENT_HEADER, 1, 64, 0, 0].map(u16::to_le_bytes).as_flattened(),
        [libc::PT_LOAD, libc::PF_R | libc::PF_X].map(u32::to_le_bytes).as_flattened(),
        [0, ADDRESS, ADDRESS, length, length, 4096].map(u64::to_le_bytes).as_flattened(),
        &CODE,
    ]
    .concat()
}

/// Runs a small program under `emulator`. The program is a temporary file in `scratch`.
pub fn check(emulator: &Path, scratch: &Path, timeout: Duration) -> Result<()> {
    let path = scratch.join("amd64-probe");
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o755)
        .open(&path)?
        .write_all(&program())?;
    let outcome = run(Command::new(emulator).arg(&path), timeout);
    fs::remove_file(path)?;
    outcome
}

fn run(command: &mut Command, timeout: Duration) -> Result<()> {
    let mut child = command.stderr(Stdio::piped()).spawn().context("it cannot be started")?;
    let began = Instant::now();
    while child.try_wait()?.is_none() {
        if began.elapsed() > timeout {
            child.kill()?;
            bail!("it did not finish a trial program within {timeout:?}");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    let output = child.wait_with_output()?;
    ensure!(
        output.status.code() == Some(EXIT_CODE.into()),
        "it fails on a trial program, with {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_an_emulator_that_runs_the_program_passes() {
        let scratch = tempfile::tempdir().unwrap();
        let verdict = |script: &str, seconds| {
            let emulator = scratch.path().join("emulator");
            fs::write(&emulator, format!("#!/bin/sh\n{script}")).unwrap();
            fs::set_permissions(&emulator, fs::Permissions::from_mode(0o755)).unwrap();
            let outcome = check(&emulator, scratch.path(), Duration::from_secs(seconds));
            outcome.map_or_else(|cause| cause.to_string(), |()| "passes".into())
        };
        assert_eq!(verdict("exec \"$1\"", 600), "passes");
        let abort = verdict("ulimit -c 0; echo no DT_HASH >&2; kill -ABRT $$", 600);
        assert!(abort.contains("SIGABRT") && abort.ends_with("no DT_HASH"), "{abort}");
        assert!(verdict("true", 600).contains("exit status: 0"));
        assert!(verdict("exec sleep 600", 0).contains("within"));
    }
}
