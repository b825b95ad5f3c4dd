//! The log of a sandbox's refused egress, as JSON lines. A recording also logs the allowed egress.

use std::fs::{self, File};
use std::io::{self, Write};

use schemars::JsonSchema;
use serde::Serialize;
use slipway_net::{Destination, Event, Site, Verdict};

use super::Machine;

/// A destination that a sandbox was refused. The JSON form is stable: it only ever gains keys.
#[derive(Debug, PartialEq, Serialize, JsonSchema)]
pub struct Refusal {
    /// A name or an address, with its port unless it was only looked up or pinged.
    pub destination: String,
    /// The reason for the refusal, as human-readable text.
    pub reason: &'static str,
    /// The line of `slipway.yaml` that would allow it.
    pub line: String,
}

impl Refusal {
    /// `list` is the setting that allows public destinations.
    pub(crate) fn of(Event { destination, verdict }: &Event, list: &str) -> Option<Self> {
        let host = || Destination { site: Site::Name("host".into()), port: destination.port };
        let (reason, key, entry) = match verdict {
            Verdict::Used => return None,
            Verdict::NotListed => ("it is not on the list", list, destination.to_string()),
            Verdict::OtherSite => {
                ("it was asked for on a connection to another site", list, destination.to_string())
            }
            Verdict::Private => {
                ("its address is private", "sandbox_allows", destination.to_string())
            }
            Verdict::LinkLocal => {
                ("its address is link-local", "sandbox_allows", "link-local".into())
            }
            Verdict::Host => ("it is the host's loopback", "sandbox_allows", host().to_string()),
        };
        Some(Self {
            destination: destination.to_string(),
            reason,
            line: format!("{key}: [\"{entry}\"]"),
        })
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { destination, reason, line } = self;
        write!(formatter, "{destination} is refused, since {reason}; `{line}` allows it")
    }
}

pub fn append(machine: &Machine, event: &Event) -> io::Result<()> {
    let mut line = serde_json::to_value(event)?;
    line["line"] = Refusal::of(event, "allow").map(|refusal| refusal.line).into();
    let mut log = File::options().create(true).append(true).open(machine.egress_log())?;
    log.write_all(format!("{line}\n").as_bytes())
}

pub fn read(machine: &Machine) -> Vec<Event> {
    let log = fs::read_to_string(machine.egress_log()).unwrap_or_default();
    log.lines().flat_map(serde_json::from_str).collect()
}
