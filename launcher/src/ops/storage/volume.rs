//! `volume`: the files of the engine's volumes.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;

use crate::engine::{Container, EngineApi};
use crate::model::error::{ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::storage::guest_files::GuestDirectory;
use crate::platform::files;
use crate::supervisor::control::Awake;

/// A volume, or a path in one, written `VOLUME[:PATH]`.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumePath {
    /// Its name.
    pub volume: String,
    /// Below its root.
    pub path: String,
}

impl FromStr for VolumePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (volume, path) = text.split_once(':').unwrap_or((text, ""));
        let is_valid = volume.starts_with(|c: char| c.is_ascii_alphanumeric())
            && volume.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_valid {
            return Err(format!("`{text}` is not a volume; write it like data or data:/path"));
        }
        Ok(Self { volume: volume.into(), path: path.into() })
    }
}

/// A file in a volume. The JSON form is stable: it only ever gains keys.
#[derive(Debug, PartialEq, Serialize)]
pub struct VolumeEntry {
    /// As `ls -l` shows it.
    pub mode: String,
    /// The user ID, as a container sees it.
    pub user: u32,
    /// The group ID, as a container sees it.
    pub group: u32,
    /// Its length.
    pub bytes: u64,
    /// Without its directory.
    pub name: String,
}

/// A volume, with its size and its users.
#[derive(Debug, PartialEq)]
pub struct VolumeSummary {
    /// The volume's name.
    pub name: String,
    /// The size of its files, if the engine reports that.
    pub bytes: Option<u64>,
    /// The names of the containers that mount it, including stopped ones.
    pub used_by: Vec<String>,
}

fn users_of(volume: &str, containers: &[Container]) -> Vec<String> {
    let mut users = Vec::new();
    for container in containers {
        if container.volumes.iter().any(|name| name == volume) {
            users.push(container.name.clone());
        }
    }
    users.sort();
    users
}

fn entry(record: &[u8]) -> Option<VolumeEntry> {
    let text = String::from_utf8_lossy(record);
    let [mode, user, group, bytes, name] = text.splitn(5, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let [mode, name] = [mode, name].map(String::from);
    Some(VolumeEntry {
        mode,
        user: user.parse().ok()?,
        group: group.parse().ok()?,
        bytes: bytes.parse().ok()?,
        name,
    })
}

struct Volume<'a> {
    /// The full name, since Podman also accepts a prefix.
    name: String,
    api: EngineApi,
    files: GuestDirectory<'a>,
    _awake: Awake,
}

impl Slipway {
    async fn volume(&self, name: &str, may_create: bool) -> Result<Volume<'_>> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let EngineApi { agent, engine, .. } = EngineApi::of(&self.machine, &record);
        let inspect = engine.client_command(&["volume", "inspect", name]);
        if may_create && !agent.succeeds(inspect.clone()).await? {
            agent.run(engine.client_command(&["volume", "create", name])).await?;
        }
        let inspection = agent.run(inspect).await;
        // The command also fails while the engine is down, and the volume may then exist.
        if inspection.is_err() && !self.volumes().await?.iter().any(|known| known == name) {
            let hint = format!("see `{}`", self.command("volume ls"));
            bail!(Failure::new(ErrorCode::NoVolume, format!("there is no volume {name}"), hint));
        }
        let list: Value = serde_json::from_str(&inspection?)?;
        let volume = &list[0];
        ensure!(
            volume["Options"]["device"].is_null()
                && volume["Driver"].as_str().is_none_or(|driver| driver == "local"),
            Failure::new(
                ErrorCode::Unsupported,
                format!("the files of {name} are there only while a container mounts it"),
                format!("use `{} cp` on that", engine.client())
            )
        );
        let root =
            volume["Mountpoint"].as_str().context("the engine does not say where the volume is")?;
        let is_rootless = engine.features().is_rootless;
        Ok(Volume {
            name: volume["Name"].as_str().unwrap_or(name).into(),
            api: EngineApi::of(&self.machine, &record),
            files: GuestDirectory { machine: &self.machine, is_rootless, root: root.into() },
            _awake,
        })
    }

    /// The names of the engine's volumes.
    pub async fn volumes(&self) -> Result<Vec<String>> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let EngineApi { agent, engine, .. } = EngineApi::of(&self.machine, &record);
        Ok(agent
            .run(engine.client_command(&["volume", "ls", "--quiet"]))
            .await?
            .lines()
            .map(String::from)
            .collect())
    }

    /// Lists the volumes with their sizes and users. containerd reports neither.
    pub async fn volume_summaries(&self) -> Result<Vec<VolumeSummary>> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let api = EngineApi::of(&self.machine, &record);
        let containers = api.containers().await?;
        let mut measured = Vec::new();
        if api.engine.features().has_docker_api {
            match api.storage().await {
                Ok(storage) => measured = storage.volumes,
                Err(cause) => {
                    self.reporter.say(&format!("warning: cannot measure the volumes: {cause:#}"));
                }
            }
        }
        let mut summaries = Vec::new();
        for name in self.volumes().await? {
            let bytes = measured.iter().find(|volume| volume.id == name).map(|volume| volume.bytes);
            let used_by = users_of(&name, &containers);
            summaries.push(VolumeSummary { name, bytes, used_by });
        }
        Ok(summaries)
    }

    /// Lists a directory in a volume.
    pub async fn list_volume(
        &self,
        VolumePath { volume, path }: &VolumePath,
    ) -> Result<Vec<VolumeEntry>> {
        let mut list = tempfile::tempfile()?;
        let listed = self
            .volume(volume, false)
            .await?
            .files
            .run(["list", path, ""], None, Some(&list))
            .await;
        listed.with_context(|| format!("cannot list {volume}:{path}"))?;
        list.rewind()?;
        let records = io::BufRead::split(io::BufReader::new(list), 0).map_while(Result::ok);
        let mut entries: Vec<VolumeEntry> = records.filter_map(|record| entry(&record)).collect();
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    /// Copies a file or a directory, as `cp -r` does.
    pub async fn copy_from_volume(
        &self,
        VolumePath { volume, path }: &VolumePath,
        target: &Path,
    ) -> Result<()> {
        let name = Path::new(path).file_name().unwrap_or(volume.as_ref());
        let target =
            std::path::absolute(if target.is_dir() { target.join(name) } else { target.into() })?;
        let copy =
            async { self.volume(volume, false).await?.files.get(path, &target, |_| Ok(())).await };
        copy.await.with_context(|| format!("cannot copy {volume}:{path} to {}", target.display()))
    }

    /// Copies a file or a directory into a volume. Existing files keep their owners, and new files
    /// get the owner of their directory.
    pub async fn copy_to_volume(
        &self,
        source: &Path,
        VolumePath { volume, path }: &VolumePath,
    ) -> Result<()> {
        let copy = async { self.volume(volume, false).await?.files.put(source, path).await };
        copy.await.with_context(|| format!("cannot copy {} to {volume}:{path}", source.display()))
    }

    /// Writes a whole volume as a tar archive, with its owners. A name that ends in `gz` is compressed.
    /// The containers that can write the volume are paused meanwhile.
    pub async fn export_volume(&self, name: &str, file: &Path) -> Result<()> {
        let export = async {
            let file = std::path::absolute(file)?;
            let archive = files::temporary_in(&file.with_file_name(""))?;
            let packing =
                if file.to_string_lossy().to_lowercase().ends_with("gz") { "gzip" } else { "" };
            let volume = self.volume(name, false).await?;
            let pack = volume.files.run(["export", "", packing], None, Some(archive.as_file()));
            volume.api.with_writers_paused(&volume.name, pack).await?;
            archive.as_file().sync_all()?;
            anyhow::Ok(archive.persist(file).map(drop)?)
        };
        export
            .await
            .with_context(|| format!("cannot export the volume {name} to {}", file.display()))
    }

    /// Fills a volume that is new or empty from such an archive.
    pub async fn import_volume(&self, name: &str, file: &Path) -> Result<()> {
        let import = async {
            let archive = File::open(file)?;
            self.volume(name, true).await?.files.run(["import", "", ""], Some(archive), None).await
        };
        import
            .await
            .with_context(|| format!("cannot import {} into the volume {name}", file.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mounting(name: &str, volume: &str) -> Container {
        let mut container = Container::default();
        (container.name, container.volumes) = (name.into(), vec![volume.into()]);
        container
    }

    #[test]
    fn a_volumes_users_are_the_containers_that_mount_it() {
        let containers =
            [mounting("web", "data"), mounting("db", "data"), mounting("other", "metadata")];
        assert_eq!(users_of("data", &containers), ["db", "web"]);
    }
}
