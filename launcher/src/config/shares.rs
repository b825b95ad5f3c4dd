//! Which of the host's directories the guest gets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use slipway_guest::boot::{self, UID};
use slipway_share::Access;

use super::Mount;
use crate::model::backend::Features;
use crate::model::error::bad_input;
use crate::platform::paths::{self, Paths};

/// Each share takes one of the guest's devices.
const MAX_SHARES: usize = 16;
/// Linux follows this many symbolic links in one path.
const MAX_LINKS: usize = 40;
/// The guest needs its own copy of these directories, so no share may cover one.
const ESSENTIAL: [&str; 16] = [
    "/bin",
    "/etc/ssh",
    "/etc/ssl/certs",
    "/etc/systemd",
    "/lib",
    "/lib64",
    "/run/systemd",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/libexec",
    "/usr/local/bin",
    "/usr/sbin",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/docker",
];
/// No share may cover these directories or lie inside them.
const WHOLLY_THE_GUESTS: [&str; 5] = ["/.slipway", "/dev", "/home/slipway", "/proc", "/sys"];

/// A path of the host, and the guest's access to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Shared {
    /// The path with its symbolic links resolved.
    pub path: PathBuf,
    /// The access to everything below the path, unless another entry overrides it.
    #[schemars(with = "String", extend("enum" = ["hidden", "read_only", "writable"]))]
    pub access: Access,
    /// The path as the user wrote it. The share is available at this path in the guest too.
    pub alias: PathBuf,
    /// Whether the user's files appear to be owned by the guest user who accesses them.
    #[serde(default)]
    pub any_owner: bool,
    /// Whether the path is, or is in, one of the host's temporary directories. The guest then has
    /// it below `/host_mnt`.
    #[serde(default)]
    pub is_temporary: bool,
}

/// The shared paths, with parents before their children.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares(pub Vec<Shared>);

pub fn covers_the_guests_own(path: &Path) -> bool {
    ESSENTIAL.iter().chain(&WHOLLY_THE_GUESTS).any(|reserved| Path::new(reserved).starts_with(path))
        || WHOLLY_THE_GUESTS.iter().any(|reserved| path.starts_with(reserved))
}

impl Shared {
    pub(super) fn new(Mount { path, access, any_owner }: Mount) -> Self {
        Self { path: paths::resolved(&path), access, alias: path, any_owner, is_temporary: false }
    }

    /// The equivalent entry of `mounts`.
    pub fn entry(&self) -> Mount {
        Mount { path: self.path.clone(), access: self.access, any_owner: self.any_owner }
    }

    fn place_in_guest(&self, path: &Path) -> PathBuf {
        if self.is_temporary { boot::temporary_in_guest(path) } else { path.into() }
    }

    /// Returns why `path` cannot be shared, with a hint, or `None` if it can.
    pub fn blocker(path: &Path) -> Option<String> {
        let real = paths::resolved(path);
        if let Err(error) = real.metadata() {
            let hint = if path.to_string_lossy().contains(':') {
                " (a path is shared at the same path, and only :ro, :rw, :off or :any-owner may follow it)"
            } else {
                ""
            };
            Some(format!("{error}{hint}; create it, or remove it from `mounts`"))
        } else if covers_the_guests_own(path) || covers_the_guests_own(&real) {
            Some("it would cover the guest's own files; share a directory in it".into())
        } else if real.to_str().is_none() {
            Some("its real path is not UTF-8; rename it".into())
        } else {
            None
        }
    }
}

impl Shares {
    /// A `home` that cannot be shared is left out, since the user has not asked for it.
    pub fn resolve(home: Option<&Path>, mounts: &[Mount]) -> Result<Self> {
        let home = home.filter(|home| Shared::blocker(home).is_none());
        let home = home.map(|home| Mount::new(home, Access::Writable));
        let all = home.into_iter().chain(mounts.iter().cloned()).map(Shared::new);
        let by_path: BTreeMap<PathBuf, Shared> =
            all.map(|shared| (shared.path.clone(), shared)).collect();
        let mut shares = Self::default();
        for shared in by_path.into_values() {
            let is_within = shares.0.iter().any(|outer| shared.path.starts_with(&outer.path));
            let problem = match (shared.access, Shared::blocker(&shared.alias)) {
                (Access::Hidden, _) if !is_within => continue,
                (Access::Hidden, _) => None,
                (_, Some(blocker)) => Some(blocker),
                _ if is_within && shares.access(&shared.path) == Access::Hidden => {
                    Some("it lies in a directory that is :off; remove one of the two".into())
                }
                _ if !is_within && !shared.path.is_dir() => {
                    Some("it is not a directory; share its parent directory".into())
                }
                _ => None,
            };
            if let Some(problem) = problem {
                let path = shared.alias.display();
                bad_input!("cannot share {path}: {problem}. `--mount {path}:off` also undoes it");
            }
            shares.0.push(shared);
        }
        if shares.roots(Features::default()).count() > MAX_SHARES {
            bad_input!(
                "more than {MAX_SHARES} directories are shared; share a common parent instead"
            );
        }
        Ok(shares)
    }

    /// The guest's access to `path`, which must contain no symbolic links.
    pub fn access(&self, path: &Path) -> Access {
        self.nearest(path).map_or(Access::Hidden, |shared| shared.access)
    }

    pub fn has_any_owner(&self, path: &Path) -> bool {
        self.nearest(path).is_some_and(|shared| shared.any_owner)
    }

    fn nearest(&self, path: &Path) -> Option<&Shared> {
        self.0.iter().rfind(|shared| path.starts_with(&shared.path))
    }

    /// Returns the guest's path for the host's `path`, if that is shared.
    pub fn in_guest(&self, path: &Path) -> Option<PathBuf> {
        let real = paths::resolved(path);
        let is_reached = self.resolves_inside(path, MAX_LINKS);
        let shared = self.nearest(&real).filter(|shared| shared.access != Access::Hidden)?;
        // A symbolic link in a temporary directory would resolve to the guest's own files.
        Some(shared.place_in_guest(if is_reached && !shared.is_temporary { path } else { &real }))
    }

    /// Whether the guest can follow `path` itself: no symbolic link on the way leaves the shares.
    fn resolves_inside(&self, path: &Path, links_left: usize) -> bool {
        if self.access(path) == Access::Hidden {
            return false;
        }
        let ancestors: Vec<&Path> = path.ancestors().collect();
        let first_link =
            ancestors.into_iter().rev().find_map(|link| Some((link, link.read_link().ok()?)));
        let Some((link, target)) = first_link else { return true };
        let rest = path.strip_prefix(link).unwrap_or(path);
        let next = paths::cleaned(&link.with_file_name("").join(target).join(rest));
        links_left > 0 && next.is_ok_and(|next| self.resolves_inside(&next, links_left - 1))
    }

    /// If `path` enters a share with at least the access `least`, resolves it up to that point. The
    /// rest stays unresolved, because the guest may have made any symbolic link in it.
    pub fn entered(&self, path: &Path, least: Access) -> Option<PathBuf> {
        let enter = |above: &Path| {
            let real = Some(paths::resolved(above)).filter(|real| self.access(real) >= least)?;
            Some(real.iter().chain(path.strip_prefix(above).ok()?).collect())
        };
        path.ancestors().collect::<Vec<_>>().into_iter().rev().find_map(enter)
    }

    /// The share whose device serves `shared`. Apple's file server has one access mode per device.
    fn root_of<'a>(&'a self, shared: &'a Shared, features: Features) -> &'a Shared {
        let outer =
            self.0.iter().rfind(|outer| *outer != shared && shared.path.starts_with(&outer.path));
        let widens = |outer: &Shared| {
            (outer.access, shared.access) == (Access::ReadOnly, Access::Writable)
                && shared.path.is_dir()
        };
        match outer {
            Some(outer) if !(features.has_foreign_file_server && widens(outer)) => {
                self.root_of(outer, features)
            }
            _ => shared,
        }
    }

    /// The shares that have a device of their own, each with its tag.
    pub fn roots(&self, features: Features) -> impl Iterator<Item = (String, &Shared)> {
        let roots = self.0.iter().filter(move |shared| self.root_of(shared, features) == *shared);
        let kind = |root: &Shared| if root.is_temporary { "temp" } else { "share" };
        roots.enumerate().map(move |(index, root)| (format!("{}{index}", kind(root)), root))
    }

    /// The entries on `root`'s device, starting with `root`, each with its path relative to `root`.
    fn within<'a>(
        &'a self,
        root: &'a Shared,
        features: Features,
    ) -> impl Iterator<Item = (&'a Path, &'a Shared)> {
        let entries = self.0.iter().filter(move |shared| self.root_of(shared, features) == root);
        entries.filter_map(|shared| Some((shared.path.strip_prefix(&root.path).ok()?, shared)))
    }

    /// Whether a guest that was saved with the shares `other` can resume with these. It needs the
    /// same devices.
    pub fn fit_the_memory_of(&self, other: &Self, features: Features) -> bool {
        let paths =
            |all: &Self| all.roots(features).map(|(_, root)| root.path.clone()).collect::<Vec<_>>();
        if features.has_foreign_file_server { self == other } else { paths(self) == paths(other) }
    }

    /// Refuses a share that lies in the settings' or the machines' directory.
    pub fn refuse_state(&self, paths: &Paths) -> Result<()> {
        let state = [&paths.config, &paths.machines].map(|directory| paths::resolved(directory));
        for shared in self.0.iter().filter(|shared| shared.access != Access::Hidden) {
            if state.iter().any(|directory| shared.path.starts_with(directory)) {
                let path = shared.alias.display();
                bad_input!(
                    "cannot share {path}: it holds Slipway's own settings or keys. Share another directory, \
                     or undo it with `--mount {path}:off`"
                );
            }
        }
        Ok(())
    }

    /// Whether the driver's file server can enforce every access rule.
    pub fn can_be_enforced(&self, features: Features) -> bool {
        let is_uniform = |shared: &Shared| self.root_of(shared, features).access == shared.access;
        !features.has_foreign_file_server || self.0.iter().all(is_uniform)
    }

    pub fn guest_mounts(&self, features: Features) -> Vec<boot::Mount> {
        let mut mounts = Vec::new();
        for (tag, root) in self.roots(features) {
            let shown = |(_, shared): &(&Path, &Shared)| {
                shared.access != Access::Hidden && shared.path.is_dir()
            };
            for (source, shared) in self.within(root, features).filter(shown) {
                let has_alias = self.access(&shared.alias) == Access::Hidden;
                let targets = [Some(&shared.path), has_alias.then_some(&shared.alias)];
                mounts.extend(targets.into_iter().flatten().map(|target| boot::Mount {
                    tag: tag.clone(),
                    source: source.into(),
                    target: shared.place_in_guest(target),
                    is_read_only: shared.access == Access::ReadOnly,
                }));
            }
        }
        mounts.sort_by(|a, b| a.target.cmp(&b.target));
        mounts
    }

    /// The guest paths at which the guest itself must mask `hidden` directories, because its file
    /// server cannot hide them.
    pub fn covered_in_guest(&self, hidden: &[PathBuf], features: Features) -> Vec<PathBuf> {
        if !features.has_foreign_file_server {
            return Vec::new();
        }
        let mounts = self.guest_mounts(features);
        let mut covered = Vec::new();
        for (tag, root) in self.roots(features) {
            let parts = mounts.iter().filter(|mount| mount.tag == tag);
            let parts = parts.map(|mount| (root.path.join(&mount.source), mount.target.clone()));
            // A monitoring container that mounts `/` sees the whole share too.
            let whole = (root.path.clone(), Path::new(boot::SHARES).join(&tag));
            for (on_host, in_guest) in parts.chain([whole]) {
                let inside = hidden.iter().filter_map(|path| path.strip_prefix(&on_host).ok());
                let inside = inside.filter(|path| *path != "");
                covered.extend(inside.map(|path| in_guest.join(path)));
            }
        }
        covered
    }

    pub fn devices(
        &self,
        socket_directory: &Path,
        paths: &Paths,
        protected: &[PathBuf],
        is_rootless: bool,
        features: Features,
    ) -> Vec<slipway_share::Config> {
        let protected = protected.iter().filter(|path| self.access(path) == Access::Writable);
        let state = paths.state().into_iter().filter(|path| self.access(path) != Access::Hidden);
        let protected = protected.map(|path| (path.clone(), Access::ReadOnly));
        let guarded: Vec<_> = protected.chain(state.map(|path| (path, Access::Hidden))).collect();
        let owner = match is_rootless {
            true => (UID, UID),
            false => (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw()),
        };
        let device = |(tag, root): (String, &Shared)| {
            let guarded = guarded
                .iter()
                .filter_map(|(path, access)| Some((path.strip_prefix(&root.path).ok()?, *access)));
            let exceptions = guarded
                .chain(self.within(root, features).map(|(path, shared)| (path, shared.access)))
                .filter(|(path, _)| *path != "" && !features.has_foreign_file_server);
            let owners = self.within(root, features);
            let changes_socket = socket_directory.join(format!("{tag}.sock"));
            slipway_share::Config {
                any_owner: owners.map(|(path, shared)| (path.into(), shared.any_owner)).collect(),
                is_temporary: root.is_temporary,
                exceptions: exceptions.map(|(path, access)| (path.into(), access)).collect(),
                owner,
                ..slipway_share::Config::new(&tag, root.path.clone(), root.access, changes_socket)
            }
        };
        self.roots(features).map(device).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::model::backend::Features;

    /// Resolves `entries` in a directory with `home/{code,secret}`, `data`, and the symbolic links
    /// `home/out` and `link` to `data`.
    fn resolve(entries: &[&str]) -> (tempfile::TempDir, Result<Shares>) {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        for name in ["home/code", "home/secret/inner", "data"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        for name in ["home/out", "link"] {
            std::os::unix::fs::symlink(path("data"), path(name)).unwrap();
        }
        let shares = resolve_in(root.path(), entries);
        (root, shares)
    }

    fn resolve_in(root: &Path, entries: &[&str]) -> Result<Shares> {
        let mounts =
            entries.iter().map(|entry| root.join(entry).to_str().unwrap().parse().unwrap());
        Shares::resolve(Some(&root.join("home")), &mounts.collect::<Vec<_>>())
    }

    fn apples() -> Features {
        Features { has_foreign_file_server: true, ..Features::default() }
    }

    fn mounted(entries: &[&str]) -> Vec<String> {
        mounted_on(Features::default(), entries)
    }

    fn mounted_on(features: Features, entries: &[&str]) -> Vec<String> {
        let (root, shares) = resolve(entries);
        let show = |mount: boot::Mount| {
            let target = mount.target.strip_prefix(&root).unwrap().display();
            format!("{target} {}/{} {}", mount.tag, mount.source.display(), mount.is_read_only)
        };
        shares.unwrap().guest_mounts(features).into_iter().map(show).collect()
    }

    #[test]
    fn the_guest_covers_what_only_a_foreign_file_server_would_show() {
        let (root, shares) = resolve(&[]);
        let (root, shares) = (root.path(), shares.unwrap());
        let state = [root.join("home/state"), root.join("elsewhere")];
        let foreign = Features { has_foreign_file_server: true, ..Features::default() };
        let in_the_whole = Path::new(boot::SHARES).join("share0/state");
        assert_eq!(shares.covered_in_guest(&state, foreign), [state[0].clone(), in_the_whole]);
        assert!(shares.covered_in_guest(&state, Features::default()).is_empty());
    }

    #[test]
    fn entries_add_to_the_home_directory_or_narrow_it() {
        assert_eq!(mounted(&[]), ["home share0/ false"]);
        assert_eq!(mounted(&["home:off"]), [""; 0]);
        assert_eq!(mounted(&["home:off", "home/code"]), ["home/code share0/ false"]);
        assert_eq!(
            mounted(&["home:RO", "home/code:w", "home/secret:off", "link:ro"]),
            [
                "data share0/ true",
                "home share1/ true",
                "home/code share1/code false",
                "link share0/ true"
            ]
        );
    }

    #[test]
    fn apples_server_can_widen_a_share_but_not_narrow_it() {
        let widened = ["home:ro", "home/code:rw", "home/secret:ro"];
        assert!(resolve(&widened).1.unwrap().can_be_enforced(apples()));
        assert_eq!(
            mounted_on(apples(), &widened),
            ["home share0/ true", "home/code share1/ false", "home/secret share0/secret true"]
        );
        for narrowed in
            [&["home/secret:off"][..], &["home/code:ro"], &["home:ro", "home/secret:off"]]
        {
            let shares = resolve(narrowed).1.unwrap();
            assert!(shares.can_be_enforced(Features::default()));
            assert!(!shares.can_be_enforced(apples()));
        }
    }

    #[test]
    fn a_link_that_leaves_the_shares_and_comes_back_is_resolved_on_the_host() {
        let (root, shares) = resolve(&[]);
        let path = |name: &str| root.path().join(name);
        for (link, target) in [
            ("back", path("home/code")),
            ("home/far", path("back")),
            ("home/near", "code".into()),
            ("home/via", "far/.".into()),
        ] {
            std::os::unix::fs::symlink(target, path(link)).unwrap();
        }
        let in_guest = |name: &str| shares.as_ref().unwrap().in_guest(&path(name));
        for name in ["back/new", "home/far/new", "home/via/new"] {
            assert_eq!(in_guest(name), Some(path("home/code/new")), "{name}");
        }
        assert_eq!(in_guest("home/near/new"), Some(path("home/near/new")));
    }

    #[test]
    fn a_path_is_shared_only_if_what_it_leads_to_is() {
        let (root, shares) = resolve(&["home/secret:off"]);
        let in_guest = |name: &str| shares.as_ref().unwrap().in_guest(&root.path().join(name));
        assert_eq!(in_guest("home/code/new"), Some(root.path().join("home/code/new")));
        for name in ["home/out", "home/out/new", "home/secret/inner", "data", "homely"] {
            assert_eq!(in_guest(name), None, "{name}");
        }
    }

    #[test]
    fn what_cannot_be_shared_is_named() {
        for (entries, words) in [
            (&["missing"][..], "No such file"),
            (&["data:/elsewhere"], "at the same path"),
            (&["/usr"], "the guest's own files"),
            (&["/dev/null"], "the guest's own files"),
            (&["home/secret:off", "home/secret/inner"], "that is :off"),
            (&["/etc/passwd"], "not a directory"),
        ] {
            assert!(resolve(entries).1.unwrap_err().to_string().contains(words), "{entries:?}");
        }
    }

    #[test]
    fn a_link_keeps_its_name_only_where_the_guest_has_it() {
        let (root, shares) = resolve(&["data"]);
        let in_guest = |name: &str| shares.as_ref().unwrap().in_guest(&root.path().join(name));
        assert_eq!(in_guest("home/out"), Some(root.path().join("home/out")));
        assert_eq!(in_guest("link"), Some(root.path().canonicalize().unwrap().join("data")));

        std::os::unix::fs::symlink("/usr", root.path().join("system")).unwrap();
        assert!(Shared::blocker(&root.path().join("system")).is_some());
    }

    #[test]
    fn a_path_enters_a_share_before_any_link_in_that_is_followed() {
        let (root, shares) = resolve(&["data:ro"]);
        let (root, shares) = (root.path().canonicalize().unwrap(), shares.unwrap());
        let entered = |name: &str, least| shares.entered(&root.join(name), least);
        assert_eq!(entered("home/out/new", Access::Writable), Some(root.join("home/out/new")));
        assert_eq!(entered("link/new", Access::Writable), None);
        assert_eq!(entered("link/new", Access::ReadOnly), Some(root.join("data/new")));
    }

    #[test]
    fn there_is_a_limit_to_the_devices() {
        let root = tempfile::tempdir().unwrap();
        let mount = |number: usize| {
            let path = root.path().join(number.to_string());
            fs::create_dir(&path).map(|()| Mount::new(path, Access::Writable)).unwrap()
        };
        let mounts: Vec<_> = (0..=MAX_SHARES).map(mount).collect();
        assert!(
            Shares::resolve(None, &mounts[1..]).is_ok() && Shares::resolve(None, &mounts).is_err()
        );
    }

    #[test]
    fn saved_memory_needs_the_same_devices_and_on_a_mac_the_same_access() {
        let (root, saved) = resolve(&[]);
        let saved = saved.unwrap();
        let fits = |entry: &str| {
            let mount = root.path().join(entry).to_str().unwrap().parse().unwrap();
            let today = Shares::resolve(Some(&root.path().join("home")), &[mount]).unwrap();
            [Features::default(), apples()]
                .map(|features| today.fit_the_memory_of(&saved, features))
        };
        assert_eq!(
            ["home", "home:ro", "data"].map(fits),
            [[true, true], [true, false], [false, false]]
        );
    }

    #[test]
    fn slipways_own_directories_are_hidden() {
        let (root, shares) = resolve(&["home/secret:off"]);
        let [config, machines, cache] =
            ["home/config", "home/secret/inner", "data"].map(|name| root.path().join(name));
        let paths = Paths { config, machines, cache, helper: PathBuf::new() };
        let exceptions = |features| {
            shares
                .as_ref()
                .unwrap()
                .devices(root.path(), &paths, &[], false, features)
                .remove(0)
                .exceptions
        };
        assert_eq!(
            exceptions(Features::default()),
            [("config".into(), Access::Hidden), ("secret".into(), Access::Hidden)]
        );
        assert_eq!(exceptions(apples()), []);

        let paths = Paths { machines: root.path().join("home/code"), ..paths.clone() };
        let shares = shares.unwrap();
        let device = shares.devices(root.path(), &paths, &[], false, Features::default()).remove(0);
        assert!(device.exceptions.contains(&("code".into(), Access::Hidden)));
        assert!(shares.refuse_state(&paths).is_ok());
        assert!(resolve_in(root.path(), &["home/code:ro"]).unwrap().refuse_state(&paths).is_err());
    }
}
