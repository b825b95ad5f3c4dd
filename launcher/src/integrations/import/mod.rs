//! Moving over from other tools.

pub mod colima;
pub mod docker;
