use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Architecture, Artifact, Cache, Mirrors, Progress};

pub(super) const FORMAT: u32 = 1;

/// The exact packages of a recipe, each after those it depends on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lock {
    pub format: u32,
    pub architecture: String,
    pub suites: BTreeMap<String, Suite>,
    #[serde(rename = "package")]
    pub packages: Vec<Package>,
}

/// The signed index that a suite's hashes came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suite {
    pub in_release_sha256: String,
    /// A moment at which Debian's snapshot archive holds every package of that index.
    pub snapshot: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub suite: String,
    pub path: String,
    pub sha256: String,
    pub size: u64,
    /// The recipe's sets that need this package.
    pub sets: Vec<String>,
}

impl Lock {
    pub fn parse(text: &str) -> Result<Self> {
        let lock: Self = toml::from_str(text).context("the package lock file is damaged")?;
        lock.check()?;
        Ok(lock)
    }

    /// A lock file may come from an untrusted project, and its fields are used in file names.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.format == FORMAT,
            "the package lock file has format {}, and this Slipway reads {FORMAT}; upgrade Slipway",
            self.format
        );
        for Package { name, sha256, .. } in &self.packages {
            let is_plain =
                name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
            let is_hash = sha256.len() == 64 && sha256.bytes().all(|byte| byte.is_ascii_hexdigit());
            ensure!(is_plain && is_hash, "the entry of the package {name:?} is damaged");
        }
        Ok(())
    }

    /// The lock of the guest and node images.
    pub fn built_in() -> Result<Self> {
        Self::built_in_for(Architecture::HOST)
    }

    pub fn built_in_for(architecture: Architecture) -> Result<Self> {
        Self::parse(match architecture {
            Architecture::Amd64 => include_str!("../../recipes/packages.amd64.lock"),
            Architecture::Arm64 => include_str!("../../recipes/packages.arm64.lock"),
        })
    }

    /// The packages that any of `sets` needs, in installation order.
    pub fn select(&self, sets: &[&str]) -> Vec<&Package> {
        self.packages.iter().filter(|package| sets.iter().any(|set| package.is_in(set))).collect()
    }

    /// Downloads the packages of `sets`, and returns each with its file.
    pub fn fetch(
        &self,
        sets: &[&str],
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Vec<(&Package, PathBuf)>> {
        let packages = self.select(sets);
        let artifacts: Vec<Artifact> = packages.iter().map(|p| self.artifact(p, cache)).collect();
        Ok(packages.into_iter().zip(cache.fetch(&artifacts, progress)?).collect())
    }

    fn artifact(&self, package: &Package, cache: &Cache) -> Artifact {
        let mirrors = &cache.mirrors;
        let path = &package.path;
        let (mut urls, snapshots) = match path.strip_prefix("pool/updates/") {
            // A point release moves security updates into the main archive.
            Some(rest) => (
                vec![
                    format!("{}/{path}", mirrors.debian_security),
                    format!("{}/pool/{rest}", mirrors.debian),
                ],
                Mirrors::security_beside(&mirrors.debian_snapshot),
            ),
            None => (vec![format!("{}/{path}", mirrors.debian)], mirrors.debian_snapshot.clone()),
        };
        if let Some(suite) = self.suites.get(&package.suite) {
            urls.push(format!("{snapshots}/{}/{path}", suite.snapshot));
        }
        Artifact {
            name: package.name.clone(),
            urls,
            sha256: package.sha256.clone(),
            size: Some(package.size),
        }
    }
}

impl Package {
    pub fn is_in(&self, set: &str) -> bool {
        self.sets.iter().any(|name| name == set)
    }
}
