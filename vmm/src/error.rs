use std::fmt::Display;

/// What the VMM was doing, and why it could not.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: String,
    cause: String,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(action: impl Display, cause: impl Display) -> Self {
        Self { action: action.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn unexpected(exit: &kvm_ioctls::VcpuExit) -> Self {
        Self::new("run the guest", format!("KVM stopped it with {exit:?}"))
    }
}

pub(crate) trait During<T> {
    /// `action` completes the sentence "cannot …".
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> During<T> for std::result::Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(action, cause))
    }
}
