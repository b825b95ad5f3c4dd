//! How operations tell of their progress. They never print.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::Result;
use slipway_images::Progress;

use super::activity::{Activity, ActivityFile};
use crate::model::text;

/// Hears what an operation is doing. No text that it gets can steer a terminal.
pub trait Observer: Send + Sync {
    /// A step has begun, and so the one before it has ended.
    fn step(&self, _title: &str) {}

    /// The latest about the current step, such as a count of bytes.
    fn detail(&self, _detail: &str) {}

    /// A note or a warning that should stay in view. It ends the current step.
    fn message(&self, _text: &str) {}

    /// Whether someone is there to be asked for consent.
    fn is_interactive(&self) -> bool {
        false
    }

    /// Asks a question to which a yes is needed.
    fn confirm(&self, _question: &str) -> Result<bool> {
        Ok(false)
    }
}

/// Passes progress on to an observer, and to other commands that wait for the same machine.
pub struct Reporter {
    observer: Box<dyn Observer>,
    published: Mutex<(Activity, Weak<ActivityFile>)>,
}

impl Reporter {
    pub fn new(observer: Box<dyn Observer>) -> Self {
        let command = text::printable(&slipway_images::this_command());
        Self {
            observer,
            published: Mutex::new((Activity { command, ..Activity::default() }, Weak::new())),
        }
    }

    fn publish(&self, change: impl FnOnce(&mut Activity)) {
        let (activity, file) = &mut *self.published.lock().unwrap_or_else(PoisonError::into_inner);
        change(activity);
        file.upgrade().inspect(|file| file.write(activity));
    }

    fn publish_step(&self, title: Option<String>) {
        self.publish(|activity| {
            activity.step = title;
            activity.detail = None;
        });
    }

    /// While `file` lasts, other commands can read each step in it.
    pub fn publish_to(&self, file: &Arc<ActivityFile>) {
        let mut published = self.published.lock().unwrap_or_else(PoisonError::into_inner);
        published.0.starts_the_machine = false;
        published.1 = Arc::downgrade(file);
        drop(published);
        self.publish_step(None);
    }

    pub fn note_machine_start(&self) {
        self.publish(|activity| activity.starts_the_machine = true);
    }

    pub fn say(&self, message: &str) {
        self.publish_step(None);
        self.observer.message(&text::printable(message));
    }

    pub fn is_interactive(&self) -> bool {
        self.observer.is_interactive()
    }

    pub fn confirm(&self, question: &str) -> Result<bool> {
        self.observer.confirm(&text::printable(question))
    }
}

impl Progress for Reporter {
    fn step(&self, title: &str) {
        let title = text::printable(title);
        tracing::debug!("step: {title}");
        self.publish_step(Some(title.clone()));
        self.observer.step(&title);
    }

    fn detail(&self, detail: &str) {
        let detail = format!("{:.300}", text::printable(detail));
        self.observer.detail(&detail);
        self.publish(|activity| activity.detail = Some(detail));
    }
}
