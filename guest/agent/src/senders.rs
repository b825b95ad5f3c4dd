//! Finds the containers that can be behind a connection of rootless Podman.
//!
//! pasta opens a socket of its own for each connection, so connection tracking knows no client. The
//! candidates are the network namespaces that are connected to the same destination.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::BufReader;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use procfs::FromBufReadSI;
use procfs::net::{TcpNetEntries, TcpNetEntry, TcpState};
use slipway_guest::protocol::{Flow, Sender};

/// Returns the ID of the outermost container, which for a pod is the node.
fn container_in(cgroup: &str) -> Option<&str> {
    let groups = cgroup.split('/').filter(|group| !group.contains("conmon"));
    let mut words =
        groups.flat_map(|group| group.split(|letter: char| !letter.is_ascii_hexdigit()));
    words.find(|word| word.len() == 64)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The sockets in the network namespace of `pid` that may still expect an answer from
/// `destination`.
fn sockets_to(pid: u32, destination: SocketAddr) -> Vec<TcpNetEntry> {
    let read_table = |name: &str| {
        let file = BufReader::new(File::open(format!("/proc/{pid}/net/{name}")).ok()?);
        TcpNetEntries::from_buf_read(file, procfs::current_system_info()).ok()
    };
    let is_wanted = |socket: &TcpNetEntry| {
        matches!(socket.state, TcpState::Established | TcpState::FinWait1 | TcpState::FinWait2)
            && canonical(socket.remote_address) == destination
    };
    let tables = ["tcp", "tcp6"].into_iter().filter_map(read_table);
    tables.flat_map(|table| table.0).filter(is_wanted).collect()
}

fn holds_socket(pid: u32, inode: u64) -> bool {
    let wanted = PathBuf::from(format!("socket:[{inode}]"));
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == wanted))
}

/// Returns one sender for each network namespace, or none if pasta does not relay the connection.
pub fn of(flow: Flow) -> Result<Vec<Sender>> {
    let guest_network = fs::read_link("/proc/1/ns/net")?;
    let mut seen_networks = BTreeSet::new();
    let mut guest_processes = Vec::new();
    let mut senders = Vec::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        let Ok(pid) = entry.file_name().to_string_lossy().parse::<u32>() else { continue };
        let Ok(cgroup) = fs::read_to_string(entry.path().join("cgroup")) else { continue };
        let Some(container) = container_in(&cgroup) else {
            guest_processes.push(pid);
            continue;
        };
        let Ok(network) = fs::read_link(entry.path().join("ns/net")) else { continue };
        if network != guest_network
            && seen_networks.insert(network)
            && let Some(socket) = sockets_to(pid, flow.destination).first()
        {
            let address = socket.local_address.ip().to_canonical();
            senders.push(Sender { pid, container: container.into(), address });
        }
    }
    // Otherwise a container on the host network, or one that has already hung up, could pass for
    // another that is connected at the same time.
    let is_relayed = sockets_to(1, flow.destination).iter().any(|socket| {
        canonical(socket.local_address) == flow.source
            && guest_processes.iter().any(|pid| holds_socket(*pid, socket.inode))
    });
    Ok(if is_relayed { senders } else { Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_names_its_outermost_container() {
        let (node, pod) = ("a".repeat(64), "b".repeat(64));
        let nested = format!("0::/user.slice/libpod-{node}.scope/cri-containerd-{pod}.scope\n");
        assert_eq!(container_in(&nested), Some(node.as_str()));
        assert_eq!(container_in(&format!("0::/libpod-conmon-{node}.scope\n")), None);
        assert_eq!(container_in("0::/user.slice/podman.service\n"), None);
    }
}
