//! Tells the user what a sandbox has been refused, and what it has needed.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use slipway_net::{Event, Verdict};

use crate::platform::reporter::Reporter;
use crate::platform::{files, yaml};
use crate::store::egress_log::Refusal;

const MAX_SHOWN: usize = 20;

/// `list` is the key that would allow a public place.
pub fn report_refusals(events: &[Event], list: &str, reporter: &Reporter) {
    let distinct = BTreeSet::from_iter(events);
    let refusals: Vec<_> = distinct.into_iter().filter_map(|own| Refusal::of(own, list)).collect();
    refusals.iter().take(MAX_SHOWN).for_each(|own| reporter.say(&format!("note: {own}.")));
    if refusals.len() > MAX_SHOWN {
        let count = refusals.len() - MAX_SHOWN;
        reporter.say(&format!("note: {count} more are refused; the sandbox's egress.log has all."));
    }
}

fn used(events: &[Event]) -> BTreeSet<String> {
    let used =
        events.iter().filter(|own| own.verdict == Verdict::Used && !own.destination.is_private());
    used.map(|own| own.destination.to_string()).collect()
}

/// The file can be given to `-f` as it is.
pub fn write_list(file: &Path, of_run: &[Event], of_preparing: &[Event]) -> Result<()> {
    let allow = used(of_run);
    let mut settings = json!({ "allow": allow });
    let further = &used(of_preparing) - &allow;
    if !further.is_empty() {
        settings["allow_preparing"] = json!(further);
    }
    files::replace(&crate::platform::paths::cleaned(file)?, yaml::to_string(&settings).as_bytes())
}
