//! Accepts the arguments of `colima start` that have a meaning here, and explains the others.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};
use slipway::config::{
    BackendChoice, Kubernetes, Line, Name, NameServer, Section, Switch, Table, Variable, Version,
};
use slipway::{BadInput, Overrides};

use super::flags::MachineFlags;

const PROFILE_ARGUMENT: &str = "profile_name";
const COMMANDS_WITH_A_PROFILE: [&str; 5] = ["up", "restart", "down", "delete", "status"];

/// Colima's flags that Slipway lacks, each with what to do instead.
const UNSUPPORTED: &[(&[&str], &str)] = &[
    (
        &["--edit", "-e", "--editor"],
        "edit ./slipway.yaml and run `slipway restart`; `slipway config template` prints every key",
    ),
    (
        &["--network-address", "--network-host-addresses"],
        "the machine has no IP address that the host can reach; use published ports on localhost, \
         NAME.slipway.localhost for HTTP, or `slipway forward` and `slipway proxy` for any TCP port",
    ),
    (&["--dns-host"], "set `dns_hosts` in slipway.yaml"),
    (&["--k3s-arg", "--kubernetes-disable"], "the cluster is kind, not k3s; use --kind-config"),
    (&["--mount-inotify"], "leave it out, because shares always deliver inotify events"),
    (&["--ssh-config", "--ssh-port"], "`slipway ssh-config` prints an entry for ~/.ssh/config"),
    (&["--foreground"], "to run the machine as a service, use `slipway autostart enable`"),
];

/// The flags of `up` and `restart`.
#[derive(Args)]
pub struct StartFlags {
    #[command(flatten)]
    machine: MachineFlags,
    /// Use this DNS server instead of the host's resolver
    #[arg(long, short_alias = 'n', value_name = "ADDRESS", value_delimiter = ',')]
    dns: Vec<NameServer>,
    /// Set a variable for the engine, SSH sessions and provision scripts
    #[arg(long, value_name = "NAME=VALUE", value_parser = variables)]
    env: Vec<Variables>,
    #[command(flatten, next_help_heading = "For compatibility with Colima")]
    colima: ColimaFlags,
}

#[derive(Args)]
struct ColimaFlags {
    /// The same as --kubernetes=VERSION. Of a k3s version, the minor version is used
    #[arg(long, value_name = "VERSION", value_parser = kubernetes_version)]
    kubernetes_version: Option<Version>,
    /// Only vz, which is the same as --backend vz
    #[arg(long, short_alias = 't', value_name = "TYPE", value_parser = vm_type)]
    #[arg(conflicts_with = "backend")]
    vm_type: Option<BackendChoice>,
    /// Run amd64 images with Rosetta on Apple silicon [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    vz_rosetta: Option<Switch>,
    /// Only virtiofs, which Slipway always uses
    #[arg(long, value_name = "TYPE")]
    mount_type: Option<String>,
    /// Only the host's architecture
    #[arg(long, short_alias = 'a')]
    arch: Option<String>,
    /// Switch the docker and kubectl contexts to the machine [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    activate: Option<Switch>,
}

/// The value of one `--env`.
#[derive(Clone)]
struct Variables(Vec<(Variable, Line)>);

fn variable(text: &str) -> Result<(Variable, Line), String> {
    let Some((name, value)) = text.split_once('=') else {
        return Err("write it as NAME=VALUE".into());
    };
    let name: Variable = name.parse()?;
    let value = Line::try_from(value.to_owned()).map_err(String::from)?;
    Ok((name, value))
}

/// Colima also takes `A=1,B=2`. A comma that is not followed by `NAME=` is part of the value.
fn variables(text: &str) -> Result<Variables, String> {
    let mut assignments: Vec<String> = Vec::new();
    for piece in text.split(',') {
        let name = piece.split_once('=').map(|(name, _)| name);
        let has_name = name.is_some_and(|name| name.parse::<Variable>().is_ok());
        match assignments.last_mut() {
            Some(previous) if !has_name => *previous += &format!(",{piece}"),
            _ => assignments.push(piece.into()),
        }
    }
    let parsed = assignments.iter().map(|assignment| variable(assignment));
    Ok(Variables(parsed.collect::<Result<_, _>>()?))
}

/// kind publishes one patch release of each minor version, which is seldom the one that k3s has.
fn kubernetes_version(text: &str) -> Result<Version, String> {
    if !text.contains("+k3s") {
        return text.parse();
    }
    let numbers: Vec<&str> = text.split('.').take(2).collect();
    numbers.join(".").parse()
}

/// Colima's QEMU is accelerated and Slipway's only emulates, so `qemu` is not carried over.
fn vm_type(text: &str) -> Result<BackendChoice, String> {
    if text.eq_ignore_ascii_case("vz") {
        return Ok(BackendChoice::Vz);
    }
    Err("leave out --vm-type, and Slipway chooses the fastest backend; `--backend qemu` emulates \
         the CPU, which is many times slower"
        .into())
}

fn is_host_architecture(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let architecture = match name.as_str() {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        other => other,
    };
    architecture == "host" || architecture == std::env::consts::ARCH
}

impl ColimaFlags {
    /// Explains the first value that asks for something that Slipway does not do.
    fn objection(&self) -> Option<&'static str> {
        if self.mount_type.as_ref().is_some_and(|kind| !kind.eq_ignore_ascii_case("virtiofs")) {
            return Some("Slipway shares files only with virtiofs; leave out --mount-type");
        }
        if self.arch.as_deref().is_some_and(|name| !is_host_architecture(name)) {
            return Some(
                "the machine always has the host's architecture; leave out --arch, and run other \
                 architectures' images with `docker run --platform`",
            );
        }
        None
    }
}

impl StartFlags {
    pub fn switches_contexts(&self) -> bool {
        self.colima.activate != Some(Switch(false))
    }

    pub fn overrides(&self) -> Result<Overrides> {
        if let Some(objection) = self.colima.objection() {
            return Err(BadInput(objection.into()).into());
        }
        let mut overrides = self.machine.overrides()?;
        let settings = &mut overrides.settings;
        if !self.dns.is_empty() {
            settings.dns = Some(self.dns.clone());
        }
        if !self.env.is_empty() {
            let table: BTreeMap<Variable, Line> =
                self.env.iter().flat_map(|variables| variables.0.clone()).collect();
            settings.env = Some(Table(table));
        }
        settings.backend = self.colima.vm_type.or(settings.backend);
        settings.rosetta = self.colima.vz_rosetta.clone();
        if let Some(version) = &self.colima.kubernetes_version {
            let section = settings.kubernetes.get_or_insert_with(|| Section(Kubernetes::default()));
            let cluster = &mut section.0;
            if cluster.version.as_ref().is_some_and(|other| other != version) {
                let problem = "--kubernetes and --kubernetes-version differ; leave out one";
                return Err(BadInput(problem.into()).into());
            }
            cluster.version = Some(version.clone());
            cluster.enabled.get_or_insert(Switch(true));
        }
        Ok(overrides)
    }
}

/// Without this check, `up --registry 5002` would create a machine named 5002.
fn profile_name(text: &str) -> Result<Name, String> {
    let is_a_flags_value =
        text.parse::<Switch>().is_ok() || text.parse::<u16>().is_ok() || text == "latest";
    if is_a_flags_value {
        return Err(format!(
            "if this is a flag's value, join the two with `=`, as in --registry=5002; if it is a \
             machine's name, write --profile {text}"
        ));
    }
    text.parse()
}

/// Lets `start work` and the like name a profile, as they do in Colima.
pub fn with_profile_argument(command: Command) -> Command {
    if !COMMANDS_WITH_A_PROFILE.contains(&command.get_name()) {
        return command;
    }
    let argument = Arg::new(PROFILE_ARGUMENT)
        .value_name("PROFILE")
        .value_parser(profile_name)
        .help_heading(None::<&'static str>)
        .help("The machine to act on; the same as --profile");
    command.arg(argument)
}

/// Returns the profile that follows the command's name. It overrides `SLIPWAY_PROFILE`.
pub fn profile_argument(matches: &ArgMatches) -> Result<Option<Name>, clap::Error> {
    let Some((command, arguments)) = matches.subcommand() else { return Ok(None) };
    if !COMMANDS_WITH_A_PROFILE.contains(&command) {
        return Ok(None);
    }
    let Some(name) = arguments.get_one::<Name>(PROFILE_ARGUMENT) else { return Ok(None) };
    let has_flag = matches.value_source("profile") == Some(ValueSource::CommandLine);
    if has_flag && matches.get_one::<Name>("profile") != Some(name) {
        let message = format!("`{name}` and --profile name different machines; leave out one\n");
        return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
    }
    Ok(Some(name.clone()))
}

/// Returns a more helpful error if `error` is about one of Colima's flags that Slipway lacks.
pub fn explain(error: &clap::Error) -> Option<clap::Error> {
    if error.kind() != ErrorKind::UnknownArgument {
        return None;
    }
    let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg) else { return None };
    let (_, advice) = UNSUPPORTED.iter().find(|(flags, _)| flags.contains(&flag.as_str()))?;
    let message = format!("Slipway does not have Colima's {flag}: {advice}\n");
    Some(clap::Error::raw(ErrorKind::UnknownArgument, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_starts_a_variable_only_before_a_name() {
        let Variables(parsed) = variables("A=1,NO_PROXY=x,y,B=").unwrap();
        assert_eq!(parsed, ["A=1", "NO_PROXY=x,y", "B="].map(|text| variable(text).unwrap()));
    }
}
