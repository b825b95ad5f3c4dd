//! What a line of the guest's console means.

/// A kernel with a stuck processor repeats its report of that for ever.
pub fn shows_progress(line: &str) -> bool {
    !line.contains("] rcu: ")
}
