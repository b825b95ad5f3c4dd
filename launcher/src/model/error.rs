//! Error types and codes, and how errors are reported to the user.

use std::borrow::Borrow;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text;

pub const FULL_DISK_HINT: &str = "The disk is full. Free some space, or set SLIPWAY_HOME to a \
                                  directory on a larger disk, and run the command again.";

/// The kind of failure. These codes are stable, and later releases may add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// The arguments or settings are invalid. Nothing was changed.
    BadInput,
    /// The profile has no machine.
    NoMachine,
    /// No sandbox has this name.
    NoSandbox,
    /// The machine is not running.
    NotRunning,
    /// The machine is asleep, and the caller asked not to wake it.
    Asleep,
    /// A request to the dashboard's server has no valid token, or comes from another site.
    Forbidden,
    /// The machine is running but does not respond.
    Unresponsive,
    /// The host cannot run a virtual machine with the requested backend.
    NoVirtualization,
    /// The machine's socket paths are too long, or contain characters that clients cannot use.
    SocketPath,
    /// A disk on the host is full.
    DiskFull,
    /// The machine has no snapshot of this name.
    NoSnapshot,
    /// The machine has no such cluster.
    NoCluster,
    /// The machine has no volume of this name.
    NoVolume,
    /// No container, pod, workload or Service has this name.
    NoContainer,
    /// The engine has no image of this name.
    NoImage,
    /// The name matches several containers, pods or Services.
    Ambiguous,
    /// A cluster, context or file of this name exists already.
    AlreadyExists,
    /// A container or another program is using the volume or file.
    InUse,
    /// The command would delete data, and could not ask for confirmation.
    NeedsConfirmation,
    /// The items to prune differ from those that were confirmed. Nothing was removed.
    ItemsChanged,
    /// The host, backend or engine does not support this operation.
    Unsupported,
    /// A program that the operation needs is not installed.
    MissingTool,
    /// A file that Slipway stored is missing or damaged.
    Damaged,
    /// A newer Slipway stored the machine, snapshot, sandbox or approval.
    NewerFormat,
    /// The cluster was created with other settings, which kind cannot change.
    ClusterDiffers,
    /// The machine must be restarted first, for example to apply changed settings.
    NeedsRestart,
    /// The host cannot listen on a port, usually because another program uses it.
    PortUnavailable,
    /// The guest or its virtual machine monitor (VMM) crashed.
    GuestCrashed,
    /// The guest crashed because of a known bug in QEMU's emulator. Starting it again usually
    /// works.
    EmulatorCrashed,
    /// The guest cannot reach the server of its shared files.
    SharesFailed,
    /// The container engine failed to start.
    EngineFailed,
    /// A `provision` script failed.
    ProvisionFailed,
    /// The engine could not pull an image.
    PullFailed,
    /// A cluster or its ingress controller could not be created.
    ClusterFailed,
    /// Any other failure.
    #[serde(other)]
    Failed,
}

impl ErrorCode {
    /// The code of any error that an operation returns.
    pub fn of(error: &anyhow::Error) -> Self {
        match error.downcast_ref::<Failure>() {
            Some(failure) => failure.code,
            None if error.is::<BadInput>() => Self::BadInput,
            None if is_of_a_full_disk(error) => Self::DiskFull,
            None => Self::Failed,
        }
    }
}

/// A failure that a caller may act on. It can be found in an error with `downcast_ref`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub struct Failure {
    /// The kind of failure, for programs.
    pub code: ErrorCode,
    /// What is wrong.
    pub cause: String,
    /// How to fix the problem. It is empty if the cause already says so.
    pub hint: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hint.as_str() {
            "" => write!(formatter, "{}", self.cause),
            // The cause ends with a log, and the hint must not look like part of it.
            hint if self.cause.contains('\n') => {
                write!(formatter, "{}\nhint: {hint}", self.cause.trim_end())
            }
            hint => write!(formatter, "{}; {hint}", self.cause),
        }
    }
}

impl Failure {
    pub(crate) fn new(code: ErrorCode, cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { code, cause: cause.into(), hint: hint.into() }
    }

    pub(crate) fn ambiguous(cause: String, candidates: &[impl Borrow<str>]) -> Self {
        Self::new(ErrorCode::Ambiguous, cause, format!("name one of {}", candidates.join(", ")))
    }

    pub(crate) fn newer_format(what: impl fmt::Display, format: impl fmt::Display) -> Self {
        let cause = format!("{what} has format {format}, from a newer Slipway");
        Self::new(ErrorCode::NewerFormat, cause, "upgrade Slipway")
    }

    pub(crate) fn damaged(file: &Path, hint: impl Into<String>) -> Self {
        Self::new(ErrorCode::Damaged, format!("{} is damaged", file.display()), hint)
    }

    /// Flattens an error and its causes, to send it to another process.
    pub(crate) fn of(error: &anyhow::Error) -> Self {
        let mut cause = format!("{error:#}");
        if let Some(failure) = error.downcast_ref::<Self>() {
            cause = cause.replacen(&failure.to_string(), &failure.cause, 1);
        }
        Self::new(ErrorCode::of(error), text::printable(&cause), hint_of(error).unwrap_or_default())
    }
}

/// Strips control characters from the hint, since parts of it may come from the guest.
fn hint_of(error: &anyhow::Error) -> Option<String> {
    match error.downcast_ref::<Failure>() {
        Some(failure) if failure.hint.is_empty() => None,
        Some(failure) => Some(text::printable(&failure.hint)),
        None => is_of_a_full_disk(error).then(|| FULL_DISK_HINT.into()),
    }
}

/// An error, as reported in JSON output and API responses.
#[derive(Debug, Serialize, JsonSchema)]
pub struct ErrorReport {
    /// The kind of failure, for programs.
    pub code: ErrorCode,
    /// The full error message, including its causes and any hint.
    pub message: String,
    /// How to fix the problem, or null if the error has no separate hint.
    pub hint: Option<String>,
}

impl ErrorReport {
    /// The report's text has no control characters, so it is safe to print on a terminal.
    pub fn of(error: &anyhow::Error) -> Self {
        Self { code: ErrorCode::of(error), message: describe(error), hint: hint_of(error) }
    }

    /// Adds `--profile` to the commands that the report suggests.
    pub fn for_profile(self, profile: &str) -> Self {
        let qualify = |text: &str| {
            text::map_commands(text, |subcommand| {
                format!("slipway --profile {profile} {subcommand}")
            })
        };
        Self { message: qualify(&self.message), hint: self.hint.as_deref().map(qualify), ..self }
    }
}

/// Bad usage or configuration, found before anything was changed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// Returns a [`BadInput`] error, formatted like `format!`.
macro_rules! bad_input {
    ($($message:tt)*) => {
        return Err($crate::model::error::BadInput(format!($($message)*)).into())
    };
}
pub(crate) use bad_input;

/// Standard output has no reader left, as after `| head`.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct OutputClosed;

fn is_of_a_full_disk(error: &anyhow::Error) -> bool {
    let is_full = |cause: &io::Error| {
        matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    };
    error.chain().filter_map(|cause| cause.downcast_ref()).any(is_full)
}

/// Formats the error with its causes, and adds a hint if the disk is full.
pub fn describe(error: &anyhow::Error) -> String {
    let hint = is_of_a_full_disk(error).then_some(FULL_DISK_HINT);
    // Parts of a message may have come from the guest.
    text::printable(format!("{error:#}\n{}", hint.unwrap_or_default()).trim_end())
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn an_error_keeps_its_code_and_hint_in_another_process() {
        let crash = anyhow!(Failure::new(ErrorCode::GuestCrashed, "it has panicked", "start it"));
        let full_disk = anyhow!(io::Error::from(ErrorKind::StorageFull));
        for (error, code, cause, hint) in [
            (crash, ErrorCode::GuestCrashed, "saving: it has panicked", Some("start it")),
            (full_disk, ErrorCode::DiskFull, "saving: no storage space", Some(FULL_DISK_HINT)),
            (anyhow!("a\x1bb"), ErrorCode::Failed, &text::printable("saving: a\x1bb"), None),
        ] {
            let sent = serde_json::to_string(&Failure::of(&error.context("saving"))).unwrap();
            let received: Failure = serde_json::from_str(&sent).unwrap();
            assert_eq!(received.cause, cause);
            let report = ErrorReport::of(&received.into());
            assert_eq!((report.code, report.hint.as_deref()), (code, hint));
        }
    }
}
