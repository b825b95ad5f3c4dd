//! What a line of the guest's console means.

/// RCU stall reports are not progress: a kernel with a stuck CPU repeats them forever.
pub fn shows_progress(line: &str) -> bool {
    !line.contains("] rcu: ")
}
