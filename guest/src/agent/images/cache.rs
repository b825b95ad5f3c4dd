//! Downloads each layer once, however many nodes ask for it at a time. Tags are never cached, so the
//! real registry still says what a name means, and who may have it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::blobs::{self, Digest};
use super::request::Pull;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Running,
    Done,
    /// The registry wants credentials, as this `WWW-Authenticate` says.
    Challenged(String),
    Failed,
}

#[derive(Clone)]
pub struct Download(watch::Receiver<Progress>);

impl Download {
    /// While it runs, this waits a moment for more bytes.
    pub async fn progress(&mut self) -> Progress {
        let ended = self.0.wait_for(|own| *own != Progress::Running);
        match tokio::time::timeout(POLL_INTERVAL, ended).await {
            Ok(ended) => ended.map_or(Progress::Failed, |own| own.clone()),
            Err(_) => Progress::Running,
        }
    }
}

pub struct Cache {
    mirrors: BTreeMap<String, String>,
    downloads: Rc<RefCell<HashMap<Digest, Download>>>,
}

/// curl has the guest's authorities and proxies, and gives no credentials to where it is redirected.
async fn download(url: &str, authorization: Option<String>, target: &Path) -> Result<Progress> {
    let room = (blobs::free_bytes()? / 4).max(1).to_string();
    let mut curl = super::command(&["curl", "--disable", "--silent", "--show-error", "--fail"]);
    curl.args(["--location", "--proto", "=http,https", "--header", "@-", "--max-filesize", &room])
        .args(["--connect-timeout", "10", "--speed-limit", "1", "--speed-time", "20"])
        .args(["--write-out", "%{http_code} %header{www-authenticate}", "--url", url, "--output"])
        .arg(target);
    let mut curl =
        curl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let header = authorization.map(|own| format!("Authorization: {own}\n")).unwrap_or_default();
    curl.stdin.take().context("no pipe to curl")?.write_all(header.as_bytes()).await?;
    let output = curl.wait_with_output().await?;
    if let Some(challenge) = String::from_utf8_lossy(&output.stdout).strip_prefix("401 ") {
        return Ok(Progress::Challenged(challenge.into()));
    }
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(Progress::Done)
}

async fn keep(path: &Path, digest: &Digest) -> Result<()> {
    ensure!(Digest::of_file(path).await? == *digest, "it has another hash");
    Ok(blobs::add(path, digest).and_then(|_| blobs::trim())?)
}

impl Cache {
    pub fn new(mirrors: BTreeMap<String, String>) -> Self {
        Self { mirrors, downloads: Rc::default() }
    }

    /// Where the node would go next. A node's `localhost` is not ours.
    fn url(&self, Pull { registry, repository, .. }: &Pull, digest: &Digest) -> Option<String> {
        let path = format!("v2/{repository}/blobs/{digest}");
        Some(match (self.mirrors.get(registry), registry.split(':').next()?) {
            (Some(mirror), _) => format!("{}/{path}?ns={registry}", mirror.trim_end_matches("/v2")),
            (None, "localhost" | "127.0.0.1") => return None,
            (None, "docker.io") => format!("https://registry-1.docker.io/{path}"),
            (None, _) => format!("https://{registry}/{path}"),
        })
    }

    fn start(
        &self,
        url: String,
        digest: Digest,
        authorization: Option<String>,
    ) -> Result<Download> {
        let path = blobs::unfinished(&digest)?;
        File::create(&path)?;
        let (progress, receiver) = watch::channel(Progress::Running);
        let downloads = Rc::clone(&self.downloads);
        downloads.borrow_mut().insert(digest.clone(), Download(receiver.clone()));
        tokio::task::spawn_local(async move {
            let work = async {
                let outcome = download(&url, authorization, &path).await?;
                progress.send_replace(outcome.clone());
                // The nodes check the hash too, and need not wait for that.
                if outcome == Progress::Done { keep(&path, &digest).await } else { Ok(()) }
            };
            if let Err(cause) = work.await {
                eprintln!("{url} is not cached: {cause:#}");
            }
            let _ = fs::remove_file(&path);
            downloads.borrow_mut().remove(&digest);
        });
        Ok(Download(receiver))
    }

    /// Returns once the first bytes are there, or else with how the download has ended.
    pub async fn fetch(
        &self,
        pull: &Pull,
        digest: &Digest,
        authorization: Option<&str>,
    ) -> Result<Result<(File, Download), Progress>> {
        let Some(url) = self.url(pull, digest) else { return Ok(Err(Progress::Failed)) };
        loop {
            let of_another = self.downloads.borrow().get(digest).cloned();
            let is_own = of_another.is_none();
            let start = || self.start(url.clone(), digest.clone(), authorization.map(String::from));
            let mut download = of_another.map_or_else(start, Ok)?;
            let file = File::open(blobs::unfinished(digest)?)?;
            let progress = loop {
                match download.progress().await {
                    Progress::Running if file.metadata()?.len() == 0 => {}
                    other => break other,
                }
            };
            match progress {
                Progress::Running | Progress::Done => return Ok(Ok((file, download))),
                // That was for the other node's credentials.
                Progress::Challenged(_) if !is_own => {}
                other => return Ok(Err(other)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_is_fetched_where_the_node_would_go_next() {
        let cache = Cache::new([("quay.io".into(), "http://near.test/quay".into())].into());
        let digest = Digest::of_hash(&"0".repeat(64)).unwrap();
        let url = |registry: &str| {
            let target = format!("/v2/app/blobs/{digest}?ns={registry}").parse().unwrap();
            let url = cache.url(&Pull::of(&target).unwrap(), &digest);
            url.map(|own| own.replace(&format!("/v2/app/blobs/{digest}"), ""))
        };
        assert_eq!(url("docker.io").unwrap(), "https://registry-1.docker.io");
        assert_eq!(url("ghcr.io").unwrap(), "https://ghcr.io");
        assert_eq!(url("quay.io").unwrap(), "http://near.test/quay?ns=quay.io");
        assert_eq!(url("localhost:5000"), None);
    }
}
