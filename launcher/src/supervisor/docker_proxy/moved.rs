//! Puts the host's number of each port that a sandbox has moved into what the engine says of a container.

use std::collections::BTreeMap;

use serde_json::Value;

use super::DockerProxy;
use super::published::port_and_protocol;
use crate::supervisor::movable_ports::GuestPort;

type Moved = BTreeMap<GuestPort, u16>;

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

/// For the answer to `docker inspect` and `docker port`.
fn correct_details(container: &mut Value, moved: &Moved) {
    let ports = container.pointer_mut("/NetworkSettings/Ports").and_then(Value::as_object_mut);
    for (key, bindings) in ports.into_iter().flatten() {
        let Some((_, protocol)) = port_and_protocol(key) else { continue };
        for binding in items(Some(bindings)) {
            let in_guest = binding["HostPort"].as_str().and_then(|text| text.parse::<u16>().ok());
            if let Some(on_host) = in_guest.and_then(|port| moved.get(&(port, protocol))) {
                binding["HostPort"] = on_host.to_string().into();
            }
        }
    }
}

/// For the answer to `docker ps`. Podman's own API has other keys.
fn correct_list(list: &mut Value, moved: &Moved) {
    for port in items(Some(list)).flat_map(|container| items(container.get_mut("Ports"))) {
        for (number, protocol) in [("PublicPort", "Type"), ("host_port", "protocol")] {
            let in_guest = port[number].as_u64().and_then(|number| u16::try_from(number).ok());
            let key: Option<GuestPort> =
                in_guest.zip(port[protocol].as_str().and_then(|text| text.parse().ok()));
            if let Some(on_host) = key.and_then(|key| moved.get(&key)) {
                port[number] = (*on_host).into();
            }
        }
    }
}

impl DockerProxy {
    /// The answer to a GET of `target`, if the engine's would not name the host's ports.
    pub(super) async fn answer_with_host_ports(&self, target: &str) -> Option<Value> {
        let with_ranges = self.answer_with_ranges(target).await;
        let path: Vec<&str> = target.split('?').next()?.split('/').collect();
        let is_list = match path[..] {
            [.., "containers", "json"] => true,
            [.., "containers", _, "json"] => false,
            _ => return with_ranges,
        };
        let moved = self.ports.moved();
        if moved.is_empty() {
            return with_ranges;
        }
        let mut answer = match with_ranges {
            Some(answer) => answer,
            None => self.api.get(target, "describe the container").await.ok()?,
        };
        if is_list {
            correct_list(&mut answer, &moved);
        } else {
            correct_details(&mut answer, &moved);
        }
        Some(answer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::ports::Protocol;

    #[test]
    fn the_details_and_the_list_name_the_port_that_the_host_has() {
        let moved = Moved::from([((40_000, Protocol::Tcp), 41_000)]);
        let details = |tcp: &str| {
            let at = |port: &str| json!([{ "HostIp": "0.0.0.0", "HostPort": port }]);
            let ports = json!({ "5432/tcp": at(tcp), "53/udp": at("40000"), "80/tcp": null });
            json!({ "NetworkSettings": { "Ports": ports } })
        };
        let mut container = details("40000");
        correct_details(&mut container, &moved);
        assert_eq!(container, details("41000"));

        let list = |port: u16| json!([{ "Ports": [{ "PublicPort": port, "Type": "tcp" }, 7] }, 7]);
        let mut containers = list(40_000);
        correct_list(&mut containers, &moved);
        assert_eq!(containers, list(41_000));
    }
}
