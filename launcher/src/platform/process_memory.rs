//! The memory use of a process and its children.

use std::fs;

use nix::unistd::Pid;

/// Returns the proportional set size, in which a shared page counts once. Only Linux reports it.
pub fn of_tree(process: Pid) -> Option<u64> {
    let sums = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).ok()?;
    let kib = sums.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"))?;
    let threads = fs::read_dir(format!("/proc/{process}/task")).ok()?.flatten();
    let lists: Vec<_> =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    let children = lists.iter().flat_map(|list| list.split_whitespace()).flat_map(str::parse);
    let bytes = kib.trim().parse::<u64>().ok()? << 10;
    let bytes_of_children: u64 = children.map(Pid::from_raw).filter_map(of_tree).sum();
    Some(bytes + bytes_of_children)
}
