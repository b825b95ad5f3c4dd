//! Prints machines' states.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::Result;
use slipway::config::{Name, Size};
use slipway::{Activity, PortStatus, Protocol, State, Status, text};

use super::output;

/// The owner of each port, by its address in the guest.
pub type PortOwners = BTreeMap<(SocketAddr, Protocol), String>;

const SHORTEST_RANGE: usize = 10;
const COLUMNS: [&str; 8] =
    ["profile", "state", "backend", "engine", "cpus", "memory", "disk", "clusters"];

fn cells(status: &Status) -> [String; 8] {
    fn shown(value: Option<impl ToString>) -> String {
        value.map_or("-".into(), |value| value.to_string())
    }
    [
        status.profile.to_string(),
        status.state.to_string(),
        shown(status.backend),
        shown(status.engine),
        shown(status.cpus),
        shown(status.memory_bytes.map(Size)),
        shown(status.disk_bytes.map(Size)),
        shown(
            status.clusters.iter().map(Name::to_string).reduce(|all, name| format!("{all},{name}")),
        ),
    ]
}

pub fn print_all(machines: &[Status], as_json: bool) -> Result<()> {
    output::print_list(machines, as_json, COLUMNS, cells)?;
    let failed = machines
        .iter()
        .filter(|machine| !as_json && machine.state == State::Failed && machine.backend.is_none());
    failed
        .flat_map(|machine| &machine.error)
        .try_for_each(|damage| output::print(text::printable(damage)))
}

/// Consecutive ports with the same owner and state take one line.
fn port_lines(ports: &[PortStatus], owners: &PortOwners) -> Vec<String> {
    let owner_of = |port: &PortStatus| owners.get(&(port.guest_address, port.protocol)).cloned();
    let mut ports: Vec<&PortStatus> = ports.iter().collect();
    ports.sort_by_key(|port| (port.protocol, port.address));
    let follows = |a: &&PortStatus, b: &&PortStatus| {
        (a.protocol, a.address.ip(), &a.error) == (b.protocol, b.address.ip(), &b.error)
            && a.address.port().checked_add(1) == Some(b.address.port())
            && owner_of(a) == owner_of(b)
    };
    let line = |run: &[&PortStatus]| {
        let PortStatus { address, protocol, error, .. } = run[0];
        let end =
            run[1..].last().map(|last| format!("-{}", last.address.port())).unwrap_or_default();
        let error =
            error.as_ref().map(|cause| format!(" is not forwarded: {cause}")).unwrap_or_default();
        let owner = owner_of(run[0]).map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{address}{end}/{protocol}{owner}{error}")
    };
    let runs = ports
        .chunk_by(follows)
        .flat_map(|run| run.chunks(if run.len() < SHORTEST_RANGE { 1 } else { run.len() }));
    runs.map(line).collect()
}

pub fn print(status: Status, owners: &PortOwners) -> Result<()> {
    let mut rows: Vec<(&str, String)> = COLUMNS.into_iter().zip(cells(&status)).collect();
    rows.extend(
        status.cluster_health.iter().map(|(name, health)| ("cluster", format!("{name}: {health}"))),
    );
    if let Some(Activity { command, step, detail, .. }) = status.activity {
        rows.push(("command", command));
        let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
        rows.extend(step.map(|step| ("step", step + &detail)));
    }
    let slowdown = status.clock_slowdown.filter(|factor| *factor > 1);
    rows.extend(slowdown.map(|factor| ("clock", format!("{factor} times slower, for emulation"))));
    let size = |bytes| Size(bytes).roughly();
    rows.extend(status.cpu_percent.map(|percent| ("cpu in use", format!("{percent}%"))));
    rows.extend(status.memory_used_bytes.map(|bytes| ("memory in use", size(bytes))));
    rows.extend(status.disk_used_bytes.map(|bytes| ("disk in use", size(bytes))));
    rows.extend(status.disk_stored_bytes.map(|bytes| ("disk on the host", size(bytes))));
    let held = status.deleted_snapshot_bytes.filter(|bytes| *bytes > 0);
    rows.extend(held.map(|bytes| ("of that, from a deleted snapshot", size(bytes))));
    let restarts =
        [("engine restarts", status.engine_restarts), ("agent restarts", status.agent_restarts)];
    for (name, count) in restarts {
        rows.extend(count.filter(|count| *count > 0).map(|count| (name, count.to_string())));
    }
    rows.extend(status.mounts.iter().map(|shared| ("mount", shared.entry().to_string())));
    rows.extend(status.docker_host.map(|url| ("docker host", url)));
    rows.extend(status.registry.map(|name| ("registry", name)));
    if let Some(names) = status.names {
        let urls = names.url.into_iter().chain(names.https_url);
        rows.extend(urls.map(|url| ("names", url.replacen("//", "//NAME.", 1))));
        rows.extend(names.error.map(|cause| ("warning", format!("names are not served: {cause}"))));
    }
    rows.extend(status.kubeconfig.map(|path| ("kubeconfig", path.display().to_string())));
    rows.extend(port_lines(&status.ports, owners).into_iter().map(|line| ("port", line)));
    for problem in status.problems {
        rows.push(("warning", format!("{}; {}", problem.detail, problem.fix.unwrap_or_default())));
    }
    rows.extend(status.error.map(|error| ("error", error)));
    output::print_table(
        &rows.into_iter().map(|(name, value)| [name.into(), value]).collect::<Vec<_>>(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_names_its_owner_and_a_range_has_only_one() {
        let mut ports = Vec::new();
        let mut owners = PortOwners::new();
        for number in 8000..8012_u16 {
            let address = SocketAddr::from(([127, 0, 0, 1], number));
            let protocol = Protocol::Tcp;
            ports.push(PortStatus { address, guest_address: address, protocol, error: None });
            if number <= 8010 {
                let owner = if number < 8010 { "web" } else { "db" };
                owners.insert((address, protocol), owner.to_owned());
            }
        }
        assert_eq!(
            port_lines(&ports, &owners),
            ["127.0.0.1:8000-8009/tcp (web)", "127.0.0.1:8010/tcp (db)", "127.0.0.1:8011/tcp"]
        );
    }
}
