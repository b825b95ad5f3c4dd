//! Prints the results of operations, except a machine's state.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use slipway::config::{Name, Origins, Size};
use slipway::{
    CacheEntry, ClientEnvironment, ClusterSummary, ColimaImport, Diagnosis, SelfTest, Slipway,
    SnapshotSummary, TrialResult, Verdict, VolumeEntry, text,
};

use super::flags::Shell;
use super::output::{print, print_json, print_list};

pub fn print_environment(environment: ClientEnvironment, shell: Option<Shell>) -> Result<()> {
    let ClientEnvironment { set, unset, programs } = environment;
    let is_fish = shell.map_or_else(
        || std::env::var("SHELL").is_ok_and(|path| path.ends_with("fish")),
        |shell| shell == Shell::Fish,
    );
    if let Some(directory) = programs.map(|path| path.display().to_string()) {
        print(match is_fish {
            true => format!("set -gx PATH {} $PATH;", text::fish_word(&directory)),
            false => format!("export PATH={}:\"$PATH\";", text::shell_word(&directory)),
        })?;
    }
    for (name, value) in set {
        print(match is_fish {
            true => format!("set -gx {name} {};", text::fish_word(&value)),
            false => format!("export {name}={};", text::shell_word(&value)),
        })?;
    }
    print(format_args!("{} {};", if is_fish { "set -e" } else { "unset" }, unset.join(" ")))
}

/// The origins are comments, so that the text can be saved as a settings file.
pub fn print_settings(
    mut settings: serde_json::Value,
    origins: &Origins,
    as_json: bool,
) -> Result<()> {
    if as_json {
        settings["origins"] = serde_json::json!(origins);
        return print_json(&settings);
    }
    print(slipway::to_yaml(&settings))?;
    let mut keys_by_origin: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (key, all) in origins {
        all.iter().for_each(|origin| keys_by_origin.entry(origin).or_default().push(key));
    }
    keys_by_origin.remove("default");
    for (origin, keys) in keys_by_origin {
        let source = match origin {
            "flag" => "From flags".into(),
            "remembered" => "Remembered, until `slipway config forget KEY`".into(),
            file => format!("From {file:?}"),
        };
        print(format_args!("# {source}: {}", keys.join(", ")))?;
    }
    print("# The other values are defaults.")
}

pub fn age(created: u64) -> String {
    roughly(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(created))
}

pub fn roughly(seconds: u64) -> String {
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / length)
}

pub fn print_snapshots(all: &[SnapshotSummary], as_json: bool) -> Result<()> {
    print_list(all, as_json, ["name", "age", "holds", "size"], |snapshot| {
        let holds = if snapshot.has_memory { "disk and memory" } else { "disk" };
        [
            snapshot.name.to_string(),
            age(snapshot.created),
            holds.into(),
            Size(snapshot.stored_bytes).roughly(),
        ]
    })
}

pub fn print_clusters(all: &[ClusterSummary], as_json: bool) -> Result<()> {
    print_list(all, as_json, ["name", "nodes", "context", "image", "health"], |cluster| {
        let nodes = format!("{}/{}", cluster.running_nodes, cluster.nodes);
        let context = cluster.context.as_deref().unwrap_or("-");
        [&cluster.name, &nodes, context, &cluster.image, &cluster.health].map(String::from)
    })
}

pub fn print_cache(all: &[CacheEntry], as_json: bool) -> Result<()> {
    print_list(all, as_json, ["name", "size", "used by"], |entry| {
        let users: Vec<String> = entry.used_by.iter().map(Name::to_string).collect();
        [entry.name.clone(), Size(entry.stored_bytes).roughly(), users.join(",")]
    })
}

/// The verdict comes first, then the checks that concern Slipway, and last what `up` avoids.
fn diagnosis_lines(diagnosis: &Diagnosis, is_of_guest: bool) -> Vec<String> {
    let verdict = match (is_of_guest, diagnosis.can_work) {
        (false, true) => "Slipway can run on this host.",
        (false, false) => "Slipway cannot run on this host yet.",
        (true, true) => "The guest has all that containers and kind need.",
        (true, false) => "The guest lacks something that containers or kind need.",
    };
    let failed = if diagnosis.can_work { "warn" } else { "MISS" };
    let mut lines = vec![verdict.to_owned()];
    let mut avoided = Vec::new();
    for (index, check) in diagnosis.checks.iter().enumerate() {
        let finding = format!("{}: {}", check.name, check.detail);
        if !diagnosis.avoided.contains(&index) {
            lines.push(format!("{}  {finding}", if check.ok { "ok  " } else { failed }));
            lines.extend(check.fix.as_ref().map(|fix| format!("      fix: {fix}")));
        } else if !check.ok {
            avoided.push(format!("  - {finding}"));
        }
    }
    if !avoided.is_empty() {
        lines.push(
            "\nContainers or kind would have these problems if they ran directly on this host.\n\
             `slipway up` avoids them, so you do not need to fix them:"
                .to_owned(),
        );
        lines.extend(avoided);
    }
    lines
}

pub fn print_diagnosis(
    diagnosis: &Diagnosis,
    is_of_guest: bool,
    as_json: bool,
) -> Result<ExitCode> {
    if as_json {
        print_json(&serde_json::json!({ "checks": diagnosis.checks }))?;
    } else {
        print(text::printable(&diagnosis_lines(diagnosis, is_of_guest).join("\n")))?;
    }
    Ok(if diagnosis.can_work { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn print_selftest(report: &SelfTest, as_json: bool) -> Result<ExitCode> {
    let code = if report.has_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    if as_json {
        return print_json(report).map(|()| code);
    }
    print(slipway::to_yaml(&serde_json::json!(report.host)))?;
    for TrialResult { name, verdict, milliseconds, detail } in &report.results {
        let verdict = match verdict {
            Verdict::Passed => "ok  ",
            Verdict::Failed => "FAIL",
            Verdict::Skipped => "skip",
        };
        let seconds = *milliseconds as f64 / 1000.0;
        print(text::printable(&format!("{verdict}  {name:<9} {seconds:>7.1} s  {detail}")))?;
    }
    Ok(code)
}

pub fn print_colima_import(slipway: &Slipway, import: &ColimaImport) -> Result<()> {
    print(format_args!(
        "Wrote {}. `{}` starts the machine.",
        import.written.display(),
        slipway.command("up")
    ))?;
    if import.shares_nothing {
        print("No directory is shared, as in Colima 0.10; `--mount ~` shares the home directory.")?;
    }
    import.left.iter().try_for_each(|(key, reason)| {
        print(text::printable(&format!("Not carried: {key}: {reason}")))
    })
}

pub fn print_volume(entries: &[VolumeEntry], as_json: bool) -> Result<()> {
    print_list(entries, as_json, ["mode", "owner", "size", "name"], |entry| {
        let VolumeEntry { mode, user, group, bytes, name } = entry;
        [mode.clone(), format!("{user}:{group}"), bytes.to_string(), name.clone()]
    })
}

#[cfg(test)]
mod tests {
    use slipway_guest::contract::Check;

    use super::*;

    #[test]
    fn doctor_leads_with_the_verdict_and_gives_no_fix_for_what_up_avoids() {
        let miss = |name: &str, fix: &str| Check {
            name: name.into(),
            ok: false,
            detail: "found".into(),
            fix: Some(fix.into()),
        };
        let checks = vec![miss("clients", "install"), miss("cgroup-v2", "reboot")];
        let diagnosis = Diagnosis { checks, can_work: true, avoided: vec![1] };
        let lines = diagnosis_lines(&diagnosis, false);
        assert_eq!(
            lines[..3],
            ["Slipway can run on this host.", "warn  clients: found", "      fix: install"]
        );
        assert!(lines[3].contains("`slipway up` avoids them"));
        assert_eq!(lines[4..], ["  - cgroup-v2: found"]);
    }
}
