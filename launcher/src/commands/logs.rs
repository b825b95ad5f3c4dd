//! `logs`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::machine::Machine;
use crate::{text, ui};

pub async fn console(machine: &Machine, follow: bool) -> Result<()> {
    super::existing(machine)?;
    let path = machine.console_log();
    let open = || {
        File::open(&path)
            .map(BufReader::new)
            .with_context(|| format!("cannot read {}", path.display()))
    };
    let mut log = open()?;
    loop {
        // Looked at before the read, so that the last lines of either are not missed.
        let is_last_round = !follow || machine.try_supervisor_lock()?.is_some();
        let inode = log.get_ref().metadata()?.ino();
        let is_replaced = fs::metadata(&path).is_ok_and(|current| current.ino() != inode);
        (&mut log).lines().try_for_each(|line| ui::print(line?))?;
        if is_replaced {
            log = open()?;
        } else if is_last_round {
            return Ok(());
        } else {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

pub async fn engine(machine: &Machine) -> Result<()> {
    let filter = super::running(machine).await?.spec.engine.service().journal_filter();
    let argv = [vec!["journalctl".into(), "--no-pager".into()], filter].concat();
    ui::print(text::printable(
        &machine
            .agent()
            .run(slipway_guest::protocol::Command { argv, ..Default::default() })
            .await?,
    ))
}
