//! `run --shards`: one command in several forks, whose output is kept apart.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::platform::reporter::Reporter;

/// The shard's number, from 1, and the shard count. An unsharded run has a single `Shard(None)`.
pub struct Shard(Option<(u8, u8)>);

impl Shard {
    pub fn all(count: Option<u8>) -> Vec<Self> {
        match count {
            Some(count) => (1..=count).map(|number| Self(Some((number, count)))).collect(),
            None => vec![Self(None)],
        }
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        let both = |(number, count)| [("SLIPWAY_SHARD", number), ("SLIPWAY_SHARDS", count)];
        self.0
            .into_iter()
            .flat_map(both)
            .map(|(name, value)| (name.into(), value.to_string()))
            .collect()
    }

    /// The shard's subdirectory of `directory`, or `directory` itself in an unsharded run.
    pub fn directory_in(&self, directory: &Path) -> PathBuf {
        self.0.map_or(directory.into(), |(number, _)| directory.join(format!("shard-{number}")))
    }

    /// Only the first shard saves caches, because shards would overwrite each other's.
    pub fn saves_caches(&self) -> bool {
        self.0.is_none_or(|(number, _)| number == 1)
    }

    /// Creates the files that capture the shard's standard output and error.
    pub fn output_files(&self, directory: &Path) -> io::Result<Option<[File; 2]>> {
        let file = || tempfile::tempfile_in(directory);
        self.0.map(|_| Ok([file()?, file()?])).transpose()
    }

    /// Copies the captured files to this process's standard output and error, each in one piece.
    pub fn pass_on(
        &self,
        files: Option<[File; 2]>,
        code: Option<&u8>,
        reporter: &Reporter,
    ) -> Result<()> {
        let Some(((number, count), files)) = self.0.zip(files) else { return Ok(()) };
        let ending = code.map_or("has failed".into(), |code| format!("has exited with {code}"));
        reporter.say(&format!("Shard {number} of {count} {ending}."));
        let streams: [&mut dyn Write; 2] = [&mut io::stdout(), &mut io::stderr()];
        for (mut file, stream) in files.into_iter().zip(streams) {
            file.rewind()?;
            match io::copy(&mut file, stream).and_then(|_| stream.flush()) {
                // The exit code still counts.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                other => other?,
            }
        }
        Ok(())
    }
}

/// Reports the failed shards, and returns the first one's exit code, or 0.
pub fn exit_code(shards: &[Shard], codes: &[u8], reporter: &Reporter) -> u8 {
    let failed = || shards.iter().zip(codes).filter(|(_, code)| **code != 0);
    let named = failed().filter_map(|(shard, code)| Some(format!("{} (with {code})", shard.0?.0)));
    let named = named.collect::<Vec<_>>().join(", ");
    if !named.is_empty() {
        reporter.say(&format!("These shards have failed: {named}."));
    }
    failed().next().map_or(0, |(_, code)| *code)
}
