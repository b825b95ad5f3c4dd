/// Receives news of a long build.
pub trait Progress: Sync {
    /// A new step has begun.
    fn step(&self, title: &str);
    /// The current step has moved on.
    fn detail(&self, text: &str);
}

/// Discards all news.
pub struct Silent;

impl Progress for Silent {
    fn step(&self, _: &str) {}
    fn detail(&self, _: &str) {}
}
