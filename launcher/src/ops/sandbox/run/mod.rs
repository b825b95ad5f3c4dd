//! `run`: a command with a throwaway machine.

pub(in crate::ops) mod caches;
pub(in crate::ops) mod command;
pub(in crate::ops) mod egress;
mod ending;
mod inputs;
mod key;
mod logs;
pub mod options;
pub(in crate::ops) mod outputs;
mod shards;
pub(in crate::ops) mod template;

use std::path::PathBuf;

use anyhow::Result;
use futures_util::future::join_all;

use self::command::Job;
pub(in crate::ops) use self::ending::{finish, with_sandbox};
use self::options::{RunOptions, Workdir};
use self::outputs::Outputs;
use self::shards::Shard;
use self::template::Template;
use crate::model::error::bad_input;
use crate::ops::Slipway;
use crate::ops::settings::isolate;
use crate::ops::settings::resolve::{Overrides, ResolvedConfig};
use crate::store::sandbox::Sandbox;
use crate::store::{Machine, Record, egress_log};

impl Slipway {
    /// Runs a command with a throwaway machine, using this process's standard input and output, and
    /// returns its exit code. It takes the profile's settings, and leaves the profile's machine
    /// alone.
    pub async fn run(&self, overrides: &Overrides, options: &RunOptions) -> Result<u8> {
        check_where_it_runs(overrides, options)?;
        let mut resolved = self.resolve_sandbox(overrides, options.workdir)?;
        check(options, &resolved)?;
        let outputs = Outputs::new(&options.outputs, &resolved)?;
        resolved
            .isolation
            .restrict(|restrictions| restrictions.is_recorded = options.record_egress.is_some());
        let mut template = Template::new(self, resolved, options.no_network, options.logs.clone())?;

        let shards = Shard::all(options.shards);
        let sandboxes = shards.iter().map(|_| Sandbox::create(&self.paths));
        let sandboxes = sandboxes.collect::<Result<Vec<_>>>()?;
        let machines: Vec<&Machine> = sandboxes.iter().map(|sandbox| &sandbox.machine).collect();
        let outcomes = match template.start(&machines).await {
            Ok(records) => {
                self.reporter.say(match machines.len() {
                    1 => "The sandbox is ready.",
                    _ => "The sandboxes are ready.",
                });
                let runs = machines.iter().zip(&records).zip(&shards);
                join_all(runs.map(|((machine, record), shard)| {
                    self.run_in(machine, record, options, shard, &outputs)
                }))
                .await
            }
            Err(cause) => vec![Err(cause)],
        };

        let events: Vec<_> =
            machines.iter().flat_map(|machine| egress_log::read(machine)).collect();
        egress::report_refusals(&events, "allow", &self.reporter);
        let logs = |index: usize| -> Option<PathBuf> {
            let directory =
                options.logs.as_ref().filter(|_| !matches!(outcomes.get(index), Some(Ok(0))))?;
            Some(shards[index].directory_in(directory))
        };
        let endings: Vec<_> =
            (0..machines.len()).map(|index| (machines[index], logs(index))).collect();
        let finished = finish(&endings, &self.reporter).await;
        let codes = outcomes.into_iter().collect::<Result<Vec<u8>>>()?;
        finished?;
        if let Some(file) = &options.record_egress {
            outputs::check_for_links(file, &template.resolved.shares)?;
            egress::write_list(file, &events, &template.events_of_preparing)?;
            self.reporter.say(&format!("The run's egress is recorded in {}.", file.display()));
        }
        Ok(shards::exit_code(&shards, &codes, &self.reporter))
    }

    async fn run_in(
        &self,
        machine: &Machine,
        record: &Record,
        options: &RunOptions,
        shard: &Shard,
        outputs: &Outputs,
    ) -> Result<u8> {
        let Self { paths, reporter, .. } = self;
        caches::restore(machine, record, paths, reporter).await?;
        let job = Job {
            command: &options.command,
            in_guest: options.in_guest.then(|| record.isolation.directory.clone()),
            timeout: options.timeout,
            variables: shard.variables(),
            output: shard.output_files(&machine.directory)?,
        };
        let target = shard.directory_in(&record.isolation.directory);
        let outputs = outputs.watch(machine, record, &target, paths).await?;
        let code = command::run(machine, record, &job, &paths.helper, reporter).await;
        shard.pass_on(job.output, code.as_ref().ok(), reporter)?;
        let code = code?;
        if code == 0 && shard.saves_caches() {
            caches::save(machine, record, paths, reporter).await;
        }
        match outputs.bring_back(machine, record, reporter).await {
            // A failed command may not have created its outputs.
            Err(cause) if code != 0 => reporter.say(&format!("warning: {cause:#}")),
            other => other?,
        }
        Ok(code)
    }
}

/// These options do not restrict a command on the host, which a user might not expect.
fn check_where_it_runs(overrides: &Overrides, options: &RunOptions) -> Result<()> {
    let restrictions = [
        ("--workdir copy", options.workdir == Workdir::Copy),
        ("--allow", overrides.settings.allow.is_some()),
        ("--no-network", options.no_network),
    ];
    let given = restrictions.into_iter().find(|(_, is_given)| *is_given);
    match (options.in_guest, options.on_host, given) {
        (true, true, _) => bad_input!("--in-guest and --on-host exclude each other; leave out one"),
        (false, false, Some((flag, _))) => bad_input!(
            "{flag} restricts only the guest, and the command would run on your host; add --in-guest to run \
             it in the sandbox, or --on-host to restrict only its containers"
        ),
        _ => Ok(()),
    }
}

fn check(options: &RunOptions, resolved: &ResolvedConfig) -> Result<()> {
    let directory = &resolved.isolation.directory;
    if options.command.is_empty() {
        bad_input!("there is no command to run");
    }
    if options.in_guest && resolved.shares.in_guest(directory).is_none() {
        return Err(isolate::not_shared(directory));
    }
    if !options.outputs.is_empty() && options.workdir != Workdir::Copy {
        bad_input!("--output brings files back from a copy; add `--workdir copy`");
    }
    if options.no_network && options.record_egress.is_some() {
        bad_input!("a run without a network has nothing to record; leave out one of the two flags");
    }
    if options.shards == Some(0) {
        bad_input!("a run needs at least one shard");
    }
    let mut results = options.logs.iter().chain(&options.record_egress);
    results.try_for_each(|path| outputs::check_for_links(path, &resolved.shares))
}
