//! Points the user's clients at a machine, and imports from other tools.

pub mod connect;
pub mod integrations;
pub mod nerdctl;
