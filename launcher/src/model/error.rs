//! How a failure reaches the user.

use std::io::{self, ErrorKind};

use schemars::JsonSchema;
use serde::Serialize;

use super::text;

pub const FULL_DISK_HINT: &str = "The disk is full. Free some space, or set SLIPWAY_HOME to a \
                                  directory on a larger disk, and run the command again.";

/// What kind of failure it is. These words are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// Bad usage or settings. Nothing was changed.
    BadInput,
    /// The profile has no machine.
    NoMachine,
    /// No sandbox has this name.
    NoSandbox,
    /// The machine exists, and is not running.
    NotRunning,
    /// The machine is asleep, and the caller was not to wake it.
    Asleep,
    /// A request to the dashboard's server lacks its token, or comes from another site.
    Forbidden,
    /// The machine is running, and does not answer.
    Unresponsive,
    /// The host cannot run a guest in the way that was asked for.
    NoVirtualization,
    /// The machine's sockets would have paths that clients cannot use.
    SocketPath,
    /// A disk of the host is full.
    DiskFull,
    /// Any other.
    Failed,
}

/// A failure that a caller may act on. It can be found in an error with `downcast_ref`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}; {hint}")]
pub struct Failure {
    /// For programs.
    pub code: ErrorCode,
    /// What is wrong.
    pub cause: String,
    /// What the user can do about it.
    pub hint: String,
}

impl Failure {
    pub(crate) fn new(code: ErrorCode, cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { code, cause: cause.into(), hint: hint.into() }
    }
}

/// Any error, as it is given in JSON.
#[derive(Debug, Serialize, JsonSchema)]
pub struct ErrorReport {
    /// For programs.
    pub code: ErrorCode,
    /// With its causes, and with any hint.
    pub message: String,
    /// The hint alone, if the error has it apart.
    pub hint: Option<String>,
}

impl ErrorReport {
    /// No text in it can steer a terminal.
    pub fn of(error: &anyhow::Error) -> Self {
        let (code, hint) = match error.downcast_ref::<Failure>() {
            Some(failure) => (failure.code, Some(text::printable(&failure.hint))),
            None if error.is::<BadInput>() => (ErrorCode::BadInput, None),
            None if is_of_a_full_disk(error) => (ErrorCode::DiskFull, Some(FULL_DISK_HINT.into())),
            None => (ErrorCode::Failed, None),
        };
        Self { code, message: describe(error), hint }
    }

    /// Makes the commands that it suggests act on `profile`.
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

/// The error with its causes, and a hint where that follows from the cause alone.
pub fn describe(error: &anyhow::Error) -> String {
    let hint = is_of_a_full_disk(error).then_some(FULL_DISK_HINT);
    // Parts of a message may have come from the guest.
    text::printable(format!("{error:#}\n{}", hint.unwrap_or_default()).trim_end())
}
