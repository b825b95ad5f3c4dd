//! Takes ranges of published ports out of a new container, since Docker needs a process and several
//! firewall commands for each port. They are put back into what the engine says of the container.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde_json::{Map, Value, json};

use super::DockerProxy;
use super::published::port_and_protocol;
use crate::engine::http;
use crate::engine::port_ranges::{self, ANNOTATION, PortRange};
use crate::model::ports::{MAX_PORTS, Protocol};

/// Shorter ones are left to the engine.
const SHORTEST_RANGE: u16 = 16;
/// The engine drops the annotations of an older client.
pub const FIRST_API_WITH_ANNOTATIONS: u32 = 43;
/// A network with this option, or a daemon with these keys, does not publish on all addresses.
const DEFAULT_ADDRESS_OPTION: &str = "com.docker.network.bridge.host_binding_ipv4";
pub const DEFAULT_ADDRESS_KEYS: [&str; 2] = ["ip", "default-network-opts"];

/// One binding with a fixed port, as a range of one.
fn single(key: &str, binding: &Value) -> Option<PortRange> {
    let (container_port, protocol) = port_and_protocol(key)?;
    let host_port = binding["HostPort"].as_str()?.parse().ok().filter(|port| *port > 0)?;
    let host_ip = binding["HostIp"].as_str().filter(|ip| !ip.is_empty()).map(str::parse::<IpAddr>);
    Some(PortRange {
        host_ip: host_ip.transpose().ok()?,
        host_port,
        container_port,
        count: 1,
        protocol,
    })
}

fn long_ranges(bindings: &Map<String, Value>) -> Vec<PortRange> {
    let mut ranges: Vec<PortRange> = (bindings.iter())
        .flat_map(|(key, list)| {
            list.as_array().into_iter().flatten().filter_map(|own| single(key, own))
        })
        .collect();
    let line = |own: &PortRange| {
        (own.protocol, own.host_ip, own.host_port.wrapping_sub(own.container_port))
    };
    ranges.sort_by_key(|own| (line(own), own.host_port));
    ranges.dedup_by(|next, range| {
        let follows = line(next) == line(range)
            && range.host_port.checked_add(range.count) == Some(next.host_port)
            && next.container_port > range.container_port;
        range.count += u16::from(follows);
        follows
    });
    ranges.retain(|range| range.count >= SHORTEST_RANGE);
    ranges
}

fn move_to_annotation(host_config: &mut Value, ranges: &[PortRange]) {
    let is_moved = |port: PortRange| {
        ranges.iter().any(|range| {
            let step = port.host_port.wrapping_sub(range.host_port);
            (range.protocol, range.host_ip) == (port.protocol, port.host_ip)
                && step < range.count
                && range.container_port + step == port.container_port
        })
    };
    let Some(bindings) = host_config["PortBindings"].as_object_mut() else { return };
    bindings.retain(|key, list| {
        let Some(list) = list.as_array_mut().filter(|list| !list.is_empty()) else { return true };
        list.retain(|own| !single(key, own).is_some_and(is_moved));
        !list.is_empty()
    });
    host_config["Annotations"][ANNOTATION] = json!(ranges).to_string().into();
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

/// For the answer to `docker inspect` and `docker port`.
fn restore_in_details(container: &mut Value) -> Option<()> {
    let is_running = container["State"]["Running"] == true;
    let ranges = PortRange::all_in(&container["HostConfig"]);
    let host = container.get_mut("HostConfig")?;
    host.get_mut("Annotations")?.as_object_mut()?.remove(ANNOTATION)?;
    let binding = |ip: String, port: u16| json!({ "HostIp": ip, "HostPort": port.to_string() });
    let asked = ranges.iter().flat_map(|range| range.pairs().map(move |pair| (range, pair)));
    for (range, (port, own)) in asked.take(MAX_PORTS) {
        let ip = range.host_ip.map(|ip| ip.to_string()).unwrap_or_default();
        append(&mut host["PortBindings"], format!("{own}/{}", range.protocol), binding(ip, port));
    }
    if let Some(ports) = container.pointer_mut("/NetworkSettings/Ports").filter(|_| is_running) {
        for (address, own, protocol) in port_ranges::expanded(&ranges) {
            append(
                ports,
                format!("{own}/{protocol}"),
                binding(address.ip().to_string(), address.port()),
            );
        }
    }
    Some(())
}

/// For the answer to `docker ps`.
fn restore_in_list(list: &mut Value, ranges: &BTreeMap<String, Vec<PortRange>>) -> Option<()> {
    let mut room = MAX_PORTS;
    for container in list.as_array_mut()?.iter_mut().filter(|own| own["State"] == "running") {
        let Some(ranges) = container["Id"].as_str().and_then(|id| ranges.get(id)) else { continue };
        let published: Vec<_> = port_ranges::expanded(ranges).take(room).collect();
        room -= published.len();
        let exposed: BTreeSet<_> =
            published.iter().map(|(_, own, protocol)| format!("{own}/{protocol}")).collect();
        let is_kept = |port: &&Value| {
            let key =
                format!("{}/{}", port["PrivatePort"], port["Type"].as_str().unwrap_or_default());
            !port["PublicPort"].is_null() || !exposed.contains(&key)
        };
        let kept = container["Ports"].as_array().into_iter().flatten().filter(is_kept).cloned();
        let added = published.iter().map(|(address, own, protocol)| {
            json!({ "IP": address.ip(), "PrivatePort": own, "PublicPort": address.port(), "Type": protocol })
        });
        container["Ports"] = kept.chain(added).collect();
    }
    Some(())
}

impl DockerProxy {
    /// Whether each network of a container is a bridge, which the agent reaches and which publishes as usual.
    async fn has_plain_networks(&self, description: &Value) -> bool {
        let mode = description["HostConfig"]["NetworkMode"].as_str().unwrap_or_default();
        let further = description["NetworkingConfig"]["EndpointsConfig"].as_object();
        for name in further.into_iter().flat_map(Map::keys).map(String::as_str).chain([mode]) {
            if !["", "default", "bridge"].contains(&name) {
                let path = format!("/networks/{}", http::escaped(name));
                let network = self.api.get(&path, "find the network").await.unwrap_or_default();
                if network["Driver"] != "bridge"
                    || !network["Options"][DEFAULT_ADDRESS_OPTION].is_null()
                {
                    return false;
                }
            }
        }
        true
    }

    /// Returns whether there were any.
    pub(super) async fn take_ranges(&self, description: &mut Value) -> bool {
        let host = &description["HostConfig"];
        let ranges = host["PortBindings"].as_object().map(long_ranges).unwrap_or_default();
        // With `-P` the engine would publish each of them again.
        let can_move = !ranges.is_empty()
            && host["PublishAllPorts"] != true
            && (host["Annotations"].is_null() || host["Annotations"].is_object())
            && self.has_plain_networks(description).await;
        if can_move {
            move_to_annotation(&mut description["HostConfig"], &ranges);
        }
        can_move
    }

    /// The answer to a GET of `target`, if the engine's would lack ranges.
    pub(super) async fn answer_with_ranges(&self, target: &str) -> Option<Value> {
        let path: Vec<&str> = target.split('?').next()?.split('/').collect();
        let is_list = match path[..] {
            ["", "containers", "json"] | ["", _, "containers", "json"] => true,
            ["", "containers", _, "json"] | ["", _, "containers", _, "json"] => false,
            _ => return None,
        };
        let ranges = Some(self.ports.ranges().await).filter(|all| !all.is_empty())?;
        let mut answer = self.api.get(target, "describe the container").await.ok()?;
        if is_list {
            restore_in_list(&mut answer, &ranges)
        } else {
            restore_in_details(&mut answer)
        }?;
        Some(answer)
    }

    /// The engine cannot know that a port in a range is taken.
    pub(super) async fn range_conflict(
        &self,
        container: &Value,
        wanted: &[(SocketAddr, Protocol)],
    ) -> Option<String> {
        if wanted.is_empty() || self.ports.ranges().await.is_empty() {
            return None;
        }
        let mut by_port: BTreeMap<_, Vec<IpAddr>> = BTreeMap::new();
        for (address, protocol) in wanted {
            by_port.entry((address.port(), *protocol)).or_default().push(address.ip());
        }
        let containers = self.api.containers().await.ok()?;
        let others = containers.iter().filter(|other| container["Id"] != other.id);
        let held = others
            .flat_map(|other| other.published(self.api.engine).map(move |port| (other, port)));
        held.take(MAX_PORTS).find_map(|(other, port)| {
            let theirs = port.on_host.ip();
            let overlaps = |ours: &&IpAddr| {
                ours.is_ipv4() == theirs.is_ipv4() && (**ours == theirs || ours.is_unspecified() || theirs.is_unspecified())
            };
            by_port.get(&(port.on_host.port(), port.protocol))?.iter().find(overlaps)?;
            Some(format!(
                "cannot publish {}/{}: port is already allocated to the container {}; stop that, or choose another port",
                port.on_host, port.protocol, other.name
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bindings(
        ports: impl Iterator<Item = (u16, u16)>,
        ip: &str,
        protocol: &str,
        into: &mut Value,
    ) {
        for (port, own) in ports {
            append(
                into,
                format!("{own}/{protocol}"),
                json!({ "HostIp": ip, "HostPort": port.to_string() }),
            );
        }
    }

    #[test]
    fn only_long_runs_are_moved_and_all_come_back() {
        let mut given = json!({ "9/tcp": null, "10/tcp": [{ "HostIp": "", "HostPort": "" }] });
        bindings((100..115).zip(100..), "", "tcp", &mut given);
        bindings([(80, 5000), (7016, 5016)].into_iter(), "", "udp", &mut given);
        bindings((0..16).zip(200..), "::1", "tcp", &mut given);
        bindings([(2017, 5017)].into_iter(), "", "udp", &mut given);
        bindings((2000..2016).zip(5000..), "", "udp", &mut given);
        bindings((65_516..=65_535).zip(5000..), "127.0.0.1", "tcp", &mut given);
        let ranges = long_ranges(given.as_object().unwrap());
        assert_eq!(
            json!(ranges).to_string(),
            r#"[{"host_ip":"127.0.0.1","host_port":65516,"container_port":5000,"count":20,"protocol":"tcp"},{"host_ip":null,"host_port":2000,"container_port":5000,"count":16,"protocol":"udp"}]"#
        );
        let mut container = json!({ "HostConfig": { "PortBindings": given }, "State": { "Running": true }, "NetworkSettings": { "Ports": null } });
        move_to_annotation(&mut container["HostConfig"], &ranges);
        assert_eq!(
            container["HostConfig"]["PortBindings"].as_object().unwrap().len(),
            2 + 15 + 16 + 3
        );

        restore_in_details(&mut container).unwrap();
        assert_eq!(container["HostConfig"], json!({ "PortBindings": given, "Annotations": {} }));
        assert_eq!(
            container["NetworkSettings"]["Ports"]["5001/udp"],
            json!([{ "HostIp": "0.0.0.0", "HostPort": "2001" }, { "HostIp": "::", "HostPort": "2001" }])
        );
    }

    #[test]
    fn a_list_has_the_ranges_of_running_containers_in_place_of_their_exposed_ports() {
        let range = PortRange {
            host_ip: "::1".parse().ok(),
            host_port: 7,
            container_port: 8,
            count: 1,
            protocol: Protocol::Tcp,
        };
        let port = |own: u16| json!({ "PrivatePort": own, "Type": "tcp" });
        let published = |ip: &str, port: u16| json!({ "IP": ip, "PrivatePort": 8, "PublicPort": port, "Type": "tcp" });
        let container = |state: &str| json!({ "Id": "a", "State": state, "Ports": [port(8), port(9), published("::", 1)] });
        let mut list = json!([container("running"), container("exited"), 5]);
        restore_in_list(&mut list, &[("a".into(), vec![range])].into()).unwrap();
        assert_eq!(list[0]["Ports"], json!([port(9), published("::", 1), published("::1", 7)]));
        assert_eq!(list[1], container("exited"));
    }

    #[test]
    fn a_guest_cannot_make_a_list_endless() {
        let all = PortRange {
            host_ip: None,
            host_port: 1,
            container_port: 1,
            count: u16::MAX,
            protocol: Protocol::Tcp,
        };
        let container = json!({ "Id": "a", "State": "running" });
        let mut list = json!([container, container]);
        restore_in_list(&mut list, &[("a".into(), vec![all; 9])].into()).unwrap();
        assert_eq!(
            [0, 1].map(|index| list[index]["Ports"].as_array().unwrap().len()),
            [MAX_PORTS, 0]
        );
    }
}
