//! Where the guest may go.

use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use crate::{GATEWAY, HOST_LOOPBACK, PREFIX_LENGTH};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum EgressPolicy {
    /// Wherever the host can.
    #[default]
    Open,
    /// Neither to the host's loopback nor to link-local addresses, but for these.
    Restricted(Vec<Opening>),
    /// Not even to the host or a name server.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    Host,
    HostPort(u16),
    LinkLocal,
}

impl EgressPolicy {
    /// The host's address for one that the guest has dialled, unless the guest may not go there.
    /// What has no port has port 0.
    pub fn host_address(&self, dialled: SocketAddrV4) -> Option<Ipv4Addr> {
        let opens = |opening: Opening| match self {
            Self::Open => true,
            Self::Restricted(openings) => openings.contains(&opening),
            Self::Closed => false,
        };
        let address = *dialled.ip();
        let port = dialled.port();
        if address == GATEWAY || address == HOST_LOOPBACK {
            let is_open = opens(Opening::Host) || opens(Opening::HostPort(port));
            return is_open.then_some(Ipv4Addr::LOCALHOST);
        }
        let is_on_the_link = (address.to_bits() ^ GATEWAY.to_bits()) >> (32 - PREFIX_LENGTH) == 0;
        let is_not_one_remote_host = address.is_loopback()
            || address.is_multicast()
            || address.is_broadcast()
            || address.octets()[0] == 0;
        let is_open = match address.is_link_local() {
            true => opens(Opening::LinkLocal),
            false => *self != Self::Closed,
        };
        (is_open && !is_on_the_link && !is_not_one_remote_host).then_some(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_loopback_is_reached_only_as_the_gateway() {
        let egress =
            |address: Ipv4Addr| EgressPolicy::Open.host_address(SocketAddrV4::new(address, 1));
        assert_eq!(egress(GATEWAY), Some(Ipv4Addr::LOCALHOST));
        for refused in
            ["127.0.0.1", "127.9.9.9", "0.0.0.0", "224.0.0.1", "255.255.255.255", "192.168.211.7"]
        {
            assert_eq!(egress(refused.parse().unwrap()), None, "{refused}");
        }
        let elsewhere = Ipv4Addr::new(203, 0, 113, 1);
        assert_eq!(egress(elsewhere), Some(elsewhere));
    }

    #[test]
    fn a_restricted_policy_opens_only_what_is_named() {
        let dialled =
            ["192.168.211.1:5432", "192.168.211.1:22", "169.254.7.7:80", "203.0.113.1:80"];
        let reached = |egress: EgressPolicy| {
            dialled.map(|own| egress.host_address(own.parse().unwrap()).is_some())
        };
        let with = |opening| reached(EgressPolicy::Restricted(vec![opening]));
        assert_eq!(reached(EgressPolicy::Closed), [false; 4]);
        assert_eq!(reached(EgressPolicy::Restricted(Vec::new())), [false, false, false, true]);
        assert_eq!(with(Opening::HostPort(5432)), [true, false, false, true]);
        assert_eq!(with(Opening::Host), [true, true, false, true]);
        assert_eq!(with(Opening::LinkLocal), [false, false, true, true]);
    }
}
