//! What the command that holds a machine is doing, for other commands to show.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a command is doing to a machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Activity {
    /// The command line and its process ID.
    pub command: String,
    /// Whether the command ends with the machine running and its clusters ready.
    pub starts_the_machine: bool,
    /// The current step.
    pub step: Option<String>,
    /// The current step's latest status.
    pub detail: Option<String>,
}

/// A file whose first line is the latest activity. It is locked while its writer lives, so that
/// readers can ignore a file that a killed command has left.
pub struct ActivityFile(File);

impl ActivityFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        file.lock().map(|()| Self(file))
    }

    /// Errors are ignored, because they do not justify failing the command.
    pub fn write(&self, activity: &Activity) {
        if let Ok(line) = serde_json::to_string(activity) {
            let _ = self.0.write_all_at(format!("{line}\n").as_bytes(), 0);
        }
    }
}

impl Activity {
    /// Returns `None` if no command is running.
    pub(crate) fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok().filter(|file| file.try_lock_shared().is_err())?;
        serde_json::from_str(&BufReader::new(file).lines().next()?.ok()?).ok()
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.command)?;
        if let Some(step) = &self.step {
            write!(formatter, ", at the step \"{step}\"")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_living_command_has_an_activity() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let file = ActivityFile::create(&path).unwrap();
        for step in ["A long step", "Short"] {
            let command = "`up`".into();
            let step = Some(step.into());
            file.write(&Activity { command, step, ..Activity::default() });
        }
        assert_eq!(Activity::read(&path).unwrap().to_string(), "`up`, at the step \"Short\"");
        file.0.unlock().unwrap();
        assert!(Activity::read(&path).is_none());
    }
}
