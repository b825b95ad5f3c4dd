//! How a sandbox is isolated from the host and the network, apart from its shares.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_net::{Destination, EgressPolicy, Restrictions, Site};
use ureq::http::Uri;

use super::allowance::{Allowed, Secret};
use super::environment;
use super::proxy_logins::ProxyLogins;
use super::settings::{DaemonSettings, Settings};
use super::table::{Several, Table};
use super::values::Variable;
use crate::model::error::bad_input;

/// The default value is for a machine, which is not isolated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Isolation {
    pub egress: EgressPolicy,
    /// The secrets' names and hosts. Their values are not stored.
    pub secrets: Table<Variable, Secret>,
    #[serde(default)]
    pub proxy_logins: ProxyLogins,
    /// Paths that are read-only in whichever share contains them. They need not exist.
    pub protected: Vec<PathBuf>,
    /// The host's working directory.
    pub directory: PathBuf,
    /// Whether the guest's writes to `directory` stay on the guest's own disk.
    pub is_directory_copied: bool,
}

pub fn entries(list: Option<&Several<Allowed>>) -> impl Iterator<Item = Destination> {
    list.into_iter().flat_map(|list| &list.0).map(|allowed| allowed.0.clone())
}

/// What a sandbox sees instead of a secret's value. It is the same in every run, so that snapshots
/// stay valid.
pub fn placeholder(name: &Variable) -> String {
    format!("slipway-secret-{:.24}", slipway_images::sha256_of_bytes(name.0.as_bytes()))
}

/// Returns a URL's server, and whether it speaks plain HTTP. A proxy URL may lack its scheme.
fn server_of(url: &str) -> Option<(Destination, bool)> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    let uri: Uri = rest.rsplit('@').next()?.split('/').next()?.parse().ok()?;
    let scheme = scheme.to_ascii_lowercase();
    let usual = match scheme.as_str() {
        "http" => 80,
        "https" => 443,
        _ => 1080,
    };
    let port = uri.port_u16().unwrap_or(usual);
    Some((Destination::at(Site::of_host(uri.host()?)?, port), scheme == "http"))
}

/// Returns the host's public addresses. For IPv6 it returns the whole /64, because hosts on a LAN
/// have public IPv6 addresses.
fn own_networks() -> Vec<Destination> {
    let all = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let all = all
        .filter(|interface| !interface.flags.contains(nix::net::if_::InterfaceFlags::IFF_LOOPBACK));
    let network = |address: nix::sys::socket::SockaddrStorage| match address.as_sockaddr_in6() {
        Some(ipv6) => format!("{}/64", ipv6.ip()).parse().ok(),
        None => Some(Destination::at(IpAddr::V4(address.as_sockaddr_in()?.ip()).into(), 0)),
    };
    all.filter_map(|interface| network(interface.address?))
        .filter(|destination| !destination.is_private())
        .collect()
}

/// Builds a sandbox's egress restrictions. `users` are the settings without the project's. A
/// project's `env` and `docker` need no consent, so they must not open any destination.
pub fn restrictions(
    settings: &Settings,
    users: &Settings,
    of_host: impl Fn(&str) -> Option<String>,
) -> Restrictions {
    let variables = environment::variables(&users.spec(), of_host);
    let is_proxy = |name: &str| name != "NO_PROXY" && environment::PROXY_VARIABLES.contains(&name);
    let proxies =
        variables.iter().filter(|(name, _)| is_proxy(name)).filter_map(|(_, url)| server_of(url));
    // Only traffic to a plain HTTP proxy can be inspected, so any other proxy must be named in
    // `allow` itself.
    let (readable, others): (Vec<_>, Vec<_>) =
        proxies.partition(|(_, is_plain_http)| *is_plain_http);

    let of_images = settings.registry_mirrors.iter().flat_map(|all| all.0.values());
    let of_packages =
        settings.mirrors.iter().flat_map(|mirrors| [&mirrors.debian, &mirrors.debian_security]);
    let daemon_keys = users.docker.iter().map(|DaemonSettings(Table(keys))| keys);
    let of_docker = daemon_keys.filter_map(|keys| keys.get("registry-mirrors")?.as_array());
    let mirrors = (of_images.flat_map(|list| &list.0).chain(of_packages.flatten()))
        .map(|url| url.0.as_str())
        .chain(of_docker.flatten().filter_map(|url| url.as_str()));

    let secrets = settings.secrets.iter().flat_map(|all| all.0.values());
    let intercepted: Vec<_> =
        secrets.flat_map(|secret| &secret.hosts.0).map(|host| host.0.clone()).collect();
    let openings = settings.sandbox_allows.iter().flat_map(|list| &list.0);
    Restrictions {
        openings: openings.map(|allowance| allowance.0.clone()).collect(),
        allowed: (settings.allow.as_ref())
            .map(|list| entries(Some(list)).chain(intercepted.clone()).collect()),
        mirrors: mirrors.filter_map(server_of).chain(others).map(|(server, _)| server).collect(),
        proxies: readable.into_iter().map(|(proxy, _)| proxy).collect(),
        intercepted,
        own_networks: own_networks(),
        is_recorded: false,
        has_proxy_login: false,
    }
}

impl Isolation {
    pub fn restrictions(&self) -> Option<&Restrictions> {
        self.egress.restrictions()
    }

    pub fn restrict(&mut self, change: impl FnOnce(&mut Restrictions)) {
        if let EgressPolicy::Restricted(restrictions) = &mut self.egress {
            change(restrictions);
        }
    }

    /// Returns each secret's name and value, from this process's environment.
    pub fn secret_values(&self) -> Result<Vec<(&Variable, String)>> {
        let value = |name: &Variable| -> Result<String> {
            let value = std::env::var_os(&name.0).unwrap_or_default();
            let value = value.to_string_lossy().trim().to_owned();
            if value.is_empty() {
                bad_input!(
                    "the secret {name} has no value; set the variable {name} for this command"
                );
            }
            if !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
                bad_input!("no header can hold the value of {name}; set it to one line of ASCII");
            }
            Ok(value)
        };
        self.secrets.0.keys().map(|name| Ok((name, value(name)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(text: &str) -> Settings {
        crate::platform::yaml::parse(text.as_bytes(), 999).unwrap().unwrap()
    }

    #[test]
    fn only_the_users_own_proxies_and_the_mirrors_may_be_private() {
        let all = settings(
            "{env: {HTTP_PROXY: 'http://10.0.0.1:22'}, docker: {registry-mirrors: ['http://10.0.0.3']}, \
             mirrors: {debian: 'http://10.0.0.2/debian'}, \
             registry_mirrors: {docker.io: 'https://Hub.corp'}, allow: [], secrets: {A: {hosts: a.test}}}",
        );
        let users = settings("env: {ALL_PROXY: 'socks5://[fd00::1]'}");
        let host = |name: &str| (name == "https_proxy").then(|| "me:p@ss@proxy.corp:3128/".into());
        let Restrictions { mirrors, proxies, allowed, .. } = restrictions(&all, &users, host);
        let shown = |list: Vec<Destination>| list.into_iter().map(String::from).collect::<Vec<_>>();
        assert_eq!(shown(mirrors), ["hub.corp:443", "10.0.0.2:80", "[fd00::1]:1080"]);
        assert_eq!(shown(proxies), ["proxy.corp:3128"]);
        assert_eq!(shown(allowed.unwrap()), ["a.test:443"]);
    }
}
