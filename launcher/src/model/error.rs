//! How a failure reaches the user.

use std::io::{self, ErrorKind};

use super::text;

pub const FULL_DISK_HINT: &str = "The disk is full. Free some space, or set SLIPWAY_HOME to a \
                                  directory on a larger disk, and run the command again.";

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

/// The error with its causes, and the hint where that follows from the cause alone.
pub fn describe(error: &anyhow::Error) -> String {
    let is_full = |cause: &io::Error| {
        matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    };
    let hint = error
        .chain()
        .filter_map(|cause| cause.downcast_ref())
        .any(is_full)
        .then_some(FULL_DISK_HINT);
    // Parts of a message may have come from the guest.
    text::printable(format!("{error:#}\n{}", hint.unwrap_or_default()).trim_end())
}
