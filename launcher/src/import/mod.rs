//! `import`: moving over from other tools.

mod colima;
mod docker;

pub use self::colima::run as colima;
pub use self::docker::run as docker;
