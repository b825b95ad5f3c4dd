//! `cache`: each run unpacks its own copy, and one that succeeds replaces the stored one whole. So
//! runs that overlap never see each other's half-written files.

use std::fs;
use std::path::Path;

use anyhow::Result;
use slipway_guest::boot::DATA_DISK;
use slipway_images::{Progress, Silent};

use crate::agent::Input;
use crate::engine::EngineApi;
use crate::integrations::ssh;
use crate::platform::files;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record, caches};

/// Takes the cache's path, its place on the data disk, and whether to seed it with the path's
/// contents. A fork has run this script before, but loses the mount if it boots.
const MOUNT: &str = r#"mkdir -p "$1"
    if [[ ! -d $2 ]]; then
        mkdir -p "$2"; chmod 777 "$2"
        [[ $3 == false ]] || cp -a "$1/." "$2"
    fi
    [[ $1 -ef $2 ]] || mount --bind "$2" "$1"
    touch "$2.mark""#;
const UNPACK: &str = r#"tar --extract --numeric-owner --same-permissions --directory "$1" ||
        { find "$1" -mindepth 1 -delete; exit 1; }
    touch "$1.mark""#;
/// Writes the cache as a tar archive, or nothing if the cache is unchanged.
const PACK: &str = r#"[[ -z $(find "$0" -cnewer "$0.mark" -print -quit) ]] ||
    tar --create --format=posix --sparse --numeric-owner --directory "$0" ."#;

fn places(record: &Record) -> impl Iterator<Item = (&Path, String)> {
    let all = record.spec.caches.iter().enumerate();
    all.map(|(index, path)| (path.as_path(), format!("{DATA_DISK}/caches/{index}")))
}

pub async fn mount(machine: &Machine, record: &Record) -> Result<()> {
    let EngineApi { agent, engine, .. } = EngineApi::of(machine, record);
    for (path, place) in places(record) {
        // Files from `provision` seed the cache. A share's files belong to the host, and do not.
        let is_kept = record.in_guest(path).is_none().to_string();
        agent.run(engine.script(MOUNT, &[&path.to_string_lossy(), &place, &is_kept])).await?;
    }
    Ok(())
}

pub async fn restore(
    machine: &Machine,
    record: &Record,
    paths: &Paths,
    reporter: &Reporter,
) -> Result<()> {
    mount(machine, record).await?;
    let EngineApi { agent, engine, .. } = EngineApi::of(machine, record);
    for (path, place) in places(record) {
        let archive = caches::archive(paths, &record.isolation.directory, path);
        let Ok(input) = Input::file(&archive, &Silent).await else { continue };
        reporter.step(&format!("Restoring the cache {}", path.display()));
        reporter.say(&match agent.feed(engine.script(UNPACK, &[&place]), input).await {
            Ok(_) => format!("The cache {} is restored.", path.display()),
            Err(cause) => {
                let _ = fs::remove_file(archive);
                format!("warning: the cache {} starts empty: {cause:#}", path.display())
            }
        });
    }
    Ok(())
}

/// A cache only saves time, so a failure to save it does not fail the run.
pub async fn save(machine: &Machine, record: &Record, paths: &Paths, reporter: &Reporter) {
    for (path, place) in places(record) {
        let save = async {
            files::create_private_directory(&caches::directory(paths))?;
            let archive = files::temporary_in(&caches::directory(paths))?;
            let argv = ["sudo", "bash", "-ec", PACK, &place].map(String::from);
            ssh::transfer(machine, &argv, None, Some(archive.as_file().try_clone()?)).await?;
            if archive.as_file().metadata()?.len() > 0 {
                archive.as_file().sync_all()?;
                archive.persist(caches::archive(paths, &record.isolation.directory, path))?;
            }
            anyhow::Ok(())
        };
        if let Err(cause) = save.await {
            reporter.say(&format!("warning: the cache {} is not saved: {cause:#}", path.display()));
        }
    }
}
