//! Prints machines' states.

use anyhow::Result;
use slipway::config::{Mount, Name, Size};
use slipway::{Activity, PortStatus, Shared, Status};

use super::output;

pub const COLUMNS: [&str; 8] =
    ["profile", "state", "backend", "engine", "cpus", "memory", "disk", "clusters"];

pub fn cells(status: &Status) -> [String; 8] {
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

pub fn print(status: Status) -> Result<()> {
    let mut rows: Vec<(&str, String)> = COLUMNS.into_iter().zip(cells(&status)).collect();
    rows.extend(
        status.cluster_health.iter().map(|(name, own)| ("cluster", format!("{name}: {own}"))),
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
    let restarts =
        [("engine restarts", status.engine_restarts), ("agent restarts", status.agent_restarts)];
    for (name, count) in restarts {
        rows.extend(count.filter(|count| *count > 0).map(|count| (name, count.to_string())));
    }
    let mount = |Shared { path, access, .. }| ("mount", Mount { path, access }.to_string());
    rows.extend(status.mounts.into_iter().map(mount));
    rows.extend(status.docker_host.map(|url| ("docker host", url)));
    rows.extend(status.registry.map(|name| ("registry", name)));
    rows.extend(status.kubeconfig.map(|path| ("kubeconfig", path.display().to_string())));
    rows.extend(status.ports.iter().map(|PortStatus { address, protocol, error, .. }| {
        (
            "port",
            format!(
                "{address}/{protocol}{}",
                error
                    .as_ref()
                    .map(|cause| format!(" is not forwarded: {cause}"))
                    .unwrap_or_default()
            ),
        )
    }));
    rows.extend(status.error.map(|error| ("error", error)));
    output::print_table(
        &rows.into_iter().map(|(name, value)| [name.into(), value]).collect::<Vec<_>>(),
    )
}
