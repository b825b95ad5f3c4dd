//! A container's names, and the port that they lead to.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use slipway_guest::protocol::{Network, Target};

use super::site::{Forbidden, Owner, Site};
use super::{ORIGINS_LABEL, PORT_LABEL, from_process, networks};
use crate::engine::{Container, EngineApi, first_process};
use crate::model::json::{elements, text};

/// With the value `true`, a container's name also leads to it on an `--internal` network.
const INTERNAL_LABEL: &str = "dev.slipway.allow-internal";

/// A container's host names, without the domain. A cluster's nodes have none.
pub fn names(container: &Container) -> Vec<String> {
    let compose = |key: &str| container.label(&format!("com.docker.compose.{key}"));
    let service =
        compose("service").zip(compose("project")).filter(|_| compose("oneoff") != Some("True"));
    let all = [
        Some(container.name.clone()),
        service.map(|(service, project)| format!("{service}.{project}")),
    ];
    all.into_iter()
        .flatten()
        .filter(|_| container.role().is_none())
        .map(|name| name.to_ascii_lowercase())
        .collect()
}

pub fn named<'a>(running: &'a [Container], name: &str) -> Option<&'a Container> {
    running.iter().find(|container| names(container).iter().any(|alias| alias == name))
}

fn listed(ports: &BTreeSet<u16>) -> String {
    ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ")
}

/// The error completes a sentence about the container.
fn choose_port(
    label: Option<&str>,
    exposed: &BTreeSet<u16>,
    listening: &BTreeSet<u16>,
) -> Result<u16, String> {
    if let Some(value) = label {
        return value.trim().parse().map_err(|_| {
            format!("has the label {PORT_LABEL}={value}, which is not a port number")
        });
    }
    let both: BTreeSet<u16> = exposed & listening;
    let choice = if exposed.len() == 1 {
        exposed
    } else if both.is_empty() {
        listening
    } else {
        &both
    };
    match choice.first() {
        None => Err("has no port that listens at 0.0.0.0; start its server at that address".into()),
        Some(only) if choice.len() == 1 => Ok(*only),
        Some(_) if choice.contains(&80) => Ok(80),
        Some(_) => {
            Err(format!("listens on {}; choose one with the label {PORT_LABEL}", listed(choice)))
        }
    }
}

/// The addresses at which an outside client would reach `port`. Loopback is excluded, because a
/// server may trust its loopback clients.
fn outer_addresses(network: &Network, port: u16) -> Vec<SocketAddr> {
    let takes = |listener: IpAddr, local: IpAddr| {
        listener == local || listener.is_unspecified() && (listener.is_ipv6() || local.is_ipv4())
    };
    let listeners = network.listeners.iter().filter(|listener| listener.port() == port);
    let ips =
        network.addresses.iter().filter(|ip| listeners.clone().any(|at| takes(at.ip(), **ip)));
    ips.map(|ip| SocketAddr::new(*ip, port)).collect()
}

fn outer_address(network: &Network, port: u16) -> Option<SocketAddr> {
    outer_addresses(network, port).first().copied()
}

pub async fn site(api: &EngineApi, container: &Container) -> Result<Site> {
    let name = &container.name;
    let inspection = api.describe(name).await?;
    let pid = first_process(&inspection).with_context(|| format!("{name} has stopped"))?;
    let network = api.agent.network_of(pid).await?;
    let exposed = inspection["Config"]["ExposedPorts"].as_object().into_iter().flatten();
    let exposed: BTreeSet<u16> =
        exposed.filter_map(|(key, _)| key.strip_suffix("/tcp")?.parse().ok()).collect();
    let label = container.label(PORT_LABEL);
    if inspection["HostConfig"]["NetworkMode"] == "host" && label.is_none() && exposed.is_empty() {
        bail!("{name} is on the host network; name its port with the label {PORT_LABEL}");
    }
    let listening = network
        .listeners
        .iter()
        .filter(|listener| !listener.ip().is_loopback())
        .map(SocketAddr::port)
        .collect();
    let port = choose_port(label, &exposed, &listening)
        .map_err(|problem| anyhow::anyhow!("{name} {problem}"))?;
    let outer_addresses = outer_addresses(&network, port);
    if outer_addresses.is_empty() {
        bail!(
            "nothing in {name} listens on port {port} at 0.0.0.0; start its server at that address, \
             or name another port with the label {PORT_LABEL}"
        );
    }
    let owner = networks::namespace_owner(api, inspection).await?;
    let closed = match container.label(INTERNAL_LABEL) {
        Some("true") => Vec::new(),
        _ => networks::internal_addresses(api, &owner).await?,
    };
    let open = outer_addresses.iter().copied().find(|address| !closed.contains(&address.ip()));
    let Some(address) = open else {
        let reason = format!(
            "{name} listens only on an internal network; to serve its name, give it the label \
             {INTERNAL_LABEL}=true"
        );
        return Err(Forbidden(reason).into());
    };
    let bindings = elements(&owner["NetworkSettings"]["Ports"][format!("{port}/tcp")]);
    Ok(Site {
        owner: Owner::Container(text(&owner["Id"]).into()),
        pid,
        address,
        outer_addresses,
        is_published: !bindings.is_empty() || owner["HostConfig"]["NetworkMode"] == "host",
        allowed_origins: container.label(ORIGINS_LABEL).unwrap_or_default().into(),
    })
}

/// The target for a port that the user has named. It may be on loopback, as a debugger's often is.
pub async fn socket(api: &EngineApi, pid: u32, port: u16) -> Result<Target> {
    let network = api.agent.network_of(pid).await?;
    let inner = network.listeners.iter().find(|listener| listener.port() == port).copied();
    let address = outer_address(&network, port).or(inner);
    Ok(from_process(pid, address.unwrap_or(([127, 0, 0, 1], port).into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_comes_first_then_the_exposed_port_then_the_one_that_listens() {
        let choose = |label, exposed: &[u16], listening: &[u16]| {
            choose_port(
                label,
                &exposed.iter().copied().collect(),
                &listening.iter().copied().collect(),
            )
        };
        assert_eq!(choose(Some(" 9"), &[1], &[1]), Ok(9));
        assert_eq!(choose(None, &[1], &[2]), Ok(1));
        assert_eq!(choose(None, &[1, 2], &[2, 3]), Ok(2));
        assert_eq!(choose(None, &[], &[3]), Ok(3));
        assert_eq!(choose(None, &[], &[22, 80, 443]), Ok(80));
        assert!(choose(None, &[], &[1, 2]).unwrap_err().contains("1, 2; choose"));
        assert!(choose(Some("web"), &[], &[1]).is_err() && choose(None, &[], &[]).is_err());
    }

    #[test]
    fn a_name_never_leads_to_the_loopback() {
        let network = Network {
            addresses: ["172.17.0.2", "fd00::2"].map(|ip| ip.parse().unwrap()).into(),
            listeners: ["127.0.0.1:1", "[::]:2", "[fd00::2]:3"]
                .map(|listener| listener.parse().unwrap())
                .into(),
        };
        let address = |port| outer_address(&network, port).map(|address| address.to_string());
        assert_eq!(
            [1, 2, 3].map(address),
            [None, Some("172.17.0.2:2".into()), Some("[fd00::2]:3".into())]
        );
    }

    #[test]
    fn a_compose_service_has_a_second_name_and_a_node_has_none() {
        let of = |labels: &[(&str, &str)]| {
            let labels = labels
                .iter()
                .map(|(key, value)| (key.replace("C.", "com.docker.compose."), value.to_string()));
            let mut container = Container::default();
            (container.name, container.labels) = ("Shop-Web-1".into(), labels.collect());
            names(&container)
        };
        let service = [("C.service", "web"), ("C.project", "shop"), ("C.oneoff", "True")];
        assert_eq!(of(&service[..2]), ["shop-web-1", "web.shop"]);
        assert_eq!(of(&service), ["shop-web-1"]);
        assert!(of(&[("io.x-k8s.kind.role", "worker")]).is_empty());
    }
}
