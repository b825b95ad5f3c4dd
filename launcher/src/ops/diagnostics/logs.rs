//! `logs`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::agent::Agent;
use crate::engine;
use crate::model::text;
use crate::ops::Slipway;

impl Slipway {
    /// Calls `on_line` for each line of the guest's console. With `follow`, continues until the
    /// machine stops.
    pub async fn console_log(
        &self,
        follow: bool,
        mut on_line: impl FnMut(String) -> Result<()>,
    ) -> Result<()> {
        let machine = &self.machine;
        crate::ops::existing(machine)?;
        let path = machine.console_log();
        let open = || {
            File::open(&path)
                .map(BufReader::new)
                .with_context(|| format!("cannot read {}", path.display()))
        };
        let mut log = open()?;
        loop {
            // Check for a stop or a log rotation before reading, so that no final lines are missed.
            let is_last_round = !follow || machine.try_supervisor_lock()?.is_some();
            let inode = log.get_ref().metadata()?.ino();
            let is_replaced = fs::metadata(&path).is_ok_and(|current| current.ino() != inode);
            (&mut log).lines().try_for_each(|line| on_line(line?))?;
            if is_replaced {
                log = open()?;
            } else if is_last_round {
                return Ok(());
            } else {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }

    /// What the supervisor has logged since the machine last started.
    pub fn supervisor_log(&self) -> Result<String> {
        crate::ops::existing(&self.machine)?;
        let logs = [self.machine.supervisor_log(), self.machine.supervisor_errors()];
        let bytes: Vec<u8> = logs.iter().flat_map(fs::read).flatten().collect();
        Ok(text::printable(&String::from_utf8_lossy(&bytes)))
    }

    /// The container engine's log of this boot.
    pub async fn engine_log(&self) -> Result<String> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let filter = engine::of(record.spec.engine).service().journal_filter();
        let argv = [vec!["journalctl".into(), "--no-pager".into()], filter].concat();
        let command = slipway_guest::protocol::Command { argv, ..Default::default() };
        Ok(text::printable(&Agent::of(&self.machine).run(command).await?))
    }
}
