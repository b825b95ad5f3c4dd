/// Receives progress reports from a long build.
pub trait Progress: Sync {
    /// A new step has begun.
    fn step(&self, title: &str);
    /// The current step has moved on.
    fn detail(&self, text: &str);
}

/// Discards all progress reports.
pub struct Silent;

impl Progress for Silent {
    fn step(&self, _: &str) {}
    fn detail(&self, _: &str) {}
}

/// Prefixes each step's title with the title of the whole task.
pub(crate) struct Subtask<'a> {
    pub title: &'a str,
    pub progress: &'a dyn Progress,
}

impl Progress for Subtask<'_> {
    fn step(&self, title: &str) {
        self.progress.step(&format!("{}: {title}", self.title));
    }

    fn detail(&self, text: &str) {
        self.progress.detail(text);
    }
}

/// Describes this process to another one that waits for its lock.
pub fn this_command() -> String {
    let arguments = std::env::args_os().skip(1).take_while(|word| word != "--");
    let arguments: String = arguments.map(|word| format!(" {}", word.display())).collect();
    format!("`slipway{arguments:.200}` (process {})", std::process::id())
}
