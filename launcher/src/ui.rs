//! Progress goes to standard error, results to standard output.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use slipway_images::Progress;

use crate::activity::{Activity, ActivityFile};
use crate::error::OutputClosed;
use crate::text;

/// How often a log without a terminal hears of a long step.
const PLAIN_DETAIL_INTERVAL: Duration = Duration::from_secs(10);
/// How long such a log goes without a line while a step lasts.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

struct State {
    activity: Activity,
    file: Weak<ActivityFile>,
    step_began: Instant,
    last_line: Instant,
}

/// A spinner on a terminal, and plain lines elsewhere.
pub struct Ui {
    spinner: Option<ProgressBar>,
    state: Arc<Mutex<State>>,
}

fn locked(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn change(&mut self, change: impl FnOnce(&mut Activity)) {
        change(&mut self.activity);
        self.file.upgrade().inspect(|file| file.write(&self.activity));
    }

    /// The line that shows a silent step to be alive, if one is due.
    fn heartbeat(&mut self, now: Instant) -> Option<String> {
        let step =
            self.activity.step.as_ref().filter(|_| now >= self.last_line + HEARTBEAT_INTERVAL)?;
        self.last_line = now;
        Some(format!("  {step}, for {} s so far", (now - self.step_began).as_secs()))
    }
}

/// Asks on standard error, and reads a line. Anything but a yes is a no.
pub fn confirm(question: &str) -> Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !io::stdin().is_terminal() {
        writeln!(io::stderr())?;
    }
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Ends with the `Ui`.
fn print_heartbeats(state: &Weak<Mutex<State>>) {
    while let Some(line) = state.upgrade().map(|state| locked(&state).heartbeat(Instant::now())) {
        line.iter().for_each(|line| drop(writeln!(io::stderr(), "{line}")));
        std::thread::sleep(HEARTBEAT_INTERVAL / 10);
    }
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
        let (now, command) = (Instant::now(), text::printable(&slipway_images::this_command()));
        let activity = Activity { command, ..Activity::default() };
        let state = State { activity, file: Weak::new(), step_began: now, last_line: now };
        let state = Arc::new(Mutex::new(state));
        if spinner.is_none() {
            let state = Arc::downgrade(&state);
            let _ = std::thread::Builder::new().spawn(move || print_heartbeats(&state));
        }
        Self { spinner, state }
    }

    /// While it lasts, other commands can read each step in `file`.
    pub fn publish_to(&self, file: &Arc<ActivityFile>) {
        let mut state = locked(&self.state);
        state.file = Arc::downgrade(file);
        state.change(|activity| (activity.step, activity.detail) = (None, None));
    }

    pub fn note_machine_start(&self) {
        locked(&self.state).change(|activity| activity.starts_the_machine = true);
    }

    fn set_step(&self, title: Option<&str>) {
        let mut state = locked(&self.state);
        (state.step_began, state.last_line) = (Instant::now(), Instant::now());
        state.change(|activity| {
            (activity.step, activity.detail) = (title.map(text::printable), None)
        });
    }

    /// A line that stays. It ends the current step.
    pub fn say(&self, message: &str) {
        self.set_step(None);
        self.write_line(message);
    }

    fn write_line(&self, message: &str) {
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
        self.set_step(Some(title));
        let Some(spinner) = &self.spinner else { return self.write_line(title) };
        self.write_line("");
        spinner.reset_elapsed();
        spinner.set_prefix(text::printable(title));
        spinner.set_message("");
        spinner.enable_steady_tick(Duration::from_millis(100));
    }

    fn detail(&self, detail: &str) {
        let (detail, mut state) =
            (format!("{:.300}", text::printable(detail)), locked(&self.state));
        if state.activity.detail.as_ref() != Some(&detail) {
            state.change(|activity| activity.detail = Some(detail.clone()));
        }
        match &self.spinner {
            Some(spinner) => spinner.set_message(detail),
            None if state.last_line.elapsed() >= PLAIN_DETAIL_INTERVAL => {
                state.last_line = Instant::now();
                self.write_line(&format!("  {detail}"));
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_step_is_named_again_until_it_ends() {
        let ui = Ui::new();
        ui.set_step(Some("Starting"));
        let began = locked(&ui.state).last_line.max(Instant::now());
        let after = |seconds| locked(&ui.state).heartbeat(began + Duration::from_secs(seconds));
        assert!(after(31).is_some_and(|line| line.starts_with("  Starting, for ")));
        assert_eq!(after(60), None);
        ui.set_step(None);
        assert_eq!(after(900), None);
    }
}
