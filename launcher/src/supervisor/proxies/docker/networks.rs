//! Rejects container networks whose subnet would shadow the machine's own.

use ipnet::Ipv4Net;
use serde_json::Value;
use slipway_net::{GUEST, PREFIX_LENGTH};

use super::{items, member};

/// A wider subnet works, since the guest's own route is the more specific.
pub fn check_subnets(description: &mut Value) -> Result<(), String> {
    let machines = Ipv4Net::new_assert(GUEST, PREFIX_LENGTH).trunc();
    let pools = match member(description, "IPAM") {
        Some(section) => member(section, "Config"),
        // Podman's own API.
        None => member(description, "subnets"),
    };
    for pool in items(pools) {
        let subnet = member(pool, "Subnet").and_then(|text| text.as_str()?.parse::<Ipv4Net>().ok());
        if let Some(subnet) = subnet.filter(|subnet| machines.contains(subnet)) {
            return Err(format!(
                "the machine itself has the subnet {machines}; give the network another than {subnet}"
            ));
        }
    }
    Ok(())
}
