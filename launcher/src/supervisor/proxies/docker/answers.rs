//! Hooks that run before a response goes to the client. They undo the proxy's changes to requests,
//! so that the client sees its own paths and addresses, and the host's ports.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::Value;
use slipway_guest::boot::{self, LISTEN_LABEL};
use slipway_guest::engine_proxy::{Correction, RequestHead, port_ranges};

use super::published::port_and_protocol;
use super::requests::Sequel;
use super::{DockerProxy, items, members};
use crate::store::DOCKER_SOCKET;
use crate::supervisor::ports::{GuestPort, MovedPorts};

/// Docker's and Podman's words for a `--device` that the guest lacks.
const NO_DEVICE: [&str; 2] = ["error gathering device information", "stat /dev/"];

/// The host's equivalents of the guest's paths and ports.
struct HostView {
    moved_ports: MovedPorts,
    engine_socket: String,
    host_socket: String,
}

/// Removes the labels that map a published address to the host's address, and returns that mapping.
fn take_addresses(labels: Option<&mut Value>) -> BTreeMap<String, IpAddr> {
    let mut addresses = BTreeMap::new();
    if let Some(labels) = labels.and_then(Value::as_object_mut) {
        labels.retain(|key, address| {
            let in_guest = key.strip_prefix(LISTEN_LABEL).filter(|ip| ip.parse::<IpAddr>().is_ok());
            let on_host = address.as_str().and_then(|text| text.parse().ok());
            addresses.extend(in_guest.map(String::from).zip(on_host));
            in_guest.is_none()
        });
    }
    addresses
}

fn restore_address(field: Option<&mut Value>, addresses: &BTreeMap<String, IpAddr>) {
    if let Some(field) = field
        && let Some(address) = field.as_str().and_then(|ip| addresses.get(ip))
    {
        *field = address.to_string().into();
    }
}

impl HostView {
    /// `field` is a path, or a bind that starts with one.
    fn restore_path(&self, field: Option<&mut Value>) {
        let Some(Value::String(text)) = field else { return };
        // Podman reads a container's mounts from the file that the runtime's shim has changed.
        let sockets = [&self.engine_socket, boot::CONTAINERS_ENGINE_SOCKET];
        let after_the_socket = sockets.into_iter().find_map(|socket| text.strip_prefix(socket));
        if let Some(rest) = after_the_socket.filter(|rest| rest.is_empty() || rest.starts_with(':'))
        {
            *text = format!("{}{rest}", self.host_socket);
        } else if let Some(path) = boot::on_the_host(text) {
            *text = path.into();
        }
    }

    fn restore_sources(&self, mounts: Option<&mut Value>) {
        items(mounts).for_each(|mount| self.restore_path(mount.get_mut("Source")));
    }

    /// Corrects the response to `docker inspect` and `docker port`.
    fn correct_details(&self, container: &mut Value) {
        let id = container["Id"].as_str().unwrap_or_default().to_owned();
        port_ranges::restore_in_details(container);
        self.restore_sources(container.get_mut("Mounts"));
        self.restore_sources(container.pointer_mut("/HostConfig/Mounts"));
        items(container.pointer_mut("/HostConfig/Binds"))
            .for_each(|bind| self.restore_path(Some(bind)));
        let addresses = take_addresses(container.pointer_mut("/Config/Labels"));
        for (_, bindings) in members(container.pointer_mut("/HostConfig/PortBindings")) {
            items(Some(bindings))
                .for_each(|binding| restore_address(binding.get_mut("HostIp"), &addresses));
        }
        for (key, bindings) in members(container.pointer_mut("/NetworkSettings/Ports")) {
            let Some((_, protocol)) = port_and_protocol(key) else { continue };
            for binding in items(Some(bindings)) {
                restore_address(binding.get_mut("HostIp"), &addresses);
                let in_guest =
                    binding["HostPort"].as_str().and_then(|text| text.parse::<u16>().ok());
                if let Some(on_host) =
                    in_guest.and_then(|port| self.moved_ports.on_host(&id, (port, protocol)))
                {
                    binding["HostPort"] = on_host.to_string().into();
                }
            }
        }
    }

    /// Corrects one container in the response to `docker ps`. Podman's own API has other keys.
    fn correct_summary(&self, container: &mut Value) {
        let id = container["Id"].as_str().unwrap_or_default().to_owned();
        self.restore_sources(container.get_mut("Mounts"));
        let addresses = take_addresses(container.get_mut("Labels"));
        for port in items(container.get_mut("Ports")) {
            for (ip, number, protocol) in
                [("IP", "PublicPort", "Type"), ("host_ip", "host_port", "protocol")]
            {
                restore_address(port.get_mut(ip), &addresses);
                let in_guest = port[number].as_u64().and_then(|number| u16::try_from(number).ok());
                let key: Option<GuestPort> =
                    in_guest.zip(port[protocol].as_str().and_then(|text| text.parse().ok()));
                if let Some(on_host) = key.and_then(|key| self.moved_ports.on_host(&id, key)) {
                    port[number] = on_host.into();
                }
            }
        }
    }

    fn correct_volumes(&self, answer: &mut Value) {
        self.restore_path(answer.pointer_mut("/Options/device"));
        items(answer.get_mut("Volumes"))
            .for_each(|volume| self.restore_path(volume.pointer_mut("/Options/device")));
    }
}

/// Corrects the error for a container that cannot be created or started.
fn correct_error(error: &mut Value, kernel_hint: Option<String>) {
    let Some(Value::String(message)) = error.get_mut("message") else { return };
    *message = message.replace(&format!("{}/", boot::TEMPORARY), "/");
    if let Some(hint) =
        kernel_hint.filter(|_| NO_DEVICE.iter().any(|words| message.contains(words)))
    {
        *message += &hint;
    }
}

impl DockerProxy {
    fn host_view(&self) -> HostView {
        HostView {
            moved_ports: self.ports.moved(),
            engine_socket: self.api.engine.service().socket,
            host_socket: self.machine.socket(DOCKER_SOCKET).to_string_lossy().into(),
        }
    }

    fn kernel_hint(&self) -> Option<String> {
        let restart = self.machine.command("restart");
        self.has_cloud_kernel.then(|| {
            format!(
                ". Slipway: containers get the machine's devices, not the host's. For a driver that its kernel \
                 lacks, such as PPP, set `kernel: generic` and run `{restart}`"
            )
        })
    }

    pub(super) async fn after(
        &self,
        request: &RequestHead,
        status: u16,
        sequel: Sequel,
    ) -> Option<Correction> {
        if sequel.refreshes_ports {
            let _ = self.ports.refresh().await;
        }
        if let Some(container) = sequel.connected
            && let Ok(pid) = self.api.process_of(&container).await
        {
            let _ = self.api.agent.keep_host_in_reach(pid).await;
        }
        match (request.method.as_str(), &request.path()[..]) {
            ("POST", ["containers", "create"] | ["containers", _, "start" | "restart"])
                if status >= 400 =>
            {
                let hint = self.kernel_hint();
                Some(Box::new(move |error| correct_error(error, hint)))
            }
            ("GET", ["containers", "json"]) => {
                let (ranges, view) = (self.ports.ranges().await, self.host_view());
                Some(Box::new(move |list| {
                    port_ranges::restore_in_list(list, &ranges);
                    items(Some(list)).for_each(|container| view.correct_summary(container));
                }))
            }
            ("GET", ["containers", _, "json"]) => {
                let view = self.host_view();
                Some(Box::new(move |container| view.correct_details(container)))
            }
            ("GET", ["volumes", ..]) | ("POST", ["volumes", "create"]) => {
                let view = self.host_view();
                Some(Box::new(move |answer| view.correct_volumes(answer)))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::ports::Protocol;

    fn view() -> HostView {
        let of_containers = [("a".into(), [((40_000, Protocol::Tcp), 41_000)].into())].into();
        let moved_ports = MovedPorts { of_containers, of_slipway: BTreeMap::new() };
        HostView {
            moved_ports,
            engine_socket: "/run/e.sock".into(),
            host_socket: "/host.sock".into(),
        }
    }

    #[test]
    fn the_details_and_the_list_name_the_port_that_the_host_has() {
        let details = |ip: &str, tcp: &str, labels: Value| {
            let at = |port: &str| json!([{ "HostIp": ip, "HostPort": port }]);
            let ports = json!({ "5432/tcp": at(tcp), "53/udp": at("40000"), "80/tcp": null });
            json!({ "Id": "a", "NetworkSettings": { "Ports": ports }, "Config": { "Labels": labels } })
        };
        let mut container =
            details("127.0.2.7", "40000", json!({ "dev.slipway.listen.127.0.2.7": "192.0.2.7" }));
        view().correct_details(&mut container);
        assert_eq!(container, details("192.0.2.7", "41000", json!({})));

        let summary = |id: &str, port: u16| json!({ "Id": id, "Ports": [{ "PublicPort": port, "Type": "tcp" }, 7] });
        for (id, on_host) in [("a", 41_000), ("another", 40_000)] {
            let mut container = summary(id, 40_000);
            view().correct_summary(&mut container);
            assert_eq!(container, summary(id, on_host));
        }
    }

    #[test]
    fn a_mount_has_the_path_that_was_given() {
        for (in_guest, given) in [
            ("/host_mnt/tmp/a:/a:ro", "/tmp/a:/a:ro"),
            ("/run/host-services/sockets/run/db.sock", "/run/db.sock"),
            ("/run/e.sock:/s", "/host.sock:/s"),
            ("/run/e.socket", "/run/e.socket"),
            ("/host_mnts/a", "/host_mnts/a"),
        ] {
            let mut field = json!(in_guest);
            view().restore_path(Some(&mut field));
            assert_eq!(field, given);
        }
    }
}
