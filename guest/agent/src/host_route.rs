//! Keeps the host reachable from a container whose subnet contains the machine's, as
//! `192.168.0.0/16` does. Without a route, the container would look for the host and the DNS server
//! on its local link.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::{IpNet, Ipv4Net};
use procfs::FromBufRead;
use procfs::net::{RouteEntries, RouteEntry};
use slipway_guest::boot::{BootConfig, Network};

use crate::{relay, tool};

/// The routes of the calling thread's network namespace.
fn routes() -> Vec<RouteEntry> {
    let table = fs::read("/proc/thread-self/net/route").unwrap_or_default();
    RouteEntries::from_buf_read(&table[..]).map(|routes| routes.0).unwrap_or_default()
}

fn covers(route: &RouteEntry, network: &Network) -> bool {
    let reached = Ipv4Net::with_netmask(route.destination, route.mask).map(IpNet::from);
    reached.is_ok_and(|reached| is_covering(reached, network))
}

/// Whether `range` is wider than the machine's `network`, and contains it. A default route does not
/// count.
pub fn is_covering(range: IpNet, network: &Network) -> bool {
    (1..network.prefix_length).contains(&range.prefix_len()) && range.contains(&network.address)
}

/// Whether any of the guest's routes covers the machine's network. That is rare, and cheap to
/// check.
pub fn is_needed(boot: &BootConfig) -> bool {
    routes().iter().any(|route| covers(route, &boot.networks[0]))
}

/// Adds the route in the network namespace of `pid`. The calling thread stays in that namespace.
pub fn add(pid: u32, boot: &BootConfig) -> Result<()> {
    let network = &boot.networks[0];
    relay::enter_network_of(pid)?;
    let routes = routes();
    let default = routes.iter().find(|route| route.mask == Ipv4Addr::UNSPECIFIED);
    // A container on the host's network has the machine's own route.
    let gateway = default.map(|route| route.gateway).filter(|gateway| *gateway != network.gateway);
    if let Some(gateway) = gateway.filter(|_| routes.iter().any(|route| covers(route, network))) {
        tool::run(&[
            "ip",
            "route",
            "replace",
            &network.subnet().to_string(),
            "via",
            &gateway.to_string(),
        ])?;
    }
    Ok(())
}
