use std::fmt::Display;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What the VMM was doing. Its source says why it could not.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}")]
pub struct Error {
    action: String,
    source: Cause,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(action: impl Display, cause: impl Into<Cause>) -> Self {
        Self { action: action.to_string(), source: cause.into() }
    }

    pub(crate) fn unexpected(exit: &kvm_ioctls::VcpuExit) -> Self {
        Self::new("run the guest", format!("KVM stopped it with {exit:?}"))
    }
}

pub(crate) trait During<T> {
    /// `action` completes the sentence "cannot …".
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<Cause>> During<T> for std::result::Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(action, cause))
    }
}
