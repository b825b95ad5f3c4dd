//! Decides from the table which tests run on this host, on which backend and in which process.

use std::panic::AssertUnwindSafe;
use std::process::{Command, ExitCode};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use slipway_images::Architecture;
use slipway_tests::{EmulatedHost, Kit, Options, System, has_hardware_kvm};

use crate::table::{self, Length, Need, Place, Test};
use crate::{IS_MAC, Rig, saves_memory, stack, upgrades};

/// Makes this program run its tests in a network namespace.
const OFFLINE_VARIABLE: &str = "SLIPWAY_TEST_OFFLINE";
/// Makes `--list` also print the tools that the selected tests need, for `cargo xtask` to install.
const TOOLS_VARIABLE: &str = "SLIPWAY_TEST_LIST_TOOLS";
const NO_NAMESPACE_STATUS: u8 = 77;
const EMULATED_HOST_TRIAL: &str = "kvm, in the emulated host";

/// One test on one backend.
#[derive(Clone, Copy)]
struct Job {
    test: &'static Test,
    backend: &'static str,
    is_long: bool,
    can_run: bool,
}

impl Job {
    fn name(&self) -> String {
        format!("{}::{}", self.backend, self.test.name)
    }

    fn is_ignored(&self) -> bool {
        self.is_long || !self.can_run
    }

    /// Whether the command line selects this job. The runner decides that, and only for a `Trial`.
    fn is_selected(&self, arguments: &Arguments) -> bool {
        let trial = Trial::test(self.name(), || Ok(())).with_ignored_flag(self.is_ignored());
        !arguments.is_filtered_out(&trial)
    }

    fn will_run(&self, arguments: &Arguments) -> bool {
        self.can_run && self.is_selected(arguments) && (!self.is_long || runs_long_tests(arguments))
    }

    fn run(&self, kit: &LazyKit, rig: &OnceLock<Rig>) -> Result<Completion, Failed> {
        // `--ignored` runs ignored tests, so this check is needed here too.
        if !self.can_run {
            return Ok(Completion::ignored_with("it cannot run here"));
        }
        let test = self.test;
        let has_cluster = test.place == Place::NodeImage || test.length == Length::WithCluster;
        let is_offline = Kit::given().is_some() || std::env::var_os(OFFLINE_VARIABLE).is_some();
        if has_cluster && !IS_MAC && !is_offline {
            return run_offline(&self.name(), self.is_long);
        }
        let kit = if test.has(Need::NoDockerImage) { kit.get()? } else { kit.with_docker_image()? };
        let rig = rig.get_or_init(|| Rig::new(self.backend, kit));
        let start = Instant::now();
        let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| (test.function)(rig)));
        print!("{} s, ", start.elapsed().as_secs());
        if outcome.is_err() {
            println!("{}", rig.last_words());
            return Err("see the output above".into());
        }
        Ok(Completion::Completed)
    }
}

fn runs_long_tests(arguments: &Arguments) -> bool {
    arguments.ignored || arguments.include_ignored
}

fn can_run(test: &Test, backend: &str) -> bool {
    if IS_MAC && test.has(Need::Linux) {
        return false;
    }
    match test.place {
        Place::AnyBackend | Place::Kvm | Place::RealHost => true,
        Place::SavedMemory => saves_memory(backend),
        Place::Variable(name) => std::env::var_os(name).is_some(),
        Place::NodeImage => !IS_MAC && Architecture::HOST == Architecture::Amd64,
        Place::Release => std::env::var_os(upgrades::RELEASE_VARIABLE).is_some(),
    }
}

/// The tests that belong to `backend` on this host, in the order in which they run.
fn jobs(backend: &'static str) -> Vec<Job> {
    let is_on_hardware = has_hardware_kvm() && Kit::given().is_none();
    let faster_backend = if is_on_hardware { "kvm" } else { "qemu" };
    let is_in_emulated_host = backend == "kvm" && !is_on_hardware;
    let mut jobs = Vec::new();
    for test in table::all() {
        let belongs = match test.place {
            Place::AnyBackend | Place::SavedMemory => true,
            Place::RealHost | Place::NodeImage | Place::Release => backend == faster_backend,
            Place::Kvm | Place::Variable(_) => backend == "kvm",
        };
        // A Mac has only one backend.
        if belongs || IS_MAC {
            let is_slowed = is_in_emulated_host && !test.has(Need::ShortInEmulatedHost);
            let is_long = test.length != Length::Short || is_slowed;
            jobs.push(Job { test, backend, is_long, can_run: can_run(test, backend) });
        }
    }
    if let Some(seed) = slipway_tests::seed() {
        fastrand::Rng::with_seed(seed).shuffle(&mut jobs);
    }
    jobs
}

/// The jobs must be of one backend, since their trials share a `Rig`.
fn trials(jobs: &[Job], kit: &LazyKit) -> Vec<Trial> {
    let rig: Arc<OnceLock<Rig>> = Arc::default();
    let mut trials = Vec::new();
    for &job in jobs {
        let rig = Arc::clone(&rig);
        let kit = kit.clone();
        let trial = Trial::ignorable_test(job.name(), move || job.run(&kit, &rig));
        trials.push(trial.with_ignored_flag(job.is_ignored()));
    }
    trials
}

/// Built when the first test asks, so that listing the tests costs nothing.
#[derive(Clone)]
struct LazyKit {
    kit: Arc<OnceLock<Result<Arc<Kit>, String>>>,
    docker_image: Arc<OnceLock<Result<(), String>>>,
    for_long_tests: bool,
    with_node_image: bool,
    with_stack: bool,
}

impl LazyKit {
    fn get(&self) -> Result<Arc<Kit>, Failed> {
        let images: &[&[&str]] =
            if self.with_node_image { &[&["--node-image", "assembled"]] } else { &[] };
        let prepare = || -> anyhow::Result<Kit> {
            let kit = Kit::prepare(Options { images, for_long_tests: self.for_long_tests })?;
            if self.with_stack {
                stack::add_to(&kit)?;
            }
            Ok(kit)
        };
        let kit = self.kit.get_or_init(|| {
            Kit::given()
                .map_or_else(prepare, Ok)
                .map(Arc::new)
                .map_err(|error| format!("{error:#}"))
        });
        Ok(kit.clone()?)
    }

    fn with_docker_image(&self) -> Result<Arc<Kit>, Failed> {
        let kit = self.get()?;
        let add = || Kit::given().map_or_else(|| kit.add_images(&[]), |_| Ok(()));
        self.docker_image.get_or_init(|| add().map_err(|error| format!("{error:#}"))).clone()?;
        Ok(kit)
    }
}

/// Runs one test in another process, which has no route out.
fn run_offline(name: &str, is_long: bool) -> Result<Completion, Failed> {
    let mut test = Command::new(std::env::current_exe()?);
    test.args(["--exact", name]).args(is_long.then_some("--ignored")).env(OFFLINE_VARIABLE, "1");
    match test.status()?.code() {
        Some(0) => Ok(Completion::Completed),
        Some(code) if code == i32::from(NO_NAMESPACE_STATUS) => {
            Ok(Completion::ignored_with("this host allows no network namespace"))
        }
        _ => Err("see the output above".into()),
    }
}

/// Runs this program again in the emulated host, with the same arguments.
fn in_emulated_host(kit: &LazyKit) -> Result<(), Failed> {
    let silence_limit = Duration::from_secs(if kit.for_long_tests { 3 * 3600 } else { 25 * 60 });
    let kit = kit.with_docker_image()?;
    let argv: Vec<String> =
        [kit.add_this_program()?.into()].into_iter().chain(std::env::args().skip(1)).collect();
    match (EmulatedHost { kit: &kit, system: System::Debian(&["host"]), silence_limit })
        .run(&argv)?
    {
        0 => Ok(()),
        _ => Err("a test failed in the emulated host; its output is above".into()),
    }
}

/// Starts this program again now, with `arguments`, and returns a trial that waits for it. Under
/// emulation most tests take one core, and leave the others idle.
fn beside_the_others(name: &str, arguments: Vec<String>) -> Trial {
    let run =
        std::thread::spawn(move || Command::new(std::env::current_exe()?).args(arguments).output());
    Trial::test(name, || {
        let output = run.join().map_err(|_| "the thread failed")??;
        println!(
            "{}{}",
            String::from_utf8_lossy(&output.stderr),
            String::from_utf8_lossy(&output.stdout)
        );
        if output.status.success() { Ok(()) } else { Err("see the output above".into()) }
    })
}

/// The trials of a Linux host without hardware virtualization, whose `kvm` jobs run in the emulated
/// host.
fn emulated_trials(
    arguments: &Arguments,
    qemu_jobs: &[Job],
    kvm_jobs: &[Job],
    kit: &LazyKit,
) -> Vec<Trial> {
    let has_filter = arguments.filter.is_some() || !arguments.skip.is_empty();
    if !has_filter && !kit.for_long_tests {
        let (separate, shared): (Vec<Job>, Vec<Job>) =
            qemu_jobs.iter().copied().partition(|job| job.test.has(Need::SeparateProcess));
        let mut all = trials(&shared, kit);
        all.push(beside_the_others(EMULATED_HOST_TRIAL, vec!["kvm::".into()]));
        for job in separate {
            all.push(beside_the_others(&job.name(), vec!["--exact".into(), job.name()]));
        }
        return all;
    }
    let mut all = trials(qemu_jobs, kit);
    if let Some(first) = kvm_jobs.iter().find(|job| job.is_selected(arguments)) {
        // One trial stands for all that the filter lets through, so it must get through itself.
        let name =
            if arguments.filter.is_some() { first.name() } else { EMULATED_HOST_TRIAL.to_owned() };
        let kit = kit.clone();
        let trial = Trial::test(name, move || in_emulated_host(&kit));
        all.push(trial.with_ignored_flag(arguments.ignored));
    }
    all
}

fn print_tools(selected: &[&Job]) {
    for (need, name) in table::TOOLS {
        if selected.iter().any(|job| job.test.has(need)) {
            println!("{name}: tool");
        }
    }
}

pub fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if std::env::var_os(OFFLINE_VARIABLE).is_some()
        // SAFETY: no thread has been started yet.
        && let Err(cause) = unsafe { slipway_tests::offline::leave_the_network() }
    {
        println!("A cluster's test needs a network namespace, which this host refuses: {cause}");
        return NO_NAMESPACE_STATUS.into();
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    // The emulated host is given its kit, and has no QEMU.
    let has_qemu = !IS_MAC && Kit::given().is_none();
    let qemu_jobs = if has_qemu { jobs("qemu") } else { Vec::new() };
    let native_jobs = jobs(if IS_MAC { "vz" } else { "kvm" });
    let selected: Vec<&Job> =
        qemu_jobs.iter().chain(&native_jobs).filter(|job| job.will_run(&arguments)).collect();
    if arguments.list && std::env::var_os(TOOLS_VARIABLE).is_some() {
        print_tools(&selected);
    }
    let kit = LazyKit {
        kit: Arc::default(),
        docker_image: Arc::default(),
        for_long_tests: runs_long_tests(&arguments),
        with_node_image: selected.iter().any(|job| job.test.length == Length::WithCluster),
        with_stack: selected.iter().any(|job| job.test.length == Length::WithStack),
    };
    let all = if IS_MAC || has_hardware_kvm() || arguments.list {
        let mut all = trials(&qemu_jobs, &kit);
        all.extend(trials(&native_jobs, &kit));
        all
    } else {
        emulated_trials(&arguments, &qemu_jobs, &native_jobs, &kit)
    };
    libtest_mimic::run(&arguments, all).exit_code()
}
