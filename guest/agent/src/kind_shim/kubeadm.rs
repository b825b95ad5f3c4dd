//! Reports kubeadm's phases, which kind shows only after a failure.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::parent_id;
use std::process::{Command, ExitStatus, Stdio};

use slipway_guest::boot::KUBEADM_PHASE_PREFIX;

/// kubeadm starts its lines like `[certs] Generating "ca" certificate and key`.
fn phase_of(line: &[u8]) -> Option<&str> {
    let (phase, _) = str::from_utf8(line).ok()?.strip_prefix('[')?.split_once("] ")?;
    phase.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-').then_some(phase)
}

/// Copies `input` to `output`, and writes a line to `report` for each new phase.
fn copy(input: impl BufRead, output: &mut impl Write, report: &mut impl Write) -> io::Result<()> {
    let mut last_phase = String::new();
    for line in input.split(b'\n') {
        let mut line = line?;
        if let Some(phase) = phase_of(&line).filter(|phase| *phase != last_phase) {
            last_phase = phase.into();
            let _ = report.write_all(format!("{KUBEADM_PHASE_PREFIX}{phase}\n").as_bytes());
        }
        line.push(b'\n');
        output.write_all(&line)?;
    }
    Ok(())
}

pub fn run(mut kubeadm: Command) -> io::Result<ExitStatus> {
    // kind captures both outputs of this process, but the host reads kind's standard error.
    let Ok(mut report) = File::options().append(true).open(format!("/proc/{}/fd/2", parent_id()))
    else {
        return kubeadm.status();
    };
    let mut child = kubeadm.stdout(Stdio::piped()).spawn()?;
    if let Some(output) = child.stdout.take() {
        copy(BufReader::new(output), &mut io::stdout(), &mut report)?;
    }
    child.wait()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phase_is_reported_once_and_the_output_is_unchanged() {
        let log = "[certs] a\n[certs] b\n\t[WARNING Swap]: c\n[ERROR x] d\n[kubelet-start] e\nf\n";
        let (mut output, mut report) = (Vec::new(), Vec::new());
        copy(log.as_bytes(), &mut output, &mut report).unwrap();
        assert_eq!(output, log.as_bytes());
        assert_eq!(report, b"kubeadm phase: certs\nkubeadm phase: kubelet-start\n");
    }
}
