//! The networks that a container is on.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::Value;

use crate::engine::http::escaped;
use crate::engine::{EngineApi, first_process};
use crate::model::json::text;

/// A container's address on one network.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub network: String,
    pub address: IpAddr,
    pub prefix_length: u32,
}

impl Attachment {
    pub fn is_on_link(&self, other: IpAddr) -> bool {
        let common_bits = match (self.address, other) {
            (IpAddr::V4(ours), IpAddr::V4(other)) => {
                (ours.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(ours), IpAddr::V6(other)) => {
                (ours.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        common_bits >= self.prefix_length
    }
}

pub fn attachments(inspection: &Value) -> Vec<Attachment> {
    let mut found = Vec::new();
    for (network, settings) in
        inspection["NetworkSettings"]["Networks"].as_object().into_iter().flatten()
    {
        for (address_key, prefix_key) in
            [("IPAddress", "IPPrefixLen"), ("GlobalIPv6Address", "GlobalIPv6PrefixLen")]
        {
            if let Ok(address) = text(&settings[address_key]).parse()
                && let Some(length @ 1..=128) = settings[prefix_key].as_u64()
            {
                found.push(Attachment {
                    network: network.clone(),
                    address,
                    prefix_length: length as u32,
                });
            }
        }
    }
    found
}

/// The inspection of the container whose network namespace this one uses. Usually that is itself.
pub async fn namespace_owner(api: &EngineApi, mut inspection: Value) -> Result<Value> {
    // The guest is untrusted, and could describe a cycle.
    for _ in 0..8 {
        let mode = text(&inspection["HostConfig"]["NetworkMode"]);
        let Some(owner) = mode.strip_prefix("container:").map(String::from) else { break };
        inspection = api.describe(&owner).await?;
    }
    Ok(inspection)
}

/// The addresses that a container has on `--internal` networks.
pub async fn internal_addresses(api: &EngineApi, inspection: &Value) -> Result<Vec<IpAddr>> {
    let mut internal = Vec::new();
    for attachment in attachments(inspection) {
        if is_internal(api, inspection, &attachment.network).await? {
            internal.push(attachment.address);
        }
    }
    Ok(internal)
}

async fn is_internal(api: &EngineApi, inspection: &Value, network: &str) -> Result<bool> {
    if network == "bridge" {
        return Ok(false);
    }
    if api.engine.features().has_docker_api {
        let path = format!("/networks/{}", escaped(network));
        return Ok(api.get(&path, "find the network").await?["Internal"] == true);
    }
    // nerdctl's inspection does not name the networks, but an internal one gives no default route.
    let table = format!("/proc/{}/net/route", first_process(inspection).unwrap_or_default());
    let routes = api.agent.run(api.engine.command(&["cat", &table])).await?;
    Ok(!routes.lines().any(|route| route.split_whitespace().nth(1) == Some("00000000")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_attachment_covers_its_subnet_and_no_more() {
        let inspection = json!({"NetworkSettings": {"Networks": {
            "front": {"IPAddress": "172.18.0.2", "IPPrefixLen": 16, "GlobalIPv6Address": ""},
            "pasta": {"IPAddress": "", "IPPrefixLen": 0},
        }}});
        let [front] = &attachments(&inspection)[..] else { panic!("not one attachment") };
        let on_link = ["172.18.255.9", "172.19.0.2", "fd00::2"]
            .map(|address| front.is_on_link(address.parse().unwrap()));
        assert_eq!(on_link, [true, false, false]);
    }
}
