//! `events` and `status --watch`.

use std::io::IsTerminal;

use anyhow::Result;
use slipway::config::Size;
use slipway::{Event, Slipway, Status, text};

use super::output::print;
use super::status;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

fn listed(names: impl Iterator<Item = impl ToString>) -> String {
    let names: Vec<String> = names.map(|name| name.to_string()).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

fn line(event: &Event) -> Option<String> {
    let size = |bytes: u64| Size(bytes).roughly();
    Some(match event {
        Event::Status { status } => {
            let error = status.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            format!("{}: {}{error}", status.profile, status.state)
        }
        Event::Progress { profile, activity } => {
            let activity = activity.as_ref()?;
            let detail =
                activity.detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
            format!("{profile}: {}{detail}", activity.step.as_ref()?)
        }
        Event::Usage { profile, usage } => format!(
            "{profile}: uses {}% of its CPUs, {} of memory and {} of its disk",
            usage.cpu_percent,
            size(usage.memory_used_bytes),
            size(usage.disk_used_bytes)
        ),
        Event::Container { profile, name, state, health, .. } => {
            let health = health.as_ref().map(|health| format!(" ({health})")).unwrap_or_default();
            format!("{profile}: container {name}: {state}{health}")
        }
        Event::Snapshots { profile, snapshots } => {
            format!(
                "{profile}: snapshots: {}",
                listed(snapshots.iter().map(|snapshot| &snapshot.name))
            )
        }
        Event::Sandboxes { sandboxes } => {
            format!("sandboxes: {}", listed(sandboxes.iter().map(|sandbox| &sandbox.name)))
        }
        _ => return None,
    })
}

pub async fn print_all(slipway: &Slipway, with_usage: bool, as_json: bool) -> Result<()> {
    let on_event = async |event: Event| match event {
        Event::Usage { .. } if !with_usage => Ok(()),
        _ if as_json => print(serde_json::to_string(&event)?),
        _ => line(&event).map_or(Ok(()), |line| print(text::printable(&line))),
    };
    slipway.events(true, on_event).await.map(drop)
}

/// Redraws a terminal at each change, including changes of usage. Elsewhere it appends each status.
pub async fn watch_status(slipway: &Slipway, as_json: bool) -> Result<()> {
    let redraws = !as_json && std::io::stdout().is_terminal();
    let mut latest: Option<Status> = None;
    let mut owners = status::PortOwners::new();
    let on_event = async |event: Event| {
        if !as_json && let Event::Status { status } = &event {
            owners = slipway.port_owners(status).await;
        }
        let status = match (event, &mut latest) {
            (Event::Status { status }, latest) => latest.insert(*status),
            (Event::Progress { activity, .. }, Some(status)) => {
                status.activity = activity;
                status
            }
            (Event::Usage { usage, .. }, Some(status)) if redraws => {
                status.cpu_percent = Some(usage.cpu_percent);
                status.memory_used_bytes = Some(usage.memory_used_bytes);
                status.disk_used_bytes = Some(usage.disk_used_bytes);
                status
            }
            _ => return Ok(()),
        };
        if as_json {
            return print(serde_json::to_string(status)?);
        }
        print(if redraws { CLEAR_SCREEN } else { "" })?;
        status::print(status.clone(), &owners)
    };
    slipway.events(false, on_event).await.map(drop)
}
