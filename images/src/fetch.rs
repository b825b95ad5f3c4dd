//! Resumable downloads, kept under their SHA-256.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::{Cache, Progress, digest};

const PARALLEL_DOWNLOADS: usize = 6;
const MAX_UNKNOWN_BYTES: u64 = 1 << 30;
const FRUITLESS_ATTEMPTS: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(30);

/// Where packages come from. Every file is checked against a locked hash, so a mirror needs no trust.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirrors {
    pub debian: String,
    /// Serves the packages that have left `debian`.
    pub debian_snapshot: String,
    pub conda_forge: String,
}

impl Default for Mirrors {
    fn default() -> Self {
        Self {
            debian: "http://deb.debian.org/debian".into(),
            debian_snapshot: "http://snapshot.debian.org/archive/debian".into(),
            conda_forge: "https://conda.anaconda.org/conda-forge".into(),
        }
    }
}

/// A file whose contents are known in advance.
#[derive(Clone, Debug)]
pub struct Artifact {
    pub name: String,
    /// Tried in order.
    pub urls: Vec<String>,
    pub sha256: String,
    /// Where it is not known, no more than 1 GiB is taken.
    pub size: Option<u64>,
}

enum Failure {
    /// This URL will not give the file.
    Refused(String),
    /// Another attempt may get further.
    Interrupted(String),
    /// The file cannot be stored, wherever it comes from.
    Local(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

/// An HTTP client that trusts the host's certificates and `authorities`, and obeys its proxy variables.
pub(crate) fn http_client(authorities: &[Vec<u8>]) -> ureq::Agent {
    let roots = if authorities.is_empty() {
        RootCerts::PlatformVerifier
    } else {
        let hosts = rustls_native_certs::load_native_certs().certs;
        let all = hosts.iter().map(|der| &der[..]).chain(authorities.iter().map(|der| &der[..]));
        all.map(|der| Certificate::from_der(der).to_owned()).into()
    };
    // russh needs ring already, and all that comes over this connection is checked by hash.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(roots)
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("slipway/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE * 4))
        .build()
        .into()
}

impl Cache {
    /// Makes sure that every artifact is in the cache and intact, and returns their paths in order.
    pub fn fetch(&self, artifacts: &[Artifact], progress: &dyn Progress) -> Result<Vec<PathBuf>> {
        let directory = self.directory("downloads")?;
        let _lock = self.lock("downloads", progress)?;
        let paths: Vec<PathBuf> = artifacts.iter().map(|a| directory.join(&a.sha256)).collect();
        let missing: Vec<(&Artifact, &PathBuf)> = artifacts
            .iter()
            .zip(&paths)
            .filter(|(artifact, path)| {
                digest::of_file(path).ok().as_ref() != Some(&artifact.sha256)
            })
            .collect();
        if missing.is_empty() {
            return Ok(paths);
        }

        progress.step(&format!("Downloading {} packages", missing.len()));
        let total: Option<u64> = missing.iter().map(|(artifact, _)| artifact.size).sum();
        let received = AtomicU64::new(0);
        let report = |count: u64| {
            let so_far = received.fetch_add(count, Ordering::Relaxed) + count;
            progress.detail(&match total {
                Some(total) => format!("{} of {} MiB", so_far.min(total) >> 20, total >> 20),
                None => format!("{} MiB", so_far >> 20),
            });
        };
        let client = http_client(&self.authorities);
        let next = AtomicUsize::new(0);
        let work = || -> Result<()> {
            while let Some((artifact, path)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                download(&client, artifact, path, &report)
                    .inspect_err(|_| next.store(missing.len(), Ordering::Relaxed))?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..PARALLEL_DOWNLOADS).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| {
                worker.join().unwrap_or_else(|_| Err(anyhow!("a download thread failed")))
            })
        })?;
        Ok(paths)
    }
}

fn download(
    client: &ureq::Agent,
    artifact: &Artifact,
    path: &Path,
    report: &dyn Fn(u64),
) -> Result<()> {
    let partial = path.with_extension("part");
    let mut causes = String::new();
    for url in &artifact.urls {
        match download_from(client, url, artifact, &partial, report) {
            Ok(()) => return Ok(fs::rename(&partial, path)?),
            Err(Failure::Refused(cause) | Failure::Interrupted(cause)) => {
                causes.push_str(&format!("\n  {url}: {cause}"));
            }
            Err(Failure::Local(error)) => {
                return Err(error).with_context(|| format!("cannot write {}", partial.display()));
            }
        }
    }
    bail!(
        "cannot download {}:{causes}\nCheck the network and any proxy, or name another mirror \
         under `mirrors` in slipway.yaml, then run the command again. Finished downloads are kept.",
        artifact.name
    )
}

fn length_of(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

/// Keeps trying for as long as each few attempts bring new bytes.
fn download_from(
    client: &ureq::Agent,
    url: &str,
    artifact: &Artifact,
    partial: &Path,
    report: &dyn Fn(u64),
) -> Result<(), Failure> {
    let mut furthest = length_of(partial);
    let mut inherited = furthest > 0;
    report(furthest);
    let mut fruitless = 0;
    let mut patience = PATIENCE;
    loop {
        let size = artifact.size.unwrap_or(MAX_UNKNOWN_BYTES);
        match append_rest(client, url, size, partial, patience, report) {
            Ok(()) => {
                let actual = digest::of_file(partial)?;
                if actual == artifact.sha256 {
                    return Ok(());
                }
                fs::remove_file(partial)?;
                // The damage may lie in what an earlier run left, so that earns one clean attempt.
                if !std::mem::take(&mut inherited) {
                    return Err(Failure::Refused(format!(
                        "its SHA-256 is {actual}, but the lock file says {}; the mirror or a \
                         proxy has altered the file",
                        artifact.sha256
                    )));
                }
            }
            Err(Failure::Interrupted(cause)) => {
                if length_of(partial) > furthest {
                    (furthest, fruitless) = (length_of(partial), 0);
                } else {
                    fruitless += 1;
                }
                if fruitless == FRUITLESS_ATTEMPTS {
                    return Err(Failure::Interrupted(cause));
                }
                // A server without ranges must be given time for the whole file.
                patience = (patience * 2).min(PATIENCE * 32);
            }
            Err(failure) => return Err(failure),
        }
    }
}

fn append_rest(
    client: &ureq::Agent,
    url: &str,
    size: u64,
    partial: &Path,
    patience: Duration,
    report: &dyn Fn(u64),
) -> Result<(), Failure> {
    let mut have = length_of(partial);
    if have >= size {
        return Ok(());
    }
    let mut request = client.get(url).config().timeout_recv_body(Some(patience)).build();
    if have > 0 {
        request = request.header("Range", format!("bytes={have}-"));
    }
    let response = match request.call() {
        Ok(response) => response,
        // There is no more than we have.
        Err(ureq::Error::StatusCode(416)) if have > 0 => return Ok(()),
        Err(ureq::Error::StatusCode(code @ ..500)) => {
            return Err(Failure::Refused(format!("HTTP status {code}")));
        }
        Err(other) => return Err(Failure::Interrupted(other.to_string())),
    };
    let mut file = OpenOptions::new().create(true).append(true).open(partial)?;
    if response.status() != 206 {
        file.set_len(0)?;
        have = 0;
    }
    let mut body = response.into_body().into_reader().take(size - have);
    let mut buffer = vec![0; 1 << 16];
    loop {
        match body.read(&mut buffer).map_err(|error| Failure::Interrupted(error.to_string()))? {
            0 => return Ok(()),
            count => {
                file.write_all(&buffer[..count])?;
                report(count as u64);
            }
        }
    }
}
