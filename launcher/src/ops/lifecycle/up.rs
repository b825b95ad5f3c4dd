//! `up` and `restart`. [`bring_up`] lists the steps.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use slipway_guest::protocol::Target;
use slipway_images::guest::GuestImage;
use slipway_share::Transport;

use crate::agent::Agent;
use crate::cluster::Clusters;
use crate::config::Loadable;
use crate::config::consent::Purpose;
use crate::config::shares::Shares;
use crate::driver;
use crate::engine::{self, EngineApi, registry, tools};
use crate::integrations::contexts::Switch;
use crate::integrations::contexts::docker::DockerConfig;
use crate::model::backend::{Backend, BackendChoice, Features, Slowdown};
use crate::model::error::{ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::lifecycle::base::Base;
use crate::ops::lifecycle::{image, problems, provision, resumed, start, stop, summary};
use crate::ops::settings::resolve::{Overrides, ResolvedConfig};
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Policy, Record};
use crate::supervisor::control::{self, Request};

impl Slipway {
    /// Starts the machine, creating it if need be, and points docker and kubectl at it. Returns
    /// when the engine and any cluster answer.
    pub async fn up(&self, overrides: &Overrides) -> Result<()> {
        self.start(Occasion::Up, || self.resolve_to_go_on(overrides)).await
    }

    /// Stops the machine and starts it again, with any new settings.
    pub async fn restart(&self, overrides: &Overrides) -> Result<()> {
        self.start(Occasion::Restart, || self.resolve(overrides, Purpose::Machine)).await
    }

    async fn start(
        &self,
        occasion: Occasion,
        resolve: impl Fn() -> Result<ResolvedConfig>,
    ) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        // The settings are validated before the lock file is created, and again under the lock in
        // case they changed.
        resolve()?;
        machine.link_sockets()?;
        let _lock = self.lock_awake().await?;
        let resolved = resolve()?;
        resolved.name_the_file(reporter);
        if resolved.settings.allow.is_some() {
            reporter.say("note: `allow` applies only to sandboxes, and not to this machine.");
        }
        if let Some(hint) = machine.typo_hint() {
            reporter.say(&format!("note: the profile {} is new. {hint}", machine.profile));
        }
        if occasion == Occasion::Restart && machine.suspension().exists() {
            wake_to_stop(machine, paths, reporter).await?;
        }
        if self.is_new() {
            reporter.say("This is the machine's first start. Later starts are much faster.");
            reporter.number_stages(Some(count_stages(&resolved)));
        }
        let outcome = bring_up(machine, paths, &resolved, occasion, reporter).await;
        reporter.number_stages(None);
        let record = outcome?;
        summary::announce(machine, &record, reporter).await;
        Ok(())
    }
}

/// A first start has two stages: getting the guest image and booting it. Provisioning and creating
/// clusters each add one.
fn count_stages(resolved: &ResolvedConfig) -> usize {
    2 + usize::from(resolved.settings.provision.is_some())
        + usize::from(!resolved.clusters.is_empty())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Up,
    Restart,
    /// The machine replaces one that was running, so the user's current contexts stay as they are.
    Replacement,
}

/// Returns when everything that the settings ask for is ready. The caller holds the command lock.
pub async fn bring_up(
    machine: &Machine,
    paths: &Paths,
    resolved: &ResolvedConfig,
    occasion: Occasion,
    reporter: &Reporter,
) -> Result<Record> {
    reporter.note_machine_start();
    let steps = Steps { machine, paths, resolved, occasion, reporter };
    let has_no_disk = steps.has_no_disk();
    let (mut record, start) = steps.start_guest().await?;
    let timer = driver::stall_timer(&record);
    let based = match has_no_disk {
        true => start::while_alive(machine, timer, steps.base().create(&mut record)).await,
        false => steps.base().discard_candidate(),
    };
    // Docker's clients come only now, since the base must hold nothing of theirs.
    steps.point_docker(&record, start);
    based?;
    steps.provision(&mut record, start).await?;
    let in_the_guest = async {
        steps.install_tools(&record).await?;
        steps.wait_for_registry(&record).await?;
        steps.load_images(&mut record).await?;
        steps.start_clusters(&mut record, start).await
    };
    start::while_alive(machine, timer, in_the_guest).await?;
    steps.remember_settings(&mut record)?;
    Ok(record)
}

/// Whether this command found the guest running, resumed it or booted it.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    WasRunning,
    Resumed,
    Booted,
}

#[derive(Clone, Copy)]
struct Steps<'a> {
    machine: &'a Machine,
    paths: &'a Paths,
    resolved: &'a ResolvedConfig,
    occasion: Occasion,
    reporter: &'a Reporter,
}

impl<'a> Steps<'a> {
    fn has_no_disk(self) -> bool {
        !self.machine.written_disk().exists()
    }

    fn base(self) -> Base<'a> {
        let Self { machine, paths, resolved, reporter, .. } = self;
        Base { machine, paths, resolved, reporter }
    }

    /// Returns when the engine answers.
    async fn start_guest(self) -> Result<(Record, Start)> {
        let Self { machine, reporter, .. } = self;
        // An unresponsive supervisor is an error, since its guest may still be running workloads.
        let supervisor = control::status(machine).await?;
        let is_running = supervisor.is_some_and(|status| !status.phase.is_stopping());
        let old = match Record::load(machine)? {
            old if self.occasion == Occasion::Restart => old,
            Some(record) if machine.suspension().exists() => {
                return Ok((self.resume(record).await?, Start::Resumed));
            }
            Some(mut record) if is_running => {
                self.check_matches("running", &record)?;
                match start::wait_for_engine(machine, &mut record, None, reporter).await {
                    // The supervisor was already exiting when this command found it.
                    Err(cause) if machine.try_supervisor_lock()?.is_some() => {
                        reporter.say(&format!("warning: {cause:#}"))
                    }
                    outcome => return outcome.map(|()| (record, Start::WasRunning)),
                }
                Some(record)
            }
            old => old,
        };
        // Once the relay has worked, only the guest can have broken it, to get a laxer server.
        let has_had_relay = old
            .as_ref()
            .is_some_and(|old| old.has_booted && old.share_transport == Transport::Relay);
        let (mut record, supervisor) = self.boot(old, None).await?;
        match start::wait_for_engine(machine, &mut record, Some(supervisor), reporter).await {
            // The emulator's bug is triggered by the kernel patching its own code, which happens
            // mostly during boot.
            Err(cause) if ErrorCode::of(&cause) == ErrorCode::EmulatorCrashed => {
                reporter.say(&format!("note: {}, so it boots again.", driver::EMULATOR_RACE));
                record = self.boot_again(record, None).await?;
            }
            Err(cause)
                if ErrorCode::of(&cause) == ErrorCode::SharesFailed
                    && !has_had_relay
                    && may_fall_back(
                        &machine.policy,
                        &record.shares,
                        driver::of(record.backend).features(),
                    ) =>
            {
                reporter.say(
                    "warning: the guest cannot reach Slipway's file server, so it boots again with Apple's. \
                     File locks then do not work between the Mac and the guest, and root in the guest can read \
                     Slipway's own files.",
                );
                record = self.boot_again(record, Some(Transport::default())).await?;
            }
            outcome => outcome?,
        }
        if record.backend == Backend::Vz
            && let Some(problem) = problems::of_rosetta(&problems::usage(machine).await)
        {
            reporter.say(&format!(
                "warning: {}; {}.",
                problem.detail,
                problem.fix.unwrap_or_default()
            ));
        }
        Ok((record, Start::Booted))
    }

    /// Returns when the engine answers.
    async fn boot_again(self, old: Record, transport: Option<Transport>) -> Result<Record> {
        let (mut record, supervisor) = self.boot(Some(old), transport).await?;
        start::wait_for_engine(self.machine, &mut record, Some(supervisor), self.reporter).await?;
        Ok(record)
    }

    fn check_matches(self, state: &str, record: &Record) -> Result<()> {
        let mut differences = record.spec.differences(&self.resolved.spec);
        let backend = self.resolved.spec.backend;
        if backend != BackendChoice::Auto && backend.to_string() != record.backend.to_string() {
            differences.push("backend".into());
        }
        if !differences.is_empty() {
            let cause = format!(
                "the machine is {state} with another setting of {}",
                differences.join(", ")
            );
            let hint = format!("run `{}` with the same flags", self.machine.command("restart"));
            bail!(Failure::new(ErrorCode::NeedsRestart, cause, hint));
        }
        Ok(())
    }

    async fn resume(self, mut record: Record) -> Result<Record> {
        let Self { machine, paths, resolved, reporter, .. } = self;
        self.check_matches("suspended", &record)?;
        let hint = || {
            format!(
                "`{}` boots the machine from its disk, since it cannot be resumed",
                machine.command("restart")
            )
        };
        driver::check_memory(&machine.suspension()).with_context(hint)?;
        stop::stop(machine, true, reporter).await?;
        let supervisor = start::resume(machine, paths, &record, resolved, reporter)?;
        match start::wait_for_engine(machine, &mut record, Some(supervisor), reporter).await {
            Err(cause) if machine.suspension().exists() => return Err(cause.context(hint())),
            outcome => outcome?,
        }
        let catch_up = async {
            if driver::of(record.backend).features().needs_reseeding
                && let Err(cause) = Agent::of(machine).reseed().await
            {
                reporter.say(&format!(
                    "warning: cannot reseed the guest's random number generator: {cause:#}"
                ));
            }
            tokio::try_join!(
                control::demand(machine, Request::CatchUp),
                resumed::settle(machine, &record)
            )
        };
        start::while_alive(machine, driver::stall_timer(&record), catch_up).await?;
        Ok(record)
    }

    /// `transport` overrides how the shares reach the guest.
    async fn boot(
        self,
        old: Option<Record>,
        transport: Option<Transport>,
    ) -> Result<(Record, start::Supervisor)> {
        let Self { machine, paths, resolved, reporter, .. } = self;
        let backend = resolved.choose_backend(reporter)?;
        // A fork boots the same image as its source, whichever lock file the source used.
        let forked = old
            .as_ref()
            .filter(|_| machine.policy.may_be_a_fork)
            .and_then(|record| GuestImage::at(&record.image));
        let image = match forked {
            Some(image) => image,
            None => image::ensure(resolved, old.as_ref(), backend, &paths.helper, reporter)?.0,
        };
        reporter.next_stage();
        stop::stop(machine, false, reporter).await?;
        let mut record = old.unwrap_or_else(|| Record::new(backend, resolved.spec.clone()));
        if record.spec.engine != resolved.spec.engine && !record.clusters.is_empty() {
            crate::cluster::remove_contexts(machine, |_| true, reporter)?;
        }
        record.set_spec(resolved.spec.clone());
        record.backend = backend;
        record.is_sandbox = machine.policy.is_temporary;
        record.isolation = resolved.isolation.clone();
        record.shares = resolved.shares.clone();
        record.share_transport =
            transport.unwrap_or(driver::share_transport(backend, record.spec.cpus));
        record.temporary_shares = resolved.temporary_shares.that_fit(driver::features_of(&record));
        record.clock_slowdown = resolved.clock_slowdown(backend, &record);
        if resolved.spec.clock_slowdown.is_none() && record.clock_slowdown > Slowdown::NONE {
            reporter.say(&format!(
                "note: the guest's clock runs {} times slower, so that an emulated cluster meets its time \
                 limits. `clock_slowdown: 1` keeps the true rate.",
                record.clock_slowdown.0
            ));
        }
        record.image = image.directory().into();
        record.project.clone_from(&resolved.project);
        record.remember(&resolved.to_remember, false);
        if !record.has_booted && self.has_no_disk() {
            self.base().install(&record).await?;
        }
        let supervisor = start::boot(machine, paths, &record, resolved, &image, reporter)?;
        Ok((record, supervisor))
    }

    fn switch(self, start: Start) -> Switch {
        match (self.occasion, start) {
            _ if !self.machine.policy.switches_contexts => Switch::Never,
            (Occasion::Replacement, _) => Switch::Never,
            (_, Start::WasRunning) => Switch::IfNew,
            _ => Switch::Always,
        }
    }

    /// A failure is only a warning, since a dotfile manager may keep `config.json` read-only.
    fn point_docker(self, record: &Record, start: Start) {
        let machine = self.machine;
        if !machine.policy.has_users_contexts {
            return;
        }
        let point =
            |config: DockerConfig| match engine::of(record.spec.engine).features().has_docker_api {
                true => config.add(machine, self.switch(start)),
                false => config.remove(machine).map(drop),
            };
        if let Err(cause) = DockerConfig::of_user().and_then(point) {
            self.reporter.say(&format!(
                "warning: docker does not point to the machine: {cause:#}\nTo reach it from a shell, run `eval \"$({})\"`.",
                machine.command("env")
            ));
        }
    }

    async fn provision(self, record: &mut Record, start: Start) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        // A fork's snapshot was already provisioned with the same scripts.
        let is_fork = machine.policy.may_be_a_fork && start != Start::Booted;
        let Some(scripts) = self.resolved.settings.provision.as_ref().filter(|_| !is_fork) else {
            return Ok(());
        };
        reporter.next_stage();
        let api = EngineApi::of(machine, record);
        start::while_alive(
            machine,
            driver::stall_timer(record),
            provision::run(&api, scripts, machine.policy, reporter),
        )
        .await?;
        // A script may have restarted the engine.
        start::wait_for_engine(machine, record, None, reporter).await
    }

    async fn install_tools(self, record: &Record) -> Result<()> {
        let wanted = tools::wanted(&self.resolved.settings)?;
        tools::install(
            &EngineApi::of(self.machine, record),
            &wanted,
            &self.resolved.cache,
            self.reporter,
        )
        .await
    }

    async fn wait_for_registry(self, record: &Record) -> Result<()> {
        let machine = self.machine;
        let Some(address) = record.spec.registry.map(|port| registry::published(port).in_guest)
        else {
            return Ok(());
        };
        let mut timer = driver::stall_timer(record);
        while Agent::of(machine).connect(Target::Tcp(address)).await.is_err() {
            if timer.has_expired(()) {
                let log = machine.command("ssh -- sudo journalctl -u slipway-registry");
                bail!(Failure::new(
                    ErrorCode::Unresponsive,
                    format!("the registry {}", timer.complaint()),
                    format!("see `{log}`")
                ));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        control::forwarded(machine, address, "the registry").await.map(drop)
    }

    async fn load_images(self, record: &mut Record) -> Result<()> {
        let Self { machine, resolved, reporter, .. } = self;
        let api = EngineApi::of(machine, record);
        for (name, pinned) in &resolved.pinned_images {
            if api.provide(&mut record.loaded, &Loadable::Image(pinned.clone()), reporter).await? {
                api.agent.run(api.engine.client_command(&["tag", &pinned.0, name])).await?;
                record.save(machine)?;
            }
        }
        for item in resolved.settings.load.iter().flat_map(|list| &list.0) {
            if api.provide(&mut record.loaded, item, reporter).await? {
                record.save(machine)?;
            }
        }
        Ok(())
    }

    async fn start_clusters(self, record: &mut Record, start: Start) -> Result<()> {
        self.reporter.next_stage();
        let mut clusters = Clusters::new(self.machine, record, &self.paths.helper, self.reporter);
        if start == Start::Resumed
            && self.machine.policy.may_be_a_fork
            && clusters.hand_over_as_they_are(&self.resolved.clusters).await?
        {
            return Ok(());
        }
        if start == Start::Booted {
            clusters.wake_nodes().await?;
        }
        clusters.bring_up(&self.resolved.clusters, &self.resolved.cache, self.switch(start)).await
    }

    fn remember_settings(self, record: &mut Record) -> Result<()> {
        if record.remember(&self.resolved.to_remember, true)
            || record.project != self.resolved.project
        {
            record.project.clone_from(&self.resolved.project);
            record.save(self.machine)?;
        }
        Ok(())
    }
}

/// Resumes a suspended machine, so that its containers can be stopped cleanly. If that fails, it
/// only warns.
pub async fn wake_to_stop(machine: &Machine, paths: &Paths, reporter: &Reporter) -> Result<()> {
    let mut record = crate::ops::existing(machine)?;
    let wake = async {
        driver::check_memory(&machine.suspension())?;
        stop::stop(machine, true, reporter).await?;
        let supervisor = start::resume(
            machine,
            paths,
            &record,
            &ResolvedConfig::as_recorded(&record, paths)?,
            reporter,
        )?;
        start::wait_for_engine(machine, &mut record, Some(supervisor), reporter).await
    };
    if let Err(cause) = wake.await {
        reporter
            .say(&format!("warning: the suspended containers cannot be asked to stop: {cause:#}"));
    }
    Ok(())
}

/// Whether the operating system's file server may stand in for ours. It cannot close part of a
/// share, which a sandbox always needs.
fn may_fall_back(policy: &Policy, shares: &Shares, features: Features) -> bool {
    features.has_foreign_file_server && !policy.is_temporary && shares.can_be_enforced(features)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machine_that_has_closed_nothing_falls_back_to_apples_file_server() {
        let home = tempfile::tempdir().unwrap();
        let hidden =
            crate::config::Mount::new(home.path().join(".ssh"), slipway_share::Access::Hidden);
        let [open, closed] =
            [&[][..], &[hidden]].map(|mounts| Shares::resolve(Some(home.path()), mounts).unwrap());
        let apples = Features { has_foreign_file_server: true, ..Features::default() };
        assert!(may_fall_back(&Policy::MACHINE, &open, apples));
        assert!(!may_fall_back(&Policy::MACHINE, &closed, apples));
        assert!(!may_fall_back(&Policy::SANDBOX, &open, apples));
        assert!(!may_fall_back(&Policy::MACHINE, &open, Features::default()));
    }
}
