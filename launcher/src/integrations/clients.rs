//! Fetches the clients that the user lacks, from their makers.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use slipway_images::{Architecture, Artifact, Cache, Progress};

use super::contexts::docker::DockerConfig;
use crate::model::error::bad_input;
use crate::model::scalar::not_a_choice;
use crate::model::{error, text};
use crate::platform::host::IS_MAC;
use crate::platform::reporter::Reporter;
use crate::platform::{files, paths};

#[derive(Deserialize)]
struct Client {
    name: String,
    url: String,
    /// The program's path in a gzipped tar archive. `None` if the download is the program itself.
    member: Option<String>,
    /// Whether this is a Docker CLI plugin.
    #[serde(default)]
    is_plugin: bool,
    sha256: [String; 4],
}

fn pinned() -> Result<Vec<Client>> {
    #[derive(Deserialize)]
    struct Recipe {
        client: Vec<Client>,
    }
    Ok(toml::from_str::<Recipe>(include_str!("clients.toml"))?.client)
}

fn for_this_host(template: &str) -> String {
    let [os, system] = if IS_MAC { ["darwin", "mac"] } else { ["linux"; 2] };
    (template.replace("{os}", os).replace("{system}", system))
        .replace("{architecture}", &Architecture::HOST.to_string())
        .replace("{processor}", Architecture::HOST.processor())
}

pub fn is_on_the_path(program: &str) -> bool {
    which::which(program).is_ok()
}

/// Docker's client looks for its plugins in several places, so it is asked.
pub fn has_docker_plugin(name: &str) -> bool {
    let output = Command::new("docker").args([name, "version"]).output();
    output.is_ok_and(|output| output.status.success())
}

impl Client {
    fn is_present(&self) -> bool {
        if self.is_plugin { has_docker_plugin(&self.name) } else { is_on_the_path(&self.name) }
    }

    /// Never replaces a file.
    fn install(&self, target: &Path, cache: &Cache, progress: &dyn Progress) -> Result<()> {
        let artifact = Artifact {
            name: self.name.clone(),
            urls: vec![for_this_host(&self.url)],
            sha256: self.sha256
                [2 * usize::from(IS_MAC) + usize::from(Architecture::HOST == Architecture::Arm64)]
            .clone(),
            size: None,
        };
        let mut download = File::open(&cache.fetch(&[artifact], progress)?[0])?;
        let directory = target.with_file_name("");
        fs::create_dir_all(&directory)?;
        let mut program = files::temporary_in(&directory)?;
        if let Some(member) = self.member.as_deref().map(for_this_host) {
            let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(download));
            let found = archive
                .entries()?
                .flatten()
                .find(|entry| entry.path().is_ok_and(|path| path == Path::new(&member)));
            io::copy(
                &mut found.with_context(|| format!("its archive has no {member}"))?,
                &mut program,
            )?;
        } else {
            io::copy(&mut download, &mut program)?;
        }
        program.as_file().set_permissions(Permissions::from_mode(0o755))?;
        program.as_file().sync_all()?;
        Ok(program.persist_noclobber(target).map(drop)?)
    }
}

/// Installs the named clients, or all if `names` is empty. One failure does not stop the others.
pub fn install(names: &[String], cache: &Cache, reporter: &Reporter) -> Result<()> {
    let mut clients = pinned()?;
    let known: Vec<&str> = clients.iter().map(|client| client.name.as_str()).collect();
    if let Some(other) = names.iter().find(|name| !known.contains(&name.to_lowercase().as_str())) {
        bad_input!("{}", not_a_choice(other, "a client", &known));
    }
    clients.retain(|client| {
        names.is_empty() || names.iter().any(|name| name.eq_ignore_ascii_case(&client.name))
    });
    let programs: PathBuf = paths::home()?.join(".local/bin");
    let plugins = DockerConfig::of_user()?.directory.join("cli-plugins");
    let mut failed = Vec::new();
    for client in &clients {
        let name = &client.name;
        let target = if client.is_plugin {
            plugins.join(format!("docker-{name}"))
        } else {
            programs.join(name)
        };
        if client.is_present() {
            reporter.say(&format!("You have {name} already."));
        } else if target.symlink_metadata().is_ok() {
            reporter.say(&format!(
                "{} is left as it is; delete it to get the pinned {name}.",
                target.display()
            ));
        } else if let Err(cause) = client.install(&target, cache, reporter) {
            reporter.say(&format!("warning: {}", error::describe(&cause)));
            failed.push(name.as_str());
        } else {
            reporter.say(&format!("{name} is installed as {}.", target.display()));
        }
    }
    if clients
        .iter()
        .any(|client| programs.join(&client.name).exists() && !is_on_the_path(&client.name))
    {
        let directory = text::shell_word(&programs.to_string_lossy());
        reporter.say(&format!(
            "note: add this to your shell's profile: export PATH={directory}:\"$PATH\""
        ));
    }
    ensure!(
        failed.is_empty(),
        "{} could not be installed; the causes are above",
        failed.join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use slipway_images::{Mirrors, Silent, sha256_of_bytes};

    use super::*;

    #[test]
    fn each_pin_is_whole() {
        for client in pinned().unwrap() {
            assert!(!for_this_host(&client.url).contains('{'), "{}", client.url);
            assert!(client.sha256.iter().all(|hash| hash.parse::<crate::config::Sha256>().is_ok()));
        }
    }

    #[test]
    fn a_program_comes_out_of_its_archive_and_replaces_nothing() {
        let root = tempfile::tempdir().unwrap();
        let mut archive =
            tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        for name in ["docker/dockerd", "docker/docker"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            archive.append_data(&mut header, name, name.as_bytes()).unwrap();
        }
        let download = archive.into_inner().unwrap().finish().unwrap();
        let hash = sha256_of_bytes(&download);
        files::replace(&root.path().join("downloads").join(&hash), &download).unwrap();
        let cache = Cache::new(root.path(), Mirrors::default());
        let mut client =
            Client { sha256: [(); 4].map(|()| hash.clone()), ..pinned().unwrap().remove(0) };
        let [target, other] = ["bin/docker", "bin/other"].map(|name| root.path().join(name));

        client.install(&target, &cache, &Silent).unwrap();
        client.member = None;
        assert!(client.install(&target, &cache, &Silent).is_err());
        client.install(&other, &cache, &Silent).unwrap();
        assert_eq!(
            [&target, &other].map(|path| fs::read(path).unwrap()),
            [b"docker/docker".into(), download]
        );
        assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }
}
