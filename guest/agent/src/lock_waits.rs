//! virtio-fs cannot interrupt a request, so the agent cancels the lock wait of a thread that has
//! received a signal.

use std::fs;
use std::path::Path;

use slipway_guest::replay::Query;

use crate::share_access::ask;

/// FUSE sleeps interruptibly until a signal comes, and uninterruptibly from then on. An `EINTR`
/// with no signal would reach the program as the kernel's own `ERESTARTSYS`.
fn is_signalled(thread: &str) -> bool {
    let status = fs::read_to_string(format!("/proc/{thread}/status"));
    status.is_ok_and(|text| text.contains("\nState:\tD"))
}

/// Returns whether any thread is waiting for a lock.
pub fn interrupt_the_signalled(root: &Path) -> bool {
    let waits = ask(root, Query::Waits);
    for line in String::from_utf8_lossy(&waits).lines() {
        if let Some((thread, number)) = line.split_once(' ')
            && let Ok(number) = number.parse()
            && is_signalled(thread)
        {
            ask(root, Query::Interrupt(number));
        }
    }
    !waits.is_empty()
}
