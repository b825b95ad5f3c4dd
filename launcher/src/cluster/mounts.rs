//! A kind configuration's `extraMounts`. Of a path that is not shared, the guest gets a copy.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::UID;
use slipway_images::Progress;

use super::Clusters;
use super::kind_config::KindConfig;
use crate::agent::Input;
use crate::engine::Engine;
use crate::paths::cleaned;

/// Below this, each copy has the host's own path. It outlasts clusters, as the original would.
const COPIES: &str = "/srv/host";
/// These belong to the machine that the nodes run on.
const OF_THE_GUEST: [&str; 7] =
    ["/dev", "/lib/modules", "/proc", "/run", "/sys", "/usr/lib/modules", "/var/run"];
const MAX_BYTES: u64 = 1 << 30;
const MAX_FILES: u64 = 100_000;

/// What nodes have changed since an earlier copy is kept.
const UNPACK: &str = r#"mkdir -p "$1"; cd "$1"
    tar -x --no-same-owner --keep-newer-files --warning=no-ignore-newer
    [[ -e $2 ]] || mkdir -p "$2"
    [[ $3 == 0 ]] || find "$2" -uid 0 -exec chown -h "$3:$3" {} +"#;

/// Archives `root` under its own path. One that does not exist gives an empty archive.
fn pack(root: &Path, archive: &File) -> Result<()> {
    let (mut tar, mut bytes, mut count) = (tar::Builder::new(BufWriter::new(archive)), 0, 0);
    let mut pending = match fs::metadata(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        other => vec![(root.to_owned(), other?)],
    };
    while let Some((path, metadata)) = pending.pop() {
        (bytes, count) = (bytes + metadata.len(), count + 1);
        ensure!(
            bytes <= MAX_BYTES && count <= MAX_FILES,
            "it holds more than 1 GiB or {MAX_FILES} files; mount a smaller part of it"
        );
        let unreadable = || format!("cannot read {}", path.display());
        if metadata.is_dir() {
            for entry in fs::read_dir(&path).with_context(unreadable)? {
                pending.push(entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?);
            }
        } else if !metadata.is_file() && !metadata.is_symlink() {
            continue;
        }
        tar.follow_symlinks(path == root);
        tar.append_path_with_name(&path, Path::new(".").join(path.strip_prefix("/")?))
            .with_context(unreadable)?;
    }
    Ok(tar.into_inner()?.into_inner().map(drop).map_err(|failure| failure.into_error())?)
}

impl Clusters<'_> {
    /// Copies what `config` mounts and is not shared, and points it at the copies.
    pub(super) async fn provide_mounts(&self, config: &mut KindConfig) -> Result<()> {
        let mut sources = std::collections::BTreeSet::new();
        config.map_mounts(|path| {
            let path = cleaned(path)?;
            if let Some(shared) = self.record.shares.in_guest(&path) {
                return Ok(shared);
            }
            if OF_THE_GUEST.iter().any(|own| path.starts_with(own)) {
                return Ok(path);
            }
            sources.insert(path.clone());
            Ok(Path::new(COPIES).join(path.strip_prefix("/")?))
        })?;
        let owner = if self.api.engine == Engine::PodmanRootless { UID } else { 0 };
        for source in sources {
            self.ui.step(&format!("Copying {}", source.display()));
            let archive = tempfile::NamedTempFile::new_in(&self.machine.directory)?;
            pack(&source, archive.as_file())
                .with_context(|| format!("cannot copy {}, of `extraMounts`", source.display()))?;
            let unpack = self
                .api
                .engine
                .script(UNPACK, &[COPIES, &format!(".{}", source.display()), &owner.to_string()]);
            self.api.agent.feed(unpack, Input::file(archive.path(), self.ui).await?).await?;
            self.ui.say(&format!(
                "note: {0} is not shared, so the nodes mount a copy, at {COPIES}{0} in the guest. \
                 For the directory itself, give it to `--mount`, and make the cluster again.",
                source.display()
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::os::unix::net::UnixListener;

    use super::*;

    fn packed(root: &Path) -> Result<Vec<(String, char)>> {
        let archive = tempfile::NamedTempFile::new()?;
        pack(root, archive.as_file())?;
        let mut names = Vec::new();
        for entry in tar::Archive::new(archive.reopen()?).entries()? {
            let entry = entry?;
            let name = Path::new("/").join(entry.path()?).strip_prefix(root)?.display().to_string();
            names.push((name, entry.header().entry_type().as_byte() as char));
        }
        names.sort();
        Ok(names)
    }

    #[test]
    fn only_the_mount_itself_is_followed_and_a_huge_one_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        fs::create_dir(path("real")).unwrap();
        fs::write(path("real/file"), "x").unwrap();
        symlink("/etc", path("real/outside")).unwrap();
        symlink("real", path("mount")).unwrap();
        let _socket = UnixListener::bind(path("real/socket")).unwrap();
        let (directory, file, link) = ('5', '0', '2');
        assert_eq!(
            packed(&path("mount")).unwrap(),
            [("".into(), directory), ("file".into(), file), ("outside".into(), link)]
        );
        assert_eq!(packed(&path("missing")).unwrap(), []);
        assert_eq!(cleaned(Path::new("/a/../../b/./c/")).unwrap(), Path::new("/b/c"));

        File::create(path("real/huge")).unwrap().set_len(MAX_BYTES + 1).unwrap();
        assert!(packed(&path("mount")).unwrap_err().to_string().contains("more than 1 GiB"));
    }
}
