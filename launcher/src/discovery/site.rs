//! What a name leads to, and which clients may reach it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use slipway_guest::protocol::Target;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::client::{Client, Namespace, Place};
use super::{Discovery, from_process};
use crate::config::values::Name;

/// Firewalls and NetworkPolicies drop packets without an answer.
const DIRECT_DIAL_TIMEOUT: Duration = Duration::from_secs(15);

/// The reason why a name is not served to a client.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Forbidden(pub String);

pub(super) enum Owner {
    /// With the ID of the container that owns its network namespace.
    Container(String),
    /// This variant and the next hold the cluster's name.
    Service(Name),
    Ingress(Name),
}

pub struct Site {
    pub(super) owner: Owner,
    /// A process that reaches `address`: the container's, or a node's.
    pub(super) pid: u32,
    pub(super) address: SocketAddr,
    /// Where other containers would dial it: its port on each of its networks, or its NodePort.
    pub(super) outer_addresses: Vec<SocketAddr>,
    /// Whether every client can reach the site anyway, through the host's loopback.
    pub(super) is_published: bool,
    /// The value of [`ORIGINS_LABEL`](super::ORIGINS_LABEL).
    pub(super) allowed_origins: String,
}

impl Site {
    /// The target for a client on the host.
    pub fn target(&self) -> Target {
        from_process(self.pid, self.address)
    }

    /// The agent dials from the client's namespace, so the guest's firewalls have the last word. An
    /// address that the guest might route to the user's LAN is never tried.
    fn route_from(&self, client: &Namespace, routes_between_networks: bool) -> Option<Target> {
        let is_inside = match &self.owner {
            Owner::Container(id) => client.owner == *id,
            Owner::Service(cluster) | Owner::Ingress(cluster) => {
                client.cluster.as_ref() == Some(&cluster.0)
            }
        };
        if is_inside {
            return Some(from_process(client.pid, self.address));
        }
        let on_shared_network = self.outer_addresses.iter().find(|address| {
            client.attachments.iter().any(|attachment| attachment.is_on_link(address.ip()))
        });
        let routed = self.outer_addresses.first().filter(|_| routes_between_networks);
        on_shared_network.or(routed).map(|address| from_process(client.pid, *address))
    }

    /// One target for each place where the client may be. `None` if any of those places cannot
    /// reach the site.
    fn routes(&self, place: &Place, routes_between_networks: bool) -> Option<Vec<Target>> {
        match place {
            Place::Host => Some(vec![self.target()]),
            _ if self.is_published => Some(vec![self.target()]),
            Place::GuestNetwork => Some(vec![Target::Tcp(*self.outer_addresses.first()?)]),
            Place::Containers(namespaces) => namespaces
                .iter()
                .map(|namespace| self.route_from(namespace, routes_between_networks))
                .collect(),
            Place::Unknown => None,
        }
    }

    fn refusal(&self, name: &str, client: &Client) -> Forbidden {
        let fix = match self.owner {
            Owner::Container(_) => "connect both to one network, or publish its port",
            _ => {
                "call it from a pod of its cluster, or give it an Ingress or the type LoadBalancer"
            }
        };
        Forbidden(format!("{} cannot reach {name} directly; {fix}", client.address))
    }
}

impl Discovery {
    /// Fails with [`Forbidden`] if the client could not reach the site without the proxy.
    pub async fn connect_for(
        &self,
        client: &Client,
        name: &str,
        site: &Site,
    ) -> Result<UnixStream> {
        if client.is_on_host() {
            return self.connect(site.target()).await;
        }
        // Docker isolates its networks from each other. The other engines leave that to an option.
        let routes_between_networks =
            self.api.engine.client() != "docker" && !self.api.engine.features().is_rootless;
        let mut stream = None;
        for target in site.routes(&client.place, routes_between_networks).unwrap_or_default() {
            let Ok(outcome) = timeout(DIRECT_DIAL_TIMEOUT, self.connect(target)).await else {
                let reason = format!(
                    "{name} does not answer {}; check the networks' options and NetworkPolicies",
                    client.address
                );
                return Err(Forbidden(reason).into());
            };
            stream = Some(outcome?);
        }
        stream.ok_or_else(|| site.refusal(name, client).into())
    }

    /// The origins that the site at `host` takes cross-site requests from, with commas between them.
    pub async fn allowed_origins(&self, host: &str) -> Result<String> {
        let Some(site) = self.site(host, false).await? else { return Ok(String::new()) };
        match &site.owner {
            Owner::Ingress(cluster) => self.cluster(cluster).await?.allowed_origins(host).await,
            _ => Ok(site.allowed_origins),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discovery::networks::Attachment;

    fn address(text: &str) -> SocketAddr {
        text.parse().unwrap()
    }

    fn database() -> Site {
        Site {
            owner: Owner::Container("db".into()),
            pid: 10,
            address: address("172.18.0.2:80"),
            outer_addresses: vec![address("172.18.0.2:80"), address("172.19.0.2:80")],
            is_published: false,
            allowed_origins: String::new(),
        }
    }

    fn container(owner: &str, ip: &str) -> Namespace {
        let attachment =
            Attachment { network: "net".into(), address: ip.parse().unwrap(), prefix_length: 16 };
        Namespace { pid: 20, owner: owner.into(), cluster: None, attachments: vec![attachment] }
    }

    fn from_client(text: &str) -> Option<Vec<Target>> {
        Some(vec![from_process(20, address(text))])
    }

    #[test]
    fn a_client_in_the_guest_is_served_only_what_it_could_reach_directly() {
        let site = database();
        let neighbour = || container("app", "172.19.0.3");
        let stranger = || container("other", "172.17.0.2");
        let routes =
            |namespaces: Vec<Namespace>| site.routes(&Place::Containers(namespaces), false);
        assert_eq!(routes(vec![neighbour()]), from_client("172.19.0.2:80"));
        assert_eq!(routes(vec![container("db", "192.168.211.2")]), from_client("172.18.0.2:80"));
        assert_eq!(routes(vec![stranger()]), None);
        assert_eq!(routes(vec![neighbour(), stranger()]), None);
        assert_eq!(site.routes(&Place::Unknown, true), None);
        let elsewhere = Place::Containers(vec![stranger()]);
        assert_eq!(site.routes(&elsewhere, true), from_client("172.18.0.2:80"));

        let published = Site { is_published: true, ..database() };
        assert_eq!(published.routes(&elsewhere, false), Some(vec![published.target()]));
    }

    #[test]
    fn a_cluster_ip_is_dialled_only_from_its_own_cluster() {
        let service = Site {
            owner: Owner::Service(Name("dev".into())),
            address: address("10.96.0.7:80"),
            outer_addresses: Vec::new(),
            ..database()
        };
        let pod_of = |cluster: &str| {
            let node = container("node", "172.30.0.2");
            Place::Containers(vec![Namespace { cluster: Some(cluster.into()), ..node }])
        };
        assert_eq!(service.routes(&pod_of("dev"), true), from_client("10.96.0.7:80"));
        assert_eq!(service.routes(&pod_of("test"), true), None);
        assert_eq!(service.routes(&Place::GuestNetwork, true), None);
    }
}
