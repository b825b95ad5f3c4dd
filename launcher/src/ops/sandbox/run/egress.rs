//! Reports a sandbox's blocked egress, and records the egress that it used.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use slipway_net::{Event, Verdict};

use crate::platform::reporter::Reporter;
use crate::platform::{files, yaml};
use crate::store::egress_log::Refusal;

const MAX_SHOWN: usize = 20;

/// `list` is the settings key that would allow a public destination.
pub fn report_refusals(events: &[Event], list: &str, reporter: &Reporter) {
    let distinct = BTreeSet::from_iter(events);
    let refusals: Vec<_> =
        distinct.into_iter().filter_map(|event| Refusal::of(event, list)).collect();
    refusals.iter().take(MAX_SHOWN).for_each(|refusal| reporter.say(&format!("note: {refusal}.")));
    if refusals.len() > MAX_SHOWN {
        let count = refusals.len() - MAX_SHOWN;
        reporter.say(&format!("note: {count} more were refused; see the sandbox's egress.log."));
    }
}

fn used(events: &[Event]) -> BTreeSet<String> {
    let used = events
        .iter()
        .filter(|event| event.verdict == Verdict::Used && !event.destination.is_private());
    used.map(|event| event.destination.to_string()).collect()
}

/// Writes the destinations used as a settings file, which `-f` accepts unchanged.
pub fn write_list(file: &Path, of_run: &[Event], of_preparing: &[Event]) -> Result<()> {
    let allow = used(of_run);
    let mut settings = json!({ "allow": allow });
    let further = &used(of_preparing) - &allow;
    if !further.is_empty() {
        settings["allow_preparing"] = json!(further);
    }
    files::replace(&crate::platform::paths::cleaned(file)?, yaml::to_string(&settings).as_bytes())
}
