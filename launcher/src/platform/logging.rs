//! Logs that cannot fill the host's disk, and the trace of what Slipway does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::model::error::BadInput;
use crate::model::text;

const FILTER_VARIABLE: &str = "SLIPWAY_LOG";
/// At this size a log is renamed to `.log.old`, as it is at each start.
const MAX_BYTES: usize = 4 << 20;
/// Further events are dropped while this many wait for a slow disk.
const MAX_WAITING_EVENTS: usize = 1024;

pub struct RotatedLog {
    path: PathBuf,
    file: File,
    length: usize,
}

impl RotatedLog {
    pub fn begin(path: PathBuf) -> io::Result<Self> {
        let _ = fs::rename(&path, path.with_extension("log.old"));
        Ok(Self { file: File::create(&path)?, path, length: 0 })
    }

    /// Appends a line. Write errors are ignored, so that they do not stop the caller.
    pub fn add(&mut self, line: &str) {
        if self.length >= MAX_BYTES
            && let Ok(fresh) = Self::begin(self.path.clone())
        {
            *self = fresh;
        }
        self.length += line.len() + 1;
        let _ = self.file.write_all(format!("{line}\n").as_bytes());
    }
}

/// Each write is one event. It is sanitised, because parts of it may come from the guest.
impl Write for RotatedLog {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.add(text::printable(&String::from_utf8_lossy(event)).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn trace_to(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
    usual: LevelFilter,
) -> Result<()> {
    let filter = match std::env::var(FILTER_VARIABLE).ok().filter(|text| !text.trim().is_empty()) {
        Some(text) => text.trim().parse().map_err(|cause| {
            BadInput(format!("{FILTER_VARIABLE} is not a filter: {cause}; write it like `debug` or `slipway::supervisor=trace`"))
        })?,
        None => Targets::new().with_target("slipway", usual),
    };
    let layer = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    Ok(tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(layer).with(filter),
    )?)
}

/// Logs to standard error with the filter in `SLIPWAY_LOG`. Without that, `is_verbose` logs each
/// step and each request to the guest. A process may call this only once.
pub fn trace_to_stderr(is_verbose: bool) -> Result<()> {
    trace_to(io::stderr, if is_verbose { LevelFilter::DEBUG } else { LevelFilter::OFF })
}

/// Writes the log on a thread of its own. Dropping the guard writes the events that still wait.
pub fn trace_to_file(path: PathBuf) -> Result<WorkerGuard> {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_EVENTS);
    let (writer, guard) = builder.finish(RotatedLog::begin(path)?);
    trace_to(writer, LevelFilter::INFO)?;
    Ok(guard)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_never_stops_talking_leaves_two_bounded_files() {
        let directory = tempfile::tempdir().unwrap();
        let mut log = RotatedLog::begin(directory.path().join("console.log")).unwrap();
        (0..4 * 1024).for_each(|_| log.add(&"x".repeat(4095)));
        let sizes: Vec<u64> = fs::read_dir(&directory)
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().len())
            .collect();
        assert_eq!(sizes, [MAX_BYTES as u64; 2]);
    }
}
