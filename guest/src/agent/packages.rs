//! The layer of the root with the Debian packages that the user has installed. `keep-packages.sh`
//! writes it, as `next`, and installs again what is `outdated`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use slipway_guest::boot::{DATA_DISK, ROOT_OVERLAY, SYSTEM_DISK_PATH};

/// Where the top layer of the root can be seen alone.
pub const CHANGES: &str = "/.slipway/changes";
const STORE: &str = "packages";
/// It is there from the start of a boot with the layer until the agent serves.
const TRIAL: &str = "trial";
const STATE: &str = "/run/slipway/packages";

#[derive(Debug, PartialEq)]
pub enum Packages {
    None,
    Layer(PathBuf),
    /// This boot goes without any that there are.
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
            replace(&outdated, &current).map(|()| Packages::None)?
        }
        // A package may have broken the last boot.
        Ok(_) if fs::remove_file(store.join(TRIAL)).is_ok() => Packages::Withheld,
        Ok(_) => {
            // A full disk is no reason to go without them.
            let _ =
                fs::write(store.join(TRIAL), "").and_then(|()| fs::File::open(store)?.sync_all());
            Packages::Layer(current.join("root"))
        }
    })
}

/// For the initramfs, with the data disk at `data_disk`.
pub fn choose(data_disk: &str) -> Packages {
    let system_disk = fs::read(format!("/{ROOT_OVERLAY}/{SYSTEM_DISK_PATH}"));
    system_disk
        .and_then(|own| choose_in(&Path::new(data_disk).join(STORE), &own))
        .unwrap_or(Packages::Withheld)
}

impl Packages {
    /// Keeps dpkg's changes from being laid over packages of which it does not know.
    pub fn announce(&self) -> io::Result<()> {
        if *self == Self::Withheld && Path::new(DATA_DISK).join(STORE).exists() {
            println!("slipway-agent: this boot is without the packages that you have installed");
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
