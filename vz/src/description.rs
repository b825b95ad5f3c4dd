//! A machine in the framework's terms, as plain data.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use slipway_guest::boot::ROSETTA_TAG;
use slipway_share::{Access, Transport};
use slipway_vmm::{VmConfig, Vsock};

use crate::Mac;

/// A whole machine. It always has a console on standard output, an entropy source and a balloon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub cpus: usize,
    pub memory_bytes: u64,
    /// For Intel a bzImage. For Apple silicon an `Image`, which must not be compressed.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub command_line: String,
    /// In the order in which the guest finds them.
    pub disks: Vec<Disk>,
    pub network: Option<Network>,
    pub vsock: Option<Vsock>,
    /// The shares of Slipway's own file server, and those of Apple's.
    pub relayed_shares: Vec<slipway_share::Config>,
    pub shares: Vec<Share>,
    /// The tag of the share with Rosetta in it.
    pub rosetta: Option<String>,
}

/// The caching modes that do not corrupt ext4. Apple's default mode does (Lima's issue 1957).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Caching {
    Cached,
}

/// The synchronization modes in which a flush leaves the Mac's memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Synchronization {
    /// `F_FULLFSYNC`, which also empties the drive's own cache.
    Full,
    Fsync,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    pub path: PathBuf,
    pub read_only: bool,
    pub caching: Caching,
    pub synchronization: Synchronization,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub mac_address: String,
    pub stack: slipway_net::Config,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub tag: String,
    pub root: PathBuf,
    pub read_only: bool,
    /// A client of this socket receives the host's changes.
    pub changes_socket: PathBuf,
}

/// The settings that only a Mac has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub rosetta: bool,
    pub full_sync: bool,
}

impl Description {
    pub fn new(config: &VmConfig, mac: &Mac, options: Options) -> Result<Self> {
        let cpus = usize::from(config.cpus);
        let Mac { max_cpus, max_memory_bytes, .. } = *mac;
        ensure!(cpus <= max_cpus, "this Mac gives a machine at most {max_cpus} CPUs; lower `cpus`");
        ensure!(
            config.memory_bytes <= max_memory_bytes,
            "this Mac gives a machine at most {} MiB; lower `memory`",
            max_memory_bytes >> 20
        );
        let disk = |disk: &slipway_vmm::Disk| Disk {
            path: disk.path.clone(),
            read_only: disk.read_only,
            caching: Caching::Cached,
            synchronization: match options.full_sync && !disk.read_only {
                true => Synchronization::Full,
                false => Synchronization::Fsync,
            },
        };
        let (relayed, foreign): (Vec<_>, Vec<_>) =
            config.shares.iter().cloned().partition(|share| share.transport == Transport::Relay);
        let mac_address = slipway_net::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        Ok(Self {
            cpus,
            memory_bytes: config.memory_bytes >> 20 << 20,
            kernel: config.kernel.clone(),
            initramfs: config.initramfs.clone(),
            command_line: config.command_line.clone(),
            disks: config.disks.iter().map(disk).collect(),
            network: config.network.clone().map(|stack| Network { mac_address, stack }),
            vsock: config.vsock.clone(),
            relayed_shares: relayed,
            shares: foreign.iter().map(Share::new).collect::<Result<_>>()?,
            rosetta: (options.rosetta && mac.has_rosetta).then(|| ROSETTA_TAG.into()),
        })
    }
}

impl Share {
    fn new(config: &slipway_share::Config) -> Result<Self> {
        ensure!(
            config.access != Access::Hidden && config.exceptions.is_empty(),
            "macOS can share {} only as a whole; change `mounts`",
            config.root.display()
        );
        Ok(Self {
            tag: config.tag.clone(),
            root: config.root.clone(),
            read_only: config.access == Access::ReadOnly,
            changes_socket: config.changes_socket.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mac::tests::AIR;

    const ALL: Options = Options { rosetta: true, full_sync: true };

    fn config() -> VmConfig {
        let disk = |path: &str, read_only| slipway_vmm::Disk { path: path.into(), read_only };
        let share = slipway_share::Config::new(
            "share0",
            "/Users/a".into(),
            Access::ReadOnly,
            "changes".into(),
        );
        VmConfig {
            save_directory: None,
            cpus: 8,
            memory_bytes: (1 << 30) + 4096,
            kernel: "kernel".into(),
            initramfs: "initramfs".into(),
            command_line: "console=hvc0".into(),
            disks: vec![disk("system", true), disk("data", false)],
            network: Some(slipway_net::Config::default()),
            vsock: None,
            shares: vec![share],
        }
    }

    #[test]
    fn a_machine_keeps_to_the_frameworks_rules() {
        let machine = Description::new(&config(), &AIR, ALL).unwrap();
        let [system, data] = &machine.disks[..] else { panic!("{machine:?}") };
        assert!(system.read_only && !data.read_only && machine.shares[0].read_only);
        assert_eq!((data.caching, data.synchronization), (Caching::Cached, Synchronization::Full));
        assert_eq!(machine.memory_bytes, 1 << 30);
        assert_eq!(machine.network.unwrap().mac_address, "02:53:4c:50:00:02");
    }

    #[test]
    fn a_relayed_share_keeps_its_rules_and_gets_no_device_of_apples() {
        let mut config = config();
        config.shares[0].transport = Transport::Relay;
        config.shares[0].exceptions.push((".ssh".into(), Access::Hidden));
        let machine = Description::new(&config, &AIR, ALL).unwrap();
        assert!(machine.shares.is_empty());
        assert_eq!(machine.relayed_shares[0].exceptions, config.shares[0].exceptions);
    }

    #[test]
    fn the_drives_cache_is_emptied_only_with_full_sync() {
        let machine = Description::new(&config(), &AIR, Options { full_sync: false, ..ALL });
        assert_eq!(machine.unwrap().disks[1].synchronization, Synchronization::Fsync);
    }

    #[test]
    fn rosetta_is_shared_only_if_it_is_wanted_and_installed() {
        let tag = |has_rosetta, rosetta| {
            Description::new(&config(), &Mac { has_rosetta, ..AIR }, Options { rosetta, ..ALL })
                .unwrap()
                .rosetta
        };
        assert_eq!(
            [tag(true, true), tag(true, false), tag(false, true)],
            [Some("rosetta".into()), None, None]
        );
    }

    #[test]
    fn what_the_framework_cannot_do_is_refused() {
        let mut with_a_secret = config();
        with_a_secret.shares[0].exceptions.push((".ssh".into(), Access::Hidden));
        for (config, words) in [
            (VmConfig { cpus: 9, ..config() }, "at most 8 CPUs"),
            (VmConfig { memory_bytes: 17 << 30, ..config() }, "at most 16384 MiB"),
            (with_a_secret, "/Users/a only as a whole"),
        ] {
            let error = Description::new(&config, &AIR, ALL).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
