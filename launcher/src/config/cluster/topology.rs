//! Counts a cluster's nodes, and refuses clusters that would not fit in the machine's memory.

use std::ops::Add;

use anyhow::Result;

use crate::model::error::bad_input;
use crate::model::size::Size;

/// What an idle machine and idle nodes need, with a little to spare.
const MACHINE_MIB: u64 = 400;
const CONTROL_PLANE_MIB: u64 = 700;
const WORKER_MIB: u64 = 250;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Topology {
    control_planes: u64,
    workers: u64,
}

impl Add for Topology {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            control_planes: self.control_planes + other.control_planes,
            workers: self.workers + other.workers,
        }
    }
}

impl Topology {
    /// As in kind, a node with no role is a control plane.
    pub fn of<'a>(roles: impl Iterator<Item = Option<&'a str>>) -> Self {
        roles.fold(Self::default(), |sum, role| {
            let workers = u64::from(role == Some("worker"));
            sum + Self { control_planes: 1 - workers, workers }
        })
    }

    /// The nodes' load, in units of one worker.
    pub fn weight(self) -> u64 {
        2 * self.control_planes + self.workers
    }

    pub fn needs_balancer(self) -> bool {
        self.control_planes > 1
    }

    pub fn check_fits(self, machine_bytes: u64) -> Result<()> {
        let Self { control_planes, workers } = self;
        let needed =
            (MACHINE_MIB + control_planes * CONTROL_PLANE_MIB + workers * WORKER_MIB) << 20;
        if needed > machine_bytes {
            bad_input!(
                "{control_planes} control plane and {workers} worker nodes, in all clusters together, \
                 need {}, and the machine has {}; raise it with `--memory {}`",
                Size(needed).roughly(),
                Size(machine_bytes),
                Size(needed.next_multiple_of(1 << 30))
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_add_up_to_their_weight_and_their_memory() {
        let of = |roles: &[&'static str]| Topology::of(roles.iter().copied().map(Some));
        let nodes = of(&["control-plane"; 3]) + of(&["worker"; 4]);
        assert_eq!(nodes.weight(), 10);
        let needed = (400 + 3 * 700 + 4 * 250) << 20;
        assert!(nodes.check_fits(needed).is_ok() && nodes.check_fits(needed - 1).is_err());
    }
}
