//! The settings of `slipway.yaml`. Each value is checked as it is parsed.

mod allowance;
mod approval;
pub(crate) mod certificates;
pub(crate) mod cluster;
pub(crate) mod consent;
mod effects;
pub(crate) mod environment;
pub(crate) mod git;
pub(crate) mod isolation;
mod kubernetes;
mod layers;
mod mount;
mod origins;
pub(crate) mod proxy_logins;
mod schema;
mod settings;
pub(crate) mod shares;
mod spec;
mod table;
mod temporary;
pub(crate) mod values;

pub use self::allowance::{Allowance, Allowed, Secret, SecretHost};
pub(crate) use self::kubernetes::anchored;
pub use self::kubernetes::{Kubernetes, Loadable, Section};
pub(crate) use self::layers::{Layers, Origin, PROJECT_FILE, Project, Resolved, SettingsFile};
pub use self::mount::Mount;
pub(crate) use self::mount::MountRules;
pub use self::origins::Origins;
pub use self::schema::schema;
pub use self::settings::{
    DaemonSettings, Environment, Mirrors as PackageMirrors, RegistryMirrors, Runner, Script,
    Settings, Tool,
};
pub(crate) use self::spec::MachineSpec;
pub use self::table::{Several, Table};
pub use self::values::{
    ClockSlowdown, Cpus, DiskSize, FilePath, Host, IdleSleep, ImageName, Kernel, Line, Memory,
    Name, NameServer, Names, Registry, RegistryName, Seconds, Sha256, Switch, Url, Variable,
    Version,
};
pub use crate::model::backend::{BackendChoice, Slowdown};
pub use crate::model::engine::EngineKind;
pub use crate::model::ports::Exposure;
pub use crate::model::size::Size;

/// Every setting with its default, and a comment on each.
pub const COMMENTED_DEFAULTS: &str = include_str!("default.yaml");
