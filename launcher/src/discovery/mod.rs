//! Finds containers, Services and pods by their names or addresses, and the agent's way to each.

mod client;
mod cluster;
mod container;
mod networks;
mod pod;
mod site;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use slipway_guest::protocol::Target;
use slipway_net::{DOMAIN, within_domain};
use tokio::net::UnixStream;

pub use self::client::Client;
pub use self::cluster::{Cluster, INGRESS_NAMESPACE, routed_hosts, site_of};
pub use self::container::names as names_of;
pub use self::pod::Pod;
pub use self::site::Forbidden;
use self::site::Site;
use crate::config::values::{Host, Name};
use crate::engine::{Container, EngineApi};
use crate::model::error::{ErrorCode, Failure};
use crate::store::Machine;

/// The container label or Service annotation that names the HTTP port.
const PORT_LABEL: &str = "dev.slipway.port";
/// A label or an annotation that lists the origins whose cross-site requests are served.
pub const ORIGINS_LABEL: &str = "dev.slipway.allow-origins";

#[derive(Clone)]
pub struct Discovery {
    machine: Machine,
    api: EngineApi,
}

/// The agent dials from a process's network namespace, since only that works with every engine.
pub fn from_process(pid: u32, address: impl Into<SocketAddr>) -> Target {
    Target::FromProcess(pid, Target::Tcp(address.into()).into())
}

/// Whether only the host's loopback can have this name. A page may use any other for DNS rebinding.
pub fn is_local_name(name: &str) -> bool {
    ["localhost", "127.0.0.1", "::1"].contains(&name) || name.ends_with(".localhost")
}

async fn service_by_short_name(clusters: &[Cluster], short: &str) -> Result<Option<Site>> {
    let mut found = Vec::new();
    for cluster in clusters {
        let services = cluster.services_called(short).await?.into_iter();
        found.extend(services.map(|(host, service)| (host, (cluster, service))));
    }
    match the_only(found, &format!("{short}.{DOMAIN}"))? {
        Some((cluster, service)) => cluster.site(&service).await.map(Some),
        None => Ok(None),
    }
}

/// Fails if a name is ambiguous, so that a client never connects to the wrong database.
fn the_only<T>(mut found: Vec<(String, T)>, asked: &str) -> Result<Option<T>> {
    if found.len() > 1 {
        let names: Vec<&str> = found.iter().map(|(name, _)| name.as_str()).collect();
        bail!(Failure::ambiguous(format!("{asked} is ambiguous"), &names));
    }
    Ok(found.pop().map(|(_, only)| only))
}

impl Discovery {
    pub fn new(machine: &Machine, api: EngineApi) -> Self {
        Self { machine: machine.clone(), api }
    }

    pub async fn connect(&self, target: Target) -> Result<UnixStream> {
        self.api.agent.connect(target).await
    }

    async fn running(&self) -> Result<Vec<Container>> {
        Ok(self
            .api
            .containers()
            .await?
            .into_iter()
            .filter(|container| container.is_running)
            .collect())
    }

    pub async fn cluster(&self, name: &Name) -> Result<Cluster> {
        let mut all = self.clusters(&self.running().await?).into_iter();
        all.find(|cluster| cluster.name == *name)
            .with_context(|| format!("the cluster {name} is not running"))
    }

    /// The host names that lead somewhere. A cluster that does not answer is left out.
    pub async fn sites(&self) -> Result<BTreeSet<String>> {
        let running = self.running().await?;
        let mut names: Vec<String> = running
            .iter()
            .flat_map(container::names)
            .map(|name| format!("{name}.{DOMAIN}"))
            .collect();
        for cluster in self.clusters(&running) {
            names.extend(cluster.sites().await.unwrap_or_default());
        }
        let valid = names.into_iter().filter_map(|name| name.parse::<Host>().ok());
        Ok(valid.map(|host| host.0).filter(|name| name.ends_with(".localhost")).collect())
    }

    /// Finds the site that serves `host`. Outside our domain only an ingress has names, and an
    /// ingress also accepts TLS.
    pub async fn site(&self, host: &str, is_tls: bool) -> Result<Option<Site>> {
        let running = self.running().await?;
        let name = within_domain(host);
        if let Some(found) = name.and_then(|name| container::named(&running, name)) {
            return container::site(&self.api, found).await.map(Some);
        }
        let clusters = self.clusters(&running);
        if let [service, namespace, cluster] =
            name.unwrap_or_default().split('.').collect::<Vec<_>>()[..]
            && let Some(cluster) = clusters.iter().find(|candidate| candidate.name.0 == cluster)
            && let Some(service) = cluster.service(namespace, service).await?
        {
            return cluster.site(&service).await.map(Some);
        }
        let port = if is_tls { 443 } else { 80 };
        // An ingress also gets the local names that no rule has, and can answer with its default.
        let takes_any = name.is_none() && is_local_name(host);
        let needs_no_rule = takes_any && clusters.len() == 1;
        let mut otherwise = Ok(None);
        for cluster in &clusters {
            let routing = async {
                let Some(ingress) = cluster.ingress(port).await? else { return Ok(None) };
                anyhow::Ok(Some((needs_no_rule || cluster.routes(host).await?, ingress)))
            };
            match routing.await {
                Ok(Some((true, ingress))) => return Ok(Some(ingress)),
                Ok(Some((false, ingress))) if takes_any => {
                    otherwise = otherwise.map(|first| first.or(Some(ingress)));
                }
                Ok(_) => {}
                // This cluster may have had the rule, but a later one may have it too.
                Err(cause) => {
                    otherwise =
                        Err(cause.context(format!("cannot query the cluster {}", cluster.name)))
                }
            }
        }
        match (otherwise, name.filter(|short| !short.is_empty())) {
            (Ok(None), Some(short)) => service_by_short_name(&clusters, short).await,
            (outcome, _) => outcome,
        }
    }

    /// `host` is an address, a site's name with or without the domain, a name of a cluster's DNS,
    /// `service/NAME` or `pod/NAME`.
    pub async fn socket(&self, host: &str, port: u16) -> Result<Target> {
        let host = &host.trim_matches(['[', ']', '.']).to_ascii_lowercase();
        if let Some(path) = host.strip_prefix("pod/") {
            let pid = self.pod(path).await?.process_of_network(&self.api).await?;
            return container::socket(&self.api, pid.context("the pod is not running")?, port)
                .await;
        }
        let running = self.running().await?;
        let name = within_domain(host).unwrap_or(host);
        let address = host.parse::<IpAddr>().ok();
        let by_address = running
            .iter()
            .find(|container| address.is_some_and(|ip| container.addresses.contains(&ip)));
        if let Some(found) = by_address.or(container::named(&running, name)) {
            let pid = self.api.process_of(&found.name).await?;
            return match address {
                Some(ip) => Ok(from_process(pid, (ip, port))),
                None => container::socket(&self.api, pid, port).await,
            };
        }
        let mut found = Vec::new();
        for cluster in self.clusters(&running) {
            let place = match address {
                Some(ip) => cluster.owner_of(ip).await?.map(|owner| (owner, ip)),
                None => cluster.resolve(name).await?,
            };
            if let Some((full_name, ip)) = place {
                found.push((full_name, cluster.at((ip, port).into()).await?));
            }
        }
        the_only(found, host)?.with_context(|| {
            let cause = format!("no running container, pod or Service is {host}");
            Failure::new(ErrorCode::NoContainer, cause, "")
        })
    }
}
