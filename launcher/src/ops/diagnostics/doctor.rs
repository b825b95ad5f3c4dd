//! `doctor`: checks the user's host or a running guest against the guest contract.

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use slipway_guest::contract::{self, Check, Host};

use crate::agent::Agent;
use crate::integrations::clients;
use crate::model::backend::BackendChoice;
use crate::model::error::Failure;
use crate::ops::Slipway;
use crate::ops::lifecycle::{problems, summary};
use crate::platform::host::IS_MAC;
use crate::platform::paths;
use crate::store::{Machine, Record};
use crate::{driver, engine};

pub(in crate::ops) fn this_host() -> Result<Host> {
    let uid = nix::unistd::getuid();
    let home = paths::home()?;
    let user = nix::unistd::User::from_uid(uid).ok().flatten().map(|user| user.name);
    let data =
        paths::from_environment("XDG_DATA_HOME")?.unwrap_or_else(|| home.join(".local/share"));
    // The storage of whichever engine this user would be running.
    let mut candidates = [
        data.join("containers/storage"),
        data.join("docker"),
        "/var/lib/docker".into(),
        "/var/lib/containers/storage".into(),
    ];
    candidates.rotate_left(if uid.is_root() { 2 } else { 0 });
    let storage = candidates
        .iter()
        .find_map(|path| path.canonicalize().ok())
        .unwrap_or_else(|| candidates[0].clone());
    Ok(Host {
        root: "/".into(),
        user: user.unwrap_or_else(|| uid.to_string()),
        uid: uid.as_raw(),
        home,
        storage,
        search_path: std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect(),
    })
}

/// Checks what Slipway itself needs. Also returns whether it can work at all.
fn requirement_checks(machine: &Machine) -> (Vec<Check>, bool) {
    let check = |name: &str, when_well: &str, failure: Option<Failure>| Check {
        name: name.into(),
        ok: failure.is_none(),
        detail: failure.as_ref().map_or(when_well, |failure| &failure.cause).into(),
        fix: failure.map(|failure| failure.hint),
    };
    let selection = driver::select(BackendChoice::Auto);
    let usable = if IS_MAC { "Apple Virtualization is usable" } else { "KVM is usable" };
    let virtualization = match &selection {
        Ok(selection) => selection.slow_because.clone().map(|reason| Failure {
            cause: format!("Slipway will emulate, slowly, because {}", reason.cause),
            ..reason
        }),
        Err(failure) => Some(failure.clone()),
    };
    let sockets = machine.link_sockets();
    let can_work = selection.is_ok() && sockets.is_ok();
    let sockets = check("socket-paths", "the machine's socket paths are usable", sockets.err());
    (vec![check("virtualization", usable, virtualization), sockets], can_work)
}

fn clients_check(record: Option<&Record>) -> Check {
    let mut missing = summary::missing_clients(record);
    let engine = record.map(|record| engine::of(record.spec.engine));
    let has_docker = clients::is_on_the_path("docker");
    match engine.map(|engine| engine.client()) {
        // Docker's client works with Podman too, and `tools install` provides that one.
        Some("podman") if !has_docker && !clients::is_on_the_path("podman") => {
            missing.push("docker")
        }
        None | Some("docker") if has_docker => {
            let plugins = ["buildx", "compose"].into_iter();
            missing.extend(plugins.filter(|plugin| !clients::has_docker_plugin(plugin)));
        }
        _ => {}
    }
    let ok = missing.is_empty();
    let detail = if ok {
        "the clients that the machine needs are installed".to_owned()
    } else {
        format!("not installed, or not on your PATH: {}", missing.join(", "))
    };
    let fix = if ok { None } else { Some("run `slipway tools install`".to_owned()) };
    Check { name: "clients".into(), ok, detail, fix }
}

/// What `doctor` has found.
#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    /// Each with its fix, if it has failed.
    #[schemars(with = "Vec<problems::Finding>")]
    pub checks: Vec<Check>,
    /// On the host, whether Slipway can work at all. In the guest, whether every check holds.
    pub can_work: bool,
    /// The indices of the `checks` that matter only to containers that run directly on the host.
    /// `up` avoids those problems.
    pub avoided: Vec<usize>,
}

impl Slipway {
    /// Checks this host, or with `guest` the running machine, for what containers and kind need.
    /// Either way it adds what the machine is running out of.
    pub async fn doctor(&self, guest: bool) -> Result<Diagnosis> {
        let machine = &self.machine;
        let record = Record::load(machine).ok().flatten();
        let mut avoided = Vec::new();
        let (mut checks, can_work) = if guest {
            let _running = crate::ops::running(machine).await?;
            let checks = Agent::of(machine).contract().await?;
            let holds = checks.iter().all(|check| check.ok);
            (checks, holds)
        } else {
            let (mut checks, can_work) = requirement_checks(machine);
            checks.push(clients_check(record.as_ref()));
            // A Mac runs no containers itself, so the contract does not apply to it.
            for mut check in if IS_MAC { Vec::new() } else { contract::check(&this_host()?) } {
                check.fix = check.fix.map(|fix| format!("{fix}. `slipway up` avoids this"));
                avoided.push(checks.len());
                checks.push(check);
            }
            (checks, can_work)
        };
        if let Some(record) = &record {
            checks.extend(problems::find(machine, record).await);
        }
        Ok(Diagnosis { checks, can_work, avoided })
    }
}
