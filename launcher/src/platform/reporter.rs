//! Progress reporting for operations, which never print directly.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use slipway_images::Progress;

use super::activity::{Activity, ActivityFile};
use crate::model::text;

/// Receives an operation's progress. The text that it gets contains no terminal escape sequences.
pub trait Observer: Send + Sync {
    /// A step has begun, and so the one before it has ended.
    fn step(&self, _title: &str) {}

    /// The current step's latest status, such as a byte count.
    fn detail(&self, _detail: &str) {}

    /// A note or a warning that should stay in view. It ends the current step.
    fn message(&self, _text: &str) {}

    /// Whether a user is present to answer a prompt.
    fn is_interactive(&self) -> bool {
        false
    }

    /// Asks the user a yes-or-no question.
    fn confirm(&self, _question: &str) -> Result<bool> {
        Ok(false)
    }
}

/// Passes progress on to an observer, and to other commands that wait for the same machine.
pub struct Reporter {
    observer: Box<dyn Observer>,
    published: Mutex<(Activity, Weak<ActivityFile>)>,
    /// The number of the current stage and of all, if the observer's steps are to be numbered.
    stage: Mutex<Option<(usize, usize)>>,
}

impl Reporter {
    pub fn new(observer: Box<dyn Observer>) -> Self {
        let command = text::printable(&slipway_images::this_command());
        Self {
            observer,
            published: Mutex::new((Activity { command, ..Activity::default() }, Weak::new())),
            stage: Mutex::default(),
        }
    }

    fn publish(&self, change: impl FnOnce(&mut Activity)) {
        let (activity, file) = &mut *self.published.lock().unwrap_or_else(PoisonError::into_inner);
        change(activity);
        if let Some(file) = file.upgrade() {
            file.write(activity);
        }
    }

    fn publish_step(&self, title: Option<String>) {
        self.publish(|activity| {
            activity.step = title;
            activity.detail = None;
        });
    }

    /// Publishes each step in `file` for other commands to read, until `file` is dropped.
    pub fn publish_to(&self, file: &Arc<ActivityFile>) {
        let mut published = self.published.lock().unwrap_or_else(PoisonError::into_inner);
        let (activity, target) = &mut *published;
        activity.starts_the_machine = false;
        *target = Arc::downgrade(file);
        drop(published);
        self.publish_step(None);
    }

    fn stage(&self) -> MutexGuard<'_, Option<(usize, usize)>> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Numbers the steps from now on, as `[1/count]`. `None` stops that.
    pub fn number_stages(&self, count: Option<usize>) {
        *self.stage() = count.map(|count| (1, count));
    }

    /// Does nothing unless the steps are numbered.
    pub fn next_stage(&self) {
        if let Some((number, count)) = &mut *self.stage() {
            *number = (*number + 1).min(*count);
        }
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
        let stage = *self.stage();
        match stage {
            Some((number, count)) => self.observer.step(&format!("[{number}/{count}] {title}")),
            None => self.observer.step(&title),
        }
    }

    fn detail(&self, detail: &str) {
        let detail = format!("{:.300}", text::printable(detail));
        self.observer.detail(&detail);
        self.publish(|activity| activity.detail = Some(detail));
    }
}
