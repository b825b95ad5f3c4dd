//! Pins each node's IP addresses, since etcd's members and their certificates break if one changes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;

use serde_json::Value;

/// Each is a /16. All but the first are outside the engines' address pools.
pub const NETWORKS: [Ipv4Addr; 4] = [
    Ipv4Addr::new(172, 30, 0, 0),
    Ipv4Addr::new(172, 16, 0, 0),
    Ipv4Addr::new(10, 87, 0, 0),
    Ipv4Addr::new(10, 86, 0, 0),
];
/// Relative to the home directory. Each line is a node's name, and its line number is that node's
/// number.
pub const PINS: &str = ".local/state/slipway/node-addresses";
/// Engines hand out addresses from the bottom of a network, so pinned ones start this far up.
const FIRST_IPV4: u32 = 0x8000;
const FIRST_IPV6: u128 = 0x1_0000;

pub fn subnet(network: Ipv4Addr) -> String {
    format!("{network}/16")
}

pub fn pinned_number(pins: &Path, node: &str) -> io::Result<u32> {
    fs::create_dir_all(pins.with_file_name(""))?;
    let mut file = File::options().read(true).append(true).create(true).open(pins)?;
    // kind starts a cluster's nodes all at once.
    file.lock()?;
    let names = io::read_to_string(&file)?;
    let index = match names.lines().position(|name| name == node) {
        Some(index) => index,
        None => {
            file.write_all(format!("{node}\n").as_bytes())?;
            names.lines().count()
        }
    };
    Ok(index as u32 + 1)
}

/// `inspected` is what Docker, nerdctl or Podman prints for `network inspect`.
fn subnets(inspected: &Value) -> impl Iterator<Item = &str> {
    let network = &inspected[0];
    let lists = [&network["IPAM"]["Config"], &network["subnets"]];
    let entries = lists.into_iter().filter_map(Value::as_array).flatten();
    entries.filter_map(|entry| entry["Subnet"].as_str().or(entry["subnet"].as_str()))
}

/// The options of `run` that pin a node. There are none if the user's own kind created the network.
pub fn options(inspected: &Value, number: u32) -> Vec<String> {
    let is_there = |network: &Ipv4Addr| subnets(inspected).any(|cidr| cidr == subnet(*network));
    let Some(network) = NETWORKS.into_iter().find(is_there) else { return Vec::new() };
    let ipv4 = Ipv4Addr::from_bits(network.to_bits() + FIRST_IPV4 + number);
    let ipv6 =
        subnets(inspected).find_map(|cidr| cidr.strip_suffix("/64")?.parse::<Ipv6Addr>().ok());
    let ipv6 = ipv6
        .map(|network| Ipv6Addr::from_bits(network.to_bits() | (FIRST_IPV6 + u128::from(number))));
    [format!("--ip={ipv4}")].into_iter().chain(ipv6.map(|ip| format!("--ip6={ip}"))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_keeps_its_number() {
        let home = tempfile::tempdir().unwrap();
        let numbers = ["ab", "a", "ab", "b"]
            .map(|name| pinned_number(&home.path().join(PINS), name).unwrap());
        assert_eq!(numbers, [1, 2, 1, 3]);
    }

    #[test]
    fn only_slipways_networks_have_pinned_addresses() {
        let docker = |subnet: &str| json!([{ "IPAM": { "Config": [{ "Subnet": "fc00:f853:ccd:e793::/64" }, { "Subnet": subnet }] } }]);
        assert_eq!(
            options(&docker("172.30.0.0/16"), 257),
            ["--ip=172.30.129.1", "--ip6=fc00:f853:ccd:e793::1:101"]
        );
        assert_eq!(options(&docker("172.18.0.0/16"), 1), [""; 0]);
        let podman = json!([{ "subnets": [{ "subnet": "10.87.0.0/16", "gateway": "10.87.0.1" }] }]);
        assert_eq!(options(&podman, 1), ["--ip=10.87.128.1"]);
    }
}
