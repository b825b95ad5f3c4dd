//! Port ranges that Slipway forwards to a container itself, since Docker runs several firewall
//! commands and a process for each port. The engine stores the ranges in an annotation, which
//! unlike a label cannot come from an image. Each proxy adds them back to the engine's responses
//! about the container.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Stored containers depend on this name, and on the JSON form of the list that it has.
pub const ANNOTATION: &str = "dev.slipway.port-ranges.v1";
/// Ports beyond this limit are not forwarded. A port on all addresses counts twice.
pub const MAX_PORTS: usize = 32_768;

/// The key is the container's ID. Containers without ranges are left out.
pub type RangesByContainer = BTreeMap<String, Vec<PortRange>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortRange {
    /// `None` means all addresses.
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
    pub count: u16,
    /// `tcp` or `udp`.
    pub protocol: String,
}

impl PortRange {
    /// The ranges in a container's `HostConfig`.
    pub fn all_in(host_config: &Value) -> Vec<Self> {
        let text = host_config["Annotations"][ANNOTATION].as_str().unwrap_or_default();
        let mut ranges: Vec<Self> = serde_json::from_str(text).unwrap_or_default();
        ranges.retain(|range| ["tcp", "udp"].contains(&range.protocol.as_str()));
        ranges
    }

    /// Each port on the host, with the container's.
    pub fn pairs(&self) -> impl Iterator<Item = (u16, u16)> + use<> {
        (self.host_port..=u16::MAX).zip(self.container_port..=u16::MAX).take(self.count.into())
    }

    fn host_ips(&self) -> Vec<IpAddr> {
        let all = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        self.host_ip.map_or(all.into(), |ip| vec![ip])
    }
}

/// Each address on the host, with the container's port and the protocol.
pub fn expanded(ranges: &[PortRange]) -> impl Iterator<Item = (SocketAddr, u16, &str)> {
    let all = ranges.iter().flat_map(|range| {
        range.pairs().flat_map(move |(host_port, container_port)| {
            let addresses =
                range.host_ips().into_iter().map(move |ip| SocketAddr::new(ip, host_port));
            addresses.map(move |address| (address, container_port, range.protocol.as_str()))
        })
    });
    all.take(MAX_PORTS)
}

/// Reads the ranges from a container list. The list has annotations only from API version 1.46.
pub fn by_container(list: &Value) -> RangesByContainer {
    let of_container = |container: &Value| {
        let ranges = PortRange::all_in(&container["HostConfig"]);
        let id = container["Id"].as_str()?.to_owned();
        (!ranges.is_empty()).then_some((id, ranges))
    };
    list.as_array().into_iter().flatten().filter_map(of_container).collect()
}

/// Adds to a list in a section, either of which may be missing.
fn append(section: &mut Value, key: String, item: Value) {
    if !section.is_object() {
        *section = json!({});
    }
    match &mut section[key] {
        Value::Array(items) => items.push(item),
        other => *other = json!([item]),
    }
}

/// Adds the ranges to the response for `docker inspect` and `docker port`.
pub fn restore_in_details(container: &mut Value) {
    let is_running = container["State"]["Running"] == true;
    let ranges = PortRange::all_in(&container["HostConfig"]);
    let Some(host) = container.get_mut("HostConfig").filter(|_| !ranges.is_empty()) else { return };
    if let Some(annotations) = host["Annotations"].as_object_mut() {
        annotations.remove(ANNOTATION);
    }
    let binding = |ip: String, port: u16| json!({ "HostIp": ip, "HostPort": port.to_string() });
    let asked = ranges.iter().flat_map(|range| range.pairs().map(move |pair| (range, pair)));
    for (range, (host_port, container_port)) in asked.take(MAX_PORTS) {
        let ip = range.host_ip.map(|ip| ip.to_string()).unwrap_or_default();
        let key = format!("{container_port}/{}", range.protocol);
        append(&mut host["PortBindings"], key, binding(ip, host_port));
    }
    if let Some(ports) = container.pointer_mut("/NetworkSettings/Ports").filter(|_| is_running) {
        for (address, container_port, protocol) in expanded(&ranges) {
            let live = binding(address.ip().to_string(), address.port());
            append(ports, format!("{container_port}/{protocol}"), live);
        }
    }
}

/// Adds the ranges to the response for `docker ps`.
pub fn restore_in_list(list: &mut Value, ranges: &RangesByContainer) {
    let mut room = MAX_PORTS;
    let containers = list.as_array_mut().into_iter().flatten();
    for container in containers.filter(|container| container["State"] == "running") {
        let Some(ranges) = container["Id"].as_str().and_then(|id| ranges.get(id)) else { continue };
        let published: Vec<_> = expanded(ranges).take(room).collect();
        room -= published.len();
        let exposed: BTreeSet<(u64, &str)> =
            published.iter().map(|(_, port, protocol)| (u64::from(*port), *protocol)).collect();
        let is_kept = |port: &&Value| {
            let key = port["PrivatePort"].as_u64().zip(port["Type"].as_str());
            !port["PublicPort"].is_null() || !key.is_some_and(|key| exposed.contains(&key))
        };
        let kept = container["Ports"].as_array().into_iter().flatten().filter(is_kept).cloned();
        let added = published.iter().map(|(address, port, protocol)| {
            json!({ "IP": address.ip(), "PrivatePort": port, "PublicPort": address.port(), "Type": protocol })
        });
        container["Ports"] = kept.chain(added).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(host_ip: &str, count: u16) -> PortRange {
        PortRange {
            host_ip: host_ip.parse().ok(),
            host_port: 7,
            container_port: 8,
            count,
            protocol: "tcp".into(),
        }
    }

    #[test]
    fn a_list_has_the_ranges_of_running_containers_in_place_of_their_exposed_ports() {
        let port = |number: u16| json!({ "PrivatePort": number, "Type": "tcp" });
        let published = |ip: &str, port: u16| json!({ "IP": ip, "PrivatePort": 8, "PublicPort": port, "Type": "tcp" });
        let container = |state: &str| json!({ "Id": "a", "State": state, "Ports": [port(8), port(9), published("::", 1)] });
        let mut list = json!([container("running"), container("exited"), 5]);
        restore_in_list(&mut list, &[("a".into(), vec![range("::1", 1)])].into());
        assert_eq!(list[0]["Ports"], json!([port(9), published("::", 1), published("::1", 7)]));
        assert_eq!(list[1], container("exited"));
    }

    #[test]
    fn a_guest_cannot_make_a_list_endless() {
        let container = json!({ "Id": "a", "State": "running" });
        let mut list = json!([container, container]);
        restore_in_list(&mut list, &[("a".into(), vec![range("", u16::MAX); 9])].into());
        assert_eq!(
            [0, 1].map(|index| list[index]["Ports"].as_array().unwrap().len()),
            [MAX_PORTS, 0]
        );
    }
}
