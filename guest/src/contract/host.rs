use std::fs;
use std::path::{Path, PathBuf};

/// A Linux system to check, and the account that would run containers on it.
#[derive(Clone, Debug)]
pub struct Host {
    /// The path at which the system's `/` is found.
    pub root: PathBuf,
    pub user: String,
    pub uid: u32,
    pub home: PathBuf,
    /// Where the engine keeps images and containers.
    pub storage: PathBuf,
    /// The directories of the account's `PATH`.
    pub search_path: Vec<PathBuf>,
}

pub(super) struct Mount {
    pub file_system: String,
    pub options: Vec<String>,
}

impl Mount {
    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|present| present == option)
    }
}

impl Host {
    fn locate(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The trimmed text of a file, or nothing if it cannot be read.
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let bytes = fs::read(self.locate(path.as_ref())).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path.as_ref()).symlink_metadata().is_ok()
    }

    pub(super) fn find_program(&self, name: &str) -> Option<PathBuf> {
        let mut candidates = self.search_path.iter().map(|directory| directory.join(name));
        candidates.find(|path| self.locate(path).is_file())
    }

    pub(super) fn names_in(&self, directory: &str) -> Vec<String> {
        let entries =
            fs::read_dir(self.locate(Path::new(directory))).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }

    pub(super) fn sysctl(&self, name: &str) -> Option<u64> {
        self.read(format!("/proc/sys/{}", name.replace('.', "/"))).parse().ok()
    }

    pub(super) fn kernel_release(&self) -> String {
        self.read("/proc/sys/kernel/osrelease")
    }

    pub(super) fn is_in_container(&self) -> bool {
        ["/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"]
            .iter()
            .any(|marker| self.has(marker))
    }

    pub fn file_system_of(&self, path: &Path) -> Option<String> {
        self.mount_of(path).map(|mount| mount.file_system)
    }

    /// The mount that holds `path`.
    pub(super) fn mount_of(&self, path: &Path) -> Option<Mount> {
        let table = self.read("/proc/self/mountinfo");
        let mounts = table.lines().filter_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let point = mount.split(' ').nth(4)?.replace("\\040", " ");
            let mut fields = file_system.split(' ');
            let file_system = fields.next()?.to_owned();
            let options = fields.nth(1)?;
            let options = options.split(',').map(str::to_owned).collect();
            path.starts_with(&point).then_some((point.len(), Mount { file_system, options }))
        });
        // Of two mounts at one point, the later hides the earlier, and `max_by_key` takes the
        // later.
        mounts.max_by_key(|(depth, _)| *depth).map(|(_, mount)| mount)
    }
}
