//! nerdctl works only on containerd's own machine, so the host gets a script that runs it there.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::path::PathBuf;

use anyhow::Result;

use crate::integrations::ssh;
use crate::model::error::bad_input;
use crate::model::text;
use crate::platform::files;
use crate::store::Machine;

pub const ARGUMENT: &str = "__nerdctl";
/// These subcommands read files in the working directory, even if no argument names one.
const NEED_THE_DIRECTORY: [&str; 2] = ["build", "compose"];
/// The fallback working directory. It is empty and never shared, so no relative path finds a file
/// that the user did not mean.
const NOWHERE: &str = "/usr/src";

/// Returns the script's directory.
pub fn write_script(machine: &Machine, program: &Path) -> Result<PathBuf> {
    let directory = machine.directory.join("bin");
    let script = format!(
        "#!/bin/sh\nexec {} {ARGUMENT} {} -- \"$@\"\n",
        text::shell_word(&program.to_string_lossy()),
        text::shell_word(&machine.directory.to_string_lossy())
    );
    files::replace(&directory.join("nerdctl"), script.as_bytes())?;
    fs::set_permissions(directory.join("nerdctl"), Permissions::from_mode(0o700))?;
    Ok(directory)
}

/// Returns nerdctl's exit code.
pub async fn run(machine: &Machine, arguments: Vec<String>) -> Result<u8> {
    let (record, _awake) = crate::ops::running(machine).await?;
    let on_host = std::env::current_dir()?;
    let directory = record.in_guest(&on_host);
    let mut words =
        arguments.iter().take_while(|word| !["run", "exec", "create"].contains(&word.as_str()));
    if directory.is_none() && words.any(|word| NEED_THE_DIRECTORY.contains(&word.as_str())) {
        bad_input!(
            "{} is not shared with the machine; share it with `{}`",
            on_host.display(),
            machine.command(&format!(
                "restart --mount {}",
                text::shell_word(&on_host.to_string_lossy())
            ))
        );
    }
    let directory = directory.unwrap_or_else(|| NOWHERE.into());
    let mut argv = vec!["sudo".into(), "env".into(), format!("--chdir={}", directory.display())];
    argv.push(format!("PWD={}", directory.display()));
    argv.extend(std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?;
        let value = value.to_str()?;
        (name == "CONTAINERD_NAMESPACE" || name.starts_with("COMPOSE_"))
            .then(|| format!("{name}={value}"))
    }));
    argv.push("nerdctl".into());
    ssh::run_until_terminated(machine, &[argv, arguments].concat(), None).await
}
