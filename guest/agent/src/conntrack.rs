//! Asks the kernel's connection tracking for the client behind a masqueraded connection.
//!
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use slipway_guest::protocol::Flow;
use socket2::{Domain, Protocol, Socket, Type};

/// `IPCTNL_MSG_CT_GET` of `NFNL_SUBSYS_CTNETLINK`.
const GET_CONNECTION: u16 = 0x0101;
const NETLINK_HEADER_BYTES: usize = 16;
/// The netlink header and `struct nfgenmsg`.
const HEADERS_BYTES: usize = NETLINK_HEADER_BYTES + 4;
const NESTED: u16 = 0x8000;
const KIND_MASK: u16 = 0x3fff;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (4 + value.len()) as u16;
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes()[..], value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let header: &[u8; 4] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([header[0], header[1]]));
        let kind = u16::from_ne_bytes([header[2], header[3]]) & KIND_MASK;
        let value = attributes.get(4..length)?;
        if kind == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn tuple(kind: u16, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let address = |ip: IpAddr, ipv4_kind: u16, ipv6_kind: u16| match ip {
        IpAddr::V4(ip) => attribute(ipv4_kind, &ip.octets()),
        IpAddr::V6(ip) => attribute(ipv6_kind, &ip.octets()),
    };
    let addresses = [
        address(from.ip(), CTA_IP_V4_SRC, CTA_IP_V6_SRC),
        address(to.ip(), CTA_IP_V4_DST, CTA_IP_V6_DST),
    ];
    let ports = [
        attribute(CTA_PROTO_NUM, &[libc::IPPROTO_TCP as u8]),
        attribute(CTA_PROTO_SRC_PORT, &from.port().to_be_bytes()),
        attribute(CTA_PROTO_DST_PORT, &to.port().to_be_bytes()),
    ];
    let parts = [
        attribute(NESTED | CTA_TUPLE_IP, &addresses.concat()),
        attribute(NESTED | CTA_TUPLE_PROTO, &ports.concat()),
    ];
    attribute(NESTED | kind, &parts.concat())
}

/// Only the reply direction of a tracked connection has the translated source.
fn query(flow: Flow) -> Vec<u8> {
    let reply_tuple = tuple(CTA_TUPLE_REPLY, flow.destination, flow.source);
    let family = if flow.source.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut message: Vec<u8> = Vec::new();
    message.extend(((HEADERS_BYTES + reply_tuple.len()) as u32).to_ne_bytes());
    message.extend(GET_CONNECTION.to_ne_bytes());
    message.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    message.resize(NETLINK_HEADER_BYTES, 0);
    message.extend([family as u8, 0, 0, 0]);
    message.extend(reply_tuple);
    message
}

fn source_in(answer: &[u8]) -> Option<SocketAddr> {
    let original = find(answer.get(HEADERS_BYTES..)?, CTA_TUPLE_ORIG)?;
    let addresses = find(original, CTA_TUPLE_IP)?;
    let ip = match find(addresses, CTA_IP_V4_SRC) {
        Some(octets) => IpAddr::from(*octets.first_chunk::<4>()?),
        None => IpAddr::from(*find(addresses, CTA_IP_V6_SRC)?.first_chunk::<16>()?),
    };
    let port = find(find(original, CTA_TUPLE_PROTO)?, CTA_PROTO_SRC_PORT)?;
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port.first_chunk::<2>()?)))
}

/// The error number, if the answer is an error.
fn error_in(answer: &[u8]) -> Option<i32> {
    let kind = u16::from_ne_bytes(*answer.get(4..)?.first_chunk::<2>()?);
    let code = i32::from_ne_bytes(*answer.get(NETLINK_HEADER_BYTES..)?.first_chunk::<4>()?);
    (i32::from(kind) == libc::NLMSG_ERROR).then_some(code.saturating_neg())
}

/// Queries the calling thread's network namespace. `None` if the connection is not tracked there.
pub fn original_source(flow: Flow) -> Result<Option<SocketAddr>> {
    let netfilter = Protocol::from(libc::NETLINK_NETFILTER);
    let mut kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(netfilter))?;
    kernel.send(&query(flow))?;
    let mut buffer = vec![0; 8 << 10];
    let length = kernel.read(&mut buffer)?;
    let answer = &buffer[..length];
    match error_in(answer) {
        None => Ok(source_in(answer)),
        Some(libc::ENOENT) => Ok(None),
        Some(code) => {
            Err(io::Error::from_raw_os_error(code)).context("cannot query connection tracking")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_that_of_the_original_direction() {
        for addresses in [
            ["172.17.0.2:4000", "192.168.211.2:4001", "192.168.211.80:80"],
            ["[fd00::2]:4000", "[fd53::2]:4001", "[fd53::1]:80"],
        ] {
            let [client, source, destination] =
                addresses.map(|text| text.parse::<SocketAddr>().unwrap());
            let mut answer = query(Flow { source, destination });
            assert_eq!(source_in(&answer), None);
            answer.extend(tuple(CTA_TUPLE_ORIG, client, destination));
            assert_eq!((error_in(&answer), source_in(&answer)), (None, Some(client)));
        }
    }
}
