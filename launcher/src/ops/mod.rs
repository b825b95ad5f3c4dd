//! The operations on a machine, as methods of [`Slipway`]. None of them prints or exits.

pub mod clients;
pub mod clusters;
pub mod containers;
pub mod diagnostics;
pub mod helper;
pub mod lifecycle;
pub mod sandbox;
pub mod settings;
pub mod storage;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use self::lifecycle::start;
use crate::agent::Agent;
use crate::config::values::Name;
use crate::driver;
use crate::model::error::{ErrorCode, Failure};
use crate::platform::paths::Paths;
use crate::platform::reporter::{Observer, Reporter};
use crate::store::{CommandLock, Machine, Record};
use crate::supervisor::control::{self, Awake, Request};

/// One profile's machine, which need not exist yet.
pub struct Slipway {
    machine: Machine,
    paths: Paths,
    reporter: Reporter,
}

impl Slipway {
    /// `helper` is the program for the background processes: `slipway` itself, or any program that
    /// begins with [`run_helper`](crate::run_helper). Operations need a Tokio runtime with I/O and
    /// time.
    pub fn new(profile: Name, helper: PathBuf, observer: impl Observer + 'static) -> Result<Self> {
        let paths = Paths::find(helper)?;
        Ok(Self {
            machine: Machine::new(&paths, profile),
            paths,
            reporter: Reporter::new(Box::new(observer)),
        })
    }

    /// Makes operations neither wake a sleeping machine nor keep one awake. Operations that need
    /// the guest fail with [`ErrorCode::Asleep`] while it sleeps.
    pub fn without_waking(mut self) -> Self {
        self.machine.is_left_to_sleep = true;
        self
    }

    /// Makes `up` and `restart` add the machine's docker and kubectl contexts without changing the
    /// current contexts.
    pub fn without_switching_contexts(mut self) -> Self {
        self.machine.policy.switches_contexts = false;
        self
    }

    /// The name of the guest, and of its contexts.
    pub fn name(&self) -> String {
        self.machine.name()
    }

    /// The command line that runs `subcommand` on this machine.
    pub fn command(&self, subcommand: &str) -> String {
        self.machine.command(subcommand)
    }

    /// Takes the command lock and wakes the machine, so that the command does not mistake a
    /// sleeping machine for a suspended one.
    async fn lock_awake(&self) -> Result<(CommandLock, Awake)> {
        Ok((self.machine.lock(&self.reporter).await?, control::keep_awake(&self.machine).await))
    }
}

/// The record of a machine that must exist.
fn existing(machine: &Machine) -> Result<Record> {
    Record::load(machine)?.with_context(|| {
        let typo = machine.typo_hint().map(|hint| format!(". {hint}")).unwrap_or_default();
        let hint = format!("create it with `{}`{typo}", machine.command("up"));
        Failure::new(ErrorCode::NoMachine, format!("there is no machine {}", machine.profile), hint)
    })
}

/// The record of a machine that must be running, once its guest has answered.
async fn running(machine: &Machine) -> Result<(Record, Awake)> {
    let answer = control::ask(machine, Request::Status).await;
    if let Some(activity) =
        machine.activity().filter(|activity| answer.is_err() && activity.starts_the_machine)
    {
        bail!(Failure::new(
            ErrorCode::NotRunning,
            "the machine is not running yet",
            format!("wait for {activity}")
        ));
    }
    let record = existing(machine)?;
    if answer?.phase.is_asleep() && machine.is_left_to_sleep {
        let hint = format!("wake it with `{}`", machine.command("up"));
        bail!(Failure::new(ErrorCode::Asleep, "the machine is asleep", hint));
    }
    let awake = control::keep_awake(machine).await;
    start::while_alive(machine, driver::stall_timer(&record), Agent::of(machine).clock(0)).await?;
    Ok((record, awake))
}
