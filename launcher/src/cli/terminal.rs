//! Shows progress on standard error: a spinner on a terminal, and plain lines elsewhere.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use slipway::Observer;

/// Without a spinner, a step's details are printed at most this often.
const PLAIN_DETAIL_INTERVAL: Duration = Duration::from_secs(10);
/// Without a spinner, a silent step prints a line this often.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// The spinner exists only during a step, because each redraw erases the terminal's current line.
/// It is global so that code which prints a result can stop it first.
static SPINNER: Mutex<Option<ProgressBar>> = Mutex::new(None);

struct State {
    step: Option<String>,
    step_began: Instant,
    last_line: Instant,
}

#[derive(Clone)]
pub struct Terminal {
    uses_spinner: bool,
    state: Arc<Mutex<State>>,
    was_declined: Arc<AtomicBool>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_line(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn new_spinner(title: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {prefix} {wide_msg:.dim} {elapsed}");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_prefix(title.to_owned());
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

fn erase_spinner() -> Option<ProgressBar> {
    let spinner = locked(&SPINNER).take()?;
    spinner.finish_and_clear();
    Some(spinner)
}

/// Replaces the spinner, if there is one, with a line that marks its step as done.
pub fn finish_spinner() {
    let Some(spinner) = erase_spinner() else { return };
    let title = spinner.prefix();
    if !title.is_empty() {
        write_line(&format!("✓ {title} ({:.1?})", spinner.elapsed()));
    }
}

impl State {
    /// Returns the line that shows that a silent step is still running, if one is due.
    fn heartbeat(&mut self, now: Instant) -> Option<String> {
        let step = self.step.as_ref().filter(|_| now >= self.last_line + HEARTBEAT_INTERVAL)?;
        self.last_line = now;
        Some(format!("  {step}, for {} s so far", (now - self.step_began).as_secs()))
    }
}

/// Returns once the [`Terminal`] has been dropped.
fn print_heartbeats(state: &Weak<Mutex<State>>) {
    while let Some(line) = state.upgrade().map(|state| locked(&state).heartbeat(Instant::now())) {
        if let Some(line) = line {
            write_line(&line);
        }
        std::thread::sleep(HEARTBEAT_INTERVAL / 10);
    }
}

impl Terminal {
    pub fn new() -> Self {
        let mut terminal = Self::plain();
        let can_redraw = std::env::var("TERM").is_ok_and(|kind| kind != "dumb");
        terminal.uses_spinner = can_redraw && io::stderr().is_terminal();
        if !terminal.uses_spinner {
            let state = Arc::downgrade(&terminal.state);
            let _ = std::thread::Builder::new().spawn(move || print_heartbeats(&state));
        }
        terminal
    }

    /// Writes only when the operation reports something: it has no spinner and no heartbeat. This
    /// suits an operation that starts the user's command without ending its last step.
    pub fn plain() -> Self {
        let now = Instant::now();
        Self {
            uses_spinner: false,
            state: Arc::new(Mutex::new(State { step: None, step_began: now, last_line: now })),
            was_declined: Arc::new(AtomicBool::new(false)),
        }
    }

    /// Whether the user answered the latest question with anything but yes. The end of the input
    /// is not an answer.
    pub fn was_declined(&self) -> bool {
        self.was_declined.load(Ordering::Relaxed)
    }

    /// Ends the current step, and begins the next one if there is a `title`.
    fn set_step(&self, title: Option<&str>) {
        finish_spinner();
        let now = Instant::now();
        *locked(&self.state) =
            State { step: title.map(String::from), step_began: now, last_line: now };
    }
}

impl Observer for Terminal {
    fn step(&self, title: &str) {
        self.set_step(Some(title));
        if self.uses_spinner {
            *locked(&SPINNER) = Some(new_spinner(title));
        } else {
            write_line(title);
        }
    }

    fn detail(&self, detail: &str) {
        if self.uses_spinner {
            // A warning in the middle of a step has removed its spinner, but the work goes on.
            locked(&SPINNER).get_or_insert_with(|| new_spinner("")).set_message(detail.to_owned());
            return;
        }
        let mut state = locked(&self.state);
        if state.last_line.elapsed() >= PLAIN_DETAIL_INTERVAL {
            state.last_line = Instant::now();
            write_line(&format!("  {detail}"));
        }
    }

    fn message(&self, text: &str) {
        self.set_step(None);
        if !text.is_empty() {
            write_line(text);
        }
    }

    fn is_interactive(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// Reads the answer from a terminal or a pipe. Anything but yes means no.
    fn confirm(&self, question: &str) -> Result<bool> {
        self.set_step(None);
        write!(io::stderr(), "{question} [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !io::stdin().is_terminal() || answer.is_empty() {
            writeln!(io::stderr())?;
        }
        let is_yes = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
        self.was_declined.store(!is_yes && !answer.is_empty(), Ordering::Relaxed);
        Ok(is_yes)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // The step may have failed, so it is not marked as done.
        erase_spinner();
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    /// Tells a copy of the test binary which scenario to play.
    const SCENARIO: &str = "SLIPWAY_TEST_SCENARIO";
    /// Long enough for several redraws of a spinner.
    const PAUSE: Duration = Duration::from_millis(400);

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

    /// Runs a step, ends it as `scenario` says, and then waits at a prompt as a shell would.
    fn play(scenario: &str) {
        let terminal = if scenario == "plain" { Terminal::plain() } else { Terminal::new() };
        terminal.step("Starting");
        std::thread::sleep(PAUSE);
        match scenario {
            "message" => terminal.message("The sandbox is ready."),
            "question" => assert!(!terminal.confirm("Go on?").unwrap()),
            "result" => finish_spinner(),
            _ => {}
        }
        write!(io::stderr(), "prompt> ").unwrap();
        std::thread::sleep(PAUSE);
    }

    /// Returns all that `scenario` writes to a pseudo-terminal.
    fn screen_of(scenario: &str) -> String {
        let pty = nix::pty::openpty(None, None).unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "terminal::tests::nothing_is_drawn_over_a_prompt"])
            .env(SCENARIO, scenario)
            .env("TERM", "xterm")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(pty.slave)
            .spawn()
            .unwrap();
        let mut screen = Vec::new();
        // On Linux the read ends with EIO once the child has exited.
        let _ = File::from(pty.master).read_to_end(&mut screen);
        assert!(child.wait().unwrap().success());
        String::from_utf8_lossy(&screen).into_owned()
    }

    #[test]
    fn nothing_is_drawn_over_a_prompt() {
        if let Ok(scenario) = std::env::var(SCENARIO) {
            play(&scenario);
            return;
        }
        for scenario in ["message", "question", "result"] {
            let screen = screen_of(scenario);
            assert!(screen.contains("✓ Starting"), "{scenario}: {screen:?}");
            assert!(screen.ends_with("prompt> "), "{scenario}: {screen:?}");
        }
        assert_eq!(screen_of("plain"), "Starting\r\nprompt> ");
    }
}
