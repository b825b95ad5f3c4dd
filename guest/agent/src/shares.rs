//! Mounts the host's directories.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use nix::sys::stat::{major, minor};
use slipway_guest::binds::COPIED;
use slipway_guest::boot::{ANYONES_OVERLAY, BootConfig, DATA_DISK, Mount, SHARES};

use crate::mounting::attach;
use crate::{anyones_copy, file_relay, packages};

/// Monitoring containers mount these. udev and the journal would create them, but neither stores
/// anything there in the guest.
const FOR_MONITORS: [&str; 3] = ["/dev/disk/", "/run/udev/data/", "/var/log/journal/"];

/// The engines require a mount's source to exist, before the runtime replaces it with the host's.
pub fn make_placeholders() {
    for path in COPIED.into_iter().chain(FOR_MONITORS).filter(|path| !Path::new(path).exists()) {
        // On a full data disk the engine then refuses that mount, which is no reason not to boot.
        let _ = if path.ends_with('/') {
            fs::create_dir_all(path)
        } else {
            File::create(path).map(drop)
        };
    }
}

/// Mounts an overlay of `source` whose writes go to the data disk.
fn attach_copy(source: &Path, target: &str) -> Result<()> {
    // The overlay's option syntax cannot express every path, so the source is bound to a fixed one.
    let lower = format!("{SHARES}/copied");
    attach(&source.to_string_lossy(), &lower, "", MsFlags::MS_BIND, "")?;
    let [upper, work] = ["upper", "work"].map(|name| format!("{DATA_DISK}/copy/{name}"));
    [&upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
    let root = fs::metadata(&lower)?;
    std::os::unix::fs::chown(&upper, Some(root.uid()), Some(root.gid()))?;
    fs::set_permissions(&upper, root.permissions())?;
    let layers = format!("lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on");
    attach("copy", target, "overlay", MsFlags::MS_NODEV, &layers)
}

fn attach_anyones_copy(source: &Path, target: &str) -> Result<()> {
    attach_copy(source, ANYONES_OVERLAY)?;
    anyones_copy::start()?;
    attach(&format!("{SHARES}/{}", anyones_copy::TAG), target, "", MsFlags::MS_BIND, "")
}

/// Linux reads only 128 KiB ahead on FUSE, and each request is a round trip to the host.
fn raise_read_ahead(share: &str) -> std::io::Result<()> {
    // This waits for the reply to `FUSE_INIT`, which would lower the read-ahead again.
    let device = fs::metadata(share)?.dev();
    let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", major(device), minor(device));
    fs::write(setting, "1024")
}

/// Each share is also mounted whole and writable, so that changes can be replayed anywhere in it.
pub fn attach_all(config: &BootConfig) -> Result<()> {
    let (mounts, copied) = (&config.mounts, config.copied_directory.as_deref());
    DirBuilder::new().recursive(true).mode(0o700).create(SHARES)?;
    // systemd would otherwise mount its own tmpfs over a share in `/run`.
    if mounts.iter().any(|mount| mount.target.starts_with("/run")) {
        attach("tmpfs", "/run", "tmpfs", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "mode=755")?;
    }
    if config.relays_shares && !mounts.is_empty() {
        // The user's packages must not be withheld from the next boot for this.
        file_relay::start(&config.share_tags()).inspect_err(|_| packages::note_good_boot())?;
    }
    let mut attached = Vec::new();
    for Mount { tag, source, target, is_read_only } in mounts {
        let whole = format!("{SHARES}/{tag}");
        let is_copied = copied == Some(target);
        let target = target.to_string_lossy();
        let mut share = || {
            if !attached.contains(&tag) {
                attached.push(tag);
                if !config.relays_shares {
                    attach(tag, &whole, "virtiofs", MsFlags::MS_NODEV, "")?;
                }
                if let Err(error) = raise_read_ahead(&whole) {
                    println!("slipway-agent: cannot raise the read-ahead of {target}: {error}");
                }
            }
            let source = Path::new(&whole).join(source);
            if is_copied && config.is_copy_anyones {
                return attach_anyones_copy(&source, &target);
            } else if is_copied {
                return attach_copy(&source, &target);
            }
            attach(&source.to_string_lossy(), &target, "", MsFlags::MS_BIND, "")?;
            let read_only =
                MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NODEV | MsFlags::MS_RDONLY;
            if *is_read_only { attach("", &target, "", read_only, "") } else { Ok(()) }
        };
        share().with_context(|| format!("cannot share {target}; change `mounts`"))?;
    }
    Ok(())
}

/// Hides each directory under an empty mount, which a container's bind mount of a parent inherits.
pub fn cover(directories: &[PathBuf]) -> Result<()> {
    for directory in directories.iter().filter(|directory| directory.is_dir()) {
        attach("tmpfs", &directory.to_string_lossy(), "tmpfs", MsFlags::MS_RDONLY, "mode=0")?;
    }
    Ok(())
}
