//! Where Slipway keeps things.

use std::env;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use directories::{BaseDirs, ProjectDirs};

use super::host::IS_MAC;
use super::socket_links;
use crate::model::error::bad_input;

const NO_HOME: &str = "cannot find the home directory; set HOME or SLIPWAY_HOME";

#[derive(Clone, Debug)]
pub struct Paths {
    /// Holds `PROFILE.yaml`.
    pub config: PathBuf,
    /// Holds a directory for each machine.
    pub machines: PathBuf,
    pub cache: PathBuf,
    /// The program that runs the supervisor, the VMM and the other helper processes.
    pub helper: PathBuf,
}

/// A variable that is set but empty counts as not set.
pub fn from_environment(name: &str) -> Result<Option<PathBuf>> {
    Ok(env::var_os(name).filter(|value| !value.is_empty()).map(std::path::absolute).transpose()?)
}

pub fn home() -> Result<PathBuf> {
    Ok(BaseDirs::new().context(NO_HOME)?.home_dir().to_owned())
}

/// Where other programs keep their settings.
pub fn config_home() -> Result<PathBuf> {
    from_environment("XDG_CONFIG_HOME")?.map_or_else(|| Ok(home()?.join(".config")), Ok)
}

/// Where programs put temporary files.
pub fn temporary_directories() -> Vec<PathBuf> {
    let usual = ["/tmp"].into_iter().chain(IS_MAC.then_some("/var/folders")).map(PathBuf::from);
    let from_variable = from_environment("TMPDIR").ok().flatten();
    usual.chain(from_variable.and_then(|path| cleaned(&path).ok())).collect()
}

/// Makes `path` absolute and removes `..` lexically, as Go's `filepath.Abs` does.
pub fn cleaned(path: &Path) -> Result<PathBuf> {
    let mut clean = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        match part {
            Component::ParentDir => {
                clean.pop();
            }
            other => clean.push(other),
        }
    }
    Ok(clean)
}

/// Resolves the symbolic links in the part of an absolute path that exists.
pub fn resolved(path: &Path) -> PathBuf {
    let resolve = |known: &Path| {
        let real = known.canonicalize().ok()?;
        let rest = path.strip_prefix(known).ok()?;
        Some(real.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.into())
}

impl Paths {
    /// The directory of the certificate authority. It cannot collide with a machine's directory,
    /// whose name has no dot.
    pub fn authority(&self) -> PathBuf {
        self.machines.join(".authority")
    }

    /// The real paths of everything that Slipway stores. No guest may see them: they hold each
    /// machine's keys and disks, the user's settings, and the dashboard's token.
    pub fn state(&self) -> [PathBuf; 4] {
        [&self.config, &self.machines, &self.cache, &socket_links::directory()]
            .map(|path| resolved(path))
    }

    pub fn find(helper: PathBuf) -> Result<Self> {
        let mut paths = match from_environment("SLIPWAY_HOME")? {
            Some(home) => Self {
                config: home.join("config"),
                machines: home.join("machines"),
                cache: home.join("cache"),
                helper,
            },
            None => {
                let standard = ProjectDirs::from("", "", "slipway").context(NO_HOME)?;
                Self {
                    config: standard.config_dir().into(),
                    machines: standard.data_local_dir().join("machines"),
                    cache: standard.cache_dir().into(),
                    helper,
                }
            }
        };
        paths.cache = from_environment("SLIPWAY_CACHE")?.unwrap_or(paths.cache);
        // These paths are written to line-based files and JSON, which need plain UTF-8 text.
        for path in [&paths.machines, &paths.cache] {
            if path.to_str().is_none_or(|text| text.contains(char::is_control)) {
                bad_input!(
                    "the path {path:?} is not plain UTF-8 text; set SLIPWAY_HOME to one that is"
                );
            }
        }
        Ok(paths)
    }
}
