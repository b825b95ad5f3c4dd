//! The phases of a supervised machine. Only the [lifecycle task](super::lifecycle) changes them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The guest has not answered since it booted or was restored.
    Starting,
    /// The guest's agent has answered. The engine may still be starting.
    Running,
    /// A snapshot, a suspension or a step of a merge is under way, and may pause the guest.
    Saving,
    /// The guest's memory is saved. The guest is paused, and must never run again in this VMM.
    Suspended,
    /// The machine was idle. A client wakes it.
    Asleep,
    /// The guest runs again, and clients wait until its clock is set.
    Waking,
    Stopping,
}

impl Phase {
    /// Whether clients of the guest have to wait.
    pub fn is_asleep(self) -> bool {
        matches!(self, Self::Asleep | Self::Waking)
    }

    pub fn is_stopping(self) -> bool {
        matches!(self, Self::Suspended | Self::Stopping)
    }
}

/// How to stop the guest. `AtOnce` sorts after `Cleanly`, so the greater request wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Cleanly,
    AtOnce,
}
