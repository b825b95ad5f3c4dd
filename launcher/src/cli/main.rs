//! The `slipway` command: it parses flags, calls one operation of the library, and prints.

// These panic when the disk of a log is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod arguments;
mod colima;
mod events;
mod flags;
mod help;
mod inventory;
mod manual;
mod output;
mod parse;
mod reports;
mod sandboxes;
mod servers;
mod status;
mod terminal;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use slipway::{
    Approval, BadInput, DEFAULT_PROFILE, ErrorCode, ErrorReport, OutputClosed, Overrides, Slipway,
    VolumePath, config, text,
};

use self::arguments::{
    Action, Cli, ClusterCommand, Command, ConfigCommand, ImageCommand, ImportCommand,
    SnapshotCommand, ToolsCommand, VolumeCommand,
};
use self::output::{print, print_json};
use self::sandboxes::SandboxCommand;
use self::terminal::Terminal;

fn main() -> ExitCode {
    if let Some(outcome) = slipway::run_helper() {
        return outcome.unwrap_or_else(|error| report(&error, false, DEFAULT_PROFILE));
    }
    let words: Vec<OsString> = std::env::args_os().collect();
    let cli = parse::parse(&words).unwrap_or_else(|error| refuse_usage(&error));
    let as_json = cli.command.prints_json();
    let profile = cli.profile.to_string();
    slipway::block_on(run(cli)).unwrap_or_else(|error| report(&error, as_json, &profile))
}

/// Also exits after `--help` and `--version`, which clap reports as errors.
fn refuse_usage(error: &clap::Error) -> ! {
    let mut flags = std::env::args_os().take_while(|word| word != "--");
    if error.use_stderr() && flags.any(|flag| flag == "--json") {
        let message = error.to_string().trim_start_matches("error: ").trim_end().into();
        let _ = print_error_as_json(&ErrorReport::of(&BadInput(message).into()));
    }
    error.exit()
}

fn print_error_as_json(report: &ErrorReport) -> Result<()> {
    print_json(&serde_json::json!({ "error": report }))
}

fn report(error: &anyhow::Error, as_json: bool, profile: &str) -> ExitCode {
    if error.is::<OutputClosed>() {
        return ExitCode::SUCCESS;
    }
    let mut report = ErrorReport::of(error);
    if profile != DEFAULT_PROFILE {
        report = report.for_profile(profile);
    }
    if as_json {
        let _ = print_error_as_json(&report);
    }
    let _ = writeln!(std::io::stderr(), "error: {}", report.message);
    ExitCode::from(if report.code == ErrorCode::BadInput { 2 } else { 1 })
}

/// Declining a question is the user's choice and not an error. The exit code is still 1, so that a
/// script does not go on as if the action had been taken.
fn unless_declined(outcome: Result<()>, terminal: &Terminal, notice: &str) -> Result<ExitCode> {
    if outcome.is_err() && terminal.was_declined() {
        let _ = writeln!(std::io::stderr(), "{notice}");
        return Ok(ExitCode::FAILURE);
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn run(Cli { profile, verbose, command }: Cli) -> Result<ExitCode> {
    slipway::trace_to_stderr(verbose)?;
    let terminal = match &command {
        // Its last step, such as resuming the sandbox, leads straight into the user's command.
        Command::Sandbox(SandboxCommand::Exec { .. }) => Terminal::plain(),
        _ => Terminal::new(),
    };
    let mut slipway = Slipway::new(profile.clone(), std::env::current_exe()?, terminal.clone())?;
    if let Command::Up(flags) | Command::Restart(flags) = &command
        && !flags.switches_contexts()
    {
        slipway = slipway.without_switching_contexts();
    }
    let slipway = &slipway;
    match command {
        Command::Up(flags) => up(slipway, &flags.overrides()?).await,
        Command::Restart(flags) => slipway.restart(&flags.overrides()?).await,
        Command::Down { suspend: true, .. } => slipway.suspend().await,
        Command::Down { force, .. } => slipway.down(force).await,
        Command::Delete { force } => {
            let outcome = slipway.delete(force).await;
            return unless_declined(outcome, &terminal, "Nothing was deleted.");
        }
        Command::List(format) => status::print_all(&slipway.list().await?, format.json),
        Command::Status { watch: true, format } => events::watch_status(slipway, format.json).await,
        Command::Status { format, .. } if format.json => print_json(&slipway.status().await?),
        Command::Status { .. } => {
            let status = slipway.status().await?;
            let owners = slipway.port_owners(&status).await;
            status::print(status, &owners)
        }
        Command::Events { usage, format } => events::print_all(slipway, usage, format.json).await,
        Command::Ps(format) => {
            inventory::print_containers(&slipway.containers().await?, format.json)
        }
        Command::Df(format) => inventory::print_storage(&slipway.storage().await, format.json),
        Command::Prune { kind, all, force } => {
            let approval = if force { Approval::Force } else { Approval::Ask };
            let outcome = slipway.prune(kind, all, approval).await;
            return unless_declined(outcome, &terminal, "Nothing was removed.");
        }
        Command::Dashboard { port, no_browser } => {
            servers::dashboard(profile, port, !no_browser).await
        }
        Command::Api { openapi: true } => print_json(&slipway::openapi()),
        Command::Api { .. } => servers::api(profile).await,
        Command::Logs { engine: true, .. } => print(slipway.engine_log().await?),
        Command::Logs { supervisor: true, .. } => print(slipway.supervisor_log()?),
        Command::Logs { follow, .. } => slipway.console_log(follow, print).await,
        Command::Env { shell } => reports::print_environment(slipway.client_environment()?, shell),
        Command::Kubeconfig { path: true } => print(slipway.kubeconfig()?.display()),
        Command::Kubeconfig { .. } => print(std::fs::read_to_string(slipway.kubeconfig()?)?),
        Command::SshConfig => print(slipway.ssh_config()?),
        Command::Ssh { command } => return slipway.ssh(&command).await.map(ExitCode::from),
        Command::Debug { target, container, command } => {
            return slipway
                .debug(&target, container.as_deref(), &command)
                .await
                .map(ExitCode::from);
        }
        Command::Volume(command) => volume(slipway, command).await,
        Command::Forward { endpoint, port } => {
            slipway.forward(&endpoint, port, print).await.map(drop)
        }
        Command::Proxy { port } => slipway.proxy(port, print).await.map(drop),
        Command::Trust { print: true, .. } => {
            print(std::fs::read_to_string(slipway.authority_file()?)?)
        }
        Command::Trust { remove, system, .. } => slipway.set_trust(!remove, system),
        Command::Tools(ToolsCommand::Install { names }) => slipway.install_clients(&names),
        Command::Doctor { selftest: true, machine, format, .. } => {
            let report = slipway.selftest(&machine.overrides()?).await?;
            return reports::print_selftest(&report, format.json);
        }
        Command::Doctor { machine, .. } if machine.are_given()? => {
            Err(BadInput("those flags are for the machine of a self-test; add --selftest".into())
                .into())
        }
        Command::Doctor { bundle: Some(file), .. } => slipway.write_bug_report(&file).await,
        Command::Doctor { guest, format, .. } => {
            return reports::print_diagnosis(&slipway.doctor(guest).await?, guest, format.json);
        }
        Command::Cluster(command) => {
            let outcome = cluster(slipway, command).await;
            return unless_declined(outcome, &terminal, "Nothing was reset.");
        }
        Command::Image(command) => image(slipway, command).await,
        Command::Snapshot(command) => snapshot(slipway, command).await,
        Command::Run(flags) => return sandboxes::run(slipway, flags).await,
        Command::Sandbox(command) => return sandboxes::sandbox(slipway, command).await,
        Command::Lock(flags) => slipway.lock(&flags.overrides()?).await,
        Command::Config(command) => settings(slipway, command).await,
        Command::Allow { revoke } => print(slipway.allow(revoke)?),
        Command::Import(ImportCommand::Colima { file, force }) => {
            reports::print_colima_import(slipway, &slipway.import_colima(file, force)?)
        }
        Command::Import(ImportCommand::Docker { socket }) => {
            slipway.import_docker(&socket, &print).await
        }
        Command::Autostart { action, with } => {
            let file = slipway.set_autostart(action == Action::Enable, with)?;
            print(match action {
                Action::Enable => {
                    format!("{} starts at your next login, by {}", slipway.name(), file.display())
                }
                Action::Disable => format!("{} does not start at login.", slipway.name()),
            })
        }
        Command::Version => print(help::command().render_version()),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::pages(directory.as_deref()),
    }
    .map(|()| ExitCode::SUCCESS)
}

async fn up(slipway: &Slipway, overrides: &Overrides) -> Result<()> {
    let is_first_start = slipway.is_new();
    slipway.up(overrides).await?;
    if is_first_start {
        slipway.suggest_next_steps();
    }
    Ok(())
}

async fn cluster(slipway: &Slipway, command: ClusterCommand) -> Result<()> {
    match command {
        ClusterCommand::Create { name, kubernetes, nodes } => {
            slipway.create_cluster(name, &nodes.settings(kubernetes)?).await
        }
        ClusterCommand::List(format) => {
            reports::print_clusters(&slipway.clusters().await?, format.json)
        }
        ClusterCommand::Show { name, format } => {
            inventory::print_cluster(&slipway.cluster_details(&name).await?, format.json)
        }
        ClusterCommand::Reset { name, force } => slipway.reset_cluster(name, force).await,
        ClusterCommand::Save { name } => slipway.save_cluster(name).await,
        ClusterCommand::Delete { name } => slipway.delete_cluster(&name).await,
        ClusterCommand::Load { images, name } => slipway.load_into_cluster(images, name).await,
    }
}

async fn volume(slipway: &Slipway, command: VolumeCommand) -> Result<()> {
    let in_volume =
        |path: &Path| path.to_str().filter(|text| text.contains(':'))?.parse::<VolumePath>().ok();
    match command {
        VolumeCommand::Ls { place: Some(place), format, .. } => {
            reports::print_volume(&slipway.list_volume(&place).await?, format.json)
        }
        VolumeCommand::Ls { format, .. } if format.json => print_json(&slipway.volumes().await?),
        VolumeCommand::Ls { quiet: true, .. } => {
            slipway.volumes().await?.iter().try_for_each(|name| print(text::printable(name)))
        }
        VolumeCommand::Ls { .. } => inventory::print_volumes(slipway).await,
        VolumeCommand::Cp { source, target } => match (in_volume(&source), in_volume(&target)) {
            (Some(source), None) => slipway.copy_from_volume(&source, &target).await,
            (None, Some(target)) => slipway.copy_to_volume(&source, &target).await,
            _ => Err(BadInput(
                "write exactly one of the two paths as VOLUME:PATH; put ./ before a path that has a colon"
                    .into(),
            )
            .into()),
        },
        VolumeCommand::Export { volume, file } => slipway.export_volume(&volume, &file).await,
        VolumeCommand::Import { volume, file } => slipway.import_volume(&volume, &file).await,
    }
}

async fn image(slipway: &Slipway, command: ImageCommand) -> Result<()> {
    match command {
        ImageCommand::Build(flags) => slipway
            .build_images(&flags.overrides()?)?
            .iter()
            .try_for_each(|path| print(path.display())),
        ImageCommand::Export { bundle, flags } => {
            let sha256 = slipway.export_images(&flags.overrides()?, &bundle)?;
            print(format_args!("{sha256}  {}", bundle.display()))
        }
        ImageCommand::Import { bundle, sha256 } => {
            slipway.import_images(&bundle, sha256)?.iter().try_for_each(print)
        }
        ImageCommand::List(format) => reports::print_cache(&slipway.cache_entries(), format.json),
        ImageCommand::Prune => slipway.prune_cache().await,
    }
}

async fn snapshot(slipway: &Slipway, command: SnapshotCommand) -> Result<()> {
    match command {
        SnapshotCommand::Save { name } => slipway.save_snapshot(&name).await,
        SnapshotCommand::Restore { name, cold } => slipway.restore_snapshot(&name, cold).await,
        SnapshotCommand::List(format) => {
            reports::print_snapshots(&slipway.snapshots(), format.json)
        }
        SnapshotCommand::Delete { name } => slipway.delete_snapshot(&name).await,
    }
}

async fn settings(slipway: &Slipway, command: ConfigCommand) -> Result<()> {
    match command {
        ConfigCommand::Template => print(config::COMMENTED_DEFAULTS),
        ConfigCommand::Schema => print_json(&config::schema()),
        ConfigCommand::Check(flags) => match slipway.check_settings(&flags.overrides()?)? {
            Some(file) => print(format_args!("{} is valid", file.display())),
            None => print("There is no settings file; the other settings are valid"),
        },
        ConfigCommand::Show { flags, format } => {
            let overrides = flags.overrides()?;
            let settings = slipway.settings(&overrides, format.json)?;
            reports::print_settings(
                settings,
                &slipway.origins_of_settings(&overrides)?,
                format.json,
            )
        }
        ConfigCommand::Forget { keys } => slipway.forget_settings(&keys).await,
    }
}
