//! The initramfs: the agent, and every file that makes the shared image into this machine.

use std::fs::File;
use std::io::BufWriter;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use anyhow::{Context, Result};
use russh::keys::ssh_key::LineEnding;
use slipway_guest::boot::{
    AGENT_PATH, BootConfig, CERTIFICATES_PATH, CONFIG_PATH, HostLoopback, KIND_SHIMS, Network,
    ROOT_OVERLAY, RUNTIME_WRAPPERS, SYSTEM_DISK_PATH,
};
use slipway_guest::images;
use slipway_images::Mirrors;
use slipway_images::cpio::Initramfs;
use slipway_images::guest::{BOOT_FILES, GuestImage, SUITE};
use slipway_net::{
    GATEWAY, GATEWAY_IPV6, GUEST, GUEST_IPV6, HOST_LOOPBACK, IPV6_PREFIX_LENGTH, NAME_SERVER,
    PREFIX_LENGTH, UDP_SOURCE_PORTS,
};

use crate::config::environment;
use crate::driver::{self, Launch};
use crate::engine;
use crate::platform::host;
use crate::platform::paths::Paths;
use crate::store::{Keys, Machine, Record, authority};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

fn apt_sources(mirrors: &Mirrors) -> String {
    let source = |url: &str, suite: &str| {
        format!(
            "Types: deb\nURIs: {url}\nSuites: {suite}\nComponents: main\n\
             Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg\n\n"
        )
    };
    source(&mirrors.debian, SUITE) + &source(&mirrors.debian_security, &format!("{SUITE}-security"))
}

pub fn write_initramfs(
    machine: &Machine,
    paths: &Paths,
    record: &Record,
    image: &GuestImage,
    launch: &Launch,
) -> Result<()> {
    let keys = Keys::of(machine)?;
    let name = machine.name();
    let variables = environment::variables(&record.spec, |name| std::env::var(name).ok());
    let features = driver::features_of(record);
    let isolation = &record.isolation;
    let config = BootConfig {
        networks: [
            Network {
                address: GUEST.into(),
                prefix_length: PREFIX_LENGTH,
                gateway: GATEWAY.into(),
            },
            Network {
                address: GUEST_IPV6.into(),
                prefix_length: IPV6_PREFIX_LENGTH,
                gateway: GATEWAY_IPV6.into(),
            },
        ],
        host_loopback: HostLoopback {
            address: HOST_LOOPBACK,
            first_sender_port: *UDP_SOURCE_PORTS.start(),
            is_dialled: !record.spec.has_private_loopback
                && machine.policy.may_reach_hosts_loopback,
        },
        socket_group: machine.directory.metadata()?.gid(),
        data_disk_is_new: !record.has_booted,
        is_emulated: features.is_emulated,
        clock_slowdown: record.clock_slowdown.0,
        engine: engine::of(record.spec.engine).service(),
        mounts: record.all_shares().map(|shares| shares.guest_mounts(features)).concat(),
        covered: record
            .all_shares()
            .map(|shares| shares.covered_in_guest(&paths.state(), features))
            .concat(),
        sharing_command: machine.command("restart --mount"),
        relays_shares: record.share_transport == slipway_share::Transport::Relay,
        has_foreign_file_server: features.has_foreign_file_server,
        max_cached_files: features.max_cached_files,
        has_rosetta: launch.has_rosetta,
        forwards_ssh_agent: record.spec.forward_agent,
        environment: variables.clone(),
        copied_directory: isolation.is_directory_copied.then(|| isolation.directory.clone()),
        is_copy_anyones: isolation.is_directory_copied && record.is_anyones(&isolation.directory),
        caches: record.spec.caches.clone(),
        has_secrets: !isolation.secrets.0.is_empty(),
    };
    // Engines pick ports from the bottom of this range, so each machine's begins elsewhere.
    let first_port = 32_768 + 48 * u16::from(keys.digest()?[16]);
    let machine_id = keys.machine_id()?;
    let images = images::Config {
        token: keys.image_token()?,
        store: engine::of(record.spec.engine).image_store(record),
    };
    let system_disk = image.directory().file_name().unwrap_or_default().to_string_lossy().into();
    let generated = [
        (images::CONFIG_PATH, 0o600, serde_json::to_string(&images)?),
        (SYSTEM_DISK_PATH, 0o644, system_disk),
        (
            "etc/apt/sources.list.d/debian.sources",
            0o644,
            apt_sources(&record.running_settings().package_mirrors()),
        ),
        (CONFIG_PATH, 0o644, serde_json::to_string(&config)?),
        (
            CERTIFICATES_PATH,
            0o644,
            authority::trusted_by_the_guest(paths, &record.spec, isolation)?,
        ),
        (
            "etc/sysctl.d/91-ports.conf",
            0o644,
            format!("net.ipv4.ip_local_port_range = {first_port} 60999\n"),
        ),
        ("etc/hostname", 0o644, format!("{name}\n")),
        ("etc/hosts", 0o644, format!("127.0.0.1 localhost\n::1 localhost\n{GUEST} {name}\n")),
        ("etc/machine-id", 0o444, format!("{machine_id}\n")),
        ("etc/resolv.conf", 0o644, format!("nameserver {NAME_SERVER}\noptions edns0\n")),
        ("etc/ssh/authorized_keys", 0o644, keys.user.public_key().to_openssh()?),
        ("etc/ssh/ssh_host_ed25519_key", 0o600, keys.host.to_openssh(LineEnding::LF)?.to_string()),
    ];

    let configured =
        [engine::guest_files(record), environment::guest_files(&record.spec, &variables)].concat();

    let path = machine.initramfs();
    let write = || -> std::io::Result<()> {
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        let mut archive = match record.spec.own_kernel() {
            Some(kernel) => {
                let mut archive = Initramfs::new(BufWriter::new(file));
                kernel.add_modules(&mut archive, ROOT_OVERLAY).map(|()| archive)
            }
            None => image.begin_initramfs(file),
        }?;
        let fixed = BOOT_FILES.iter().map(|file| (file.path, file.mode, file.contents.as_bytes()));
        let generated = generated.iter().map(|(path, mode, text)| (*path, *mode, text.as_bytes()));
        let configured =
            configured.iter().map(|(path, text)| (path.as_str(), 0o644, text.as_bytes()));
        let files = fixed.chain(generated).chain(configured);
        for (path, mode, contents) in files.chain([(AGENT_PATH, 0o755, AGENT)]) {
            archive.file(&format!("{ROOT_OVERLAY}/{path}"), mode, contents)?;
        }
        if let Some(zone) = host::time_zone() {
            archive.file(&format!("{ROOT_OVERLAY}/etc/localtime"), 0o644, &zone)?;
        }
        for link in RUNTIME_WRAPPERS.into_iter().chain(KIND_SHIMS) {
            archive.symlink(&format!("{ROOT_OVERLAY}/{link}"), &format!("/{AGENT_PATH}"))?;
        }
        // nerdctl looks for this name.
        if engine::of(record.spec.engine).features().needs_tools {
            archive.symlink(&format!("{ROOT_OVERLAY}/usr/bin/tini"), "tini-static")?;
        }
        archive.symlink("init", &format!("{ROOT_OVERLAY}/{AGENT_PATH}"))?;
        archive.finish().map(drop)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    keys.write_known_hosts(machine)
}
