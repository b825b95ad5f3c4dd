//! `sandbox cp`.

use std::path::Path;

use anyhow::{Context, Result};
use slipway_share::Access;

use crate::config::values::Name;
use crate::engine::EngineApi;
use crate::ops::Slipway;
use crate::ops::sandbox::named::working_directory;
use crate::ops::sandbox::run::outputs;
use crate::ops::storage::guest_files::{self, GuestDirectory};
use crate::platform::paths;
use crate::store::{Machine, Record};

impl Slipway {
    /// Copies a file or a directory of the host to `target` in a sandbox, as `cp -r` does.
    pub async fn copy_to_sandbox(&self, source: &Path, name: &Name, target: &Path) -> Result<()> {
        let (machine, record, _in_use) = self.enter_sandbox(name).await?;
        let in_guest = working_directory(&record).join(target);
        let copy = async {
            match record.shares.entered(&paths::cleaned(source)?, Access::Writable) {
                Some(shared) if guest_files::means_contents(source) => {
                    copy_in_guest(&machine, &record, &shared.join("."), &in_guest).await
                }
                Some(shared) => copy_in_guest(&machine, &record, &shared, &in_guest).await,
                None => {
                    outputs::check_for_links(source, &record.shares)?;
                    GuestDirectory::root_of(&machine).put(source, &in_guest.to_string_lossy()).await
                }
            }
        };
        copy.await.with_context(|| {
            format!("cannot copy {} to {name}:{}", source.display(), target.display())
        })
    }

    /// Copies a file or a directory of a sandbox to `target` on the host, as `cp -r` does.
    pub async fn copy_from_sandbox(&self, name: &Name, source: &Path, target: &Path) -> Result<()> {
        let (machine, record, _in_use) = self.enter_sandbox(name).await?;
        let in_guest = working_directory(&record).join(source);
        let copy = async {
            let mut target = paths::cleaned(target)?;
            if let Some(shared) = record.shares.entered(&target, Access::Writable) {
                return copy_in_guest(&machine, &record, &in_guest, &shared).await;
            }
            if target.is_dir() && !guest_files::means_contents(source) {
                target.extend(in_guest.file_name());
            }
            outputs::check_for_links(&target, &record.shares)?;
            outputs::fetch(
                &machine,
                &record,
                (&in_guest, &paths::resolved(&target)),
                &self.reporter,
            )
            .await
        };
        copy.await.with_context(|| {
            format!("cannot copy {name}:{} to {}", source.display(), target.display())
        })
    }
}

/// Copies inside the guest. On a path that the guest can write, the host would follow any symbolic
/// link that the guest had planted.
async fn copy_in_guest(
    machine: &Machine,
    record: &Record,
    source: &Path,
    target: &Path,
) -> Result<()> {
    let EngineApi { agent, engine, .. } = EngineApi::of(machine, record);
    let [source, target] = [source, target].map(Path::to_string_lossy);
    let copy = ["cp", "-RH", "--preserve=mode,timestamps", "--", &source, &target];
    agent.run(engine.command(&copy)).await.map(drop)
}
