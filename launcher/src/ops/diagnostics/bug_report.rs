//! `doctor --bundle`: one archive for a bug report. It takes only what is listed here, so no key,
//! no kubeconfig and no setting that is free text.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::config::environment;
use crate::model::error::ErrorReport;
use crate::ops::Slipway;
use crate::platform::files;
use crate::store::Record;

/// Shorter values, such as `1` or `true`, would redact too much text that is not secret.
const SHORTEST_SECRET: usize = 6;
const REMOVED: &str = "(removed)";

/// Removes `secrets`, and the user and password of any URL.
fn redacted(text: &str, secrets: &[String]) -> String {
    let secrets = secrets.iter().filter(|secret| secret.len() >= SHORTEST_SECRET);
    let text = secrets.fold(text.to_owned(), |text, secret| {
        text.replace(secret, REMOVED).replace(json!(secret).to_string().trim_matches('"'), REMOVED)
    });
    let without_user = |rest: &str| {
        let authority =
            rest.split(|c: char| c == '/' || c.is_whitespace()).next().unwrap_or_default();
        authority.rfind('@').map_or(rest.into(), |at| format!("{REMOVED}{}", &rest[at..]))
    };
    text.split("://").map(without_user).collect::<Vec<_>>().join("://")
}

impl Slipway {
    /// Writes a tar archive with the checks of this host, the machine's state, and its logs.
    pub async fn write_bug_report(&self, path: &Path) -> Result<()> {
        let machine = &self.machine;
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "host": [std::env::consts::OS, std::env::consts::ARCH],
            "checks": self.doctor(false).await?.checks,
            "status": self.status().await.map_or_else(|error| json!(ErrorReport::of(&error)), |status| json!(status)),
        });
        let spec = Record::load(machine).ok().flatten().map(|record| record.spec);
        let variables = spec
            .iter()
            .flat_map(|spec| environment::variables(spec, |name| std::env::var(name).ok()));
        let secrets: Vec<String> = variables.map(|(_, value)| value).collect();

        let logs = [machine.console_log(), machine.supervisor_log(), machine.supervisor_errors()];
        let logs = logs.into_iter().flat_map(|log| [log.with_extension("log.old"), log]);
        let logs = logs.filter_map(|log| Some((log.file_name()?.to_owned(), fs::read(&log).ok()?)));
        let mut archive = tar::Builder::new(Vec::new());
        for (name, bytes) in
            logs.chain([("report.json".into(), serde_json::to_vec_pretty(&report)?)])
        {
            let text = redacted(&String::from_utf8_lossy(&bytes), &secrets);
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(text.len() as u64);
            archive.append_data(
                &mut header,
                Path::new("slipway-report").join(name),
                text.as_bytes(),
            )?;
        }
        files::replace(path, &archive.into_inner()?)?;
        self.reporter.say(&format!(
            "{} is written. It contains paths and names, so review it before you send it.",
            path.display()
        ));
        Ok(())
    }
}
