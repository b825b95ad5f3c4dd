//! One file for each group of commands.

mod cache;
mod cluster;
mod config;
mod connect;
mod doctor;
mod down;
mod image;
mod lock;
mod logs;
mod manual;
mod nerdctl;
mod run;
mod snapshot;
mod start;
mod status;
mod up;
mod wishes;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use crate::agent::Agent;
use crate::cli::{Cli, Command, ImportCommand};
use crate::machine::{Machine, Record};
use crate::paths::Paths;
use crate::supervisor::control::{self, Request};
use crate::{autostart, import, ssh, supervisor};

pub async fn run(Cli { profile, command }: Cli) -> Result<ExitCode> {
    let paths = Paths::find()?;
    let machine = &Machine::new(&paths, profile.clone());
    match command {
        Command::Up(flags) => up::up(machine, &paths, &flags, false).await?,
        Command::Restart(flags) => up::up(machine, &paths, &flags, true).await?,
        Command::Down { suspend: true, .. } => down::suspend(machine).await?,
        Command::Down { force, .. } => down::down(machine, force).await?,
        Command::Delete { force } => down::delete(machine, force).await?,
        Command::List(format) => status::list(&paths, &format).await?,
        Command::Status(format) => status::status(machine, &format).await?,
        Command::Logs { engine: true, .. } => logs::engine(machine).await?,
        Command::Logs { follow, .. } => logs::console(machine, follow).await?,
        Command::Env { shell } => connect::env(machine, shell)?,
        Command::Kubeconfig { path } => connect::kubeconfig(machine, path)?,
        Command::SshConfig => connect::ssh_config(machine)?,
        Command::Ssh { command } => {
            running(machine).await?;
            return ssh::run_until_terminated(machine, &command).await.map(ExitCode::from);
        }
        Command::Doctor { guest, format } => return doctor::run(machine, guest, &format).await,
        Command::Cluster(command) => cluster::run(machine, &paths, command).await?,
        Command::Image(command) => image::run(machine, &paths, command).await?,
        Command::Snapshot(command) => snapshot::run(machine, &paths, command).await?,
        Command::Run(flags) => return run::run(&profile, &paths, &flags).await.map(ExitCode::from),
        Command::Lock(flags) => lock::run(&profile, &paths, &flags).await?,
        Command::Config(command) => config::run(machine, &paths, &command)?,
        Command::Allow { revoke } => config::allow(machine, &paths, revoke)?,
        Command::Import(ImportCommand::Colima { file, force }) => {
            import::colima(machine, &paths, file, force)?
        }
        Command::Import(ImportCommand::Docker { socket }) => {
            import::docker(machine, &running(machine).await?, &socket).await?
        }
        Command::Autostart { action, with } => autostart::run(machine, action, with)?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Man { directory } => manual::pages(directory.as_deref())?,
        Command::Supervise { directory, launch } => {
            supervisor::run(&Machine { profile, directory }, serde_json::from_str(&launch)?).await?
        }
        Command::Nerdctl { directory, arguments } => {
            return nerdctl::run(&Machine { profile, directory }, arguments)
                .await
                .map(ExitCode::from);
        }
        Command::SshProxy { agent_socket } => ssh::proxy(&Agent { socket: agent_socket }).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The record of a machine that must exist.
fn existing(machine: &Machine) -> Result<Record> {
    Record::load(machine)?.with_context(|| {
        format!(
            "there is no machine {}; create it with `{}`",
            machine.profile,
            machine.command("up")
        )
    })
}

/// The record of a machine that must be running.
async fn running(machine: &Machine) -> Result<Record> {
    let answer = control::ask(machine, Request::Status).await;
    if let Some(activity) =
        machine.activity().filter(|own| answer.is_err() && own.starts_the_machine)
    {
        bail!("the machine is not running yet; wait for {activity}");
    }
    let record = existing(machine)?;
    answer.map(|_| record)
}
