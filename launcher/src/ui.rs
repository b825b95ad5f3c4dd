//! Progress goes to standard error, results to standard output.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use slipway_images::Progress;

use crate::error::OutputClosed;
use crate::text;

/// How often a log without a terminal hears of a long step.
const PLAIN_DETAIL_INTERVAL: Duration = Duration::from_secs(10);

/// A spinner on a terminal, and plain lines elsewhere.
pub struct Ui {
    spinner: Option<ProgressBar>,
    last_line: Mutex<Instant>,
}

impl Ui {
    pub fn new() -> Self {
        let can_redraw = std::env::var("TERM").is_ok_and(|kind| kind != "dumb");
        let spinner = (can_redraw && io::stderr().is_terminal()).then(|| {
            let style =
                ProgressStyle::with_template("{spinner} {prefix} {wide_msg:.dim} {elapsed}");
            ProgressBar::new_spinner()
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        });
        Self { spinner, last_line: Mutex::new(Instant::now()) }
    }

    /// A line that stays.
    pub fn say(&self, message: &str) {
        *self.last_line.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        let write = || drop(writeln!(io::stderr(), "{}", text::printable(message)));
        match &self.spinner {
            Some(spinner) => {
                // Read first: while it is suspended, the spinner is locked.
                let (finished, elapsed) = (spinner.prefix(), spinner.elapsed());
                spinner.set_prefix("");
                spinner.suspend(|| {
                    if !finished.is_empty() {
                        let _ = writeln!(io::stderr(), "✓ {finished} ({elapsed:.1?})");
                    }
                    if !message.is_empty() {
                        write();
                    }
                });
            }
            None => write(),
        }
    }
}

impl Progress for Ui {
    fn step(&self, title: &str) {
        let Some(spinner) = &self.spinner else { return self.say(title) };
        self.say("");
        spinner.reset_elapsed();
        spinner.set_prefix(text::printable(title));
        spinner.set_message("");
        spinner.enable_steady_tick(Duration::from_millis(100));
    }

    fn detail(&self, detail: &str) {
        let is_due =
            || self.last_line.lock().is_ok_and(|last| last.elapsed() >= PLAIN_DETAIL_INTERVAL);
        match &self.spinner {
            Some(spinner) => spinner.set_message(text::printable(detail)),
            None if is_due() => self.say(&format!("  {detail}")),
            None => {}
        }
    }
}

impl Drop for Ui {
    fn drop(&mut self) {
        if let Some(spinner) = &self.spinner {
            spinner.finish_and_clear();
        }
    }
}

/// Writes a result, and ends its line.
pub fn print(result: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", result.to_string().trim_end_matches('\n')) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        other => Ok(other?),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Rows with their columns lined up.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let cells: Vec<String> = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column)))
            .collect();
        print(text::printable(cells.join("  ").trim_end()))
    })
}
