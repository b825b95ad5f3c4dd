//! Classifies each setting by whether it grants the guest access to the host, restricts it, or does
//! neither.

use serde_json::json;
use slipway_share::Access;

use super::{
    DaemonSettings, Exposure, Names, PackageMirrors, RegistryMirrors, Settings, Several, Table, Url,
};

/// The keys of `daemon.json` that can hold a password or a token.
const DAEMON_KEYS_WITH_CREDENTIALS: [&str; 5] =
    ["http-proxy", "https-proxy", "log-driver", "log-opts", "proxies"];

/// One layer of settings, split by effect.
pub struct Effects {
    /// Settings that only configure the guest.
    pub neutral: Settings,
    pub restrictions: Settings,
    /// Settings that give the guest files, credentials, or access to or from the host's network.
    pub grants: Settings,
}

/// Puts `value` in the first slot if it matches, and otherwise in the second.
fn sorted<T>(value: Option<T>, matches: impl FnOnce(&T) -> bool) -> (Option<T>, Option<T>) {
    if value.as_ref().is_some_and(matches) { (value, None) } else { (None, value) }
}

fn has_login(url: &Url) -> bool {
    url.0.contains('@')
}

fn has_package_login(mirrors: &PackageMirrors) -> bool {
    let PackageMirrors { debian, debian_security, debian_snapshot, conda_forge } = mirrors;
    [debian, debian_security, debian_snapshot, conda_forge].into_iter().flatten().any(has_login)
}

/// Returns the registries with a mirror that has a login, and the others.
fn split_registries(mirrors: Option<RegistryMirrors>) -> [Option<RegistryMirrors>; 2] {
    let entries = mirrors.into_iter().flat_map(|table| table.0);
    let (private, others) = entries.partition(|(_, urls)| urls.0.iter().any(has_login));
    [Table(private), Table(others)].map(|table| (!table.0.is_empty()).then_some(table))
}

/// Returns the keys that can hold credentials, and the others.
fn split_daemon(daemon: Option<DaemonSettings>) -> [Option<DaemonSettings>; 2] {
    let DaemonSettings(Table(keys)) = daemon.unwrap_or_default();
    let (private, others) =
        keys.into_iter().partition(|(key, _)| DAEMON_KEYS_WITH_CREDENTIALS.contains(&key.as_str()));
    [Table(private), Table(others)].map(|keys| (!keys.0.is_empty()).then_some(DaemonSettings(keys)))
}

/// Merges two tables. The entries of `upper` win.
fn united<K: Ord, V>(
    upper: Option<Table<K, V>>,
    lower: Option<Table<K, V>>,
) -> Option<Table<K, V>> {
    lower.into_iter().chain(upper).reduce(|mut all, table| {
        all.0.extend(table.0);
        all
    })
}

impl Settings {
    pub(crate) fn by_effect(self) -> Effects {
        // No `..`, so that a new setting does not compile until it is classified here.
        #[deny(unused_variables)]
        let Self {
            cpus,
            memory,
            disk,
            backend,
            clock_slowdown,
            rosetta,
            full_sync,
            kernel,
            engine,
            containerd_tools,
            dns,
            dns_hosts,
            host_loopback,
            kubernetes,
            clusters,
            registry,
            registry_mirrors,
            mirrors,
            mounts,
            ca_certificates,
            env,
            load,
            forward_agent,
            ports,
            names,
            idle_sleep,
            clusters_sleep,
            sandbox_allows,
            allow,
            allow_preparing,
            secrets,
            cache,
            docker,
            provision,
        } = self;
        let (agent_on, agent_off) = sorted(forward_agent, |switch| switch.0);
        let (lan_ports, local_ports) = sorted(ports, |exposure| *exposure > Exposure::Loopback);
        let (names_on, names_off) = sorted(names, |names| *names != Names::Off);
        let (private_mirrors, mirrors) = sorted(mirrors, has_package_login);
        let [private_registries, registry_mirrors] = split_registries(registry_mirrors);
        let [private_docker, docker] = split_daemon(docker);
        // `Layers` decides where an `:ro` entry narrows a share rather than adds one.
        let mounts = mounts.into_iter().flat_map(|list| list.0);
        let (hidden, shared): (Vec<_>, Vec<_>) =
            mounts.partition(|mount| mount.access == Access::Hidden);
        let [hidden, shared] =
            [hidden, shared].map(|list| (!list.is_empty()).then_some(Several(list)));
        Effects {
            neutral: Self {
                cpus,
                memory,
                disk,
                backend,
                clock_slowdown,
                rosetta,
                full_sync,
                kernel,
                engine,
                containerd_tools,
                dns,
                dns_hosts,
                // A machine reaches the host's loopback either way, and a sandbox ignores it.
                host_loopback,
                kubernetes,
                clusters,
                registry,
                registry_mirrors,
                mirrors,
                ca_certificates,
                load,
                idle_sleep,
                clusters_sleep,
                cache,
                docker,
                ..Self::default()
            },
            restrictions: Self {
                mounts: hidden,
                forward_agent: agent_off,
                ports: local_ports,
                names: names_off,
                allow,
                allow_preparing,
                // A secret replaces a variable's value with a placeholder.
                secrets,
                ..Self::default()
            },
            grants: Self {
                mounts: shared,
                forward_agent: agent_on,
                ports: lan_ports,
                names: names_on,
                mirrors: private_mirrors,
                registry_mirrors: private_registries,
                docker: private_docker,
                env,
                sandbox_allows,
                // Scripts often log in somewhere.
                provision,
                ..Self::default()
            },
        }
    }

    /// Like [`over`](Self::over), but map settings keep the entries of both layers. An empty map
    /// needs no approval, so it must not remove the user's entries.
    pub(crate) fn extending(mut self, mut lower: Self) -> Self {
        self.env = united(self.env, lower.env.take());
        self.secrets = united(self.secrets, lower.secrets.take());
        self.dns_hosts = united(self.dns_hosts, lower.dns_hosts.take());
        self.registry_mirrors = united(self.registry_mirrors, lower.registry_mirrors.take());
        let [upper_keys, lower_keys] =
            [self.docker, lower.docker.take()].map(|daemon| daemon.map(|daemon| daemon.0));
        self.docker = united(upper_keys, lower_keys).map(DaemonSettings);
        self.over(lower)
    }

    /// Like [`over`](Self::over), for flags: `--env` sets one variable, and keeps the others.
    pub(crate) fn flags_over(&self, mut lower: Self) -> Self {
        let mut flags = self.clone();
        flags.env = united(flags.env, lower.env.take());
        flags.over(lower)
    }

    pub(crate) fn keys_that_are_set(&self) -> Vec<String> {
        let values = json!(self);
        let entries = values.as_object().into_iter().flatten();
        entries.filter(|(_, value)| !value.is_null()).map(|(key, _)| key.clone()).collect()
    }
}
