//! A cluster's Service and pod ranges. A packet for them leaves a node only while the node lacks
//! its rules or routes, and the guest's default route would take it to the user's LAN or VPN.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use ipnet::IpNet;

use crate::tool;

/// Higher than any other route's metric, so that an engine network or a user's route wins.
const METRIC: &str = "65000";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range(pub IpNet);

impl Range {
    /// Clears the bits after the prefix, which kubeadm accepts and Linux does not.
    pub fn parse(text: &str) -> Option<Self> {
        let network: IpNet = text.parse().ok()?;
        (network.prefix_len() > 0).then(|| Self(network.trunc()))
    }

    /// The ranges in kubeadm's configuration, which has the kind file's patches applied.
    pub fn all_in(configuration: &str) -> BTreeSet<Self> {
        let settings = configuration.lines().filter_map(|line| line.trim().split_once(':'));
        let subnets = settings.filter(|(key, _)| matches!(*key, "podSubnet" | "serviceSubnet"));
        let words = subnets.flat_map(|(_, value)| value.split([',', ' ', '"', '\'']));
        words.filter_map(Self::parse).collect()
    }

    fn change_route(self, verb: &str) -> Result<()> {
        let range = self.to_string();
        tool::run(&["ip", "route", verb, "unreachable", &range, "metric", METRIC]).map(drop)
    }

    pub fn block(self) -> Result<()> {
        self.change_route("replace")
    }

    pub fn unblock(self) -> Result<()> {
        self.change_route("delete")
    }
}

impl fmt::Display for Range {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_families_are_read_from_kubeadms_configuration() {
        let configuration = "networking:\n  podSubnet: 10.244.0.1/16,fd00:10:244::/56\n  \
            serviceSubnet: \"10.96.0.0/16,fd00:10:96::1/112\"\n  other: 10.1.0.0/16\n";
        let ranges: Vec<_> = Range::all_in(configuration).iter().map(Range::to_string).collect();
        assert_eq!(
            ranges,
            ["10.96.0.0/16", "10.244.0.0/16", "fd00:10:96::/112", "fd00:10:244::/56"]
        );
        for refused in ["0.0.0.0/0", "::/0", "10.0.0.0/33", "10.0.0.0", "default"] {
            assert_eq!(Range::parse(refused), None, "{refused}");
        }
    }
}
