//! The user's other tools: kubectl, Docker's client, SSH, the login session and other engines.

pub mod autostart;
pub mod clients;
pub mod contexts;
pub mod import;
pub mod ssh;
pub mod trust;
