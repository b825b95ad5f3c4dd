//! A kind configuration's `extraMounts`. They follow the rule for bind mounts, except that a
//! read-only one may be a copy of a path that is not shared.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use slipway_guest::binds::NODE_COPIES;
use slipway_guest::boot::UID;
use slipway_images::Progress;
use tempfile::NamedTempFile;

use super::Clusters;
use crate::agent::Input;
use crate::config::cluster::kind_config::KindConfig;
use crate::config::cluster::plan::Plan;
use crate::model::error::bad_input;
use crate::platform::copies::{self, Selection};
use crate::platform::paths::cleaned;
use crate::store::Machine;
use crate::store::binds::{self, Binds, Source};

/// The kubelet needs the statistics of a local file system there.
const KUBELET_DIRECTORY: &str = "/var/lib/kubelet";
/// The copy keeps its inode, which running nodes have mounted.
const UNPACK: &str = r#"fresh=$(mktemp -d -p /var/tmp); trap 'rm -rf "$fresh"' EXIT
    tar -xp --no-same-owner -C "$fresh"; chown -hR "$2:$2" "$fresh"
    mkdir -p "${1%/*}"
    if [[ -d $fresh/copy ]]; then source=$fresh/copy/; else source=$fresh/copy; fi
    [[ -d $1 && -d $source || -f $1 && -f $source ]] || rm -rf "$1"
    rsync -a --inplace --checksum --delete "$source" "$1""#;

fn copy_of(path: &Path) -> PathBuf {
    Path::new(NODE_COPIES).iter().chain(path.iter().skip(1)).collect()
}

/// Writes the tar archive from which the guest makes its copy of `source`.
pub fn pack(source: &Path, binds: &Binds, archive: &File) -> Result<()> {
    let selection = Selection { is_hidden: &|path| binds.is_hidden(path), is_public: false };
    copies::pack(source, "copy".as_ref(), &selection, BufWriter::new(archive))
        .with_context(|| format!("cannot copy {} for `extraMounts`", source.display()))
}

/// The guest's path for the source of a mount.
fn settled_source(
    machine: &Machine,
    binds: &Binds,
    path: &Path,
    is_read_only: bool,
) -> Result<PathBuf> {
    let path = cleaned(path)?;
    match binds.source(&path, is_read_only) {
        Source::Shared(shared) => Ok(shared),
        Source::OfTheGuest | Source::Copied => Ok(path),
        Source::Unshared if is_read_only => Ok(copy_of(&path)),
        Source::Unshared if path.is_file() => bad_input!(
            "in `extraMounts`: {} is not shared with the machine; add `readOnly: true`, and the node \
             gets a copy of it",
            path.display()
        ),
        Source::Unshared | Source::Hidden => {
            bad_input!("in `extraMounts`: {}", binds::refusal(machine, &path))
        }
    }
}

impl Plan {
    /// Refuses a mount that the nodes cannot have.
    pub fn check_mounts(&self, machine: &Machine, binds: &Binds) -> Result<()> {
        for source in self.config.sources_of(KUBELET_DIRECTORY.as_ref()) {
            if !matches!(binds.source(&cleaned(source)?, false), Source::OfTheGuest) {
                bad_input!(
                    "in `extraMounts`: the kubelet cannot keep {KUBELET_DIRECTORY} in {}, which is the \
                     host's; remove that entry, and the node keeps the directory on the machine's disk",
                    source.display()
                );
            }
        }
        let mut mounts = self.config.mounts();
        mounts.try_for_each(|(path, is_read_only)| {
            settled_source(machine, binds, path, is_read_only).map(drop)
        })
    }

    /// The host's paths of which the nodes get copies.
    pub fn copied_mounts(&self, binds: &Binds) -> BTreeSet<PathBuf> {
        let read_only = self.config.mounts().filter(|(_, is_read_only)| *is_read_only);
        let paths = read_only.filter_map(|(path, _)| cleaned(path).ok());
        paths.filter(|path| matches!(binds.source(path, true), Source::Unshared)).collect()
    }
}

impl Clusters<'_> {
    /// Points each mount at the guest's path for it, or refuses it.
    pub(super) fn settle_mounts(&self, config: &mut KindConfig) -> Result<()> {
        let binds = Binds::of(self.record);
        config.map_mounts(|path, is_read_only| {
            settled_source(self.machine, &binds, path, is_read_only)
        })
    }

    /// Refreshes a cluster's copies, and removes those whose paths the user has since hidden.
    pub(super) async fn refresh_copies(&self, sources: &BTreeSet<PathBuf>) -> Result<()> {
        let binds = Binds::of(self.record);
        let engine = self.api.engine;
        let owner = if engine.features().is_rootless { UID } else { 0 };
        for source in sources {
            let target = copy_of(source).to_string_lossy().into_owned();
            if binds.is_hidden(source) {
                self.api.agent.run(engine.command(&["rm", "-rf", &target])).await?;
                bad_input!("in `extraMounts`: {}", binds::refusal(self.machine, source));
            }
            self.reporter.step(&format!("Copying {}", source.display()));
            let archive = NamedTempFile::new_in(&self.machine.directory)?;
            pack(source, &binds, archive.as_file())?;
            let unpack = engine.script(UNPACK, &[&target, &owner.to_string()]);
            self.api.agent.feed(unpack, Input::file(archive.path(), self.reporter).await?).await?;
        }
        Ok(())
    }
}
