//! What comes back from a sandbox to the host's files: `--output`, and `sandbox cp`.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use slipway_share::Access;

use crate::config::shares::Shares;
use crate::model::error::bad_input;
use crate::ops::guest_files::GuestDirectory;
use crate::ops::resolve::ResolvedConfig;
use crate::platform::paths;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};

/// Fails if the host would follow a link that a guest, or a stranger's project, may have made.
pub fn check_for_links(path: &Path, shares: &Shares) -> Result<()> {
    let inside = shares.entered(&paths::cleaned(path)?, Access::ReadOnly).unwrap_or_default();
    if let Some(link) = inside.ancestors().find(|own| own.is_symlink()) {
        bad_input!(
            "{} is a link in a shared directory; remove it, or name where it leads",
            link.display()
        );
    }
    Ok(())
}

/// Whether a link at this depth of a tree stays within that, if all the others in it do. A `..`
/// after a name could go back from wherever that name leads.
fn stays_within(target: &Path, depth: usize) -> bool {
    let parts = || target.components().filter(|own| *own != Component::CurDir);
    let upward = parts().take_while(|own| *own == Component::ParentDir).count();
    upward < depth && parts().skip(upward).all(|own| matches!(own, Component::Normal(_)))
}

fn is_protected(path: &Path, protected: &[PathBuf]) -> bool {
    // Many file systems ignore case.
    let folded = |own: &Path| PathBuf::from(own.as_os_str().to_ascii_lowercase());
    let path = folded(path);
    path.ends_with(".git") || protected.iter().any(|own| path.starts_with(folded(own)))
}

/// Takes out of `copy`, which is to become `target`, what the host would follow or run. Returns those.
fn remove_dangers(copy: &Path, target: &Path, protected: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    let mut pending = vec![(copy.to_owned(), target.to_owned(), 0)];
    while let Some((path, target, depth)) = pending.pop() {
        let is_directory = path.symlink_metadata()?.is_dir();
        // A link in place of a directory would change where a protected path in that leads.
        let replaces_the_way =
            !is_directory && protected.iter().any(|own| own.starts_with(&target));
        if is_protected(&target, protected)
            || replaces_the_way
            || fs::read_link(&path).is_ok_and(|own| !stays_within(&own, depth))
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

/// Copies the guest's `source` to the host's `target`, whose directory is free of links.
pub async fn fetch(
    machine: &Machine,
    record: &Record,
    (source, target): (&Path, &Path),
    reporter: &Reporter,
) -> Result<()> {
    let mut removed = Vec::new();
    let screen = |copy: &Path| {
        remove_dangers(copy, target, &record.isolation.protected).map(|own| removed = own)
    };
    let source = source.to_string_lossy();
    let outcome = GuestDirectory::root_of(machine).get(&source, target, screen).await;
    if let Some(first) = removed.iter().min() {
        let others = Some(removed.len() - 1)
            .filter(|count| *count > 0)
            .map(|own| format!(" and {own} more"));
        reporter.say(&format!(
            "warning: {}{} stayed in the sandbox, as do links that lead out of a copy, and what git or \
             Slipway would obey.",
            first.display(),
            others.unwrap_or_default()
        ));
    }
    outcome
}

/// Each is relative to the working directory.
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
                bad_input!("git or Slipway would obey {}; name another output", given.display());
            }
            check_for_links(&path.with_file_name(""), &resolved.shares)?;
            Ok(relative.into())
        };
        paths.iter().map(relative).collect::<Result<_>>().map(Self)
    }

    /// Puts them below `directory`. One that fails does not keep the others back.
    pub async fn bring_back(
        &self,
        machine: &Machine,
        record: &Record,
        directory: &Path,
        reporter: &Reporter,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for relative in &self.0 {
            let [source, target] = [&record.isolation.directory, directory]
                .map(|own| own.iter().chain(relative).collect::<PathBuf>());
            let copy = async {
                // An earlier output may have brought a link.
                check_for_links(&target.with_file_name(""), &record.shares)?;
                fs::create_dir_all(target.with_file_name(""))?;
                fetch(machine, record, (&source, &target), reporter).await
            };
            let copied =
                copy.await.with_context(|| format!("cannot bring back {}", source.display()));
            outcome = outcome.and(copied);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_that_leads_out_and_nothing_that_git_obeys_comes_back() {
        let copy = tempfile::tempdir().unwrap();
        let path = |name: &str| copy.path().join(name);
        ["bin", "lib/.GIT", "hooks"].iter().for_each(|own| fs::create_dir_all(path(own)).unwrap());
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
        assert_eq!(removed, expected.map(|own| Path::new("/out").join(own)));
        assert!(expected.iter().all(|own| path(own).symlink_metadata().is_err()));
        assert_eq!(
            remove_dangers(&path("here"), "/out".as_ref(), &[]).unwrap(),
            [Path::new("/out")]
        );
    }
}
