//! `run --logs`: collects the logs needed to debug a failed job.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use slipway_guest::protocol::Command;
use tokio::time::timeout;

use super::outputs;
use crate::engine::EngineApi;
use crate::model::text;
use crate::platform::paths;
use crate::store::{Machine, Record};

/// The timeout for each log. After one timeout, no further logs are requested.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on container logs, and separately on each node's pod logs.
const MAX_LOGS: usize = 500;
/// Where kubelet keeps a link to the log of each container of each pod.
const POD_LOGS: &str = "/var/log/containers";

/// The name comes from the guest, and must stay within the directory.
fn file_name(name: &str) -> String {
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
    format!("{:.200}.log", plain.trim_end_matches(".log"))
}

/// The directory may be shared, and the guest may have put a symbolic link there.
fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let _ = fs::remove_file(path);
    Ok(fs::File::create_new(path)?.write_all(contents)?)
}

async fn save(api: &EngineApi, command: Command, directory: &Path, name: &str) -> Result<()> {
    let output = timeout(ANSWER_TIMEOUT, api.agent.exec(command, |_| {})).await??;
    write(&directory.join(file_name(name)), text::printable(&output.stdout).as_bytes())
}

async fn of_guest(api: &EngineApi, directory: &Path) -> Result<()> {
    let engine = api.engine;
    save(api, engine.command(&["journalctl", "--no-pager"]), directory, "journal").await?;
    for container in timeout(ANSWER_TIMEOUT, api.containers()).await??.iter().take(MAX_LOGS) {
        let name = &container.name;
        let log = engine.script(r#""$1" logs "$2" 2>&1"#, &[engine.client(), name]);
        save(api, log, directory, &format!("container-{name}")).await?;
        if container.is_running && container.is_node() {
            let list = api.agent.run(engine.client_command(&["exec", name, "ls", POD_LOGS]));
            for file in
                timeout(ANSWER_TIMEOUT, list).await?.unwrap_or_default().lines().take(MAX_LOGS)
            {
                let log =
                    engine.client_command(&["exec", name, "cat", &format!("{POD_LOGS}/{file}")]);
                save(api, log, directory, &format!("pod-{file}")).await?;
            }
        }
    }
    Ok(())
}

/// Saves the guest's logs in the machine's directory, next to the machine's logs.
pub async fn gather(machine: &Machine) -> Result<()> {
    if let Some(record) = Record::load(machine)? {
        // The machine's own logs say why a guest does not answer.
        if let Err(cause) = of_guest(&EngineApi::of(machine, &record), &machine.directory).await {
            tracing::debug!("not all logs were kept: {cause:#}");
        }
    }
    Ok(())
}

/// Copies the logs to `directory`. The machine must have stopped.
pub fn deliver(machine: &Machine, directory: &Path) -> Result<()> {
    if let Some(record) = Record::load(machine)? {
        outputs::check_for_links(directory, &record.shares)?;
    }
    let directory = paths::cleaned(directory)?;
    fs::create_dir_all(&directory)?;
    for entry in fs::read_dir(&machine.directory)? {
        let name = entry?.file_name();
        if name.to_string_lossy().ends_with(".log") {
            write(&directory.join(&name), &fs::read(machine.directory.join(name))?)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_and_no_link_leads_out_of_the_directory() {
        assert_eq!(file_name("pod-../../a b.log"), "pod-.._.._a_b.log");
        let directory = tempfile::tempdir().unwrap();
        let [link, other] = ["journal.log", "other"].map(|name| directory.path().join(name));
        std::os::unix::fs::symlink(&other, &link).unwrap();
        write(&link, b"text").unwrap();
        assert!(!other.exists() && fs::read(link).unwrap() == b"text");
    }
}
