//! The cache's downloads, kept under their SHA-256.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::download::{Downloader, TIMEOUT};
use crate::{Cache, Progress, digest};

const PARALLEL_DOWNLOADS: usize = 6;

/// Where packages come from. Every file is checked against a locked hash, so a mirror needs no trust.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirrors {
    pub debian: String,
    pub debian_security: String,
    /// Serves the packages that have left `debian`, and beside it those that have left `debian_security`.
    pub debian_snapshot: String,
    pub conda_forge: String,
}

impl Default for Mirrors {
    fn default() -> Self {
        Self {
            debian: "http://deb.debian.org/debian".into(),
            debian_security: "http://deb.debian.org/debian-security".into(),
            debian_snapshot: "http://snapshot.debian.org/archive/debian".into(),
            conda_forge: "https://conda.anaconda.org/conda-forge".into(),
        }
    }
}

impl Mirrors {
    /// Where Debian and most mirrors keep the security archive, given the URL of the main one.
    pub fn security_beside(main: &str) -> String {
        let has_path = main.split('/').count() > 3;
        format!("{main}{}", if has_path { "-security" } else { "/debian-security" })
    }
}

/// A file whose contents are known in advance.
#[derive(Clone, Debug)]
pub struct Artifact {
    pub name: String,
    /// Tried in order.
    pub urls: Vec<String>,
    pub sha256: String,
    /// If the size is unknown, the download is limited to 1 GiB.
    pub size: Option<u64>,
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
        .timeout_connect(Some(TIMEOUT))
        .timeout_recv_response(Some(TIMEOUT * 4))
        .build()
        .into()
}

impl Cache {
    /// Makes sure that every artifact is in the cache and intact, and returns their paths in order.
    pub fn fetch(&self, artifacts: &[Artifact], progress: &dyn Progress) -> Result<Vec<PathBuf>> {
        self.hold("downloads");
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

        progress.step(&match missing[..] {
            [(only, _)] => format!("Downloading {}", only.name),
            _ => format!("Downloading {} packages", missing.len()),
        });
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
        let downloader = Downloader { client, report: &report, progress };
        let next = AtomicUsize::new(0);
        let work = || -> Result<()> {
            while let Some((artifact, path)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                downloader
                    .download(artifact, path)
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
