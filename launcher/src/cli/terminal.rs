//! Shows progress on standard error: a spinner on a terminal, and plain lines elsewhere.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use slipway::Observer;

/// How often a log without a terminal hears of a long step.
const PLAIN_DETAIL_INTERVAL: Duration = Duration::from_secs(10);
/// How long such a log goes without a line while a step lasts.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

struct State {
    step: Option<String>,
    step_began: Instant,
    last_line: Instant,
}

pub struct Terminal {
    spinner: Option<ProgressBar>,
    state: Arc<Mutex<State>>,
}

fn locked(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// The line that shows a silent step to be alive, if one is due.
    fn heartbeat(&mut self, now: Instant) -> Option<String> {
        let step = self.step.as_ref().filter(|_| now >= self.last_line + HEARTBEAT_INTERVAL)?;
        self.last_line = now;
        Some(format!("  {step}, for {} s so far", (now - self.step_began).as_secs()))
    }
}

/// Ends with the terminal.
fn print_heartbeats(state: &Weak<Mutex<State>>) {
    while let Some(line) = state.upgrade().map(|state| locked(&state).heartbeat(Instant::now())) {
        line.iter().for_each(|line| drop(writeln!(io::stderr(), "{line}")));
        std::thread::sleep(HEARTBEAT_INTERVAL / 10);
    }
}

impl Terminal {
    pub fn new() -> Self {
        let can_redraw = std::env::var("TERM").is_ok_and(|kind| kind != "dumb");
        let spinner = (can_redraw && io::stderr().is_terminal()).then(|| {
            let style =
                ProgressStyle::with_template("{spinner} {prefix} {wide_msg:.dim} {elapsed}");
            ProgressBar::new_spinner()
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        });
        let now = Instant::now();
        let state = Arc::new(Mutex::new(State { step: None, step_began: now, last_line: now }));
        if spinner.is_none() {
            let state = Arc::downgrade(&state);
            let _ = std::thread::Builder::new().spawn(move || print_heartbeats(&state));
        }
        Self { spinner, state }
    }

    fn set_step(&self, title: Option<&str>) {
        let now = Instant::now();
        *locked(&self.state) =
            State { step: title.map(String::from), step_began: now, last_line: now };
    }

    fn write_line(&self, message: &str) {
        let write = || drop(writeln!(io::stderr(), "{message}"));
        match &self.spinner {
            Some(spinner) => {
                // Read first: while it is suspended, the spinner is locked.
                let finished = spinner.prefix();
                let elapsed = spinner.elapsed();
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

impl Observer for Terminal {
    fn step(&self, title: &str) {
        self.set_step(Some(title));
        let Some(spinner) = &self.spinner else { return self.write_line(title) };
        self.write_line("");
        spinner.reset_elapsed();
        spinner.set_prefix(title.to_owned());
        spinner.set_message("");
        spinner.enable_steady_tick(Duration::from_millis(100));
    }

    fn detail(&self, detail: &str) {
        let mut state = locked(&self.state);
        match &self.spinner {
            Some(spinner) => spinner.set_message(detail.to_owned()),
            None if state.last_line.elapsed() >= PLAIN_DETAIL_INTERVAL => {
                state.last_line = Instant::now();
                self.write_line(&format!("  {detail}"));
            }
            None => {}
        }
    }

    fn message(&self, text: &str) {
        self.set_step(None);
        self.write_line(text);
    }

    fn is_interactive(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// Reads a line, also from a pipe. Anything but a yes is a no.
    fn confirm(&self, question: &str) -> Result<bool> {
        write!(io::stderr(), "{question} [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !io::stdin().is_terminal() {
            writeln!(io::stderr())?;
        }
        Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some(spinner) = &self.spinner {
            spinner.finish_and_clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_step_is_named_again_until_it_ends() {
        let terminal = Terminal::new();
        terminal.set_step(Some("Starting"));
        let began = locked(&terminal.state).last_line.max(Instant::now());
        let after =
            |seconds| locked(&terminal.state).heartbeat(began + Duration::from_secs(seconds));
        assert!(after(31).is_some_and(|line| line.starts_with("  Starting, for ")));
        assert_eq!(after(60), None);
        terminal.set_step(None);
        assert_eq!(after(900), None);
    }
}
