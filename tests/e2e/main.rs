//! End-to-end tests, through the real binary and the stock clients.
//!
//! The `kvm` tests use this machine's KVM if it is hardware virtualization, and otherwise run in the
//! emulated host. On a Mac the backend is `vz`. The long tests run only with `--ignored`.

mod binds;
mod clusters;
mod coherence;
mod compatibility;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod conformance;
mod customized;
mod dashboard;
mod debug;
mod default_path;
mod docker;
mod engines;
mod exhaustion;
mod faults;
mod files;
mod forks;
mod grants;
mod host_access;
mod idle;
mod image;
mod kubernetes;
mod lifecycle;
mod load;
mod locks;
#[cfg(target_os = "linux")]
mod mac_rehearsal;
mod names;
mod network;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod network_volumes;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod oldest_qemu;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod outside;
mod port_ranges;
mod ports;
mod posix;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod real_clients;
mod sandboxes;
mod selftest;
mod services;
mod sleep;
mod snapshots;
mod ssh;
mod stack;
mod terminal;
mod tools;
mod upgrades;
mod volumes;
mod workday;

use std::panic::AssertUnwindSafe;
use std::process::{Command, ExitCode};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use slipway_images::Architecture;
use slipway_tests::{EmulatedHost, Kit, Options, Run, Sandbox, System, has_hardware_kvm};

/// A machine that the tests of one backend share. Each takes it in any state, and leaves it able to come `up`.
pub struct Rig {
    pub home: Sandbox,
    pub backend: &'static str,
    pub kit: Arc<Kit>,
    customized: OnceLock<customized::Customized>,
}

impl Rig {
    /// Does nothing if the machine is running with the test image.
    pub fn up(&self) -> &Sandbox {
        self.home.words(&format!("slipway up --backend {}", self.backend)).text();
        self.with_test_image()
    }

    pub fn with_test_image(&self) -> &Sandbox {
        if self.home.words("docker images -q busybox").text().is_empty() {
            self.home.words("docker import").arg(self.kit.busybox_image()).arg("busybox").text();
        }
        &self.home
    }

    fn last_words(&self) -> String {
        let journal = self.home.in_guest("journalctl --no-pager -n 40 | cut -c 1-200").outcome();
        format!(
            "Console:\n{}\nJournal:\n{}",
            self.home.words("slipway logs").outcome().stdout,
            journal.stdout
        )
    }
}

pub fn saves_memory(backend: &str) -> bool {
    let major_version = || {
        let banner = Command::new("qemu-system-x86_64").arg("--version").output().ok()?.stdout;
        let banner = String::from_utf8(banner).ok()?;
        banner.split_once(" version ")?.1.split('.').next()?.parse::<u32>().ok()
    };
    backend != "qemu" || Architecture::HOST == Architecture::Amd64 && major_version() >= Some(10)
}

/// Where a test can run.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    AnyBackend,
    /// It is about our VMM, or too slow to run on both backends.
    Kvm,
    /// Any backend that saves a guest's memory.
    SavedMemory,
    /// What only the emulated host sets up, named by a variable.
    Variable(&'static str),
    /// It builds images or uses the host's tools, which the emulated host cannot. It runs on the faster backend.
    RealHost,
    /// The same, on Linux on x86-64, where a node image can be assembled and served. It runs in a network
    /// namespace with no route out.
    NodeImage,
    /// The same, and an earlier release's program.
    Release,
}

#[derive(Clone, Copy, PartialEq)]
enum Length {
    Short,
    Long,
    /// Long, and it needs the node image.
    WithCluster,
    /// Long, and it needs the image with PostgreSQL.
    WithStack,
}

type Test = (&'static str, fn(&Rig), Needs, Length);

macro_rules! tests {
    ($($length:ident { $($(#[$only:meta])? $test:path: $needs:expr,)* })*) => {
        &[$($($(#[$only])? (stringify!($test), $test, $needs, Length::$length),)*)*]
    };
}

const TESTS: &[Test] = tests! {
    Short {
        // First, so that their images are built while the emulated host's run builds Docker's.
        engines::podman_keeps_the_contract_and_runs_a_container: Needs::RealHost,
        engines::rootless_podman_runs_containers_and_each_hint_is_ours: Needs::RealHost,
        lifecycle::up_gives_a_guest_that_keeps_the_contract: Needs::AnyBackend,
        lifecycle::a_second_up_changes_nothing: Needs::AnyBackend,
        lifecycle::a_program_runs_as_itself_in_pages_that_another_has_left: Needs::RealHost,
        lifecycle::only_an_emulated_clock_is_slowed: Needs::RealHost,
        lifecycle::data_survives_down_and_up: Needs::AnyBackend,
        docker::the_stock_client_imports_and_runs_an_image: Needs::AnyBackend,
        docker::attach_exec_and_logs_stream: Needs::AnyBackend,
        network::tcp_and_udp_reach_the_host: Needs::AnyBackend,
        network::ipv6_leaves_the_guest_and_a_container: Needs::AnyBackend,
        network::names_and_ping_follow_the_host: Needs::Variable("SLIPWAY_TEST_SERVER"),
        network::names_follow_a_vpn_as_it_comes_and_goes: Needs::Variable("SLIPWAY_TEST_SERVER"),
        ports::published_ports_come_and_go: Needs::AnyBackend,
        ports::a_published_port_goes_by_the_network_device: Needs::AnyBackend,
        ports::the_hosts_own_address_is_used_and_a_privileged_port_is_named: Needs::Variable("SLIPWAY_TEST_SERVER"),
        ports::the_guests_listeners_come_and_go: Needs::AnyBackend,
        ports::a_thousand_connections_lose_no_byte: Needs::RealHost,
        port_ranges::a_range_is_forwarded_and_shown_like_any_port: Needs::RealHost,
        names::a_container_answers_by_its_name_on_the_host_and_in_containers: Needs::RealHost,
        names::port_80_is_the_proxys_until_a_container_wants_it: Needs::Variable("SLIPWAY_TEST_SERVER"),
        names::a_name_opens_no_other_network_and_serves_no_other_site: Needs::RealHost,
        names::forward_and_proxy_reach_any_port: Needs::RealHost,
        debug::a_shell_has_tools_in_a_running_or_stopped_container_and_changes_nothing: Needs::RealHost,
        dashboard::events_follow_a_container_and_a_prune_takes_only_what_it_has_listed: Needs::RealHost,
        volumes::files_go_in_and_out_and_an_archive_keeps_owners: Needs::RealHost,
        files::a_share_behaves_like_a_disk: Needs::AnyBackend,
        files::the_hosts_edits_raise_events_and_show_at_once: Needs::AnyBackend,
        files::a_burst_raises_the_events_that_are_watched: Needs::RealHost,
        coherence::a_container_that_starts_after_a_burst_sees_the_hosts_tree: Needs::RealHost,
        coherence::a_running_process_opens_what_the_host_has_just_written: Needs::AnyBackend,
        coherence::appends_and_renames_from_both_sides_lose_nothing: Needs::RealHost,
        coherence::a_file_that_the_host_keeps_making_and_removing_can_always_be_opened: Needs::RealHost,
        locks::a_lock_binds_both_sides_and_a_wait_can_be_interrupted: Needs::AnyBackend,
        locks::sqlite_stays_whole_beside_the_host: Needs::RealHost,
        binds::containers_get_shared_paths_and_are_told_of_others: Needs::RealHost,
        binds::a_create_is_checked_in_chunks_and_after_a_detached_exec: Needs::RealHost,
        binds::the_rule_holds_for_clients_in_the_guest: Needs::RealHost,
        compatibility::containers_get_the_hosts_temporary_files_and_none_of_its_sockets: Needs::RealHost,
        compatibility::monitors_get_their_mounts_and_the_guest_the_hosts_names_and_zone: Needs::RealHost,
        compatibility::the_host_network_reaches_the_hosts_loopback: Needs::RealHost,
        compatibility::with_any_owner_each_user_owns_the_files: Needs::RealHost,
        exhaustion::a_killed_client_leaves_no_socket: Needs::RealHost,
        customized::settings_reach_the_guest: Needs::RealHost,
        customized::narrowed_shares_hold_against_the_guests_root: Needs::RealHost,
        customized::a_corporate_proxy_and_authority_reach_downloads_and_the_engine: Needs::RealHost,
        customized::the_ssh_agent_and_rsync_work: Needs::RealHost,
        customized::images_and_volumes_are_imported: Needs::RealHost,
        tools::a_compose_project_reloads_on_save: Needs::RealHost,
        ssh::commands_keep_their_words_input_and_exit_code: Needs::AnyBackend,
        ssh::the_terminal_resizes: Needs::AnyBackend,
        ssh::openssh_connects_and_both_clients_pin_the_host_key: Needs::AnyBackend,
        lifecycle::freed_memory_and_disk_return_to_the_host: Needs::Kvm,
        snapshots::a_running_machine_comes_back_with_all_that_it_had: Needs::SavedMemory,
        snapshots::a_disk_comes_back_where_memory_cannot: Needs::AnyBackend,
        sandboxes::a_command_gets_a_machine_of_its_own: Needs::RealHost,
        grants::a_sandbox_gets_no_grant_of_the_profile_and_follows_what_provision_reads: Needs::RealHost,
        host_access::a_read_only_docker_config_does_not_fail_up: Needs::RealHost,
        grants::no_guest_sees_slipways_state: Needs::RealHost,
        lifecycle::a_slow_shutdown_suggests_no_power_cut: Needs::RealHost,
        selftest::each_trial_passes_and_nothing_is_left: Needs::RealHost,
        sandboxes::forks_run_side_by_side_and_leave_nothing: Needs::Kvm,
        faults::a_dead_engine_or_agent_is_restarted: Needs::RealHost,
        faults::a_full_disk_is_named: Needs::Variable("SLIPWAY_TEST_SMALL_DISK"),
        faults::a_panic_is_reported_with_the_console: Needs::AnyBackend,
        faults::a_hang_is_reported_and_ended: Needs::Kvm,
        faults::a_damaged_data_disk_is_never_formatted: Needs::Kvm,
        lifecycle::delete_leaves_nothing: Needs::AnyBackend,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        conformance::the_cases_cover_each_flag_and_key: Needs::RealHost,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        conformance::the_quick_cases_give_what_linux_gives: Needs::NodeImage,
        default_path::the_readmes_first_command_gives_a_working_cluster: Needs::NodeImage,
    }
    Long {
        engines::podman_runs_containers_and_a_registry: Needs::RealHost,
        idle::an_idle_machine_sleeps_beside_an_ide_and_wakes_for_a_client: Needs::AnyBackend,
        names::a_browser_opens_a_compose_service_with_https_and_a_websocket: Needs::RealHost,
        names::rootless_podman_has_names_a_shell_volumes_and_images_for_nodes: Needs::RealHost,
        dashboard::a_machine_is_made_and_sleeps_beside_an_open_page: Needs::RealHost,
        dashboard::containers_and_storage_keep_markup_as_text: Needs::RealHost,
        dashboard::snapshots_are_restored_and_sandboxes_forked: Needs::RealHost,
        dashboard::two_hundred_containers_and_a_million_lines_take_bounded_memory: Needs::RealHost,
        dashboard::each_engine_prunes_its_images_containers_and_build_cache: Needs::RealHost,
        dashboard::schemathesis_finds_no_server_error: Needs::RealHost,
        debug::installed_packages_outlast_a_restart: Needs::RealHost,
        workday::from_a_build_to_the_ingress_and_through_a_sleep: Needs::NodeImage,
        docker::a_large_image_is_saved_and_loaded: Needs::Kvm,
        tools::the_engine_builds_from_a_git_url: Needs::RealHost,
        tools::buildx_builds_for_another_architecture: Needs::RealHost,
        tools::testcontainers_starts_a_container_and_reaps_it: Needs::RealHost,
        compatibility::docker_runs_in_docker: Needs::RealHost,
        exhaustion::a_full_disk_leaves_a_way_out: Needs::RealHost,
        exhaustion::containers_cannot_starve_the_engine: Needs::RealHost,
        exhaustion::too_many_clients_are_refused_and_all_else_goes_on: Needs::RealHost,
        exhaustion::each_engine_limits_its_containers_and_their_logs: Needs::RealHost,
        snapshots::the_ssh_agent_serves_the_first_client_after_a_resume: Needs::SavedMemory,
        lifecycle::the_guest_can_reboot: Needs::Kvm,
        faults::a_cluster_that_cannot_be_made_is_explained_and_removed: Needs::Kvm,
        engines::containerd_runs_a_container_and_gets_its_tools: Needs::RealHost,
        forks::a_fork_has_all_but_the_identity_of_its_source_and_can_be_reset: Needs::AnyBackend,
        forks::a_copy_gives_back_only_its_outputs_and_a_cache_lasts: Needs::AnyBackend,
        forks::an_output_applies_the_changes_of_the_run_and_keeps_the_users: Needs::AnyBackend,
        forks::the_changes_of_an_expired_copy_can_be_fetched: Needs::AnyBackend,
        forks::what_provision_wrote_is_no_unsaved_work_and_replaces_no_later_edit: Needs::RealHost,
        host_access::a_mounted_socket_outlasts_a_restart_and_goes_with_its_container: Needs::RealHost,
        host_access::a_private_image_is_pulled_with_the_users_login_but_not_for_a_sandbox: Needs::NodeImage,
        host_access::the_generic_kernel_has_the_drivers_that_the_usual_one_names_it_for: Needs::RealHost,
        forks::a_fork_gets_published_ports_of_its_own: Needs::SavedMemory,
        forks::each_of_two_hundred_forks_works: Needs::SavedMemory,
        sandboxes::a_lock_holds_an_image_to_its_digest: Needs::RealHost,
        sandboxes::a_moved_tag_prepares_another_snapshot_and_a_taken_port_fails_the_run: Needs::RealHost,
        locks::sqlite_stays_whole_for_a_minute_in_each_mode_and_a_dead_guest_holds_no_lock: Needs::RealHost,
        binds::a_container_does_not_come_back_on_a_directory_that_is_closed: Needs::RealHost,
        selftest::podman_passes_too: Needs::RealHost,
        posix::the_suite_fails_only_where_the_manual_says: Needs::RealHost,
        #[cfg(target_os = "linux")]
        mac_rehearsal::a_guest_works_through_the_services_of_the_vz_backend: Needs::RealHost,
        load::a_hundred_containers: Needs::RealHost,
        load::five_thousand_connections: Needs::RealHost,
        load::a_load_of_five_gigabytes_beside_a_reader_that_has_stalled: Needs::RealHost,
        load::fifty_cycles_of_up_and_down: Needs::RealHost,
        upgrades::each_stored_machine_boots_with_all_that_it_had: Needs::RealHost,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        oldest_qemu::debian_12s_runs_a_container_with_a_share_and_a_port: Needs::RealHost,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        conformance::plain_docker_gives_what_is_recorded: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        conformance::plain_podman_gives_what_is_recorded: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        conformance::docker_gives_what_linux_gives: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        conformance::podman_gives_what_linux_gives: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        outside::composes_suite_passes_where_it_does_on_linux: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        outside::mobys_suite_passes_where_it_does_on_linux: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        real_clients::dev_containers_build_start_and_run_commands: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        real_clients::testcontainers_for_node_starts_restarts_and_reaps: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        real_clients::act_runs_a_workflow_with_a_service: Needs::NodeImage,
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        network_volumes::nfs_and_cifs_are_mounted_and_storage_drivers_load: Needs::NodeImage,
        default_path::the_hosts_own_kind_gives_a_working_cluster: Needs::NodeImage,
        default_path::pods_in_a_range_that_covers_the_machines_reach_the_host: Needs::NodeImage,
        default_path::other_projects_kind_files_work: Needs::NodeImage,
        image::the_first_up_builds_the_guest_after_an_interruption: Needs::AnyBackend,
    }
    WithStack {
        stack::a_compose_stack_comes_back_whole: Needs::AnyBackend,
    }
    WithCluster {
        clusters::a_declared_cluster_has_its_ports_mounts_images_and_volumes: Needs::RealHost,
        clusters::the_hosts_own_kind_makes_a_cluster_beside_an_ipv6_one: Needs::RealHost,
        clusters::each_sandbox_gets_a_fresh_cluster: Needs::RealHost,
        dashboard::pods_in_trouble_come_first: Needs::RealHost,
        forks::the_example_gives_each_test_a_cluster: Needs::RealHost,
        services::load_balancers_and_an_ingress_reach_the_host: Needs::RealHost,
        selftest::a_cluster_is_tried_on_request: Needs::RealHost,
        sleep::a_cluster_carries_on_after_ten_minutes_of_standstill: Needs::RealHost,
        upgrades::a_cluster_of_an_earlier_release_comes_up: Needs::Release,
        upgrades::another_system_disk_keeps_containers_volumes_and_clusters: Needs::RealHost,
        kubernetes::a_cluster_runs_pods_and_survives_a_restore_and_a_restart: Needs::AnyBackend,
    }
};

/// Tests are many times slower in the emulated host, so all but this one count as long there.
const SHORT_IN_THE_EMULATED_HOST: &str = "lifecycle::up_gives_a_guest_that_keeps_the_contract";
const DEFAULT_PATH: &str = "qemu::default_path::";
/// Makes this program run its tests in a network namespace.
const OFFLINE_VARIABLE: &str = "SLIPWAY_TEST_OFFLINE";
const NO_NAMESPACE_STATUS: u8 = 77;
const IS_MAC: bool = cfg!(target_os = "macos");
/// These tests need our own file server or our own VMM.
const NOT_ON_A_MAC: [&str; 11] = [
    "grants::",
    "a_burst_raises_the_events_that_are_watched",
    "selftest::",
    "a_running_machine_comes_back_with_all_that_it_had",
    "a_share_behaves_like_a_disk",
    "the_hosts_edits_raise_events_and_show_at_once",
    "coherence::",
    "locks::",
    "narrowed_shares_hold_against_the_guests_root",
    "freed_memory_and_disk_return_to_the_host",
    "a_hang_is_reported_and_ended",
];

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

fn trials(backend: &'static str, kit: &LazyKit) -> Vec<Trial> {
    let rig: Arc<OnceLock<Rig>> = Arc::default();
    let is_on_hardware = has_hardware_kvm() && Kit::given().is_none();
    let applies = |(_, _, needs, _): &&Test| match needs {
        _ if IS_MAC => true,
        Needs::AnyBackend | Needs::SavedMemory => true,
        Needs::RealHost | Needs::NodeImage | Needs::Release => {
            backend == if is_on_hardware { "kvm" } else { "qemu" }
        }
        Needs::Kvm | Needs::Variable(_) => backend == "kvm",
    };
    let trial = |&(name, test, needs, length): &Test| {
        let rig = Arc::clone(&rig);
        let kit = kit.clone();
        let is_unable = matches!(needs, Needs::Variable(name) if std::env::var_os(name).is_none())
            || needs == Needs::SavedMemory && !saves_memory(backend)
            || needs == Needs::Release && std::env::var_os(upgrades::RELEASE_VARIABLE).is_none()
            || needs == Needs::NodeImage && (IS_MAC || Architecture::HOST != Architecture::Amd64)
            || IS_MAC && NOT_ON_A_MAC.iter().any(|pattern| name.contains(pattern));
        let is_long = length != Length::Short
            || backend == "kvm" && !is_on_hardware && name != SHORT_IN_THE_EMULATED_HOST;
        Trial::ignorable_test(format!("{backend}::{name}"), move || {
            // `--ignored` runs ignored tests, so this check is needed here too.
            if is_unable {
                return Ok(Completion::ignored_with("it cannot run here"));
            }
            let has_cluster = needs == Needs::NodeImage || length == Length::WithCluster;
            if has_cluster
                && !IS_MAC
                && Kit::given().is_none()
                && std::env::var_os(OFFLINE_VARIABLE).is_none()
            {
                return run_offline(&format!("{backend}::{name}"), is_long);
            }
            let kit =
                if name.starts_with("engines::") { kit.get() } else { kit.with_docker_image() }?;
            let rig = rig.get_or_init(|| Rig {
                home: Sandbox::new(&kit),
                backend,
                kit,
                customized: OnceLock::new(),
            });
            let start = Instant::now();
            let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| test(rig)));
            print!("{} s, ", start.elapsed().as_secs());
            outcome.map(|()| Completion::Completed).map_err(|_| {
                println!("{}", rig.last_words());
                "see the output above".into()
            })
        })
        .with_ignored_flag(is_unable || is_long)
    };
    let mut trials: Vec<Trial> = TESTS.iter().filter(applies).map(trial).collect();
    if let Some(seed) = slipway_tests::seed() {
        fastrand::Rng::with_seed(seed).shuffle(&mut trials);
    }
    trials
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

/// Starts the tests of `filter` now, in another process. Under emulation most tests take one core, and
/// leave the others idle.
fn beside_the_others(name: &str, filter: &'static str) -> Trial {
    let run =
        std::thread::spawn(move || Command::new(std::env::current_exe()?).arg(filter).output());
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

fn main() -> ExitCode {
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
    let for_long_tests = arguments.ignored || arguments.include_ignored;
    let filter = arguments.filter.as_deref().unwrap_or_default();
    let wants = |wanted: Length| {
        TESTS.iter().any(|(name, .., length)| {
            let is_chosen = |backend| format!("{backend}::{name}").contains(filter);
            for_long_tests && *length == wanted && ["kvm", "qemu", "vz"].into_iter().any(is_chosen)
        })
    };
    let kit = LazyKit {
        kit: Arc::default(),
        docker_image: Arc::default(),
        for_long_tests,
        with_node_image: wants(Length::WithCluster),
        with_stack: wants(Length::WithStack),
    };
    if IS_MAC {
        return libtest_mimic::run(&arguments, trials("vz", &kit)).exit_code();
    }
    let mut all = if Kit::given().is_some() { Vec::new() } else { trials("qemu", &kit) };
    let kvm = trials("kvm", &kit);
    if has_hardware_kvm() || arguments.list {
        all.extend(kvm);
    } else if arguments.filter.is_none() && arguments.skip.is_empty() && !kit.for_long_tests {
        all.retain(|trial| !trial.name().starts_with(DEFAULT_PATH));
        all.push(beside_the_others("kvm, in the emulated host", "kvm::"));
        all.push(beside_the_others("the default path, on qemu", DEFAULT_PATH));
    } else if let Some(first) = kvm.iter().find(|trial| !arguments.is_filtered_out(trial)) {
        // One trial stands for all that the filter lets through, so it must get through itself.
        let name = arguments
            .filter
            .as_ref()
            .map_or("kvm, in the emulated host".into(), |_| first.name().to_owned());
        let kit = kit.clone();
        all.push(
            Trial::test(name, move || in_emulated_host(&kit)).with_ignored_flag(arguments.ignored),
        );
    }
    libtest_mimic::run(&arguments, all).exit_code()
}
