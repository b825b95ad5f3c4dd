//! Docker and kind in a small virtual machine. [`Slipway`] has all the operations of the `slipway`
//! command, and `examples/sandbox.rs` shows one in use.
//!
//! The modules are layers, here from the top down, and imports point only down.

#![warn(missing_docs)]
// Operations report to an observer.
#![deny(clippy::print_stderr, clippy::print_stdout)]

#[cfg(test)]
mod fuzzing;

mod api;

mod ops;

mod cluster;
mod integrations;
mod supervisor;

mod agent;
mod discovery;
mod driver;
mod engine;
mod http_relay;
mod kube_api;

pub mod config;
mod store;

mod model;
mod platform;

pub use self::api::{ApiSocket, Dashboard, openapi};
pub use self::config::shares::Shared;
pub use self::engine::StoredItem;
pub use self::integrations::autostart::ServiceManager;
pub use self::integrations::import::colima::ColimaImport;
pub use self::integrations::ssh::RemoteTerminal;
pub use self::model::backend::Backend;
pub use self::model::error::{BadInput, ErrorCode, ErrorReport, Failure, OutputClosed};
pub use self::model::ports::Protocol;
pub use self::ops::Slipway;
pub use self::ops::clients::connect::ClientEnvironment;
pub use self::ops::clusters::commands::ClusterSummary;
pub use self::ops::clusters::workloads::{
    ClusterDetails, IngressHost, NodeSummary, PodSummary, ServiceSummary,
};
pub use self::ops::containers::listing::{ContainerPort, ContainerSummary};
pub use self::ops::containers::log_lines::LogLines;
pub use self::ops::containers::tunnels::Endpoint;
pub use self::ops::diagnostics::doctor::Diagnosis;
pub use self::ops::diagnostics::events::Event;
pub use self::ops::diagnostics::selftest::{HostFacts, SelfTest, TrialResult, Verdict};
pub use self::ops::diagnostics::status::{State, Status};
pub use self::ops::diagnostics::usage::Usage;
pub use self::ops::helper::{block_on, run_helper};
pub use self::ops::lifecycle::snapshot::SnapshotSummary;
pub use self::ops::sandbox::named::{ExecOptions, SandboxOptions, SandboxSummary};
pub use self::ops::sandbox::run::options::{RunOptions, Workdir};
pub use self::ops::settings::isolate::RECORDED_LIST;
pub use self::ops::settings::resolve::Overrides;
pub use self::ops::storage::cache::CacheEntry;
pub use self::ops::storage::volume::{VolumeEntry, VolumePath, VolumeSummary};
pub use self::ops::storage::{Approval, Storage, StorageGroup, StorageKind};
pub use self::platform::activity::Activity;
pub use self::platform::logging::trace_to_stderr;
pub use self::platform::reporter::Observer;
pub use self::platform::yaml::to_string as to_yaml;
pub use self::store::DEFAULT_PROFILE;
pub use self::store::egress_log::Refusal;
pub use self::store::sandbox::SandboxState;
pub use self::supervisor::{NamesStatus, PortStatus};

/// Keeps text as text, on a terminal and in a shell.
pub mod text {
    pub use crate::model::text::{fish_word, printable, shell_word};
}
