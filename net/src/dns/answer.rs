//! Addresses come from the host's own resolver, which knows its hosts file and its VPN's domains.
//! It has no API for other record types, so those queries go to the host's name servers.

use std::net::{IpAddr, Ipv6Addr, UdpSocket};

use dns_lookup::{AddrInfoHints, LookupErrorKind};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use super::upstream;
use crate::egress::{Filter, is_plain_label};
use crate::{Config, DNS_PORT, GATEWAY, NAME_PROXY, within_domain};

/// Slipway's name for the host, and those of Docker Desktop, Podman, Colima and Rancher Desktop.
const NAMES_OF_THE_HOST: [&str; 7] = [
    "host.slipway.internal",
    "host.docker.internal",
    "gateway.docker.internal",
    "kubernetes.docker.internal",
    "host.containers.internal",
    "host.lima.internal",
    "host.rancher-desktop.internal",
];
/// The TTL is short, because the host's resolver does not report the real TTL and a VPN may change
/// the answer at any time.
const TIME_TO_LIVE: u32 = 5;
const PLAIN_DATAGRAM_BYTES: u16 = 512;
/// No legitimate query is longer, so longer ones are dropped without parsing.
const MAX_QUERY_BYTES: usize = 1232;

pub(super) enum Transport {
    Datagram,
    Stream,
}

pub(super) fn to(
    query: &[u8],
    transport: Transport,
    config: &Config,
    filter: &Filter,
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
    let name_servers = &config.name_servers;
    // A dot within a label would let another domain's name pass for an allowed one.
    let is_plain = question.qname.get_labels().iter().all(|label| is_plain_label(label.as_ref()));
    let is_refused = || !(is_plain || filter.passes_whole_queries()) || !filter.may_look_up(&name);
    let addresses = local_addresses(&name, config)
        .or_else(|| is_refused().then_some(Err(RCODE::NameError)))
        .or_else(|| (wants_address && name_servers.is_empty()).then(|| look_up(&name)));
    let forward = || match filter.passes_whole_queries() {
        true => upstream::ask(query, name_servers),
        false => upstream::ask(&question_alone(&parsed)?, name_servers),
    };
    let forwarded = if addresses.is_none() { forward() } else { None };
    let forwarded = forwarded.map(|response| match wants_address {
        true => without_unreachable_ipv6(&response).unwrap_or(response),
        false => response,
    });
    match addresses {
        Some(Ok(addresses)) => {
            reply.answers.extend(addresses.iter().filter_map(|ip| record(question, *ip)))
        }
        Some(Err(code)) => *reply.rcode_mut() = code,
        None if forwarded.is_none() => *reply.rcode_mut() = RCODE::ServerFailure,
        None => {}
    }
    let answer = forwarded.or_else(|| reply.build_bytes_vec_compressed().ok())?;
    if is_plain && wants_address {
        filter.learn(&name, || addresses_in(&answer));
    }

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

fn question_alone(query: &Packet) -> Option<Vec<u8>> {
    let mut bare = Packet::new_query(query.id());
    bare.set_flags(PacketFlag::RECURSION_DESIRED);
    bare.questions.clone_from(&query.questions);
    bare.build_bytes_vec().ok()
}

fn addresses_in(answer: &[u8]) -> Vec<IpAddr> {
    let address = |record: ResourceRecord| match record.rdata {
        RData::A(data) => Some(IpAddr::V4(data.address.into())),
        RData::AAAA(data) => Some(IpAddr::V6(data.address.into())),
        _ => None,
    };
    Packet::parse(answer)
        .into_iter()
        .flat_map(|packet| packet.answers)
        .filter_map(address)
        .collect()
}

/// Whether the host has a route to `address` now. The check sends no packet.
fn has_route(address: Ipv6Addr) -> bool {
    let source = || {
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
        socket.connect((address, DNS_PORT)).and_then(|()| socket.local_addr())
    };
    // A router may offer a default route and no address.
    let source_ip = source().map(|source| source.ip());
    matches!(source_ip, Ok(IpAddr::V6(ip)) if !ip.is_unicast_link_local())
}

/// Removes the IPv6 addresses that the host cannot reach from an upstream `answer`. Returns `None`
/// if there are none to remove.
fn without_unreachable_ipv6(answer: &[u8]) -> Option<Vec<u8>> {
    let mut parsed = Packet::parse(answer).ok()?;
    let count = parsed.answers.len();
    parsed.answers.retain(|record| match &record.rdata {
        RData::AAAA(data) => has_route(data.address.into()),
        _ => true,
    });
    if parsed.answers.len() == count {
        return None;
    }
    parsed.build_bytes_vec_compressed().ok()
}

/// Resolves the names that the user configured, and the names of the host. An alias for any other
/// name is resolved by the host's resolver.
fn local_addresses(asked: &str, config: &Config) -> Option<Result<Vec<IpAddr>, RCODE>> {
    let aliases =
        std::iter::successors(Some(asked), |name| config.hosts.get(*name).map(String::as_str));
    // A longer chain of aliases must be a cycle.
    let target = aliases.take(config.hosts.len() + 1).last()?;
    let is_users = config.hosts.contains_key(asked);
    match target.parse() {
        Ok(address) if is_users => Some(Ok(vec![address])),
        _ if NAMES_OF_THE_HOST.contains(&target) => Some(Ok(vec![GATEWAY.into()])),
        _ if config.name_proxy_port.is_some() && within_domain(target).is_some() => {
            Some(Ok(vec![NAME_PROXY.into()]))
        }
        _ if config.hosts.contains_key(target) => Some(Err(RCODE::NameError)),
        _ => is_users.then(|| look_up(target)),
    }
}

fn record<'a>(question: &Question<'a>, address: IpAddr) -> Option<ResourceRecord<'a>> {
    let data = match (question.qtype, address) {
        (QTYPE::TYPE(TYPE::A), IpAddr::V4(address)) => RData::A(address.into()),
        (QTYPE::TYPE(TYPE::AAAA), IpAddr::V6(address)) => RData::AAAA(address.into()),
        _ => return None,
    };
    Some(ResourceRecord::new(question.qname.clone(), CLASS::IN, TIME_TO_LIVE, data))
}

/// Looks up both address families, since only then does an empty result mean that the name does not
/// exist.
fn look_up(name: &str) -> Result<Vec<IpAddr>, RCODE> {
    // The resolver would take a name such as `1234` for an address.
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    if name.split('.').all(is_number)
        || !name.split('.').all(|label| is_plain_label(label.as_bytes()))
    {
        return Err(RCODE::NameError);
    }
    let hints = AddrInfoHints { socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    match dns_lookup::getaddrinfo(Some(name), None, Some(hints)) {
        Ok(found) => {
            let mut addresses: Vec<IpAddr> =
                found.flatten().map(|info| info.sockaddr.ip()).collect();
            addresses.dedup();
            addresses.retain(|address| !matches!(address, IpAddr::V6(ip) if !has_route(*ip)));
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
    use crate::{EgressPolicy, Restrictions};

    #[test]
    fn the_users_names_lead_to_addresses_to_the_host_or_to_each_other() {
        let hosts = [
            ("db.test", "192.0.2.7"),
            ("alias.test", "db.test"),
            ("mine.test", "host.lima.internal"),
            ("gateway.docker.internal", "192.0.2.8"),
            ("circle.test", "circle.test"),
        ];
        let hosts = hosts.map(|(name, target)| (name.into(), target.into())).into();
        let config = Config { hosts, name_proxy_port: Some(1), ..Config::default() };
        let found = |name| {
            local_addresses(name, &config).map(|outcome| outcome.map(|all| all[0].to_string()))
        };
        for (name, address) in [
            ("alias.test", "192.0.2.7"),
            ("mine.test", "192.168.211.1"),
            ("web.shop.slipway.localhost", "192.168.211.80"),
            ("host.rancher-desktop.internal", "192.168.211.1"),
            ("gateway.docker.internal", "192.0.2.8"),
        ] {
            assert_eq!(found(name), Some(Ok(address.into())), "{name}");
        }
        assert_eq!(found("circle.test"), Some(Err(RCODE::NameError)));
        assert_eq!([found("notslipway.localhost"), found("192.0.2.9")], [None, None]);
    }

    #[test]
    fn fuzz_dns() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        let config =
            Config { name_servers: vec![server.local_addr().unwrap()], ..Config::default() };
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
        let allowed = Some(vec!["*.test".parse().unwrap()]);
        let egress =
            EgressPolicy::Restricted(Restrictions { allowed, ..Default::default() }.into());
        let filters = [config.clone(), Config { egress, ..config.clone() }]
            .map(|config| Filter::new(&config));
        slipway_fuzzing::run(&seeds, |query| {
            for answer in
                filters.iter().filter_map(|filter| to(query, Transport::Datagram, &config, filter))
            {
                assert_eq!(answer[..2], query[..2]);
            }
        });
    }
}
