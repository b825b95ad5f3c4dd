//! Chooses a backend without running a guest: some KVMs take their host down when one runs.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, bail};
use slipway_images::Architecture;
use slipway_vz::Mac;

use super::qemu::version::QemuVersion;
use crate::model::backend::{Backend, BackendChoice};

pub const ONLY_ON_MACOS: &str =
    "the vz backend is Apple's, and this is not macOS; use `--backend auto`";
pub const ONLY_ON_LINUX: &str = "the kvm and qemu backends need Linux; use `--backend auto`";

#[derive(Debug)]
pub struct Selection {
    pub backend: Backend,
    /// Set when `auto` has had to settle for emulation: why, and the hint.
    pub slow_because: Option<String>,
}

/// Why KVM cannot be used on the system at `root`, and the hint.
fn kvm_blocker(root: &Path, architecture: Architecture) -> Option<String> {
    let cpu = fs::read_to_string(root.join("proc/cpuinfo")).unwrap_or_default();
    let flags = cpu.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let has = |flag: &str| flags.split_whitespace().any(|own| own == flag);
    if root.join("sys/module/kvm_pvm").exists() {
        return Some(
            "this host's KVM is PVM, not hardware virtualization; use a host with VT-x or AMD-V"
                .into(),
        );
    }
    // On ARM, /dev/kvm exists only where the hardware is behind it.
    if architecture == Architecture::Amd64 && !has("vmx") && !has("svm") {
        let hint = if has("hypervisor") {
            "turn on nested virtualization for this virtual machine"
        } else {
            "turn on VT-x or AMD-V in the firmware"
        };
        return Some(format!("the CPU offers no hardware virtualization; {hint}"));
    }
    let error = File::options().read(true).write(true).open(root.join("dev/kvm")).err()?;
    Some(match error.kind() {
        ErrorKind::NotFound if architecture == Architecture::Arm64 => {
            "there is no /dev/kvm; in a virtual machine turn on nested virtualization, and in a \
             container pass it `--device /dev/kvm`"
                .into()
        }
        ErrorKind::NotFound => {
            let module = if has("vmx") { "kvm_intel" } else { "kvm_amd" };
            format!(
                "there is no /dev/kvm; run `sudo modprobe {module}`, or in a container pass it \
                 `--device /dev/kvm`"
            )
        }
        ErrorKind::PermissionDenied => {
            // BusyBox has no usermod.
            let is_alpine = root.join("etc/alpine-release").exists();
            let join =
                if is_alpine { "doas addgroup $USER kvm" } else { "sudo usermod -aG kvm $USER" };
            format!("you may not open /dev/kvm; run `{join}`, and log in again")
        }
        _ => format!("/dev/kvm does not open: {error}; stop any other hypervisor"),
    })
}

pub fn select(choice: BackendChoice) -> Result<Selection> {
    match Mac::this() {
        Some(mac) => decide_on_a_mac(choice, mac.blocker()),
        None => decide(choice, kvm_blocker(Path::new("/"), Architecture::HOST), || {
            QemuVersion::of_host().err()
        }),
    }
}

fn decide_on_a_mac(choice: BackendChoice, blocker: Option<String>) -> Result<Selection> {
    match (choice, blocker) {
        (_, Some(blocker)) => bail!(blocker),
        (BackendChoice::Kvm | BackendChoice::Qemu, _) => bail!(ONLY_ON_LINUX),
        _ => Ok(Selection { backend: Backend::Vz, slow_because: None }),
    }
}

fn decide(
    choice: BackendChoice,
    kvm_blocker: Option<String>,
    qemu_blocker: impl FnOnce() -> Option<String>,
) -> Result<Selection> {
    let (backend, slow_because) = match (choice, kvm_blocker) {
        (BackendChoice::Vz, _) => bail!(ONLY_ON_MACOS),
        (BackendChoice::Auto | BackendChoice::Kvm, None) => (Backend::Kvm, None),
        (BackendChoice::Kvm, Some(blocker)) => {
            bail!("cannot use KVM: {blocker}. `--backend qemu` emulates instead, slowly")
        }
        (BackendChoice::Qemu, _) => match qemu_blocker() {
            Some(blocker) => bail!(blocker),
            None => (Backend::Qemu, None),
        },
        (BackendChoice::Auto, Some(of_kvm)) => match qemu_blocker() {
            Some(of_qemu) => bail!("cannot use KVM: {of_kvm}. Nor can Slipway emulate: {of_qemu}"),
            None => (Backend::Qemu, Some(of_kvm)),
        },
    };
    Ok(Selection { backend, slow_because })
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
        let decide = |choice, blocker| {
            decide_on_a_mac(choice, blocker).map(|made| made.backend).map_err(|e| e.to_string())
        };
        assert_eq!(decide(BackendChoice::Auto, None), Ok(Backend::Vz));
        assert_eq!(decide(BackendChoice::Qemu, None), Err(ONLY_ON_LINUX.into()));
        assert_eq!(decide(BackendChoice::Vz, Some("old".into())), Err("old".into()));
    }

    #[test]
    fn an_unusable_kvm_is_never_chosen() {
        let broken = || Some("broken".to_owned());
        let fallback = decide(BackendChoice::Auto, broken(), || None).unwrap();
        assert_eq!((fallback.backend, fallback.slow_because), (Backend::Qemu, broken()));
        assert!(
            decide(BackendChoice::Kvm, broken(), || None)
                .unwrap_err()
                .to_string()
                .contains("broken")
        );
        assert!(
            decide(BackendChoice::Auto, broken(), || Some("install QEMU".into()))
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
