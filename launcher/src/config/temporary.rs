//! The host's temporary directories, which a machine shares unless the user has narrowed its
//! shares.

use std::path::{Path, PathBuf};

use slipway_share::Access;

use super::shares::{Shared, Shares};
use super::{Mount, MountRules};
use crate::model::backend::Features;
use crate::platform::paths::resolved;

impl Shares {
    /// Shares the temporary `directories`, except paths that `home` or an entry of `mounts` covers.
    pub fn temporary(directories: &[PathBuf], home: Option<&Path>, mounts: &[Mount]) -> Self {
        let home = home.filter(|home| Shared::blocker(home).is_none());
        let usual = home.map(|home| Mount::new(home, Access::Writable));
        let rules = MountRules::of(usual.iter().chain(mounts));
        let of_home = home.and_then(|home| rules.get(home));
        if of_home.is_some_and(|rule| rule.access != Access::Writable) {
            return Self::default();
        }
        let any_owner = of_home.is_some_and(|rule| rule.any_owner);
        let is_free = |directory: &&PathBuf| {
            directory.is_dir()
                && Shared::blocker(directory).is_none()
                && rules.nearest(directory).is_none()
        };
        let entry = |path: &Path, access| Shared {
            is_temporary: true,
            ..Shared::new(Mount { path: path.into(), access, any_owner })
        };
        let mut roots: Vec<_> =
            directories.iter().filter(is_free).map(|path| entry(path, Access::Writable)).collect();
        roots.sort_by(|a, b| a.path.cmp(&b.path));
        roots.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
        let mut all = Vec::new();
        for root in roots {
            let covered = rules.iter().filter(|rule| resolved(&rule.path).starts_with(&root.path));
            let covered: Vec<_> = covered.map(|rule| entry(&rule.path, Access::Hidden)).collect();
            all.extend([root].into_iter().chain(covered));
        }
        Self(all)
    }

    /// The temporary directories that are shared.
    pub fn directories(&self) -> Vec<PathBuf> {
        let shared = self.0.iter().filter(|share| share.access == Access::Writable);
        shared.map(|share| share.alias.clone()).collect()
    }

    /// Drops each temporary directory with a hidden part, if the driver cannot hide that part.
    pub fn that_fit(&self, features: Features) -> Self {
        let is_whole = |root: &&Shared| {
            root.access == Access::Writable
                && self.0.iter().filter(|share| share.path.starts_with(&root.path)).count() == 1
        };
        let fitting =
            self.0.iter().filter(|share| !features.has_foreign_file_server || is_whole(share));
        Self(fitting.cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs in a directory with `home/own` and `tmp/{a,home}`. Both `home/own` and `tmp/a` stand
    /// for TMPDIR.
    fn temporary(home: &str, entries: &[&str], features: Features) -> (String, Option<String>) {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().canonicalize().unwrap().join(name);
        for name in ["home/own", "tmp/a", "tmp/home"] {
            std::fs::create_dir_all(path(name)).unwrap();
        }
        let mounts: Vec<Mount> =
            entries.iter().map(|entry| path(entry).to_str().unwrap().parse().unwrap()).collect();
        let directories = ["tmp/a", "tmp", "home/own", "gone"].map(path);
        let shares = Shares::temporary(&directories, Some(&path(home)), &mounts).that_fit(features);
        let short = |text: String| text.replace(path("").to_str().unwrap(), "/");
        let listed: Vec<_> =
            shares.0.iter().map(|share| short(share.entry().to_string())).collect();
        let file = shares.in_guest(&path("tmp/a/file"));
        (listed.join(" "), file.map(|file| short(file.display().to_string())))
    }

    #[test]
    fn the_users_own_entries_come_first() {
        let in_guest = Some("/host_mnt/tmp/a/file");
        for (home, entries, listed, file) in [
            ("home", &[][..], "/tmp:rw", in_guest),
            ("home", &["home:any-owner"], "/tmp:rw,any-owner", in_guest),
            ("home", &["home:ro"], "", None),
            ("home", &["home:off"], "", None),
            ("home", &["tmp:off"], "", None),
            ("home", &["tmp:ro"], "", None),
            ("home", &["tmp/a:ro"], "/tmp:rw /tmp/a:off", None),
            ("tmp/home", &[], "/home/own:rw /tmp:rw /tmp/home:off", in_guest),
        ] {
            let found = temporary(home, entries, Features::default());
            assert_eq!((&*found.0, found.1.as_deref()), (listed, file), "{entries:?}");
        }
    }

    #[test]
    fn only_a_directory_that_can_be_shared_is() {
        let root = tempfile::tempdir().unwrap();
        let directories = ["/".into(), "/etc/passwd".into(), root.path().into()];
        let shares = Shares::temporary(
            &directories,
            None,
            &[Mount::new(root.path().join("a"), Access::Hidden)],
        );
        assert_eq!(shares.directories(), [root.path()]);
    }

    #[test]
    fn a_mac_has_none_of_which_a_part_is_hidden() {
        let apples = Features { has_foreign_file_server: true, ..Features::default() };
        assert_eq!(temporary("tmp/home", &[], apples).0, "/home/own:rw");
    }
}
