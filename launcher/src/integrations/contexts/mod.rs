//! A machine's entries in the user's Docker configuration and kubeconfig.
//!
//! Each entry carries a mark that names its machine, and for Docker the context that was current before
//! it. So we never touch an entry that is not ours, and machines can stop in any order.

pub mod docker;
pub mod kube;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::store::Machine;

/// When a machine's context is made the current one.
#[derive(Clone, Copy, PartialEq)]
pub enum Switch {
    Always,
    /// Only when it is new: the user may have switched away from an existing context on purpose.
    IfNew,
    Never,
}

impl Switch {
    fn applies(self, is_new: bool) -> bool {
        self == Self::Always || self == Self::IfNew && is_new
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Mark {
    /// The machine's directory.
    machine: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    previous: String,
}

impl Mark {
    fn new(machine: &Machine, previous: String) -> Self {
        Self { machine: machine.directory.display().to_string(), previous }
    }

    fn read(value: &Value) -> Option<Self> {
        Self::deserialize(value).ok()
    }

    fn is_of(&self, machine: &Machine) -> bool {
        machine.directory == std::path::Path::new(&self.machine)
    }

    /// Whether the machine was removed without `slipway delete`, which frees the name for another.
    fn is_orphaned(&self) -> bool {
        !std::path::Path::new(&self.machine).exists()
    }
}
