//! Docker contexts: a directory for each under `contexts/meta`, and the current one in `config.json`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{Mark, Switch};
use crate::model::error::{ErrorCode, Failure};
use crate::platform::{files, paths, yaml};
use crate::store::Machine;

const CURRENT: &str = "currentContext";
/// A flag that is set in the mark while the context is being made current, in case Slipway is
/// killed.
const IS_SWITCHING: &str = "/Metadata/slipway/is_switching";
const MARK: &str = "/Metadata/slipway";

pub struct DockerConfig {
    pub directory: PathBuf,
}

fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let text = yaml::decode(&files::read(path)?.unwrap_or_default())
        .map_err(|problem| anyhow!(problem.in_file(path)))?;
    if text.trim().is_empty() {
        return Ok(Map::new());
    }
    serde_json::from_str(&text)
        .with_context(|| format!("{} is not a JSON object, and was left as it is", path.display()))
}

/// Indented with tabs, as Docker does it.
fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let mut bytes = Vec::new();
    let formatter = serde_json::ser::PrettyFormatter::with_indent(b"\t");
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, formatter))?;
    files::replace(path, &bytes)
}

fn mark_in(meta: &Value) -> Option<Mark> {
    Mark::read(meta.pointer(MARK)?)
}

impl DockerConfig {
    pub fn of_user() -> Result<Self> {
        let chosen = paths::from_environment("DOCKER_CONFIG")?;
        Ok(Self {
            directory: chosen.map_or_else(|| paths::home().map(|home| home.join(".docker")), Ok)?,
        })
    }

    fn meta_file(&self, name: &str) -> PathBuf {
        let id = hex::encode(Sha256::digest(name));
        self.directory.join("contexts/meta").join(id).join("meta.json")
    }

    /// Docker has no lock of its own; this keeps Slipway's commands apart, and leaves no file.
    fn lock(&self) -> Result<File> {
        files::create_private_directory(&self.directory)?;
        let directory = File::open(&self.directory)?;
        // Some network file systems lock only regular files.
        let _ = directory.lock();
        Ok(directory)
    }

    pub fn current(&self) -> Result<String> {
        let config = read_object(&self.directory.join("config.json"))?;
        let name = config.get(CURRENT).and_then(Value::as_str).filter(|name| !name.is_empty());
        Ok(name.unwrap_or("default").into())
    }

    /// Whether the machine's context is there, and the last switch to it was not left unfinished.
    pub fn can_switch_to(&self, machine: &Machine) -> bool {
        let meta = Value::from(read_object(&self.meta_file(&machine.name())).unwrap_or_default());
        mark_in(&meta).is_some() && meta.pointer(IS_SWITCHING).is_none()
    }

    fn is_local(&self, name: &str) -> bool {
        let meta = Value::from(read_object(&self.meta_file(name)).unwrap_or_default());
        let host = meta["Endpoints"]["docker"]["Host"].as_str();
        name == "default" || host.is_some_and(|url| url.starts_with("unix://"))
    }

    /// Adds the machine's context.
    pub fn add(&self, machine: &Machine, switch: Switch) -> Result<()> {
        let _lock = self.lock()?;
        let name = machine.name();
        let config_file = self.directory.join("config.json");
        let mut config = read_object(&config_file)?;
        let current = config.get(CURRENT).and_then(Value::as_str).unwrap_or_default().to_owned();
        let existing = Value::from(read_object(&self.meta_file(&name))?);
        let mark = mark_in(&existing).filter(|mark| mark.is_of(machine) || mark.is_orphaned());
        ensure!(
            mark.is_some() || existing == json!({}),
            Failure::new(
                ErrorCode::AlreadyExists,
                format!("the Docker context {name} is not this machine's"),
                format!("remove it with `docker context rm {name}`, or use another profile")
            )
        );
        let switches = current != name
            && switch.applies(mark.is_none() || existing.pointer(IS_SWITCHING).is_some());
        let previous = if !switches {
            mark.map(|mark| mark.previous).unwrap_or_default()
        } else {
            if let Some(mark) = mark {
                self.relink(&name, &mark.previous)?;
            }
            current.clone()
        };
        let meta = json!({
            "Name": name,
            "Metadata": { "Description": format!("Slipway machine {}", machine.profile), "slipway": Mark::new(machine, previous) },
            "Endpoints": { "docker": { "Host": machine.docker_host(), "SkipTLSVerify": false } },
        });
        if switches {
            let mut unfinished = meta.clone();
            unfinished["Metadata"]["slipway"]["is_switching"] = true.into();
            write_json(&self.meta_file(&name), &unfinished)?;
            config.insert(CURRENT.into(), name.clone().into());
            write_json(&config_file, &config)?;
        }
        if switches || meta != existing {
            write_json(&self.meta_file(&name), &meta)?;
        }
        Ok(())
    }

    /// Removes the machine's context, and returns whether it was current. If so, the previous
    /// context becomes current again, unless it points at a remote host.
    pub fn remove(&self, machine: &Machine) -> Result<bool> {
        let name = machine.name();
        let config_file = self.directory.join("config.json");
        let meta_file = self.meta_file(&name);
        [&config_file, &meta_file]
            .into_iter()
            .for_each(|file| files::remove_leftovers_beside(file));
        if !meta_file.exists() {
            // A command may have been killed just before it wrote the file.
            let _ = fs::remove_dir(meta_file.with_file_name(""));
            return Ok(false);
        }
        let _lock = self.lock()?;
        let Some(mark) =
            mark_in(&read_object(&meta_file)?.into()).filter(|mark| mark.is_of(machine))
        else {
            return Ok(false);
        };
        let mut config = read_object(&config_file)?;
        let was_current = config.get(CURRENT).is_some_and(|current| *current == name);
        if was_current {
            if self.is_local(&mark.previous) {
                config.insert(CURRENT.into(), mark.previous.clone().into());
            } else {
                config.shift_remove(CURRENT);
            }
            write_json(&config_file, &config)?;
        }
        self.relink(&name, &mark.previous)?;
        fs::remove_dir_all(meta_file.parent().unwrap_or(&meta_file))?;
        Ok(was_current)
    }

    /// Makes other machines' contexts that would go back to `from` go back to `to`.
    fn relink(&self, from: &str, to: &str) -> Result<()> {
        for entry in fs::read_dir(self.directory.join("contexts/meta"))?.flatten() {
            let path = entry.path().join("meta.json");
            let mut meta = Value::from(read_object(&path).unwrap_or_default());
            if let Some(previous) =
                meta.pointer_mut(&format!("{MARK}/previous")).filter(|previous| *previous == from)
            {
                *previous = to.into();
                write_json(&path, &meta)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_context(docker: &DockerConfig, host: &str) {
        let meta = json!({"Name": "work", "Endpoints": {"docker": {"Host": host}}});
        write_json(&docker.meta_file("work"), &meta).unwrap();
    }

    fn setting(config: &str) -> (tempfile::TempDir, DockerConfig, [Machine; 2]) {
        let root = tempfile::tempdir().unwrap();
        let docker = DockerConfig { directory: root.path().join("docker") };
        write_context(&docker, "unix:///run/work.sock");
        fs::write(docker.directory.join("config.json"), config).unwrap();
        let machines =
            ["default", "b"].map(|name| Machine::at(name.parse().unwrap(), root.path().join(name)));
        machines.iter().for_each(|machine| fs::create_dir(&machine.directory).unwrap());
        (root, docker, machines)
    }

    fn config(docker: &DockerConfig) -> Value {
        read_object(&docker.directory.join("config.json")).unwrap().into()
    }

    #[test]
    fn the_users_context_comes_back_whichever_machine_stops_first() {
        for (starts, stops) in [
            (&[0, 1][..], [0, 1]),
            (&[0, 1], [1, 0]),
            (&[0, 0, 1, 0], [0, 1]),
            (&[0, 1, 0], [1, 0]),
        ] {
            let (_root, docker, machines) =
                setting("\u{feff}{\"auths\": {\"r\": {}},\r\n\"currentContext\": \"work\"}");
            for &index in starts {
                docker.add(&machines[index], Switch::Always).unwrap();
                assert_eq!(config(&docker)[CURRENT], machines[index].name());
            }
            stops.iter().for_each(|&index| _ = docker.remove(&machines[index]).unwrap());
            assert_eq!(config(&docker), json!({"auths": {"r": {}}, "currentContext": "work"}));
            assert_eq!(fs::read_dir(docker.directory.join("contexts/meta")).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_context_that_the_user_chose_meanwhile_stays() {
        let (_root, docker, [machine, _]) = setting("");
        docker.add(&machine, Switch::Always).unwrap();
        fs::write(docker.directory.join("config.json"), r#"{"currentContext": "work"}"#).unwrap();
        docker.add(&machine, Switch::IfNew).unwrap();
        assert!(!docker.remove(&machine).unwrap());
        assert_eq!(config(&docker)[CURRENT], "work");
    }

    #[test]
    fn another_hosts_context_does_not_come_back() {
        let (_root, docker, [machine, _]) = setting(r#"{"currentContext": "work"}"#);
        write_context(&docker, "ssh://production");
        docker.add(&machine, Switch::IfNew).unwrap();
        assert!(docker.remove(&machine).unwrap());
        assert_eq!(docker.current().unwrap(), "default");
    }

    #[test]
    fn what_is_not_ours_is_refused_and_left() {
        let (_root, docker, [machine, other]) = setting("{");
        assert!(
            docker
                .add(&other, Switch::Always)
                .unwrap_err()
                .to_string()
                .contains("not a JSON object")
        );
        fs::write(docker.directory.join("config.json"), "{}").unwrap();
        write_json(&docker.meta_file("slipway"), &json!({"Name": "slipway"})).unwrap();
        assert!(
            docker
                .add(&machine, Switch::Always)
                .unwrap_err()
                .to_string()
                .contains("not this machine's")
        );
        docker.remove(&machine).unwrap();
        assert!(docker.meta_file("slipway").exists());
    }
}
