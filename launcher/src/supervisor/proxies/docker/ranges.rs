//! Takes [ranges of ports](slipway_guest::engine_proxy::port_ranges) out of a new container's
//! bindings.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Map, Value, json};
use slipway_guest::engine_proxy::port_ranges::{ANNOTATION, PortRange};

use super::DockerProxy;
use super::published::{self, port_and_protocol};
use crate::engine::http;
use crate::model::ports::{MAX_PORTS, Protocol};
use crate::platform::sockets;

/// Shorter ranges are left to the engine.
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
        protocol: protocol.to_string(),
    })
}

fn long_ranges(bindings: &Map<String, Value>) -> Vec<PortRange> {
    let mut ranges: Vec<PortRange> = (bindings.iter())
        .flat_map(|(key, list)| {
            list.as_array().into_iter().flatten().filter_map(|binding| single(key, binding))
        })
        .collect();
    let line = |range: &PortRange| {
        (range.protocol.clone(), range.host_ip, range.host_port.wrapping_sub(range.container_port))
    };
    ranges.sort_by_key(|range| (line(range), range.host_port));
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
            (&range.protocol, range.host_ip) == (&port.protocol, port.host_ip)
                && step < range.count
                && range.container_port + step == port.container_port
        })
    };
    let Some(bindings) = host_config["PortBindings"].as_object_mut() else { return };
    bindings.retain(|key, list| {
        let Some(list) = list.as_array_mut().filter(|list| !list.is_empty()) else { return true };
        list.retain(|binding| !single(key, binding).is_some_and(is_moved));
        !list.is_empty()
    });
    host_config["Annotations"][ANNOTATION] = json!(ranges).to_string().into();
}

impl DockerProxy {
    /// Whether each network of a container is a bridge, which the agent reaches and which publishes
    /// as usual.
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

    /// Moves long port ranges from the bindings to an annotation. Returns whether it moved any.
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

    /// The engine binds no port of a range, so it would not notice a server on the guest's own
    /// network.
    pub(super) async fn listener_in_ranges(&self, container: &Value) -> Option<String> {
        let wanted = published::ports_of_ranges(&container["HostConfig"]);
        let (address, protocol) = self.ports.first_with_a_listener(&wanted).await?;
        Some(format!(
            "cannot publish {address}/{protocol}: address already in use by a server in the machine, such as a \
             container on the host network; stop that, or choose another port"
        ))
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
            let overlaps = |ip: &&IpAddr| sockets::overlap(**ip, port.on_host.ip());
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
    use slipway_guest::engine_proxy::port_ranges::restore_in_details;

    use super::*;

    fn bindings(
        ports: impl Iterator<Item = (u16, u16)>,
        ip: &str,
        protocol: &str,
        into: &mut Value,
    ) {
        for (host_port, port) in ports {
            let list = &mut into[format!("{port}/{protocol}")];
            let earlier = list.as_array().into_iter().flatten().cloned();
            *list = earlier
                .chain([json!({ "HostIp": ip, "HostPort": host_port.to_string() })])
                .collect();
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

        restore_in_details(&mut container);
        assert_eq!(container["HostConfig"], json!({ "PortBindings": given, "Annotations": {} }));
        assert_eq!(
            container["NetworkSettings"]["Ports"]["5001/udp"],
            json!([{ "HostIp": "0.0.0.0", "HostPort": "2001" }, { "HostIp": "::", "HostPort": "2001" }])
        );
    }
}
