//! Programs from conda-forge, pinned by hash.

use std::fs::{File, OpenOptions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::unpacking::Bounded;
use crate::{Architecture, Artifact, Cache, Progress};

pub(crate) const RECIPE: &str = include_str!("../recipes/conda.toml");

#[derive(Deserialize)]
pub struct Programs {
    /// The version of the Kubernetes programs.
    pub kubernetes: String,
    #[serde(rename = "package")]
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    path: String,
    sha256: String,
    size: u64,
    programs: Vec<String>,
}

impl Programs {
    pub fn built_in() -> Result<Self> {
        Ok(toml::from_str(RECIPE)?)
    }

    /// The path of the program `name`, downloaded unless the cache has it.
    pub fn fetch(&self, name: &str, cache: &Cache, progress: &dyn Progress) -> Result<PathBuf> {
        ensure!(
            Architecture::HOST == Architecture::Amd64,
            "{name} from conda-forge is pinned for amd64 only; use kind's published node image, \
             which is the default"
        );
        let package = self
            .packages
            .iter()
            .find(|package| package.programs.iter().any(|program| program == name));
        let package = package.with_context(|| format!("no pinned package has {name}"))?;
        let entry = format!("programs-{}", &package.sha256[..16]);
        let directory = cache.entry(&entry, progress, |directory| {
            let artifact = Artifact {
                name: package.path.clone(),
                urls: vec![format!("{}/{}", cache.mirrors.conda_forge, package.path)],
                sha256: package.sha256.clone(),
                size: Some(package.size),
            };
            package.unpack(&cache.fetch(&[artifact], progress)?[0], directory)
        })?;
        Ok(directory.join(name))
    }
}

impl Package {
    fn unpack(&self, download: &Path, directory: &Path) -> Result<()> {
        let file = BufReader::new(File::open(download)?);
        if self.path.ends_with(".tar.bz2") {
            return self.copy_programs(bzip2::read::MultiBzDecoder::new(file), directory);
        }
        let stem = Path::new(&self.path).file_stem().unwrap_or_default().to_string_lossy();
        let mut outer = zip::ZipArchive::new(file)?;
        let inner = outer.by_name(&format!("pkg-{stem}.tar.zst"))?;
        self.copy_programs(zstd::Decoder::new(inner)?, directory)
    }

    fn copy_programs(&self, tar: impl Read, directory: &Path) -> Result<()> {
        for entry in tar::Archive::new(Bounded::new(tar)).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            if let Some(name) = self.programs.iter().find(|n| path == Path::new("bin").join(n)) {
                let mut options = OpenOptions::new();
                options.write(true).create_new(true).mode(0o755);
                io::copy(&mut entry, &mut options.open(directory.join(name))?)?;
            }
        }
        for name in &self.programs {
            ensure!(directory.join(name).exists(), "{} has no bin/{name}", self.path);
        }
        Ok(())
    }
}
