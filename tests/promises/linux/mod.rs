mod cluster_ranges;
mod dead_node;
mod defaults;
mod diagnostics;
mod egress;
mod fault;
mod full_disk;
mod host_disk;
mod hung_mount;
mod lan;
mod layers;
mod ledger;
mod manual;
mod mirror;
mod mock;
mod named_sandboxes;
mod random_commands;
mod recovery;
mod runner;
mod sharing;
mod users_files;
mod ways_out;
mod world;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use self::world::{Guest, World};

pub fn main() -> ExitCode {
    if let Some(directory) = std::env::var_os(mock::VARIABLE) {
        return mock::main(directory.as_ref());
    }
    // A process can enter a user namespace only while it has one thread.
    let blocker = host_disk::become_able_to_mount().err();
    if let Some(cause) = &blocker {
        println!("These tests need a user namespace, which this host refuses: {cause}");
    }
    let trial = |name: &str, guest: Guest, is_long: bool, test: fn(&World)| {
        let run = move || World::new(guest).map(|world| test(&world)).map_err(Into::into);
        Trial::test(name, run).with_ignored_flag(is_long || blocker.is_some())
    };
    macro_rules! with_the_mock {
        ($($file:ident::$name:ident),*) => { [$(trial(stringify!($name), Guest::Mock, false, $file::$name)),*] };
    }
    let mut trials = vec![
        trial("a_few_faults_lose_nothing", Guest::Mock, false, |world| runner::run(world, 40)),
        trial(
            "guest::a_sandbox_reaches_only_what_it_is_allowed",
            Guest::Real,
            true,
            egress::a_sandbox_reaches_only_what_it_is_allowed,
        ),
        trial(
            "guest::a_client_from_elsewhere_is_never_taken_for_the_loopback",
            Guest::Real,
            true,
            lan::a_client_from_elsewhere_is_never_taken_for_the_loopback,
        ),
        trial(
            "guest::a_clusters_ranges_end_in_the_guest",
            Guest::Real,
            true,
            cluster_ranges::a_clusters_ranges_end_in_the_guest,
        ),
        trial(
            "guest::the_guests_root_finds_no_way_out_and_never_has_a_secret",
            Guest::Real,
            true,
            ways_out::the_guests_root_finds_no_way_out_and_never_has_a_secret,
        ),
        trial("a_few_kills_leave_no_sandbox", Guest::Mock, false, |world| {
            named_sandboxes::kill_at_random(world, 10)
        }),
        trial("a_few_merges_change_no_snapshot", Guest::Mock, false, |world| {
            layers::each_snapshot_keeps_its_own_contents(world, 25)
        }),
        trial("processes::merges_change_no_snapshot", Guest::Mock, true, |world| {
            layers::each_snapshot_keeps_its_own_contents(world, 300)
        }),
        trial("processes::kills_leave_no_sandbox", Guest::Mock, true, |world| {
            named_sandboxes::kill_at_random(world, 200)
        }),
        trial("processes::faults_lose_nothing", Guest::Mock, true, |world| runner::run(world, 500)),
        trial(
            "guest::a_full_disk_pauses_the_guest",
            Guest::Real,
            true,
            full_disk::a_full_disk_pauses_the_guest,
        ),
        trial(
            "guest::random_commands_end_well",
            Guest::Real,
            true,
            random_commands::each_ends_well_and_nothing_is_left,
        ),
        trial("guest::faults_lose_nothing", Guest::Real, true, |world| runner::run(world, 30)),
    ];
    for (prefix, guest) in [("", Guest::Mock), ("guest::", Guest::Real)] {
        trials.push(trial(
            &format!("{prefix}status_and_down_answer_beside_a_hung_mount"),
            guest,
            guest == Guest::Real || !hung_mount::can_be_made(),
            hung_mount::status_and_down_answer_beside_a_hung_mount,
        ));
    }
    trials.extend(with_the_mock!(
        sharing::ten_ups_at_once_make_one_machine,
        sharing::no_socket_or_key_is_open_to_others,
        full_disk::a_full_disk_pauses_the_guest,
        dead_node::a_node_that_ends_as_it_starts_is_explained,
        random_commands::each_ends_well_and_nothing_is_left,
        recovery::a_machine_ends_when_its_directory_is_deleted,
        recovery::what_does_not_answer_is_called_that_and_can_be_ended,
        recovery::up_leaves_a_machine_alone_whose_supervisor_is_silent,
        recovery::the_hint_after_a_crash_names_the_profile,
        recovery::a_save_names_the_death_of_the_devices,
        recovery::a_shutdown_waits_for_the_save_of_an_interrupted_command,
        recovery::a_boot_that_the_emulator_crashes_is_repeated_once,
        recovery::a_supervisors_failure_keeps_its_code_and_hint,
        recovery::a_machine_keeps_the_port_of_its_names,
        defaults::activate_false_adds_the_contexts_and_switches_to_none,
        recovery::a_build_that_the_emulator_crashes_is_repeated_on_one_processor,
        recovery::devices_whose_supervisor_dies_before_their_answer_end_quietly,
        recovery::damage_to_one_file_is_named_and_spares_the_rest,
        recovery::a_cluster_is_made_beside_one_that_is_broken,
        recovery::a_nearly_full_disk_of_the_host_is_named,
        named_sandboxes::sandboxes_are_forked_and_reset_and_end_in_time,
        named_sandboxes::a_sandbox_expires_only_when_idle_and_keeps_its_working_copy,
        named_sandboxes::a_name_can_be_taken_again_just_as_its_sandbox_expires,
        named_sandboxes::a_reset_that_fails_keeps_the_sandbox,
        layers::a_file_of_the_users_in_the_raw_disks_place_is_kept,
        manual::the_manuals_commands_run,
        defaults::a_project_needs_consent_and_its_values_do_not_outlast_it,
        defaults::a_restore_widens_nothing_and_keeps_the_contexts,
        defaults::no_other_cluster_becomes_current_and_a_chosen_one_stays,
        defaults::a_remembered_setting_has_its_origin_and_can_be_forgotten,
        defaults::nothing_is_deleted_without_a_yes,
        defaults::what_has_changed_is_loaded_again_or_named,
        diagnostics::the_trace_names_steps_and_the_supervisor_keeps_a_log,
        diagnostics::a_bug_report_holds_no_key_or_token
    ));
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}
