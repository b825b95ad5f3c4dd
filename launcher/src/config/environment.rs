//! The guest's environment variables: the `env` setting, and the host's proxy variables.

use std::collections::BTreeMap;
use std::net::IpAddr;

use slipway_guest::boot::SSH_AGENT_SOCKET;
use slipway_net::GATEWAY;

use super::MachineSpec;
use crate::model::text;

pub const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];
/// Added to `NO_PROXY`: the guest itself, the host, and the clusters' nodes.
const NEVER_BY_PROXY: &str =
    "localhost,127.0.0.1,::1,host.docker.internal,192.168.211.0/24,172.30.0.0/16";

/// Rewrites a proxy URL on the host's loopback to the gateway address, where the guest reaches it.
fn seen_from_the_guest(url: &str) -> String {
    let start = url.rfind('@').map(|at| at + 1).or(url.find("://").map(|at| at + 3)).unwrap_or(0);
    let rest = &url[start..];
    let length = rest.find(']').map(|at| at + 1).or(rest.find([':', '/'])).unwrap_or(rest.len());
    let host = rest[..length].trim_matches(['[', ']']);
    let is_local = host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified());
    if is_local { format!("{}{GATEWAY}{}", &url[..start], &rest[length..]) } else { url.into() }
}

pub fn on_one_line(value: &str) -> String {
    text::printable(value.trim()).replace(['\n', '\t'], "")
}

/// Returns the guest's variables. `of_host` looks up a variable on the host.
pub fn variables(
    spec: &MachineSpec,
    of_host: impl Fn(&str) -> Option<String>,
) -> Vec<(String, String)> {
    let mut all: BTreeMap<String, String> =
        spec.env.iter().map(|(name, value)| (name.0.clone(), value.0.clone())).collect();
    let mut has_proxy = false;
    for upper in PROXY_VARIABLES {
        // Some programs read the upper-case name, and some the lower-case one.
        let names = [upper.to_owned(), upper.to_lowercase()];
        let value = (names.iter().find_map(|name| all.get(name).cloned()))
            .or_else(|| names.iter().find_map(|name| of_host(name).filter(|text| !text.is_empty())))
            .map(|value| on_one_line(&value))
            .filter(|value| !value.is_empty());
        let value = match value {
            Some(hosts) if upper == "NO_PROXY" && hosts == "*" => Some(hosts),
            _ if upper == "NO_PROXY" && !has_proxy => None,
            Some(hosts) if upper == "NO_PROXY" => Some(format!("{hosts},{NEVER_BY_PROXY}")),
            None if upper == "NO_PROXY" => Some(NEVER_BY_PROXY.to_owned()),
            other => other.map(|url| seen_from_the_guest(&url)),
        };
        if let Some(value) = value {
            has_proxy = true;
            all.extend(names.map(|name| (name, value.clone())));
        }
    }
    all.into_iter().collect()
}

/// The files that give `variables` to every service and every SSH session.
pub fn guest_files(spec: &MachineSpec, variables: &[(String, String)]) -> Vec<(String, String)> {
    let agent = spec.forward_agent.then(|| ("SSH_AUTH_SOCK".into(), SSH_AGENT_SOCKET.into()));
    let settings = |variables: &mut dyn Iterator<Item = &(String, String)>,
                    word: fn(&str) -> String| {
        variables.map(|(name, value)| word(&format!("{name}={value}")) + " ").collect::<String>()
    };
    let services = settings(&mut variables.iter(), text::systemd_word);
    let sessions = settings(&mut variables.iter().chain(&agent), text::double_quoted);
    let sessions = if sessions.is_empty() { sessions } else { format!("SetEnv {sessions}\n") };
    vec![
        (
            "etc/systemd/system.conf.d/environment.conf".into(),
            format!("[Manager]\nDefaultEnvironment={services}\n"),
        ),
        ("etc/ssh/environment.conf".into(), sessions),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    #[test]
    fn a_proxy_on_the_loopback_moves_to_the_gateway() {
        for (given, seen) in [
            ("http://localhost:3128", "http://192.168.211.1:3128"),
            ("127.0.0.1:3128/", "192.168.211.1:3128/"),
            ("socks5://me:localhost@[::1]:1080", "socks5://me:localhost@192.168.211.1:1080"),
            ("http://localhost.example.com", "http://localhost.example.com"),
        ] {
            assert_eq!(seen_from_the_guest(given), seen);
        }
    }

    #[test]
    fn the_settings_win_over_the_hosts_proxy() {
        let value = |settings: &str, wanted: &str| {
            let settings: Settings =
                crate::platform::yaml::parse(settings.as_bytes(), 99).unwrap().unwrap();
            let host = |name: &str| (name == "https_proxy").then(|| "http://host".into());
            variables(&settings.spec(), host)
                .into_iter()
                .find(|(name, _)| name == wanted)
                .map(|(_, value)| value)
        };
        assert_eq!(value("{}", "HTTPS_PROXY").unwrap(), "http://host");
        assert_eq!(value("env: {HTTPS_PROXY: own}", "https_proxy").unwrap(), "own");
        assert!(value("env: {no_proxy: .lan}", "NO_PROXY").unwrap().starts_with(".lan,localhost,"));
        assert_eq!(value("env: {NO_PROXY: '*'}", "no_proxy").unwrap(), "*");
        assert_eq!(value("env: {HTTPS_PROXY: ''}", "NO_PROXY"), None);
    }

    #[test]
    fn a_value_stays_text_for_systemd_and_for_sshd() {
        let files = guest_files(&Settings::default().spec(), &[("A".into(), r#"5% "b""#.into())]);
        assert!(files[0].1.contains(r#"DefaultEnvironment="A=5%% \"b\"""#), "{files:?}");
        assert!(files[1].1.starts_with(r#"SetEnv "A=5% \"b\"""#), "{files:?}");
    }
}
