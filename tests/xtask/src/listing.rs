//! Reads what test programs print for `--list`.

use std::collections::BTreeSet;

/// Makes the end-to-end suite add a line `NAME: tool` for each tool that the listed tests need.
pub const TOOLS_VARIABLE: &str = "SLIPWAY_TEST_LIST_TOOLS";

pub fn test_names(listing: &str) -> Vec<&str> {
    listing.lines().filter_map(|line| line.strip_suffix(": test")).map(str::trim_end).collect()
}

pub fn tools(listing: &str) -> BTreeSet<&str> {
    listing.lines().filter_map(|line| line.strip_suffix(": tool")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_and_tools_are_told_from_other_lines() {
        let listing = "a::b: test\n\n1 test, 0 benchmarks\nnpm: tool\nqemu::c : test\nnpm: tool";
        assert_eq!(test_names(listing), ["a::b", "qemu::c"]);
        assert_eq!(Vec::from_iter(tools(listing)), ["npm"]);
    }
}
