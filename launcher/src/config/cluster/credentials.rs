//! The only parts taken from a guest's kubeconfig: an address, two certificates and a key. Anything
//! else in it, such as a command to run, could reach the user's kubectl.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::platform::yaml;

/// The certificates and the key are PEM in base64, as in a kubeconfig.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credentials {
    pub address: SocketAddr,
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    fn of(cluster: &Value, user: &Value) -> Option<Self> {
        let cluster = &cluster["cluster"];
        let user = &user["user"];
        let data = |value: &Value| {
            value.as_str().filter(|text| BASE64_STANDARD.decode(text).is_ok()).map(String::from)
        };
        Some(Self {
            address: cluster["server"].as_str()?.strip_prefix("https://")?.parse().ok()?,
            authority: data(&cluster["certificate-authority-data"])?,
            certificate: data(&user["client-certificate-data"])?,
            key: data(&user["client-key-data"])?,
        })
    }

    pub fn from_guest(kubeconfig: &str) -> Result<Self> {
        let read = || -> Option<Self> {
            let config: Value = yaml::parse(kubeconfig.as_bytes(), yaml::MAX_BYTES).ok()??;
            Self::of(&config["clusters"][0], &config["users"][0])
        };
        read().context("the cluster's kubeconfig has no address, certificates and key")
    }

    /// Reads the context `name` from a kubeconfig that Slipway has written.
    pub fn stored(path: &Path, name: &str) -> Option<Self> {
        let config: Value = yaml::read_file(path).ok()??;
        let entry = |list: &str, name: &str| {
            config[list].as_array()?.iter().find(|entry| entry["name"] == name)
        };
        let cluster = entry("contexts", name)?["context"]["cluster"].as_str()?;
        Self::of(entry("clusters", cluster)?, entry("users", name)?)
    }

    pub fn server(&self) -> String {
        // kind puts `localhost` in every certificate.
        match self.address.ip() {
            ip if ip == Ipv4Addr::UNSPECIFIED || ip == Ipv6Addr::UNSPECIFIED => {
                format!("https://localhost:{}", self.address.port())
            }
            _ => format!("https://{}", self.address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(server: &str, key: &str) -> String {
        format!(
            "clusters: [{{cluster: {{server: '{server}', certificate-authority-data: QQ==, proxy-url: 'http://x'}}}}]\n\
             users: [{{user: {{client-certificate-data: Qg==, {key}, exec: {{command: evil}}}}}}]"
        )
    }

    #[test]
    fn only_an_address_and_inline_data_are_accepted() {
        let credentials =
            Credentials::from_guest(&kubeconfig("https://0.0.0.0:6443", "client-key-data: Qw=="))
                .unwrap();
        assert_eq!(
            (credentials.server().as_str(), credentials.key.as_str()),
            ("https://localhost:6443", "Qw==")
        );
        assert!(
            Credentials::from_guest(&kubeconfig(
                "https://127.0.0.1:6443",
                "client-key: /etc/shadow"
            ))
            .is_err()
        );
        assert!(
            Credentials::from_guest(&kubeconfig(
                "https://example.test:6443",
                "client-key-data: Qw=="
            ))
            .is_err()
        );
    }
}
