//! Archives of the host's files, for read-only mounts of what is not shared.

use std::fs::{self, Metadata};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 1 << 30;
const MAX_FILES: u64 = 100_000;

/// Selects the files below the root to archive. The root is followed if it is a symbolic link.
pub struct Selection<'a> {
    pub is_hidden: &'a dyn Fn(&Path) -> bool,
    /// Takes only world-readable files, and follows symbolic links to files, as certificate stores
    /// need.
    pub is_public: bool,
}

impl Selection<'_> {
    fn metadata(&self, path: &Path, is_root: bool) -> std::io::Result<Option<Metadata>> {
        let follows = is_root || self.is_public && path.is_file();
        let metadata = if follows { fs::metadata(path) } else { fs::symlink_metadata(path) }?;
        let is_special = !(metadata.is_dir() || metadata.is_file() || metadata.is_symlink());
        let is_private = self.is_public && metadata.mode() & 0o004 == 0;
        if is_special || is_private || (self.is_hidden)(path) {
            return Ok(None);
        }
        Ok(Some(metadata))
    }
}

/// Writes a tar archive that has `root` as `name`. The same files give the same bytes.
pub fn pack(root: &Path, name: &Path, selection: &Selection, archive: impl Write) -> Result<()> {
    let mut tar = tar::Builder::new(archive);
    let mut bytes = 0;
    let mut count = 0;
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let unreadable = || format!("cannot read {}", path.display());
        let Some(metadata) = selection.metadata(&path, path == root).with_context(unreadable)?
        else {
            ensure!(
                path != root,
                "{} is not a file or directory that may be copied",
                root.display()
            );
            continue;
        };
        bytes += metadata.len();
        count += 1;
        ensure!(
            bytes <= MAX_BYTES && count <= MAX_FILES,
            "it holds more than 1 GiB or {MAX_FILES} files; share it, or mount a smaller part of it"
        );
        if metadata.is_dir() {
            let start = pending.len();
            for entry in fs::read_dir(&path).with_context(unreadable)? {
                pending.push(entry?.path());
            }
            pending[start..].sort();
        }
        tar.follow_symlinks(!metadata.is_symlink());
        let inside: std::path::PathBuf = name.iter().chain(path.strip_prefix(root)?).collect();
        tar.append_path_with_name(&path, inside).with_context(unreadable)?;
    }
    Ok(tar.into_inner()?.flush()?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::os::unix::net::UnixListener;

    use super::*;

    /// Each name, followed by tar's letter for its type.
    fn packed(root: &Path, is_public: bool) -> Result<String> {
        let mut archive = Vec::new();
        let is_hidden = &|path: &Path| path.ends_with("hidden");
        pack(root, "x".as_ref(), &Selection { is_hidden, is_public }, &mut archive)?;
        let mut names = Vec::new();
        for entry in tar::Archive::new(&archive[..]).entries()? {
            let entry = entry?;
            names.push(format!(
                "{}:{}",
                entry.path()?.display(),
                entry.header().entry_type().as_byte() as char
            ));
        }
        Ok(names.join(" "))
    }

    #[test]
    fn a_copy_has_nothing_hidden_or_outside_and_a_huge_one_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        fs::create_dir(path("real")).unwrap();
        for name in ["real/hidden", "real/key", "outside"] {
            fs::write(path(name), "x").unwrap();
        }
        fs::set_permissions(path("real/key"), PermissionsExt::from_mode(0o600)).unwrap();
        symlink("../outside", path("real/link")).unwrap();
        symlink("real", path("mount")).unwrap();
        let _socket = UnixListener::bind(path("real/socket")).unwrap();
        assert_eq!(packed(&path("mount"), false).unwrap(), "x:5 x/link:2 x/key:0");
        assert_eq!(packed(&path("mount"), true).unwrap(), "x:5 x/link:0");
        assert!(
            packed(&path("missing"), false).is_err() && packed(&path("real/key"), true).is_err()
        );

        fs::File::create(path("real/huge")).unwrap().set_len(MAX_BYTES + 1).unwrap();
        assert!(packed(&path("mount"), false).unwrap_err().to_string().contains("more than 1 GiB"));
    }
}
