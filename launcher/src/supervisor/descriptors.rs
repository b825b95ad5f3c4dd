//! Refuses clients before they take the descriptors that control requests and shares need.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use slipway_net::DescriptorReserve;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub fn admit<T: AsRawFd>(descriptor: T) -> io::Result<T> {
    static RESERVE: LazyLock<DescriptorReserve> = LazyLock::new(DescriptorReserve::of_this_process);
    static LAST_LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    RESERVE.admit(descriptor).inspect_err(|cause| {
        let mut last = LAST_LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|time| time.elapsed() > LOG_INTERVAL) {
            tracing::warn!("clients are refused: {cause}");
            *last = Some(Instant::now());
        }
    })
}

/// Fails if only reserved file descriptors are left.
pub fn check_room() -> io::Result<()> {
    admit(io::stderr().as_fd().try_clone_to_owned()?).map(drop)
}
