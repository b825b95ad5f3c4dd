//! Adapts a container's published ports, which the client requests from the engine but the host
//! must bind.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::Value;
use slipway_guest::boot::{LISTEN_LABEL, loopback_for};
use slipway_guest::engine_proxy::port_ranges::PortRange;

use super::{items, member, members};
use crate::engine::{host_address, published_address};
use crate::model::ports::{MAX_PORTS, Protocol};
use crate::platform::sockets::{bind, free_port};

fn is_everyones(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback()
}

/// Replaces each address that only the host has with a loopback address, and records the original
/// in a label.
pub fn settle_addresses(description: &mut Value) {
    let bindings = member(description, "HostConfig").and_then(|host| member(host, "PortBindings"));
    let mut labels = Vec::new();
    for binding in members(bindings).flat_map(|(_, list)| items(Some(list))) {
        if let Some(Value::String(text)) = member(binding, "HostIp")
            && let Ok(ip) = text.parse()
            && !is_everyones(ip)
            && bind(SocketAddr::new(ip, 0), Protocol::Udp).is_ok()
        {
            *text = loopback_for(ip).to_string();
            labels.push((format!("{LISTEN_LABEL}{text}"), ip.to_string()));
        }
    }
    for (key, value) in labels {
        if let known @ (Value::Null | Value::Object(_)) = &mut description["Labels"] {
            known[key] = value.into();
        }
    }
}

/// Turns `-P` into a binding for each port that the container or its image exposes.
pub fn name_all_ports(description: &mut Value, image: &Value) {
    let exposed = [&description["ExposedPorts"], &image["Config"]["ExposedPorts"]];
    let exposed = exposed.into_iter().filter_map(Value::as_object).flat_map(|all| all.keys());
    let mut bindings =
        description["HostConfig"]["PortBindings"].as_object().cloned().unwrap_or_default();
    for port in exposed {
        if bindings.get(port).is_none_or(|list| list[0].is_null()) {
            bindings.insert(port.clone(), serde_json::json!([{ "HostPort": "" }]));
        }
    }
    description["HostConfig"]["PortBindings"] = bindings.into();
}

/// Picks the unspecified host ports, for an engine that would store its own choice as a fixed port.
pub fn pick_ports(description: &mut Value) {
    // The sockets stay open, so that no port is picked twice.
    let mut held = Vec::new();
    let mut pick = |protocol| {
        let (port, socket) = free_port(Ipv4Addr::UNSPECIFIED.into(), protocol)?;
        held.push(socket);
        Some(port)
    };
    let bindings = member(description, "HostConfig").and_then(|host| member(host, "PortBindings"));
    for (key, list) in members(bindings) {
        let protocol = if key.ends_with("/udp") { Protocol::Udp } else { Protocol::Tcp };
        for binding in items(Some(list)).filter(|binding| binding.is_object()) {
            if ["", "0"].contains(&binding["HostPort"].as_str().unwrap_or_default())
                && let Some(port) = pick(protocol)
            {
                binding["HostPort"] = port.to_string().into();
            }
        }
    }
    // Podman's own API.
    for mapping in items(member(description, "portmappings")).filter(|mapping| mapping.is_object())
    {
        let protocol = if mapping["protocol"] == "udp" { Protocol::Udp } else { Protocol::Tcp };
        let is_open =
            mapping["host_port"].as_u64().unwrap_or(0) == 0 && mapping["range"].as_u64() <= Some(1);
        if is_open && let Some(port) = pick(protocol) {
            mapping["host_port"] = port.into();
        }
    }
}

pub fn has_ports(container: &Value) -> bool {
    let host = &container["HostConfig"];
    host["PublishAllPorts"] == true
        || host["PortBindings"].as_object().is_some_and(|all| !all.is_empty())
        || !PortRange::all_in(host).is_empty()
}

/// The host addresses of the ports that a container publishes with an explicit number.
pub fn fixed_ports(container: &Value) -> Vec<(SocketAddr, Protocol)> {
    let on_host = |key: &str, binding: &Value| {
        let port = binding["HostPort"].as_str()?.parse().ok().filter(|port| *port > 0)?;
        let in_guest = published_address(binding["HostIp"].as_str(), port);
        let address = host_address(in_guest, |key| container["Config"]["Labels"][key].as_str());
        is_everyones(in_guest.ip()).then_some((address, port_and_protocol(key)?.1))
    };
    let host = &container["HostConfig"];
    let mut all = Vec::new();
    for (key, bindings) in host["PortBindings"].as_object().into_iter().flatten() {
        all.extend(
            bindings.as_array().into_iter().flatten().filter_map(|binding| on_host(key, binding)),
        );
    }
    all.extend(ports_of_ranges(host));
    all
}

/// The host addresses of the ports in ranges, which the engine does not know about.
pub fn ports_of_ranges(host_config: &Value) -> Vec<(SocketAddr, Protocol)> {
    let mut all = Vec::new();
    for range in PortRange::all_in(host_config) {
        // The default is IPv4 only, since a host without IPv6 must still start the container.
        let ip = range.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let Ok(protocol) = range.protocol.parse() else { continue };
        let ports = range.pairs().map(|(port, _)| (SocketAddr::new(ip, port), protocol));
        all.extend(ports.take(MAX_PORTS.saturating_sub(all.len())));
    }
    all
}

/// A key of `PortBindings`, such as `80/tcp`.
pub fn port_and_protocol(key: &str) -> Option<(u16, Protocol)> {
    let (port, protocol) = key.split_once('/').unwrap_or((key, "tcp"));
    port.parse().ok().zip(protocol.parse().ok())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn addresses_that_the_guest_has_too_or_the_host_lacks_are_left_alone() {
        let at = |ip: &str| json!({ "HostIp": ip, "HostPort": "80" });
        let bindings = ["", "0.0.0.0", "127.0.0.2", "::1", "203.0.113.77"].map(at);
        let given =
            json!({ "HostConfig": { "PortBindings": { "80/tcp": bindings, "81/tcp": null } } });
        let mut settled = given.clone();
        settle_addresses(&mut settled);
        assert_eq!(settled, given);
    }

    #[test]
    fn a_port_is_fixed_if_it_has_a_number_and_an_address_that_the_engine_can_have() {
        let at = |ip: &str, port: &str| json!({ "HostIp": ip, "HostPort": port });
        let bindings =
            json!({ "1/udp": [at("", "0"), at("203.0.113.77", "7"), at("127.0.2.7", "8")] });
        let labels = json!({ "dev.slipway.listen.127.0.2.7": "192.0.2.7" });
        let container =
            json!({ "HostConfig": { "PortBindings": bindings }, "Config": { "Labels": labels } });
        assert_eq!(fixed_ports(&container), [("192.0.2.7:8".parse().unwrap(), Protocol::Udp)]);
    }
}
