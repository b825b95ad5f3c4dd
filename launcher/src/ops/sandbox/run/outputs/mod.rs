//! What comes back from a sandbox to the host's files: `--output`, and `sandbox cp`.

mod baseline;
mod changes;

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use slipway_share::Access;

use self::baseline::{Baseline, Conflict};
use self::changes::Changes;
use crate::config::shares::Shares;
use crate::model::error::bad_input;
use crate::ops::settings::resolve::ResolvedConfig;
use crate::ops::storage::guest_files::GuestDirectory;
use crate::platform::paths::{self, Paths};
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};

const MAX_CONFLICTS_SHOWN: usize = 20;

/// Unlike `join`, it adds no slash for an empty path. With a slash, the host would follow a
/// symbolic link.
fn below(root: &Path, relative: &Path) -> PathBuf {
    let parts = relative.components().filter(|part| *part != Component::CurDir);
    root.components().chain(parts).collect()
}

/// Fails if the host would follow a symbolic link that a guest or an untrusted project may have
/// created.
pub fn check_for_links(path: &Path, shares: &Shares) -> Result<()> {
    let inside = shares.entered(&paths::cleaned(path)?, Access::ReadOnly).unwrap_or_default();
    if let Some(link) = inside.ancestors().find(|part| part.is_symlink()) {
        bad_input!(
            "{} is a symbolic link in a shared directory; remove it, or use its target's path",
            link.display()
        );
    }
    Ok(())
}

/// Whether a symbolic link at `depth` stays inside its tree, assuming that all other links do. A
/// `..` after a name could go back from wherever that name leads.
fn stays_within(target: &Path, depth: usize) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let upward = parts().take_while(|part| *part == Component::ParentDir).count();
    upward < depth && parts().skip(upward).all(|part| matches!(part, Component::Normal(_)))
}

fn is_protected(path: &Path, protected: &[PathBuf]) -> bool {
    // Many file systems ignore case.
    let folded = |path: &Path| PathBuf::from(path.as_os_str().to_ascii_lowercase());
    let path = folded(path);
    path.ends_with(".git") || protected.iter().any(|guarded| path.starts_with(folded(guarded)))
}

/// Removes escaping symbolic links and protected files from `copy`, which will become `target`.
/// Returns the removed paths, as they would be under `target`.
fn remove_dangers(copy: &Path, target: &Path, protected: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    let mut pending = vec![(copy.to_owned(), target.to_owned(), 0)];
    while let Some((path, target, depth)) = pending.pop() {
        let is_directory = path.symlink_metadata()?.is_dir();
        // A link in place of a directory would redirect the protected paths below it.
        let replaces_the_way =
            !is_directory && protected.iter().any(|guarded| guarded.starts_with(&target));
        if is_protected(&target, protected)
            || replaces_the_way
            || fs::read_link(&path).is_ok_and(|link| !stays_within(&link, depth))
        {
            if is_directory { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
            removed.push(target);
        } else if is_directory {
            for entry in fs::read_dir(&path)? {
                let name = entry?.file_name();
                pending.push((path.join(&name), target.join(&name), depth + 1));
            }
        }
    }
    Ok(removed)
}

/// Copies the guest's `source` to the host's `target`, whose directory is free of symbolic links.
pub async fn fetch(
    machine: &Machine,
    record: &Record,
    (source, target): (&Path, &Path),
    reporter: &Reporter,
) -> Result<()> {
    let mut removed = Vec::new();
    let screen = |copy: &Path| -> io::Result<()> {
        removed = remove_dangers(copy, target, &record.isolation.protected)?;
        Ok(())
    };
    let source = source.to_string_lossy();
    let outcome = GuestDirectory::root_of(machine).get(&source, target, screen).await;
    warn_of_removed(&removed, reporter);
    outcome
}

fn warn_of_removed(removed: &[PathBuf], reporter: &Reporter) {
    let Some(first) = removed.iter().min() else { return };
    let others = match removed.len() - 1 {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    reporter.say(&format!(
        "warning: {}{others} stayed in the sandbox. Slipway does not copy back symbolic links \
         that point outside the copy, or files that your host would execute or trust.",
        first.display()
    ));
}

/// The paths given with `--output`, relative to the working directory.
pub struct Outputs(Vec<PathBuf>);

impl Outputs {
    pub fn new(paths: &[PathBuf], resolved: &ResolvedConfig) -> Result<Self> {
        let isolation = &resolved.isolation;
        let relative = |given: &PathBuf| {
            let path = paths::cleaned(given)?;
            let Ok(relative) = path.strip_prefix(&isolation.directory) else {
                bad_input!(
                    "the output {} is not in the working directory; name one that is",
                    given.display()
                );
            };
            if is_protected(&path, &isolation.protected) {
                bad_input!(
                    "git or Slipway would execute or trust {}; choose another output",
                    given.display()
                );
            }
            check_for_links(&path.with_file_name(""), &resolved.shares)?;
            Ok(relative.into())
        };
        paths.iter().map(relative).collect::<Result<_>>().map(Self)
    }

    /// Records the host's state of each output below `directory`. Call it just before the command.
    pub async fn watch(
        &self,
        machine: &Machine,
        record: &Record,
        directory: &Path,
        paths: &Paths,
    ) -> Result<Watched> {
        let working_directory = &record.isolation.directory;
        // Mounts inside the copy follow `mounts`, and Slipway's state is hidden from the guest, so
        // neither is copied back.
        let mounts = record.shares.0.iter().map(|shared| shared.path.clone());
        let is_inside =
            |path: &PathBuf| path.starts_with(working_directory) && path != working_directory;
        let mut protected = record.isolation.protected.clone();
        protected.extend(mounts.chain(paths.state()).filter(is_inside));

        let mut outputs: Vec<Output> = Vec::new();
        let mut sorted: Vec<&PathBuf> = self.0.iter().collect();
        sorted.sort();
        for relative in sorted {
            let source = below(working_directory, relative);
            // The outer output would make its changes look like the user's.
            if outputs.iter().any(|outer| source.starts_with(&outer.source)) {
                continue;
            }
            let target = below(directory, relative);
            let baseline = Baseline::take(target.clone(), &protected)
                .with_context(|| format!("cannot read the output {}", target.display()))?;
            let at_start = match baseline.has_root() && source == target {
                true => Some(Changes::ask(machine, record, &source, false).await?),
                false => None,
            };
            outputs.push(Output { source, baseline, at_start });
        }
        Ok(Watched { outputs, protected })
    }
}

struct Output {
    /// Its path in the guest.
    source: PathBuf,
    baseline: Baseline,
    /// What the command could see. A directory that `provision` made hides the host's later files.
    at_start: Option<Changes>,
}

/// The outputs of a command that has begun.
pub struct Watched {
    outputs: Vec<Output>,
    protected: Vec<PathBuf>,
}

impl Watched {
    /// Applies the run's changes to the host. If one output fails, the others are still applied.
    pub async fn bring_back(
        &self,
        machine: &Machine,
        record: &Record,
        reporter: &Reporter,
    ) -> Result<()> {
        let mut outcome = Ok(());
        let mut conflicts = Vec::new();
        for output in &self.outputs {
            let source = &output.source;
            let applied = self.apply(machine, record, output, reporter).await;
            let applied = applied.map(|found| conflicts.extend(found));
            outcome = outcome
                .and(applied.with_context(|| format!("cannot bring back {}", source.display())));
        }
        if conflicts.is_empty() {
            return outcome;
        }
        if let Err(cause) = outcome {
            reporter.say(&format!("error: {cause:#}"));
        }
        bail!(describe(&conflicts))
    }

    async fn apply(
        &self,
        machine: &Machine,
        record: &Record,
        output: &Output,
        reporter: &Reporter,
    ) -> Result<Vec<Conflict>> {
        let Output { source, baseline, at_start } = output;
        let target = baseline.root.as_path();
        let parent = target.with_file_name("");
        let changes = Changes::ask(machine, record, source, source.as_path() != target).await?;
        let is_deleted = |path: &Path| {
            changes.is_deleted(path) && at_start.as_ref().is_none_or(|seen| seen.has(path))
        };
        check_for_links(&parent, &record.shares)?;
        let Some(is_directory) = changes.is_directory() else {
            ensure!(baseline.has_root() && is_deleted(Path::new("")), "there is no such path");
            return Ok(baseline.delete(is_deleted)?);
        };

        fs::create_dir_all(&parent)?;
        // A rename needs both paths on one file system.
        let stays_a_directory = is_directory && target.is_dir() && !target.is_symlink();
        let place = if stays_a_directory { target } else { parent.as_path() };
        let scratch = tempfile::Builder::new().prefix(".slipway-").tempdir_in(place)?;
        // The user has edited a file since `provision` wrote its copy.
        let is_outdated = |path: &Path| {
            let prepared = at_start.as_ref().and_then(|seen| changes.prepared_at(path, seen));
            prepared.is_some_and(|time| baseline.is_newer(path, time))
        };
        // Nothing is deleted until all new files have arrived.
        let written = changes.fetch(machine, scratch.path(), is_outdated).await?;
        if let Some(written) = &written {
            warn_of_removed(&remove_dangers(written, target, &self.protected)?, reporter);
        }
        let mut conflicts = baseline.delete(is_deleted)?;
        if let Some(written) = &written {
            conflicts.extend(baseline.write(written)?);
        }
        Ok(conflicts)
    }
}

fn describe(conflicts: &[Conflict]) -> String {
    let mut lines = vec![
        "these files were changed both on the host and by the run. The host's versions are kept; \
         merge each by hand:"
            .to_owned(),
    ];
    for Conflict { path, runs_version } in conflicts.iter().take(MAX_CONFLICTS_SHOWN) {
        lines.push(match runs_version {
            Some(kept) => format!("  {}: the run's version is {}", path.display(), kept.display()),
            None => format!("  {}: the run deleted it", path.display()),
        });
    }
    if conflicts.len() > MAX_CONFLICTS_SHOWN {
        let count = conflicts.len() - MAX_CONFLICTS_SHOWN;
        lines.push(format!("  and {count} more; the run's versions are named *.sandbox-NUMBER"));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_that_leads_out_and_nothing_that_git_obeys_comes_back() {
        let copy = tempfile::tempdir().unwrap();
        let path = |name: &str| copy.path().join(name);
        ["bin", "lib/.GIT", "hooks"]
            .iter()
            .for_each(|name| fs::create_dir_all(path(name)).unwrap());
        for (link, target) in [
            ("bin/tool", "./../lib/tool"),
            ("here", "."),
            ("absolute", "/etc"),
            ("bin/above", "../../key"),
            ("roundabout", "here/.."),
            ("scripts", "bin"),
        ] {
            symlink(target, path(link)).unwrap();
        }
        let protected = ["/out/Hooks", "/out/scripts/check"].map(PathBuf::from);
        let mut removed = remove_dangers(copy.path(), "/out".as_ref(), &protected).unwrap();
        removed.sort();
        let expected = ["absolute", "bin/above", "hooks", "lib/.GIT", "roundabout", "scripts"];
        assert_eq!(removed, expected.map(|name| Path::new("/out").join(name)));
        assert!(expected.iter().all(|name| path(name).symlink_metadata().is_err()));
        assert_eq!(
            remove_dangers(&path("here"), "/out".as_ref(), &[]).unwrap(),
            [Path::new("/out")]
        );
    }
}
