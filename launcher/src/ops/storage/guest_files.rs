//! Copies files into a directory of the guest, and out of it.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::integrations::ssh;
use crate::store::Machine;

const SCRIPT: &str = include_str!("guest_files.sh");
/// The name of the copied file or directory inside the archive.
const ITEM: &str = "item";

/// Follows no symbolic link, so that nothing from the guest lands outside `target`.
fn move_over(source: &Path, target: &Path) -> io::Result<()> {
    if ![source, target]
        .iter()
        .all(|path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()))
    {
        return fs::rename(source, target);
    }
    fs::read_dir(source)?.try_for_each(|entry| {
        let name = entry?.file_name();
        move_over(&source.join(&name), &target.join(&name))
    })
}

/// The nearest place to `target` that is sure to be on its file system.
fn beside(target: &Path) -> PathBuf {
    match target.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => target.into(),
        _ => target.with_file_name(""),
    }
}

fn unpack(
    mut archive: File,
    target: &Path,
    screen: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let scratch = tempfile::Builder::new().prefix(".slipway-").tempdir_in(beside(target))?;
    archive.rewind()?;
    tar::Archive::new(archive).unpack(&scratch)?;
    let copy = scratch.path().join(ITEM);
    screen(&copy)?;
    move_over(&copy, target)
}

/// Whether `source` has the form `DIRECTORY/.`, which means the directory's contents.
pub fn means_contents(source: &Path) -> bool {
    source == "." || source.as_os_str().as_encoded_bytes().ends_with(b"/.")
}

pub struct GuestDirectory<'a> {
    pub machine: &'a Machine,
    /// Whether the directory belongs to rootless Podman.
    pub is_rootless: bool,
    pub root: String,
}

impl<'a> GuestDirectory<'a> {
    pub fn root_of(machine: &'a Machine) -> Self {
        Self { machine, is_rootless: false, root: "/".into() }
    }

    pub async fn run(
        &self,
        [action, path, name]: [&str; 3],
        input: Option<File>,
        output: Option<&File>,
    ) -> Result<()> {
        // In Podman's user namespace, files have the user IDs that containers see.
        let user: &[&str] = if self.is_rootless {
            &["env", "-u", "CONTAINER_HOST", "podman", "unshare"]
        } else {
            &["sudo"]
        };
        let argv =
            [user, &["bash", "-c", SCRIPT, "volume", action, &self.root, path, name]].concat();
        let argv: Vec<String> = argv.into_iter().map(String::from).collect();
        ssh::transfer(self.machine, &argv, input, output.map(File::try_clone).transpose()?).await
    }

    /// Copies `path` to the absolute `target` on the host. `screen` can filter the copy before it
    /// is moved into place.
    pub async fn get(
        &self,
        path: &str,
        target: &Path,
        screen: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<()> {
        let archive = tempfile::tempfile_in(beside(target))?;
        self.run(["get", path, ""], None, Some(&archive)).await?;
        Ok(unpack(archive, target, screen)?)
    }

    /// Copies `source` into the guest, as `cp -r` does. Existing files keep their owners, and new
    /// ones get their directory's.
    pub async fn put(&self, source: &Path, path: &str) -> Result<()> {
        let real = source.canonicalize()?;
        let mut archive = tar::Builder::new(tempfile::tempfile_in(&self.machine.directory)?);
        archive.follow_symlinks(false);
        match real.is_dir() {
            true => archive.append_dir_all(ITEM, &real),
            false => archive.append_path_with_name(&real, ITEM),
        }?;
        let mut archive = archive.into_inner()?;
        archive.rewind()?;
        let name = source.file_name().filter(|_| !means_contents(source)).unwrap_or_default();
        self.run(["put", path, &name.to_string_lossy()], Some(archive), None).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_of_the_guest_writes_nothing_but_the_target() {
        let home = tempfile::tempdir().unwrap();
        let path = |name: &str| home.path().join(name);
        ["copy", "secret"].iter().for_each(|name| fs::create_dir(path(name)).unwrap());
        fs::write(path("copy/old"), "").unwrap();
        std::os::unix::fs::symlink(path("secret"), path("copy/earlier")).unwrap();
        let attempt = |names: &[&str]| {
            let mut archive = tar::Builder::new(tempfile::tempfile().unwrap());
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o644);
            header.set_entry_type(tar::EntryType::Symlink);
            archive.append_link(&mut header.clone(), "item/link", path("secret")).unwrap();
            header.set_entry_type(tar::EntryType::Regular);
            names
                .iter()
                .for_each(|name| archive.append_data(&mut header, name, io::empty()).unwrap());
            unpack(archive.into_inner().unwrap(), &path("copy"), |_| Ok(())).is_ok()
        };
        assert!(attempt(&["item/new", "beside"]));
        assert!(!attempt(&["item/link/key"]) && !attempt(&["item/earlier/key"]));
        assert!(
            path("copy/new").exists() && path("copy/old").exists() && !path("secret/key").exists()
        );
        assert_eq!(fs::read_dir(&home).unwrap().count(), 2);
    }
}
