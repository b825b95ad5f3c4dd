//! Chooses a backend without running a guest: some KVMs take their host down when one runs.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use slipway_images::Architecture;
use slipway_vz::Mac;

use super::only_on_linux;
use super::qemu::version::QemuVersion;
use super::unusable;
use crate::model::backend::{Backend, BackendChoice};
use crate::model::error::Failure;

#[derive(Debug)]
pub struct Selection {
    pub backend: Backend,
    /// Set when `auto` has had to settle for emulation: why, and the hint.
    pub slow_because: Option<Failure>,
}

/// Why KVM cannot be used on the system at `root`, and the hint.
fn kvm_blocker(root: &Path, architecture: Architecture) -> Option<Failure> {
    let cpu = fs::read_to_string(root.join("proc/cpuinfo")).unwrap_or_default();
    let flags = cpu.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let has = |flag: &str| flags.split_whitespace().any(|present| present == flag);
    if root.join("sys/module/kvm_pvm").exists() {
        return Some(unusable(
            "this host's KVM is PVM, not hardware virtualization",
            "use a host with VT-x or AMD-V",
        ));
    }
    // On ARM, /dev/kvm exists only where the hardware is behind it.
    if architecture == Architecture::Amd64 && !has("vmx") && !has("svm") {
        let hint = if has("hypervisor") {
            "turn on nested virtualization for this virtual machine"
        } else {
            "turn on VT-x or AMD-V in the firmware"
        };
        return Some(unusable("the CPU offers no hardware virtualization", hint));
    }
    let error = File::options().read(true).write(true).open(root.join("dev/kvm")).err()?;
    Some(match error.kind() {
        ErrorKind::NotFound => {
            let first = match architecture {
                Architecture::Arm64 => "in a virtual machine turn on nested virtualization, and",
                Architecture::Amd64 if has("vmx") => "run `sudo modprobe kvm_intel`, or",
                Architecture::Amd64 => "run `sudo modprobe kvm_amd`, or",
            };
            unusable(
                "there is no /dev/kvm",
                format!("{first} in a container pass it `--device /dev/kvm`"),
            )
        }
        ErrorKind::PermissionDenied => {
            // BusyBox has no usermod.
            let is_alpine = root.join("etc/alpine-release").exists();
            let join =
                if is_alpine { "doas addgroup $USER kvm" } else { "sudo usermod -aG kvm $USER" };
            unusable("you may not open /dev/kvm", format!("run `{join}`, and log in again"))
        }
        _ => unusable(format!("/dev/kvm does not open: {error}"), "stop any other hypervisor"),
    })
}

pub fn only_on_macos() -> Failure {
    unusable("the vz backend is Apple's, and this is not macOS", "use `--backend auto`")
}

pub fn select(choice: BackendChoice) -> Result<Selection, Failure> {
    match Mac::this() {
        Some(mac) => {
            decide_on_a_mac(choice, mac.blocker().map(|(cause, hint)| unusable(cause, hint)))
        }
        None => decide(choice, kvm_blocker(Path::new("/"), Architecture::HOST), || {
            QemuVersion::of_host().err()
        }),
    }
}

fn decide_on_a_mac(choice: BackendChoice, blocker: Option<Failure>) -> Result<Selection, Failure> {
    match (choice, blocker) {
        (_, Some(blocker)) => Err(blocker),
        (BackendChoice::Kvm | BackendChoice::Qemu, _) => Err(only_on_linux()),
        _ => Ok(Selection { backend: Backend::Vz, slow_because: None }),
    }
}

fn decide(
    choice: BackendChoice,
    kvm_blocker: Option<Failure>,
    qemu_blocker: impl FnOnce() -> Option<Failure>,
) -> Result<Selection, Failure> {
    let without_kvm = |Failure { cause, hint, .. }, further: &str| {
        unusable(format!("cannot use KVM: {cause}"), format!("{hint}. {further}"))
    };
    let chosen = |backend, slow_because| Ok(Selection { backend, slow_because });
    match (choice, kvm_blocker) {
        (BackendChoice::Vz, _) => Err(only_on_macos()),
        (BackendChoice::Auto | BackendChoice::Kvm, None) => chosen(Backend::Kvm, None),
        (BackendChoice::Kvm, Some(of_kvm)) => {
            Err(without_kvm(of_kvm, "`--backend qemu` emulates instead, slowly"))
        }
        (BackendChoice::Qemu, _) => qemu_blocker().map_or(chosen(Backend::Qemu, None), Err),
        (BackendChoice::Auto, Some(of_kvm)) => match qemu_blocker() {
            Some(of_qemu) => {
                Err(without_kvm(of_kvm, &format!("Nor can Slipway emulate: {of_qemu}")))
            }
            None => chosen(Backend::Qemu, Some(of_kvm)),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::backend::{Backend, BackendChoice};

    fn blocker(flags: &str, files: &[&str]) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        for path in files.iter().chain(&["proc/cpuinfo"]).map(|file| root.path().join(file)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("processor\t: 0\nflags\t\t: fpu {flags}\n")).unwrap();
        }
        let is_arm = flags.contains("asimd");
        kvm_blocker(root.path(), if is_arm { Architecture::Arm64 } else { Architecture::Amd64 })
            .map(|failure| failure.to_string())
    }

    #[test]
    fn kvm_needs_hardware_virtualization_and_a_device() {
        assert_eq!(blocker("svm", &["dev/kvm"]), None);
        assert!(blocker("svm", &["dev/kvm", "sys/module/kvm_pvm"]).unwrap().contains("PVM"));
        assert!(blocker("svm_lock hypervisor", &["dev/kvm"]).unwrap().contains("nested"));
        assert!(blocker("", &["dev/kvm"]).unwrap().contains("firmware"));
        assert!(blocker("vmx", &[]).unwrap().contains("modprobe kvm_intel"));
        assert_eq!(blocker("asimd", &["dev/kvm"]), None);
        assert!(blocker("asimd", &[]).unwrap().contains("nested"));
    }

    #[test]
    fn a_mac_has_only_apples_backend() {
        let decide = |choice, blocker| decide_on_a_mac(choice, blocker).map(|made| made.backend);
        assert_eq!(decide(BackendChoice::Auto, None), Ok(Backend::Vz));
        assert_eq!(decide(BackendChoice::Qemu, None), Err(only_on_linux()));
        assert_eq!(decide(BackendChoice::Vz, Some(unusable("old", ""))), Err(unusable("old", "")));
    }

    #[test]
    fn an_unusable_kvm_is_never_chosen() {
        let broken = || Some(unusable("broken", ""));
        let fallback = decide(BackendChoice::Auto, broken(), || None).unwrap();
        assert_eq!((fallback.backend, fallback.slow_because), (Backend::Qemu, broken()));
        assert!(
            decide(BackendChoice::Kvm, broken(), || None)
                .unwrap_err()
                .to_string()
                .contains("broken")
        );
        assert!(
            decide(BackendChoice::Auto, broken(), || Some(unusable("none", "install QEMU")))
                .unwrap_err()
                .to_string()
                .contains("install QEMU")
        );
        assert_eq!(
            decide(BackendChoice::Auto, None, || panic!("QEMU was run")).unwrap().backend,
            Backend::Kvm
        );
    }
}
