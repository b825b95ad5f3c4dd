//! The root overlay's layer with the Debian packages that the user has installed.
//! `keep-packages.sh` writes the layer as `next`, and reinstalls the packages of an `outdated` one.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use slipway_guest::boot::{DATA_DISK, ROOT_OVERLAY, SYSTEM_DISK_PATH};

/// Where the root overlay's upper layer is mounted on its own.
pub const CHANGES: &str = "/.slipway/changes";
const STORE: &str = "packages";
/// This marker exists from the start of a boot with the layer until the agent is serving.
const TRIAL: &str = "trial";
const STATE: &str = "/run/slipway/packages";

#[derive(Debug, PartialEq)]
pub enum Packages {
    None,
    Layer(PathBuf),
    /// This boot does not use the layer, even if one exists.
    Withheld,
}

fn replace(old: &Path, new: &Path) -> io::Result<()> {
    let _ = fs::remove_dir_all(old);
    fs::rename(new, old)
}

fn choose_in(store: &Path, system_disk: &[u8]) -> io::Result<Packages> {
    let [next, current, outdated] = ["next", "current", "outdated"].map(|name| store.join(name));
    let made_for = |layer: &Path| fs::read(layer.join("system-disk"));
    if made_for(&next).is_ok() {
        replace(&current, &next)?;
    }
    Ok(match made_for(&current) {
        Err(_) => Packages::None,
        Ok(other) if other != system_disk => {
            replace(&outdated, &current)?;
            Packages::None
        }
        // A package may have broken the last boot.
        Ok(_) if fs::remove_file(store.join(TRIAL)).is_ok() => Packages::Withheld,
        Ok(_) => {
            // A full disk is no reason to boot without the packages.
            let _ =
                fs::write(store.join(TRIAL), "").and_then(|()| fs::File::open(store)?.sync_all());
            Packages::Layer(current.join("root"))
        }
    })
}

/// Runs in the initramfs, with the data disk at `data_disk`.
pub fn choose(data_disk: &str) -> Packages {
    let system_disk = fs::read(format!("/{ROOT_OVERLAY}/{SYSTEM_DISK_PATH}"));
    system_disk
        .and_then(|disk_id| choose_in(&Path::new(data_disk).join(STORE), &disk_id))
        .unwrap_or(Packages::Withheld)
}

impl Packages {
    /// Marks a boot without the layer, so that dpkg's changes are not saved over packages that it
    /// does not know about.
    pub fn announce(&self) -> io::Result<()> {
        if *self == Self::Withheld && Path::new(DATA_DISK).join(STORE).exists() {
            println!("slipway-agent: booting without the packages that you installed");
            fs::create_dir_all(STATE)?;
            fs::write(Path::new(STATE).join("withheld"), "")?;
        }
        Ok(())
    }
}

pub fn note_good_boot() {
    let store = Path::new(DATA_DISK).join(STORE);
    let _ = fs::remove_file(store.join(TRIAL)).and_then(|()| fs::File::open(store)?.sync_all());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layer_is_used_on_its_own_system_disk_unless_it_has_broken_the_last_boot() {
        let store = tempfile::tempdir().unwrap();
        let path = |name: &str| store.path().join(name);
        let boot = |system_disk: &str| choose_in(store.path(), system_disk.as_bytes()).unwrap();
        assert_eq!(boot("a"), Packages::None);
        fs::create_dir(path("next")).unwrap();
        fs::write(path("next/system-disk"), "a").unwrap();
        assert_eq!(boot("a"), Packages::Layer(path("current/root")));
        assert_eq!(boot("a"), Packages::Withheld);

        // An installation was cut short.
        fs::create_dir(path("next")).unwrap();
        assert_eq!(boot("a"), Packages::Layer(path("current/root")));
        assert_eq!(boot("b"), Packages::None);
        assert!(path("outdated/system-disk").exists() && !path("current").exists());
    }
}
