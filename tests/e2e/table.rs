//! Every end-to-end test, in the order in which they run, with what each needs.

use crate::Rig;

pub struct Test {
    pub name: &'static str,
    pub function: fn(&Rig),
    pub length: Length,
    pub place: Place,
    pub needs: &'static [Need],
}

impl Test {
    pub fn has(&self, need: Need) -> bool {
        self.needs.contains(&need)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Length {
    Short,
    Long,
    /// Long, and it needs the node image.
    WithCluster,
    /// Long, and it needs the image with PostgreSQL.
    WithStack,
}

/// Where a test can run.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    AnyBackend,
    /// The test is about our VMM, or too slow to run on both backends.
    Kvm,
    /// Any backend that saves a guest's memory.
    SavedMemory,
    /// The test needs something that only the emulated host sets up, and names in this variable.
    Variable(&'static str),
    /// The test builds images or uses the host's tools, which the emulated host cannot do. It runs
    /// on the faster backend.
    RealHost,
    /// Like `RealHost`, on x86-64 Linux, where a node image can be assembled and served. The test
    /// runs in a network namespace with no route out.
    NodeImage,
    /// Like `RealHost`, with the program of an earlier release.
    Release,
}

/// What else a test needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// Our VMM, or shares with the owners and events that they have on Linux.
    Linux,
    /// The test builds another engine's image, and must not wait for Docker's.
    NoDockerImage,
    /// A place in the default run of the emulated host. Tests are many times slower there, so all
    /// others count as long.
    ShortInEmulatedHost,
    /// Without hardware virtualization, a default run starts the test beside the others.
    SeparateProcess,
    Act,
    Certutil,
    Chromium,
    /// The workspace's examples, built.
    Examples,
    Fakeroot,
    Mmdebstrap,
    Npm,
    /// The headers of zlib, to build git.
    Zlib,
}

/// The needs that `cargo xtask` provides, with its names for them.
pub const TOOLS: [(Need, &str); 8] = [
    (Need::Act, "act"),
    (Need::Certutil, "certutil"),
    (Need::Chromium, "chromium"),
    (Need::Examples, "examples"),
    (Need::Fakeroot, "fakeroot"),
    (Need::Mmdebstrap, "mmdebstrap"),
    (Need::Npm, "npm"),
    (Need::Zlib, "zlib"),
];

pub fn all() -> impl Iterator<Item = &'static Test> {
    SECTIONS.iter().copied().flatten()
}

/// Takes sections of the form `Length { file::function: Place + Need + Need, }`.
macro_rules! sections {
    ($($(#[$only:meta])? $length:ident {
        $($file:ident::$function:ident: $place:ident $(($variable:literal))? $(+ $need:ident)*,)*
    })*) => {
        &[$($(#[$only])? &[$(Test {
            name: concat!(stringify!($file), "::", stringify!($function)),
            function: crate::$file::$function,
            length: Length::$length,
            place: Place::$place $(($variable))?,
            needs: &[$(Need::$need),*],
        },)*],)*]
    };
}

const SECTIONS: &[&[Test]] = sections! {
    Short {
        // First, so that their images are built while the emulated host's run builds Docker's.
        engines::podman_keeps_the_contract_and_runs_a_container: RealHost + NoDockerImage,
        engines::rootless_podman_runs_containers_and_each_hint_is_ours: RealHost + NoDockerImage,
        lifecycle::up_gives_a_guest_that_keeps_the_contract: AnyBackend + ShortInEmulatedHost,
        lifecycle::a_second_up_changes_nothing: AnyBackend,
        lifecycle::a_program_runs_as_itself_in_pages_that_another_has_left: RealHost,
        lifecycle::only_an_emulated_clock_is_slowed: RealHost,
        lifecycle::data_survives_down_and_up: AnyBackend,
        docker::the_stock_client_imports_and_runs_an_image: AnyBackend,
        docker::attach_exec_and_logs_stream: AnyBackend,
        network::tcp_and_udp_reach_the_host: AnyBackend,
        network::ipv6_leaves_the_guest_and_a_container: AnyBackend,
        network::names_and_ping_follow_the_host: Variable("SLIPWAY_TEST_SERVER"),
        network::names_follow_a_vpn_as_it_comes_and_goes: Variable("SLIPWAY_TEST_SERVER"),
        ports::published_ports_come_and_go: AnyBackend,
        ports::a_published_port_goes_by_the_network_device: AnyBackend,
        ports::the_hosts_own_address_is_used_and_a_privileged_port_is_named: Variable("SLIPWAY_TEST_SERVER"),
        ports::the_guests_listeners_come_and_go: AnyBackend,
        ports::a_thousand_connections_lose_no_byte: RealHost,
        port_ranges::a_range_is_forwarded_and_shown_like_any_port: RealHost,
        names::a_container_answers_by_its_name_on_the_host_and_in_containers: RealHost,
        names::port_80_is_the_proxys_until_a_container_wants_it: Variable("SLIPWAY_TEST_SERVER"),
        names::a_name_opens_no_other_network_and_serves_no_other_site: RealHost,
        names::forward_and_proxy_reach_any_port: RealHost,
        debug::a_shell_has_tools_in_a_running_or_stopped_container_and_changes_nothing: RealHost,
        dashboard::events_follow_a_container_and_a_prune_takes_only_what_it_has_listed: RealHost,
        volumes::files_go_in_and_out_and_an_archive_keeps_owners: RealHost,
        files::a_share_behaves_like_a_disk: AnyBackend + Linux,
        files::a_share_has_birth_times_unnamed_files_and_acls: AnyBackend + Linux,
        files::an_overlay_volume_keeps_its_changes_on_a_share: RealHost + Linux,
        files::a_source_may_be_behind_any_links_but_not_a_pipe: RealHost,
        files::the_hosts_edits_raise_events_and_show_at_once: AnyBackend + Linux,
        files::a_burst_raises_the_events_that_are_watched: RealHost + Linux,
        coherence::a_container_that_starts_after_a_burst_sees_the_hosts_tree: RealHost + Linux,
        coherence::a_running_process_opens_what_the_host_has_just_written: AnyBackend + Linux,
        coherence::appends_and_renames_from_both_sides_lose_nothing: RealHost + Linux,
        coherence::a_file_that_the_host_keeps_making_and_removing_can_always_be_opened: RealHost + Linux,
        locks::a_lock_binds_both_sides_and_a_wait_can_be_interrupted: AnyBackend + Linux,
        locks::sqlite_stays_whole_beside_the_host: RealHost + Linux,
        relay::relayed_shares_outlast_the_agent_and_lose_no_request_in_a_restore: RealHost + Linux,
        binds::containers_get_shared_paths_and_are_told_of_others: RealHost,
        binds::a_create_is_checked_in_chunks_and_after_a_detached_exec: RealHost,
        binds::the_rule_holds_for_clients_in_the_guest: RealHost,
        compatibility::containers_get_the_hosts_temporary_files_and_none_of_its_sockets: RealHost,
        compatibility::monitors_get_their_mounts_and_the_guest_the_hosts_names_and_zone: RealHost,
        compatibility::the_host_network_reaches_the_hosts_loopback: RealHost,
        compatibility::with_any_owner_each_user_owns_the_files: RealHost,
        exhaustion::a_killed_client_leaves_no_socket: RealHost,
        customized::settings_reach_the_guest: RealHost,
        customized::narrowed_shares_hold_against_the_guests_root: RealHost + Linux,
        customized::a_corporate_proxy_and_authority_reach_downloads_and_the_engine: RealHost,
        customized::the_ssh_agent_and_rsync_work: RealHost,
        customized::images_and_volumes_are_imported: RealHost,
        tools::a_compose_project_reloads_on_save: RealHost,
        ssh::commands_keep_their_words_input_and_exit_code: AnyBackend,
        ssh::the_terminal_resizes: AnyBackend,
        ssh::openssh_connects_and_both_clients_pin_the_host_key: AnyBackend,
        lifecycle::freed_memory_and_disk_return_to_the_host: Kvm + Linux,
        snapshots::a_running_machine_comes_back_with_all_that_it_had: SavedMemory + Linux,
        snapshots::a_disk_comes_back_where_memory_cannot: AnyBackend,
        sandboxes::a_command_gets_a_machine_of_its_own: RealHost,
        grants::a_sandbox_gets_no_grant_of_the_profile_and_follows_what_provision_reads: RealHost + Linux,
        host_access::a_read_only_docker_config_does_not_fail_up: RealHost,
        grants::no_guest_sees_slipways_state: RealHost + Linux,
        lifecycle::a_slow_shutdown_suggests_no_power_cut: RealHost,
        selftest::each_trial_passes_and_nothing_is_left: RealHost + Linux,
        sandboxes::forks_run_side_by_side_and_leave_nothing: Kvm,
        faults::a_dead_engine_or_agent_is_restarted: RealHost,
        faults::a_full_disk_is_named: Variable("SLIPWAY_TEST_SMALL_DISK"),
        faults::a_panic_is_reported_with_the_console: AnyBackend,
        faults::a_hang_is_reported_and_ended: Kvm + Linux,
        faults::a_damaged_data_disk_is_never_formatted: Kvm,
        lifecycle::delete_leaves_nothing: AnyBackend,
    }
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Short {
        conformance::the_cases_cover_each_flag_and_key: RealHost,
        conformance::the_quick_cases_give_what_linux_gives: NodeImage,
    }
    Short {
        default_path::the_readmes_first_command_gives_a_working_cluster: NodeImage + SeparateProcess,
    }
    Long {
        engines::podman_runs_containers_and_a_registry: RealHost + NoDockerImage,
        idle::an_idle_machine_sleeps_beside_an_ide_and_wakes_for_a_client: AnyBackend,
        names::a_browser_opens_a_compose_service_with_https_and_a_websocket: RealHost + Chromium + Certutil,
        names::rootless_podman_has_names_a_shell_volumes_and_images_for_nodes: RealHost,
        dashboard::a_machine_is_made_and_sleeps_beside_an_open_page: RealHost + Chromium + Npm,
        dashboard::containers_and_storage_keep_markup_as_text: RealHost + Chromium + Npm,
        dashboard::snapshots_are_restored_and_sandboxes_forked: RealHost + Chromium + Npm,
        dashboard::two_hundred_containers_and_a_million_lines_take_bounded_memory: RealHost + Chromium + Npm,
        dashboard::each_engine_prunes_its_images_containers_and_build_cache: RealHost,
        dashboard::schemathesis_finds_no_server_error: RealHost,
        guides::a_backup_moves_a_machine_to_another_home: RealHost + Linux,
        guides::exported_images_are_imported_from_a_url: RealHost,
        guides::uninstalling_leaves_no_context_and_no_trust: RealHost + Linux,
        debug::installed_packages_outlast_a_restart: RealHost,
        workday::from_a_build_to_the_ingress_and_through_a_sleep: NodeImage,
        resets::a_cluster_is_usable_at_once_after_a_restart_and_a_reset: NodeImage,
        docker::a_large_image_is_saved_and_loaded: Kvm,
        tools::the_engine_builds_from_a_git_url: RealHost,
        tools::buildx_builds_for_another_architecture: RealHost,
        tools::testcontainers_starts_a_container_and_reaps_it: RealHost,
        compatibility::docker_runs_in_docker: RealHost,
        exhaustion::a_full_disk_leaves_a_way_out: RealHost,
        exhaustion::containers_cannot_starve_the_engine: RealHost,
        exhaustion::too_many_clients_are_refused_and_all_else_goes_on: RealHost,
        exhaustion::each_engine_limits_its_containers_and_their_logs: RealHost,
        snapshots::the_ssh_agent_serves_the_first_client_after_a_resume: SavedMemory,
        lifecycle::the_guest_can_reboot: Kvm,
        faults::a_cluster_that_cannot_be_made_is_explained_and_removed: Kvm,
        engines::containerd_runs_a_container_and_gets_its_tools: RealHost + NoDockerImage,
        forks::a_fork_has_all_but_the_identity_of_its_source_and_can_be_reset: AnyBackend,
        forks::a_copy_gives_back_only_its_outputs_and_a_cache_lasts: AnyBackend,
        forks::an_output_applies_the_changes_of_the_run_and_keeps_the_users: AnyBackend,
        forks::with_any_owner_each_user_owns_a_copys_files: RealHost,
        forks::the_changes_of_an_expired_copy_can_be_fetched: AnyBackend,
        forks::what_provision_wrote_is_no_unsaved_work_and_replaces_no_later_edit: RealHost,
        host_access::a_mounted_socket_outlasts_a_restart_and_goes_with_its_container: RealHost,
        host_access::a_private_image_is_pulled_with_the_users_login_but_not_for_a_sandbox: NodeImage,
        host_access::the_generic_kernel_has_the_drivers_that_the_usual_one_names_it_for: RealHost,
        forks::a_fork_gets_published_ports_of_its_own: SavedMemory,
        forks::each_of_two_hundred_forks_works: SavedMemory,
        sandboxes::a_lock_holds_an_image_to_its_digest: RealHost,
        sandboxes::a_moved_tag_prepares_another_snapshot_and_a_taken_port_fails_the_run: RealHost,
        locks::sqlite_stays_whole_for_a_minute_in_each_mode_and_a_dead_guest_holds_no_lock: RealHost + Linux,
        binds::a_container_does_not_come_back_on_a_directory_that_is_closed: RealHost,
        selftest::podman_passes_too: RealHost + Linux,
        posix::every_case_of_pjdfstest_passes: RealHost,
    }
    #[cfg(target_os = "linux")]
    Long {
        mac_rehearsal::a_guest_works_through_the_services_of_the_vz_backend: RealHost,
        mac_rehearsal::the_tests_of_shares_pass_through_the_relay: RealHost,
    }
    Long {
        load::a_hundred_containers: RealHost,
        load::five_thousand_connections: RealHost,
        load::a_load_of_five_gigabytes_beside_a_reader_that_has_stalled: RealHost,
        load::fifty_cycles_of_up_and_down: RealHost,
        upgrades::each_stored_machine_boots_with_all_that_it_had: RealHost,
    }
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Long {
        oldest_qemu::debian_12s_runs_a_container_with_a_share_and_a_port: RealHost,
        conformance::plain_docker_gives_what_is_recorded: NodeImage + Mmdebstrap + Fakeroot,
        conformance::plain_podman_gives_what_is_recorded: NodeImage + Mmdebstrap + Fakeroot,
        conformance::docker_gives_what_linux_gives: NodeImage,
        conformance::podman_gives_what_linux_gives: NodeImage,
        outside::composes_suite_passes_where_it_does_on_linux: NodeImage + Mmdebstrap + Fakeroot,
        outside::mobys_suite_passes_where_it_does_on_linux: NodeImage + Mmdebstrap + Fakeroot,
        file_suites::fsx_finds_no_wrong_byte: NodeImage,
        file_suites::stress_ngs_file_stressors_pass_where_they_do_on_ext4: NodeImage,
        file_suites::gits_tests_pass_where_they_do_on_ext4: NodeImage + Zlib,
        real_clients::dev_containers_build_start_and_run_commands: NodeImage + Npm,
        real_clients::testcontainers_for_node_starts_restarts_and_reaps: NodeImage + Npm,
        real_clients::act_runs_a_workflow_with_a_service: NodeImage + Act,
        network_volumes::nfs_and_cifs_are_mounted_and_storage_drivers_load: NodeImage,
    }
    Long {
        default_path::the_hosts_own_kind_gives_a_working_cluster: NodeImage,
        default_path::pods_in_a_range_that_covers_the_machines_reach_the_host: NodeImage,
        default_path::other_projects_kind_files_work: NodeImage,
        image::the_first_up_builds_the_guest_after_an_interruption: AnyBackend,
    }
    WithStack {
        stack::a_compose_stack_comes_back_whole: AnyBackend,
    }
    WithCluster {
        clusters::a_declared_cluster_has_its_ports_mounts_images_and_volumes: RealHost,
        clusters::the_hosts_own_kind_makes_a_cluster_beside_an_ipv6_one: RealHost,
        base_layer::two_clusters_from_one_base_share_no_key: RealHost,
        clusters::each_sandbox_gets_a_fresh_cluster: RealHost,
        dashboard::pods_in_trouble_come_first: RealHost + Chromium + Npm,
        forks::the_example_gives_each_test_a_cluster: RealHost + Examples,
        services::load_balancers_and_an_ingress_reach_the_host: RealHost,
        selftest::a_cluster_is_tried_on_request: RealHost + Linux,
        sleep::a_cluster_carries_on_after_ten_minutes_of_standstill: RealHost,
        upgrades::a_cluster_of_an_earlier_release_comes_up: Release,
        upgrades::another_system_disk_keeps_containers_volumes_and_clusters: RealHost,
        kubernetes::a_cluster_runs_pods_and_survives_a_restore_and_a_restart: AnyBackend,
    }
};
