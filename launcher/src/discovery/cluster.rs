//! A cluster's Services, and the rules of its ingress.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde_json::Value;
use slipway_guest::protocol::Target;
use slipway_net::DOMAIN;

use super::site::{Owner, Site};
use super::{Discovery, ORIGINS_LABEL, PORT_LABEL, from_process, is_local_name};
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::engine::http::escaped;
use crate::engine::{CLUSTER_LABEL, Container, EngineApi};
use crate::kube_api::{ApiServer, items};
use crate::model::json::{elements, text};

pub const INGRESS_NAMESPACE: &str = "slipway-ingress";

pub struct Cluster {
    pub name: Name,
    pub server: ApiServer,
    api: EngineApi,
    /// The name of a running node.
    node: String,
    node_addresses: Vec<IpAddr>,
}

fn port_number(port: &Value) -> Option<u16> {
    port["port"].as_u64()?.try_into().ok()
}

/// The entry of a Service's `ports` that serves HTTP.
fn web_port(service: &Value) -> Option<&Value> {
    let mut tcp =
        elements(&service["spec"]["ports"]).iter().filter(|port| port["protocol"] == "TCP");
    if let Some(wanted) = service["metadata"]["annotations"][PORT_LABEL].as_str() {
        return tcp.find(|port| port["name"] == wanted || port_number(port) == wanted.parse().ok());
    }
    let is_alone = tcp.clone().count() == 1;
    tcp.find(|port| is_alone || port["name"] == "http" || port["port"] == 80)
}

/// A Service's host name, if it has an HTTP port.
pub fn site_of(service: &Value, cluster: &Name) -> Option<String> {
    web_port(service).map(|_| format!("{}.{DOMAIN}", full_name(service, cluster)))
}

fn full_name(service: &Value, cluster: &Name) -> String {
    let [name, namespace] = ["name", "namespace"].map(|key| text(&service["metadata"][key]));
    format!("{name}.{namespace}.{cluster}")
}

/// Whether `short` is `SERVICE.NAMESPACE.CLUSTER` without its namespace, its cluster or both.
fn is_short_for(short: &str, full_name: &str) -> bool {
    let [service, namespace, cluster] = full_name.split('.').collect::<Vec<_>>()[..] else {
        return false;
    };
    match short.split_once('.') {
        Some((first, rest)) => first == service && [namespace, cluster].contains(&rest),
        None => short == service,
    }
}

/// The Ingresses, and the routes of the Gateway API.
async fn route_objects(server: &ApiServer) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for kind in [
        "networking.k8s.io/v1/ingresses",
        "gateway.networking.k8s.io/v1/httproutes",
        "gateway.networking.k8s.io/v1/grpcroutes",
    ] {
        let list = server.find(&format!("/apis/{kind}")).await?.unwrap_or_default();
        objects.extend_from_slice(items(&list));
    }
    Ok(objects)
}

fn hosts_of(route: &Value) -> Vec<&str> {
    let of_rules = elements(&route["spec"]["rules"]).iter().map(|rule| &rule["host"]);
    of_rules.chain(elements(&route["spec"]["hostnames"])).filter_map(Value::as_str).collect()
}

fn covers(rule: &str, host: &str) -> bool {
    rule.strip_prefix('*').map_or(rule == host, |end| host.ends_with(end))
}

/// The host names in Ingresses and Gateway API routes.
pub async fn routed_hosts(server: &ApiServer) -> Result<Vec<String>> {
    let routes = route_objects(server).await?;
    Ok(routes.iter().flat_map(hosts_of).map(String::from).collect())
}

fn origins_of(object: &Value) -> &str {
    text(&object["metadata"]["annotations"][ORIGINS_LABEL])
}

/// A route without hosts counts only for a host that no other route names.
fn origins_for_host(routes: &[Value], host: &str) -> String {
    let names_host = |route: &&Value| hosts_of(route).iter().any(|rule| covers(rule, host));
    let mut matching: Vec<&Value> = routes.iter().filter(names_host).collect();
    if matching.is_empty() {
        matching.extend(routes.iter().filter(|route| hosts_of(route).is_empty()));
    }
    matching.into_iter().map(origins_of).collect::<Vec<_>>().join(",")
}

/// The parts of a cluster DNS name or of a site's name.
#[derive(Debug, Default, PartialEq)]
struct ServiceName<'a> {
    /// A pod of a headless Service.
    pod: Option<&'a str>,
    service: &'a str,
    namespace: &'a str,
    cluster: Option<&'a str>,
}

impl<'a> ServiceName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let name = name.strip_prefix("service/").or(name.strip_prefix("svc/")).unwrap_or(name);
        let of_dns = name.strip_suffix(".svc.cluster.local").or(name.strip_suffix(".svc"));
        let plain = |service, namespace| Self { service, namespace, ..Self::default() };
        Some(match of_dns.unwrap_or(name).split('.').collect::<Vec<_>>()[..] {
            [service] => plain(service, "default"),
            [service, namespace] => plain(service, namespace),
            [pod, service, namespace] if of_dns.is_some() => {
                Self { pod: Some(pod), ..plain(service, namespace) }
            }
            [service, namespace, cluster] => {
                Self { cluster: Some(cluster), ..plain(service, namespace) }
            }
            _ => return None,
        })
    }
}

impl Discovery {
    /// The clusters that Slipway created and that have a node in `running`.
    pub(super) fn clusters(&self, running: &[Container]) -> Vec<Cluster> {
        let nodes = running.iter().filter(|container| container.is_node());
        let nodes: BTreeMap<Name, &Container> = nodes
            .filter_map(|node| Some((node.label(CLUSTER_LABEL)?.parse().ok()?, node)))
            .collect();
        let open = |(name, node): (Name, &Container)| {
            let credentials =
                Credentials::stored(&self.machine.kubeconfig(), &self.machine.context_name(&name))?;
            let server = ApiServer::new(&credentials).ok()?.within(&self.api, running);
            Some(Cluster {
                name,
                server,
                api: self.api.clone(),
                node: node.name.clone(),
                node_addresses: node.addresses.clone(),
            })
        };
        nodes.into_iter().filter_map(open).collect()
    }
}

impl Cluster {
    /// A node reaches the addresses of all pods and Services.
    pub(super) async fn at(&self, address: SocketAddr) -> Result<Target> {
        Ok(from_process(self.api.process_of(&self.node).await?, address))
    }

    fn name_of(&self, service: &Value) -> String {
        full_name(service, &self.name)
    }

    pub(super) async fn service(&self, namespace: &str, name: &str) -> Result<Option<Value>> {
        let path = format!("/api/v1/namespaces/{}/services/{}", escaped(namespace), escaped(name));
        Ok(self.server.find(&path).await?.filter(|object| object["kind"] == "Service"))
    }

    /// The address and ports of a ready pod behind a headless Service.
    async fn endpoint(&self, service: &Value, pod: Option<&str>) -> Result<(IpAddr, Value)> {
        let [name, namespace] =
            ["name", "namespace"].map(|key| escaped(text(&service["metadata"][key])));
        let path = format!(
            "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?labelSelector=kubernetes.io/service-name%3D{name}"
        );
        let is_wanted = |endpoint: &&Value| {
            endpoint["conditions"]["ready"] != false
                && pod.is_none_or(|pod| endpoint["hostname"] == pod)
        };
        let place = |slice: &Value| {
            let endpoint = elements(&slice["endpoints"]).iter().find(is_wanted)?;
            Some((text(&endpoint["addresses"][0]).parse().ok()?, slice["ports"].clone()))
        };
        let found = items(&self.server.get(&path).await?).iter().find_map(place);
        found.with_context(|| {
            format!("the Service {} has no matching pod that is ready", self.name_of(service))
        })
    }

    pub(super) async fn site(&self, service: &Value) -> Result<Site> {
        let unclear = || {
            format!(
                "the Service {} has no obvious HTTP port; choose one with the annotation {PORT_LABEL}",
                self.name_of(service)
            )
        };
        let port = web_port(service).with_context(unclear)?;
        let (ip, number) = match text(&service["spec"]["clusterIP"]).parse() {
            Ok(ip) => (ip, port_number(port)),
            Err(_) => {
                let (ip, ports) = self.endpoint(service, None).await?;
                (
                    ip,
                    elements(&ports)
                        .iter()
                        .find(|slice_port| text(&slice_port["name"]) == text(&port["name"]))
                        .and_then(port_number),
                )
            }
        };
        let address = SocketAddr::new(ip, number.with_context(unclear)?);
        let node_port = port["nodePort"].as_u64().and_then(|number| u16::try_from(number).ok());
        let at_node_port = |ip: &IpAddr| node_port.map(|number| SocketAddr::new(*ip, number));
        let spec = &service["spec"];
        Ok(Site {
            owner: Owner::Service(self.name.clone()),
            pid: self.api.process_of(&self.node).await?,
            address,
            outer_addresses: self.node_addresses.iter().filter_map(at_node_port).collect(),
            is_published: spec["type"] == "LoadBalancer" && spec["loadBalancerClass"].is_null(),
            allowed_origins: origins_of(service).into(),
        })
    }

    /// The full name and the address of what `name` means here.
    pub(super) async fn resolve(&self, name: &str) -> Result<Option<(String, IpAddr)>> {
        let name = ServiceName::parse(name)
            .filter(|parsed| parsed.cluster.is_none_or(|cluster| cluster == self.name.0));
        let Some(name) = name else { return Ok(None) };
        let Some(service) = self.service(name.namespace, name.service).await? else {
            return Ok(None);
        };
        let ip = match text(&service["spec"]["clusterIP"]).parse() {
            Ok(ip) if name.pod.is_none() => ip,
            _ => self.endpoint(&service, name.pod).await?.0,
        };
        Ok(Some((self.name_of(&service), ip)))
    }

    /// The full name of the Service or pod that has `ip`.
    pub(super) async fn owner_of(&self, ip: IpAddr) -> Result<Option<String>> {
        let has_it = |service: &&Value| {
            elements(&service["spec"]["clusterIPs"])
                .iter()
                .any(|address| text(address).parse() == Ok(ip))
        };
        if let Some(service) =
            items(&self.server.get("/api/v1/services").await?).iter().find(has_it)
        {
            return Ok(Some(self.name_of(service)));
        }
        Ok(self
            .pods_with("status.podIP", &ip.to_string())
            .await?
            .first()
            .map(|pod| pod.full_name.clone()))
    }

    pub(super) async fn ingress(&self, port: u16) -> Result<Option<Site>> {
        let service = self.service(INGRESS_NAMESPACE, "traefik").await?.unwrap_or_default();
        let Ok(ip) = text(&service["spec"]["clusterIP"]).parse() else { return Ok(None) };
        Ok(Some(Site {
            owner: Owner::Ingress(self.name.clone()),
            pid: self.api.process_of(&self.node).await?,
            address: SocketAddr::new(ip, port),
            outer_addresses: Vec::new(),
            // An ingress is the way in for clients outside the cluster.
            is_published: true,
            allowed_origins: String::new(),
        }))
    }

    /// A wildcard counts only for a local name. Anyone can point a name below a domain such as
    /// `nip.io` at the host's loopback.
    pub(super) async fn routes(&self, host: &str) -> Result<bool> {
        let names_it =
            |rule: &String| if is_local_name(host) { covers(rule, host) } else { rule == host };
        Ok(routed_hosts(&self.server).await?.iter().any(names_it))
    }

    /// The Services that a short name can mean, each with its host name.
    pub(super) async fn services_called(&self, short: &str) -> Result<Vec<(String, Value)>> {
        let name = escaped(short.split('.').next().unwrap_or_default());
        let path = format!("/api/v1/services?fieldSelector=metadata.name%3D{name}");
        let list = self.server.get(&path).await?;
        let services =
            items(&list).iter().filter(|service| is_short_for(short, &self.name_of(service)));
        Ok(services
            .map(|service| (format!("{}.{DOMAIN}", self.name_of(service)), service.clone()))
            .collect())
    }

    pub(super) async fn allowed_origins(&self, host: &str) -> Result<String> {
        Ok(origins_for_host(&route_objects(&self.server).await?, host))
    }

    pub(super) async fn sites(&self) -> Result<Vec<String>> {
        let services = self.server.get("/api/v1/services").await?;
        let services = items(&services);
        let is_in = |service: &Value, namespace| service["metadata"]["namespace"] == namespace;
        let is_the_users = |service: &&Value| {
            !is_in(service, "kube-system")
                && !is_in(service, INGRESS_NAMESPACE)
                && service["metadata"]["name"] != "kubernetes"
        };
        let mut names: Vec<String> = services
            .iter()
            .filter(is_the_users)
            .map(|service| format!("{}.{DOMAIN}", self.name_of(service)))
            .collect();
        if services.iter().any(|service| is_in(service, INGRESS_NAMESPACE)) {
            names.extend(routed_hosts(&self.server).await?);
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_way_to_name_a_service_is_understood() {
        let db = |namespace| ServiceName { service: "db", namespace, ..ServiceName::default() };
        for (name, expected) in [
            ("service/db", db("default")),
            ("db.shop", db("shop")),
            ("db.shop.svc.cluster.local", db("shop")),
            ("db-0.db.shop.svc", ServiceName { pod: Some("db-0"), ..db("shop") }),
            ("db.shop.dev", ServiceName { cluster: Some("dev"), ..db("shop") }),
        ] {
            assert_eq!(ServiceName::parse(name), Some(expected));
        }
        assert_eq!(ServiceName::parse("a.b.c.d"), None);
    }

    #[test]
    fn a_short_name_leaves_out_the_namespace_the_cluster_or_both() {
        for short in ["db", "db.shop", "db.dev"] {
            assert!(is_short_for(short, "db.shop.dev"), "{short}");
        }
        for other in ["shop", "db.other", "db.dev.shop", "d", ""] {
            assert!(!is_short_for(other, "db.shop.dev"), "{other}");
        }
    }

    #[test]
    fn a_route_allows_origins_only_for_its_own_hosts() {
        let route = |origins: &str, spec: Value| json!({"metadata": {"annotations": {ORIGINS_LABEL: origins}}, "spec": spec});
        let routes = [
            route("https://a.example", json!({"rules": [{"host": "shop.localhost"}]})),
            route("https://b.example", json!({"hostnames": ["*.api.localhost"]})),
            route("*", json!({"rules": [{}]})),
        ];
        let origins = ["shop.localhost", "v1.api.localhost", "other.localhost"]
            .map(|host| origins_for_host(&routes, host));
        assert_eq!(origins, ["https://a.example", "https://b.example", "*"]);
    }

    #[test]
    fn a_services_port_is_the_annotated_one_the_only_one_or_that_of_http() {
        let chosen = |annotation: Option<&str>, ports: &[(&str, u16)]| {
            let ports = ports
                .iter()
                .map(|(name, port)| json!({"name": name, "port": port, "protocol": "TCP"}));
            let service = json!({
                "metadata": {"annotations": {PORT_LABEL: annotation}}, "spec": {"ports": ports.collect::<Vec<_>>()},
            });
            web_port(&service).and_then(port_number)
        };
        let ports = [("metrics", 9), ("admin", 7), ("http", 8)];
        assert_eq!(
            [chosen(None, &ports[..1]), chosen(None, &ports[..2]), chosen(None, &ports)],
            [Some(9), None, Some(8)]
        );
        assert_eq!([chosen(Some("admin"), &ports), chosen(Some("9"), &ports)], [Some(7), Some(9)]);
    }
}
