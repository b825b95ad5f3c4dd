//! Runs image builds on a backend.

use std::path::Path;

use anyhow::{Result, bail};
use slipway_images::{BuilderJob, BuilderVm, Cache, Silent};
use slipway_vmm::{Disk, VmConfig};

use super::{Ending, Launch};
use crate::driver;
use crate::model::backend::{Backend, Slowdown};
use crate::model::stall_timer::StallTimer;
use crate::model::text;
use crate::store;

const CONSOLE_LINES: usize = 20;

pub struct Builder<'a> {
    pub backend: Backend,
    pub cache: &'a Cache,
    /// The program that runs the VMM.
    pub helper: &'a Path,
}

impl BuilderVm for Builder<'_> {
    fn run(&self, job: &BuilderJob, on_line: &mut dyn FnMut(&str)) -> Result<()> {
        self.run_with(2, job, on_line)
    }
}

impl Builder<'_> {
    fn run_with(&self, cpus: u8, job: &BuilderJob, on_line: &mut dyn FnMut(&str)) -> Result<()> {
        let config = VmConfig {
            cpus,
            memory_bytes: job.memory_bytes,
            kernel: job.kernel.clone(),
            initramfs: job.initramfs.clone(),
            command_line: driver::of(self.backend).kernel_command_line(Slowdown::NONE),
            disks: vec![
                Disk { path: job.input.clone(), read_only: true },
                Disk { path: job.output.clone(), read_only: false },
            ],
            network: None,
            vsock: None,
            shares: Vec::new(),
            save_directory: None,
        };
        let timer = StallTimer::new(driver::of(self.backend).features(), Slowdown::NONE);
        let mut console = Vec::new();
        let launch = Launch::new(self.backend, config, self.helper, Default::default())
            .prepared(self.cache, &Silent)?;
        let ending = launch.start()?.follow(timer.limit, |line| {
            if console.len() == CONSOLE_LINES {
                console.remove(0);
            }
            console.push(line.to_owned());
            on_line(line);
        })?;
        store::check_free_space(&job.output)?;
        let cause = match ending {
            Ending::PoweredOff | Ending::Rebooted => return Ok(()),
            Ending::Failed(cause) => cause,
            // The race needs two CPUs, so retry with one.
            Ending::EmulatorRace if cpus > 1 => {
                job.clear_output()?;
                return self.run_with(1, job, on_line);
            }
            Ending::EmulatorRace | Ending::NoRelay => "its kernel has crashed".into(),
            Ending::Stalled => format!("it {}", timer.complaint()),
        };
        bail!(
            "the builder machine did not finish: {cause}. Its last console lines:\n{}",
            text::last_lines(&console.join("\n"), CONSOLE_LINES)
        )
    }
}
