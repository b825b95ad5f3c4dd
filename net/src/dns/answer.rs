//! Addresses come from the host's own resolver, which knows its hosts file and its VPN's domains.
//! It has no call for other records, so those are asked of the host's name servers.

use std::net::{IpAddr, SocketAddr};

use dns_lookup::{AddrInfoHints, LookupErrorKind};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use super::upstream;
use crate::GATEWAY;

const NAMES_OF_THE_HOST: [&str; 2] = ["host.docker.internal", "host.slipway.internal"];
/// The host's resolver does not tell the real one, and a VPN may change the answer at any time.
const TIME_TO_LIVE: u32 = 5;
const PLAIN_DATAGRAM_BYTES: u16 = 512;
/// No honest query is longer, and parsing one that is would be work for nothing.
const MAX_QUERY_BYTES: usize = 1232;

pub(super) enum Transport {
    Datagram,
    Stream,
}

pub(super) fn to(
    query: &[u8],
    transport: Transport,
    name_servers: &[SocketAddr],
) -> Option<Vec<u8>> {
    if query.len() > MAX_QUERY_BYTES {
        return None;
    }
    let parsed = Packet::parse(query).ok()?;
    let [question] = &parsed.questions[..] else { return None };
    let mut reply = Packet::new_reply(parsed.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());

    let name = question.qname.to_string().to_ascii_lowercase();
    let wants_address = matches!(question.qtype, QTYPE::TYPE(TYPE::A | TYPE::AAAA));
    let addresses = if NAMES_OF_THE_HOST.contains(&name.as_str()) {
        Some(Ok(vec![GATEWAY.into()]))
    } else {
        (wants_address && name_servers.is_empty()).then(|| look_up(&name))
    };
    let forwarded = addresses.is_none().then(|| upstream::ask(query, name_servers)).flatten();
    match addresses {
        Some(Ok(addresses)) => {
            reply.answers.extend(addresses.iter().filter_map(|a| record(question, *a)))
        }
        Some(Err(code)) => *reply.rcode_mut() = code,
        None if forwarded.is_none() => *reply.rcode_mut() = RCODE::ServerFailure,
        None => {}
    }
    let answer = forwarded.or_else(|| reply.build_bytes_vec_compressed().ok())?;

    let room = match transport {
        Transport::Datagram => {
            parsed.opt().map_or(0, |opt| opt.udp_packet_size).max(PLAIN_DATAGRAM_BYTES)
        }
        Transport::Stream => u16::MAX,
    };
    if answer.len() <= usize::from(room) {
        return Some(answer);
    }
    reply.answers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec().ok()
}

fn record<'a>(question: &Question<'a>, address: IpAddr) -> Option<ResourceRecord<'a>> {
    let data = match (question.qtype, address) {
        (QTYPE::TYPE(TYPE::A), IpAddr::V4(address)) => RData::A(address.into()),
        (QTYPE::TYPE(TYPE::AAAA), IpAddr::V6(address)) => RData::AAAA(address.into()),
        _ => return None,
    };
    Some(ResourceRecord::new(question.qname.clone(), CLASS::IN, TIME_TO_LIVE, data))
}

/// Asks for both families, since only then does "none" mean that the name does not exist.
fn look_up(name: &str) -> Result<Vec<IpAddr>, RCODE> {
    // The resolver would take a name such as `1234` for an address.
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.split('.').all(is_number) || !name.bytes().all(is_plain) {
        return Err(RCODE::NameError);
    }
    let hints = AddrInfoHints { socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    match dns_lookup::getaddrinfo(Some(name), None, Some(hints)) {
        Ok(found) => {
            let mut addresses: Vec<IpAddr> =
                found.flatten().map(|info| info.sockaddr.ip()).collect();
            addresses.dedup();
            Ok(addresses)
        }
        Err(error) => match error.kind() {
            LookupErrorKind::NoName => Err(RCODE::NameError),
            LookupErrorKind::NoData => Ok(Vec::new()),
            _ => Err(RCODE::ServerFailure),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use simple_dns::Name;
    use simple_dns::rdata::OPT;

    use super::*;

    #[test]
    fn fuzz_dns() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        let servers = [server.local_addr().unwrap()];
        std::thread::spawn(move || {
            let mut query = [0; 4096];
            while let Ok((length, client)) = server.recv_from(&mut query) {
                query[2] = 0x80;
                let _ = server.send_to(&query[..2 * length], client);
            }
        });
        let seed = |(name, kind): (&str, TYPE)| {
            let mut query = Packet::new_query(7);
            let name = Name::new_unchecked(name);
            let address = RData::A(GATEWAY.into());
            query.answers.push(ResourceRecord::new(name.clone(), CLASS::IN, 1, address));
            query.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
            *query.opt_mut() =
                Some(OPT { opt_codes: Vec::new(), udp_packet_size: 600, version: 0 });
            query.build_bytes_vec_compressed().unwrap()
        };
        let seeds = [(NAMES_OF_THE_HOST[0], TYPE::A), ("a.test", TYPE::SRV)].map(seed);
        slipway_fuzzing::run(&seeds, |query| {
            if let Some(answer) = to(query, Transport::Datagram, &servers) {
                assert_eq!(answer[..2], query[..2]);
            }
        });
    }
}
