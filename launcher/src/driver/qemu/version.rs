//! Which QEMU the host has.

use std::io::ErrorKind;
use std::process::Command;

use serde::{Deserialize, Serialize};
use slipway_images::Architecture;

use crate::driver::unusable;
use crate::model::error::Failure;

const OLDEST: QemuVersion = QemuVersion(7, 2);
/// The first release with which a save has been seen to work.
const OLDEST_THAT_SAVES: QemuVersion = QemuVersion(10, 0);
pub const WHO_CAN_SAVE: &str = "QEMU saves a machine's memory only from version 10.0, on x86-64";
const PACKAGE: &str = match Architecture::HOST {
    Architecture::Amd64 => "the package qemu-system-x86, or qemu-system-x86_64 on Alpine",
    Architecture::Arm64 => "the package qemu-system-arm, or qemu-system-aarch64 on Alpine",
};

/// The major and the minor number.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct QemuVersion(pub u32, pub u32);

pub fn qemu_program() -> String {
    format!("qemu-system-{}", Architecture::HOST.processor())
}

impl QemuVersion {
    /// The QEMU on the path, or why it cannot be used and the hint.
    pub fn of_host() -> Result<Self, Failure> {
        let program = qemu_program();
        match Command::new(&program).arg("--version").output() {
            Ok(output) => Self::from_banner(&String::from_utf8_lossy(
                &[output.stdout, output.stderr].concat(),
            )),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(unusable(
                format!("{program} is not on the PATH"),
                format!("install QEMU ({PACKAGE})"),
            )),
            Err(error) => Err(unusable(
                format!("{program} does not run: {error}"),
                format!("install QEMU ({PACKAGE})"),
            )),
        }
    }

    pub fn can_save(self) -> bool {
        Architecture::HOST == Architecture::Amd64 && self >= OLDEST_THAT_SAVES
    }

    fn from_banner(banner: &str) -> Result<Self, Failure> {
        let read = || {
            let mut numbers =
                banner.split_once(" version ")?.1.split(|c: char| !c.is_ascii_digit());
            Some(Self(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
        };
        match read() {
            Some(version) if version >= OLDEST => Ok(version),
            Some(Self(major, minor)) => Err(unusable(
                format!("QEMU {major}.{minor} is too old"),
                format!(
                    "install QEMU {}.{} or later, which Debian 12 and \
                 Ubuntu 24.04 have",
                    OLDEST.0, OLDEST.1
                ),
            )),
            None => Err(unusable(
                format!(
                    "`{} --version` says {:?}",
                    qemu_program(),
                    banner.lines().next().unwrap_or_default()
                ),
                format!("install QEMU again ({PACKAGE})"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        let read = |rest: &str| QemuVersion::from_banner(&format!("QEMU emulator version {rest}"));
        assert_eq!(read("7.2.22 (Debian 1:7.2+dfsg-7+deb12u18+b3)"), Ok(QemuVersion(7, 2)));
        assert_eq!(read("10.0.2\nCopyright"), Ok(QemuVersion(10, 0)));
        assert!(
            read("7.1.0")
                .unwrap_err()
                .to_string()
                .starts_with("QEMU 7.1 is too old; install QEMU 7.2")
        );
        assert!(
            QemuVersion::from_banner("no libaio").unwrap_err().to_string().contains("no libaio")
        );
    }
}
