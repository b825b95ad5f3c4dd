//! Where the guest may go.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{GATEWAY, GATEWAY_IPV6, HOST_LOOPBACK, IPV6_PREFIX_LENGTH, PREFIX_LENGTH};

/// Of 96 bits. A translator leads its addresses to the IPv4 address in their last 32.
const NAT64_PREFIX: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum EgressPolicy {
    /// Wherever the host can.
    #[default]
    Open,
    /// Neither to the host's loopback nor to link-local and unique local addresses, but for these.
    Restricted(Vec<Opening>),
    /// Not even to the host or a name server.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    Host,
    HostPort(u16),
    /// Where clouds keep their credentials. With IPv6 those are unique local addresses.
    LinkLocal,
}

/// What a dialled address is to the policy.
enum Scope {
    Host,
    LinkLocal,
    Remote,
    /// It is on the guest's own link, or is not one remote host.
    Nowhere,
}

fn scope_of_ipv4(address: Ipv4Addr) -> Scope {
    let is_on_the_link = (address.to_bits() ^ GATEWAY.to_bits()) >> (32 - PREFIX_LENGTH) == 0;
    let is_not_one_remote_host = address.is_loopback()
        || address.is_multicast()
        || address.is_broadcast()
        || address.octets()[0] == 0;
    match address {
        GATEWAY | HOST_LOOPBACK => Scope::Host,
        _ if is_on_the_link || is_not_one_remote_host => Scope::Nowhere,
        _ if address.is_link_local() => Scope::LinkLocal,
        _ => Scope::Remote,
    }
}

fn scope_of_ipv6(address: Ipv6Addr) -> Scope {
    let is_in =
        |network: Ipv6Addr, bits: u8| (address.to_bits() ^ network.to_bits()) >> (128 - bits) == 0;
    // `to_ipv4` also takes `::` and `::1`. A host's socket would dial a mapped address by IPv4.
    let is_not_one_remote_host =
        address.to_ipv4().is_some() || address.is_multicast() || address.is_unicast_link_local();
    match address {
        GATEWAY_IPV6 => Scope::Host,
        _ if is_in(GATEWAY_IPV6, IPV6_PREFIX_LENGTH) || is_not_one_remote_host => Scope::Nowhere,
        _ if address.is_unique_local() => Scope::LinkLocal,
        _ if is_in(NAT64_PREFIX, 96) => {
            match scope_of_ipv4(Ipv4Addr::from_bits(address.to_bits() as u32)) {
                Scope::Host => Scope::Nowhere,
                own => own,
            }
        }
        _ => Scope::Remote,
    }
}

impl EgressPolicy {
    /// The host's address for one that the guest has dialled, unless the guest may not go there.
    /// What has no port has port 0.
    pub fn host_address(&self, dialled: SocketAddr) -> Option<IpAddr> {
        let opens = |opening: Opening| match self {
            Self::Open => true,
            Self::Restricted(openings) => openings.contains(&opening),
            Self::Closed => false,
        };
        let (scope, loopback) = match dialled.ip() {
            IpAddr::V4(own) => (scope_of_ipv4(own), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(own) => (scope_of_ipv6(own), Ipv6Addr::LOCALHOST.into()),
        };
        match scope {
            Scope::Host => (opens(Opening::Host) || opens(Opening::HostPort(dialled.port())))
                .then_some(loopback),
            Scope::LinkLocal => opens(Opening::LinkLocal).then_some(dialled.ip()),
            Scope::Remote => (*self != Self::Closed).then_some(dialled.ip()),
            Scope::Nowhere => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_loopback_is_reached_only_as_the_gateway() {
        let egress = |text: &str| {
            let dialled = SocketAddr::new(text.parse().unwrap(), 1);
            EgressPolicy::Open.host_address(dialled).map(|own| own.to_string())
        };
        assert_eq!(egress("192.168.211.1").unwrap(), "127.0.0.1");
        assert_eq!(egress("fd53:4c50:0:1::1").unwrap(), "::1");
        let refused = "127.0.0.1 127.9.9.9 0.0.0.0 224.0.0.1 255.255.255.255 192.168.211.7 :: ::1 \
            ::ffff:127.0.0.1 ::ffff:192.168.211.1 ::ffff:203.0.113.1 ::127.0.0.1 ff02::1 fe80::1 \
            fd53:4c50:0:1::7 64:ff9b::127.0.0.1 64:ff9b::192.168.211.1";
        for address in refused.split(' ') {
            assert_eq!(egress(address), None, "{address}");
        }
        for elsewhere in ["203.0.113.1", "2001:db8::1", "fd00::1", "64:ff9b::cb00:7101"] {
            assert_eq!(egress(elsewhere).unwrap(), elsewhere);
        }
    }

    #[test]
    fn a_restricted_policy_opens_only_what_is_named() {
        for dialled in [
            "192.168.211.1:5432 192.168.211.1:22 169.254.7.7:80 203.0.113.1:80",
            "[fd53:4c50:0:1::1]:5432 [fd53:4c50:0:1::1]:22 [fd00:7::7]:80 [2001:db8::1]:80",
            "192.168.211.127:5432 192.168.211.127:22 [64:ff9b::169.254.7.7]:80 [64:ff9b::203.0.113.1]:80",
        ] {
            let reached = |egress: EgressPolicy| -> Vec<bool> {
                let all = dialled.split(' ');
                all.map(|own| egress.host_address(own.parse().unwrap()).is_some()).collect()
            };
            let with = |opening| reached(EgressPolicy::Restricted(vec![opening]));
            assert_eq!(reached(EgressPolicy::Closed), [false; 4]);
            assert_eq!(reached(EgressPolicy::Restricted(Vec::new())), [false, false, false, true]);
            assert_eq!(with(Opening::HostPort(5432)), [true, false, false, true]);
            assert_eq!(with(Opening::Host), [true, true, false, true]);
            assert_eq!(with(Opening::LinkLocal), [false, false, true, true]);
        }
    }
}
