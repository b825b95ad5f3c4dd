//! A user's home on a disk of its own, with one machine.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::Result;
use nix::unistd::Pid;
use serde_json::json;
use slipway_images::Architecture;
use slipway_tests::{Kit, Options, Run, Sandbox, free_port, has_hardware_kvm, tls};

use super::host_disk::HostDisk;
use super::{mirror, mock, users_files};

#[derive(Clone, Copy, PartialEq)]
pub enum Guest {
    /// In place of QEMU, a program that is ready at once and has a cluster. All else is real.
    Mock,
    Real,
}

pub struct World {
    // Dropped before the directory that it covers.
    pub disk: HostDisk,
    pub home: Sandbox,
    pub guest: Guest,
    /// The port of the mock's API server.
    port: u16,
    pub kit: Kit,
}

impl World {
    pub fn new(guest: Guest) -> Result<Self> {
        let kit = match guest {
            Guest::Mock => Kit::of_slipway_alone(),
            Guest::Real => Kit::prepare(Options { images: &[&[]], for_long_tests: false }),
        }?;
        let home = Sandbox::new(&kit);
        let port = free_port();
        let disk = HostDisk::mount(home.path(""))?;
        users_files::write(&home);
        let is_kvm = guest == Guest::Real && has_hardware_kvm();
        let mut settings =
            json!({ "backend": if is_kvm { "kvm" } else { "qemu" }, "cpus": 1, "memory": "2GiB" });
        if guest == Guest::Mock {
            let qemu = format!("qemu-system-{}", Architecture::HOST.processor());
            symlink(kit.add_this_program()?, kit.program(&qemu))?;
            tls::certify(&home, "IP:127.0.0.1");
            fs::write(home.path(mock::PORT_FILE), port.to_string())?;
            let url = mirror::open(&home)?;
            settings["mirrors"] = json!({ "debian": url, "debian_snapshot": url });
            settings["kubernetes"] = true.into();
        }
        home.configure("", settings);
        Ok(Self { disk, home, guest, port, kit })
    }

    /// A command line whose words hold no spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.home.words(line);
        if self.guest == Guest::Mock {
            command
                .env(mock::VARIABLE, self.home.path(""))
                .env("SLIPWAY_CACHE", self.home.path("cache"));
            command.env("SLIPWAY_STALL_SECONDS", "30");
        }
        command
    }

    /// Gives the directory `project` the settings of the home directory, and these.
    pub fn configure_project(&self, further: serde_json::Value) {
        let mut settings: serde_json::Value =
            serde_json::from_slice(&fs::read(self.home.path("slipway.yaml")).unwrap()).unwrap();
        settings.as_object_mut().unwrap().extend(further.as_object().unwrap().clone());
        fs::create_dir_all(self.home.path("project")).unwrap();
        // The lock file names the packages on the mock's mirror.
        let _ = fs::copy(self.home.path("slipway.lock"), self.home.path("project/slipway.lock"));
        self.home.configure("project", settings);
    }

    /// This home's processes that have `word` in their arguments.
    pub fn processes(&self, word: &str) -> Vec<Pid> {
        let number = |process: std::path::PathBuf| {
            if !fs::read_to_string(process.join("cmdline")).ok()?.contains(word) {
                return None;
            }
            process.file_name()?.to_str()?.parse().ok().map(Pid::from_raw)
        };
        self.home.processes().into_iter().filter_map(number).collect()
    }

    /// Checks that `down` has left no process, port, lock or change to the user's files.
    pub fn check_nothing_is_left(&self) {
        // A supervisor gives up its lock as it exits.
        let mut pauses = (0..500).map(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
        while !self.processes("").is_empty() {
            assert!(pauses.next().is_some(), "a process is left");
        }
        assert!(TcpListener::bind(("127.0.0.1", self.port)).is_ok(), "the port is still taken");
        let locks = [
            self.home.machine_file("../.locks"),
            self.home.path("cache/locks"),
            self.kit.cache().join("locks"),
        ];
        for lock in locks.iter().flat_map(fs::read_dir).flatten().flatten() {
            assert!(
                fs::File::open(lock.path()).unwrap().try_lock().is_ok(),
                "{:?} is held",
                lock.path()
            );
        }
        users_files::check_as_before(&self.home);
    }

    /// Runs e2fsck on a copy of the disk, so that the guest still has to replay the journal itself.
    pub fn check_file_system(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let layers = self.home.machine_file("layers");
        let disk = if layers.exists() { layers } else { self.home.machine_file("data.img") };
        let copy = scratch.path().join("copy");
        slipway_vmm::disk::copy(&disk, &copy).unwrap();
        // `orphan_present` only marks a mounted file system, and e2fsck's replay does not clear it.
        let script = r#"PATH=$PATH:/usr/sbin:/sbin
            e2fsck -p -E journal_only "$0"
            debugfs -w -R 'feature -orphan_present' "$0"
            e2fsck -fn "$0""#;
        self.home.shell(script).arg(copy).text();
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.disk.make_room();
        self.command("slipway delete --force").outcome();
        // Kill the supervisors of sandboxes. Their files disappear with the disk.
        self.processes("\0__supervise\0").into_iter().for_each(|supervisor| {
            _ = nix::sys::signal::kill(supervisor, nix::sys::signal::SIGKILL)
        });
    }
}
