//! Classifies an address as host, link-local, private, public or unroutable.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::{GATEWAY, GATEWAY_IPV6, HOST_LOOPBACK, IPV6_PREFIX_LENGTH, PREFIX_LENGTH};

/// The well-known NAT64 /96 prefix. A translator maps each address to the IPv4 address in its last
/// 32 bits.
const NAT64_PREFIX: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);
/// The metadata services of Alibaba, Azure and Oracle that are outside the link-local range.
const METADATA_IPV4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];
/// The /32 prefixes of the IPv6 metadata services of Amazon, Google and Oracle.
const METADATA_IPV6: [[u16; 2]; 3] = [[0xfd00, 0xec2], [0xfd20, 0xce], [0xfd00, 0xc1]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    /// The host's loopback.
    Host,
    /// Link-local and cloud metadata addresses, which serve credentials.
    LinkLocal,
    Private,
    Public,
    /// The address is on the guest's link, or is not a single remote host.
    Nowhere,
}

impl Scope {
    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::of_ipv4(address),
            IpAddr::V6(address) => Self::of_ipv6(address),
        }
    }

    fn of_ipv4(address: Ipv4Addr) -> Self {
        let is_on_the_link = (address.to_bits() ^ GATEWAY.to_bits()) >> (32 - PREFIX_LENGTH) == 0;
        let is_not_one_remote_host = address.is_loopback()
            || address.is_multicast()
            || address.is_broadcast()
            || address.octets()[0] == 0;
        // Carrier-grade NAT and Tailscale use 100.64.0.0/10. 198.18.0.0/15 stays public, since some
        // VPNs give every name an address there.
        let is_reserved =
            matches!(address.octets(), [100, 64..128, ..] | [192, 0, 0, _] | [240..=255, ..]);
        match address {
            GATEWAY | HOST_LOOPBACK => Self::Host,
            _ if is_on_the_link || is_not_one_remote_host => Self::Nowhere,
            _ if address.is_link_local() || METADATA_IPV4.contains(&address.octets()) => {
                Self::LinkLocal
            }
            _ if address.is_private() || is_reserved => Self::Private,
            _ => Self::Public,
        }
    }

    fn of_ipv6(address: Ipv6Addr) -> Self {
        let is_in = |network: Ipv6Addr, bits: u8| {
            (address.to_bits() ^ network.to_bits()) >> (128 - bits) == 0
        };
        // `to_ipv4` also takes `::` and `::1`. A host's socket would dial a mapped address by IPv4.
        let is_not_one_remote_host = address.to_ipv4().is_some()
            || address.is_multicast()
            || address.is_unicast_link_local();
        // Site-local addresses, and the local-use NAT64 prefix.
        let is_reserved =
            matches!(address.segments(), [0xfec0..=0xfeff, ..] | [0x64, 0xff9b, 1, ..]);
        match address {
            GATEWAY_IPV6 => Self::Host,
            _ if is_in(GATEWAY_IPV6, IPV6_PREFIX_LENGTH) || is_not_one_remote_host => Self::Nowhere,
            _ if METADATA_IPV6.iter().any(|prefix| address.segments().starts_with(prefix)) => {
                Self::LinkLocal
            }
            _ if address.is_unique_local() || is_reserved => Self::Private,
            _ if is_in(NAT64_PREFIX, 96) => {
                match Self::of_ipv4(Ipv4Addr::from_bits(address.to_bits() as u32)) {
                    Self::Host => Self::Nowhere,
                    scope => scope,
                }
            }
            _ => Self::Public,
        }
    }
}

/// Translates an address that the guest dialled into the one that the host must dial. Returns
/// `None` if it is unroutable.
pub(super) fn host_address(dialled: SocketAddr) -> Option<SocketAddr> {
    let address = match (Scope::of(dialled.ip()), dialled.ip()) {
        (Scope::Nowhere, _) => return None,
        (Scope::Host, IpAddr::V4(_)) => Ipv4Addr::LOCALHOST.into(),
        (Scope::Host, IpAddr::V6(_)) => Ipv6Addr::LOCALHOST.into(),
        (_, remote) => remote,
    };
    Some(SocketAddr::new(address, dialled.port()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_loopback_is_reached_only_as_the_gateway() {
        let on_host = |text: &str| {
            host_address(SocketAddr::new(text.parse().unwrap(), 1))
                .map(|address| address.ip().to_string())
        };
        assert_eq!(on_host("192.168.211.1").unwrap(), "127.0.0.1");
        assert_eq!(on_host("fd53:4c50:0:1::1").unwrap(), "::1");
        let refused = "127.0.0.1 127.9.9.9 0.0.0.0 224.0.0.1 255.255.255.255 192.168.211.7 :: ::1 \
            ::ffff:127.0.0.1 ::ffff:192.168.211.1 ::ffff:203.0.113.1 ::127.0.0.1 ff02::1 fe80::1 \
            fd53:4c50:0:1::7 64:ff9b::127.0.0.1 64:ff9b::192.168.211.1";
        for address in refused.split(' ') {
            assert_eq!(on_host(address), None, "{address}");
        }
        for elsewhere in ["203.0.113.1", "2001:db8::1", "fd00::1", "64:ff9b::cb00:7101"] {
            assert_eq!(on_host(elsewhere).unwrap(), elsewhere);
        }
    }

    #[test]
    fn private_addresses_are_known_in_each_form() {
        for (scope, addresses) in [
            (
                Scope::Private,
                "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 100.127.0.1 240.0.0.1 fd00::1 fec0::1 \
                 64:ff9b::10.0.0.1 64:ff9b:1::1",
            ),
            (Scope::LinkLocal, "169.254.7.7 64:ff9b::169.254.7.7 100.100.100.200 fd00:ec2::7"),
            (Scope::Public, "172.32.0.1 100.128.0.1 198.18.0.1 2001:db8::1 64:ff9b::203.0.113.1"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(Scope::of(address.parse().unwrap()), scope, "{address}");
            }
        }
    }
}
