//! Identifies the clients of the names proxy.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use slipway_guest::protocol::Flow;
use slipway_net::{GUEST, GUEST_IPV6, GuestConnection};

use super::Discovery;
use super::networks::{self, Attachment};
use crate::engine::{CLUSTER_LABEL, Container, first_process};
use crate::model::json::text;

/// The process ID of init, which is in the guest's root network namespace.
const GUEST_INIT: u32 = 1;
/// Each sender costs a call to the engine, and the guest controls how many there are.
const MAX_SENDERS: usize = 64;

pub struct Client {
    pub address: IpAddr,
    pub(super) place: Place,
}

pub(super) enum Place {
    Host,
    /// The guest's own programs, and containers on the host network.
    GuestNetwork,
    /// The client is in one of these namespaces. Only rootless Podman yields several candidates.
    Containers(Vec<Namespace>),
    /// Somewhere in the guest, such as a step of a build.
    Unknown,
}

/// The network namespace of a container or a pod.
pub(super) struct Namespace {
    /// A process in the namespace.
    pub pid: u32,
    /// The ID of the container that owns it. For a pod, this and the rest describe its node.
    pub owner: String,
    pub cluster: Option<String>,
    pub attachments: Vec<Attachment>,
}

impl Client {
    pub const HOST: Self = Self { address: IpAddr::V4(Ipv4Addr::LOCALHOST), place: Place::Host };

    pub fn is_on_host(&self) -> bool {
        matches!(self.place, Place::Host)
    }

    fn unknown(address: IpAddr) -> Self {
        Self { address, place: Place::Unknown }
    }
}

impl Discovery {
    pub async fn identify(&self, connection: GuestConnection) -> Result<Client> {
        let flow = Flow { source: connection.source, destination: connection.destination };
        match self.api.engine.features().is_rootless {
            true => self.identify_by_sockets(flow).await,
            false => self.identify_by_conntrack(flow).await,
        }
    }

    async fn namespace_of(&self, container: &Container) -> Result<Namespace> {
        let inspection = self.api.describe(&container.name).await?;
        let pid = first_process(&inspection).context("the client's container has stopped")?;
        let owner = networks::namespace_owner(&self.api, inspection).await?;
        Ok(Namespace {
            pid,
            owner: text(&owner["Id"]).into(),
            cluster: container
                .label(CLUSTER_LABEL)
                .filter(|_| container.is_node())
                .map(String::from),
            attachments: networks::attachments(&owner),
        })
    }

    async fn identify_by_conntrack(&self, flow: Flow) -> Result<Client> {
        let Some(source) = self.api.agent.original_source(GUEST_INIT, flow).await? else {
            return Ok(Client::unknown(flow.source.ip()));
        };
        let mut address = source.ip();
        if address == IpAddr::V4(GUEST) || address == IpAddr::V6(GUEST_IPV6) {
            return Ok(Client { address, place: Place::GuestNetwork });
        }
        let running = self.running().await?;
        let Some(container) =
            running.iter().find(|container| container.addresses.contains(&address))
        else {
            return Ok(Client::unknown(address));
        };
        let mut namespace = self.namespace_of(container).await?;
        if container.is_node() {
            // A node masquerades its pods in turn.
            let from_node = Flow { source, ..flow };
            let Some(inner) = self.api.agent.original_source(namespace.pid, from_node).await?
            else {
                return Ok(Client::unknown(address));
            };
            if inner.ip() != address {
                address = inner.ip();
                match self.process_of_pod(&running, &namespace, address).await? {
                    Some(pid) => namespace.pid = pid,
                    None => return Ok(Client::unknown(address)),
                }
            }
        }
        Ok(Client { address, place: Place::Containers(vec![namespace]) })
    }

    async fn process_of_pod(
        &self,
        running: &[Container],
        node: &Namespace,
        address: IpAddr,
    ) -> Result<Option<u32>> {
        let clusters = self.clusters(running);
        let cluster =
            clusters.iter().find(|cluster| node.cluster.as_ref() == Some(&cluster.name.0));
        let Some(cluster) = cluster else { return Ok(None) };
        // A pod that has ended keeps its address in its status.
        for pod in cluster.pods_with("status.podIP", &address.to_string()).await? {
            if let Some(pid) = pod.process_of_network(&self.api).await? {
                return Ok(Some(pid));
            }
        }
        Ok(None)
    }

    async fn identify_by_sockets(&self, flow: Flow) -> Result<Client> {
        let senders = self.api.agent.senders(flow).await?;
        let address = match &senders[..] {
            [only] => only.address,
            _ => flow.source.ip(),
        };
        if senders.is_empty() || senders.len() > MAX_SENDERS {
            return Ok(Client::unknown(address));
        }
        let running = self.running().await?;
        let mut namespaces = Vec::new();
        for sender in &senders {
            let Some(container) = running.iter().find(|container| container.id == sender.container)
            else {
                return Ok(Client::unknown(address));
            };
            let mut namespace = self.namespace_of(container).await?;
            namespace.pid = sender.pid;
            namespaces.push(namespace);
        }
        Ok(Client { address, place: Place::Containers(namespaces) })
    }
}
