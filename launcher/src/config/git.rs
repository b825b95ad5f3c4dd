//! The files by which a guest could make the host's git run a program.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use super::anchored;
use crate::platform::paths::resolved;

const MAX_REPOSITORIES: usize = 256;
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);
/// These stay read-only even if the user has made the rest of `.git` writable.
const RUN_BY_GIT: [&str; 5] = ["commondir", "config", "config.worktree", "hooks", "modules"];

/// Runs git with a timeout, because a guest may have replaced a repository's config with a FIFO.
fn output_in_time(mut git: Command) -> Option<Vec<u8>> {
    let mut child = git.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let output = child.stdout.take()?;
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        sender.send(output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).map(|_| bytes))
    });
    let bytes = receiver.recv_timeout(TIMEOUT);
    let _ = child.kill().and_then(|()| child.wait());
    bytes.ok()?.ok()
}

/// Returns git's output, split at `separator`. It is empty on a host without git, which runs no
/// hooks either.
fn ask_git(directory: &Path, arguments: &[&str], separator: u8) -> Vec<Vec<u8>> {
    let mut git = Command::new("git");
    git.args(arguments).current_dir(directory).stdin(Stdio::null());
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE");
    let output = output_in_time(git).unwrap_or_default();
    output
        .split(|byte| *byte == separator)
        .filter(|piece| !piece.is_empty())
        .map(Vec::from)
        .collect()
}

fn path_in(directory: &Path, bytes: &[u8]) -> Option<PathBuf> {
    anchored(OsStr::from_bytes(bytes).as_ref(), directory).ok()
}

/// Splits an entry of `git config --null --list`.
fn key_and_value(entry: &[u8]) -> Option<(String, &[u8])> {
    let (key, value) = entry.split_at(entry.iter().position(|byte| *byte == b'\n')?);
    Some((String::from_utf8_lossy(key).into(), &value[1..]))
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns the paths to protect in one repository, including all of `.git`. With a damaged `HEAD`
/// there, git would treat the work tree as a bare repository. A new index entry could lead git into
/// another repository.
fn of_repository(top: &Path) -> Vec<PathBuf> {
    let named = ask_git(top, &["rev-parse", "--git-dir", "--git-common-dir"], b'\n');
    let mut paths: Vec<PathBuf> = named.iter().filter_map(|line| path_in(top, line)).collect();
    paths.push(top.join(".git"));
    let mut hooks: Vec<PathBuf> = paths.iter().map(|path| path.join("hooks")).collect();
    let inner: Vec<_> =
        paths.iter().flat_map(|path| RUN_BY_GIT.map(|name| path.join(name))).collect();
    paths.extend(inner.into_iter().chain([top.join(".gitmodules")]));

    let config = ask_git(top, &["config", "--null", "--list", "--show-origin"], 0);
    for [origin, entry] in config.as_chunks().0 {
        let file = origin.strip_prefix(b"file:").and_then(|name| path_in(top, name));
        let Some((file, (key, value))) = file.zip(key_and_value(entry)) else { continue };
        if key == "core.hookspath" {
            hooks.extend(path_in(top, value));
        } else if key.starts_with("include") && key.ends_with(".path") {
            paths.extend(path_in(&file.with_file_name(""), value));
        }
        paths.push(file);
    }
    for directory in hooks {
        // Hooks are often symbolic links into the work tree. Each Husky hook in `_` runs the script
        // of the same name in the parent directory.
        paths.extend(entries(&directory));
        paths.push(if directory.ends_with("_") { directory.with_file_name("") } else { directory });
    }
    // Hooks at the top of the work tree are protected one by one.
    paths.iter().map(|path| resolved(path)).filter(|path| !top.starts_with(path)).collect()
}

fn submodules(top: &Path) -> Vec<PathBuf> {
    if !top.join(".gitmodules").exists() {
        return Vec::new();
    }
    let config = ask_git(top, &["config", "--null", "--list", "--file", ".gitmodules"], 0);
    let entries = config.iter().filter_map(|entry| key_and_value(entry));
    let paths = entries.filter(|(key, _)| key.ends_with(".path"));
    paths.filter_map(|(_, path)| path_in(top, path)).map(|path| resolved(&path)).collect()
}

/// Returns the paths to protect for the repository that contains `directory`, the repositories
/// directly in it, and their submodules. `directory` must contain no symbolic links.
pub fn executed_files(directory: &Path) -> BTreeSet<PathBuf> {
    let has_repository = |path: &PathBuf| path.join(".git").exists();
    let around = directory.ancestors().map(PathBuf::from).find(has_repository);
    let mut files = BTreeSet::new();
    if around.as_ref().is_some_and(|top| top != directory) {
        // If a guest created either of these, git would stop searching the parent directories.
        files.extend([".git", "HEAD"].map(|name| directory.join(name)));
    }
    let within = entries(directory).filter(has_repository).map(|path| resolved(&path));
    let mut pending: Vec<PathBuf> = within.chain(around).collect();
    let mut seen = BTreeSet::new();
    while let Some(top) = pending.pop() {
        files.insert(top.join(".git"));
        if has_repository(&top) && seen.len() < MAX_REPOSITORIES && seen.insert(top.clone()) {
            files.extend(of_repository(&top));
            pending.extend(submodules(&top));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_and_settings_are_found_wherever_the_repository_keeps_them() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let script = "git init -q . && git init -q nested && mkdir -p .git/hooks scripts part
            git config core.hooksPath .husky/_ && git config include.path ../absent.config
            git config -f .gitmodules submodule.lib.path vendor/lib
            touch scripts/check scripts/build && ln -s ../../scripts/check .git/hooks/pre-commit";
        assert!(
            Command::new("sh").args(["-ec", script]).current_dir(&top).status().unwrap().success()
        );
        let covers = |shared: &str, names: &str| -> Vec<bool> {
            let files = executed_files(&top.join(shared).components().collect::<PathBuf>());
            names
                .split(' ')
                .map(|name| files.iter().any(|file| top.join(name).starts_with(file)))
                .collect()
        };
        let executed = ".git/index .husky/pre-commit absent.config scripts/check .gitmodules \
            vendor/lib/.git nested/.git/config";
        assert_eq!(covers("", executed), [true; 7]);
        assert_eq!(covers("", "scripts/build vendor/lib/file nested/file part/HEAD"), [false; 4]);
        assert_eq!(covers("part", "part/.git part/HEAD part/file"), [true, true, false]);
    }
}
