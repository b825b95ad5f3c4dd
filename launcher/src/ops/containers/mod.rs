//! Lists and controls containers, and opens shells and tunnels into them.

pub mod debug;
pub mod listing;
pub mod log_lines;
pub mod tunnels;
