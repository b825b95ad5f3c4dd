//! Runs image builds on a backend.

use anyhow::{Result, bail};
use slipway_images::{BuilderJob, BuilderVm, Cache, Silent};
use slipway_vmm::{Disk, VmConfig};

use super::{Backend, Ending, Slowdown};
use crate::patience::Patience;
use crate::{machine, text};

const CONSOLE_LINES: usize = 20;

pub struct Builder<'a>(pub Backend, pub &'a Cache);

impl BuilderVm for Builder<'_> {
    fn run(&self, job: &BuilderJob, on_line: &mut dyn FnMut(&str)) -> Result<()> {
        let config = VmConfig {
            cpus: 2,
            memory_bytes: job.memory_bytes,
            kernel: job.kernel.clone(),
            initramfs: job.initramfs.clone(),
            command_line: self.0.kernel_command_line(Slowdown::NONE),
            disks: vec![
                Disk { path: job.input.clone(), read_only: true },
                Disk { path: job.output.clone(), read_only: false },
            ],
            network: None,
            vsock: None,
            shares: Vec::new(),
            save_directory: None,
        };
        let (patience, mut console) = (Patience::new(self.0, Slowdown::NONE), Vec::new());
        let launch = self.0.prepare(config, false, self.1, &Silent)?;
        let ending = launch.start()?.follow(patience.limit, |line| {
            if console.len() == CONSOLE_LINES {
                console.remove(0);
            }
            console.push(line.to_owned());
            on_line(line);
        })?;
        machine::check_free_space(&job.output)?;
        let cause = match ending {
            Ending::PoweredOff | Ending::Rebooted => return Ok(()),
            Ending::Failed(cause) => cause,
            Ending::Stalled => format!("it {}", patience.complaint()),
        };
        bail!(
            "the builder machine did not finish: {cause}. Its last console lines:\n{}",
            text::last_lines(&console.join("\n"), CONSOLE_LINES)
        )
    }
}
