//! Reports the state and the logs of a machine and its host.

pub mod bug_report;
pub mod doctor;
pub mod events;
pub mod logs;
pub mod selftest;
pub mod status;
pub mod usage;
