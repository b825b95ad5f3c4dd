//! What each test is given.

use std::process::Command;
use std::sync::{Arc, OnceLock};

use slipway_images::Architecture;
use slipway_tests::{Kit, Run, Sandbox};

use crate::customized::Customized;

/// A machine that the tests of one backend share. Each test takes it in any state, and leaves it
/// able to come `up`.
pub struct Rig {
    pub home: Sandbox,
    pub backend: &'static str,
    pub kit: Arc<Kit>,
    pub customized: OnceLock<Customized>,
}

impl Rig {
    pub fn new(backend: &'static str, kit: Arc<Kit>) -> Self {
        Self { home: Sandbox::new(&kit), backend, kit, customized: OnceLock::new() }
    }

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

    pub fn last_words(&self) -> String {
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
