//! `import`: moving over from other tools.

mod colima;
mod docker;

pub use self::colima::run as colima;
#[cfg(test)]
pub use self::colima::translate;
pub use self::docker::run as docker;
