//! Short paths for sockets, through a symbolic link to their directory.
//!
//! A socket's path is limited to about 100 bytes. Clients parse it as a URL, and the Java and Node
//! clients fail on a space, as in a Mac's `Application Support`.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use slipway_images::sha256_of_bytes;

use super::host::MAX_SOCKET_PATH;

/// The length of a machine's longest socket name, including the slash.
const LONGEST_NAME: usize = "/containerd.sock".len();

/// The directory of the user's links. Unlike `/tmp`, it is not shared with guests or emptied every
/// few days.
pub fn directory() -> PathBuf {
    format!("/var/tmp/slipway-{}", geteuid()).into()
}

fn is_usable(sockets: &Path) -> bool {
    let bytes = sockets.as_os_str().as_encoded_bytes();
    bytes.len() + LONGEST_NAME <= MAX_SOCKET_PATH
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+@".contains(byte))
}

/// Returns a stable path to the directory `sockets` that is short and plain enough for every socket
/// in it. It works only after [`create`].
pub fn short_path(sockets: &Path) -> Result<PathBuf> {
    if is_usable(sockets) { Ok(sockets.into()) } else { link_path(&directory(), sockets) }
}

/// Makes the link that [`short_path`] names, if one is needed and `sockets` exists. Returns that path.
pub fn create(sockets: &Path) -> Result<PathBuf> {
    if is_usable(sockets) { Ok(sockets.into()) } else { link_in(&directory(), sockets) }
}

/// Fails if another user could redirect the link.
fn link_path(links: &Path, sockets: &Path) -> Result<PathBuf> {
    if let Ok(found) = fs::symlink_metadata(links) {
        ensure!(
            found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0,
            "{} is not a directory that only you can write",
            links.display()
        );
    }
    let link = links.join(&sha256_of_bytes(sockets.as_os_str().as_encoded_bytes())[..12]);
    if let Ok(target) = fs::read_link(&link) {
        ensure!(target == sockets, "the symbolic link {} points to another place", link.display());
    }
    Ok(link)
}

fn link_in(links: &Path, sockets: &Path) -> Result<PathBuf> {
    let unless_it_exists = |outcome: std::io::Result<()>, path: &Path| match outcome {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome.with_context(|| format!("cannot create {}", path.display())),
    };
    unless_it_exists(DirBuilder::new().mode(0o700).create(links), links)?;
    let link = link_path(links, sockets)?;
    if sockets.exists() {
        unless_it_exists(symlink(sockets, &link), &link)?;
    }
    Ok(link)
}

/// Removes the link to `sockets`, after that directory has been removed.
pub fn remove(sockets: &Path) {
    if let Ok(link) = short_path(sockets)
        && link != sockets
    {
        let _ = fs::remove_file(link);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_short_and_plain_path_is_used_as_it_is() {
        let longest = format!("/{}", "a".repeat(MAX_SOCKET_PATH - LONGEST_NAME - 1));
        assert!(is_usable("/home/a.b/.local/share".as_ref()) && is_usable(longest.as_ref()));
        for path in
            [&format!("{longest}a"), "/Application Support", "/José", "/100%", "/a#b", "/a?"]
        {
            assert!(!is_usable(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn a_link_comes_back_and_is_never_in_a_directory_that_others_can_write() {
        let root = tempfile::tempdir().unwrap();
        let [links, sockets] = ["links", "a b"].map(|name| root.path().join(name));
        let link = link_path(&links, &sockets).unwrap();
        assert!(!links.exists());
        assert_eq!(link_in(&links, &sockets).unwrap(), link);
        assert!(!link.is_symlink());
        fs::create_dir(&sockets).unwrap();
        for _ in 0..2 {
            assert_eq!(link_in(&links, &sockets).unwrap(), link);
            assert_eq!(fs::read_link(&link).unwrap(), sockets);
            fs::remove_file(&link).unwrap();
        }
        symlink("/elsewhere", &link).unwrap();
        assert!(link_in(&links, &sockets).unwrap_err().to_string().contains("another place"));
        fs::set_permissions(&links, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(link_in(&links, &sockets).unwrap_err().to_string().contains("only you"));
    }
}
