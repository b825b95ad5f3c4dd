//! Downloads each layer once, however many nodes request it concurrently. Tags are never cached, so
//! the upstream registry still resolves each name and authorizes each pull.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::blobs::{self, Digest};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Running,
    Done,
    /// The registry requires credentials, and sent this `WWW-Authenticate` header.
    Challenged(String),
    Failed,
}

#[derive(Clone)]
pub struct Download(watch::Receiver<Progress>);

impl Download {
    /// While the download runs, this waits briefly for more bytes.
    pub async fn progress(&mut self) -> Progress {
        let ended = self.0.wait_for(|progress| *progress != Progress::Running);
        match tokio::time::timeout(POLL_INTERVAL, ended).await {
            Ok(ended) => ended.map_or(Progress::Failed, |progress| progress.clone()),
            Err(_) => Progress::Running,
        }
    }
}

#[derive(Default)]
pub struct Cache {
    downloads: Rc<RefCell<HashMap<Digest, Download>>>,
}

/// curl uses the guest's CA certificates and proxies, and drops credentials on a redirect.
async fn download(url: &str, authorization: Option<String>, target: &Path) -> Result<Progress> {
    let room = (blobs::free_bytes()? / 4).max(1).to_string();
    let mut curl = super::command(&["curl", "--disable", "--silent", "--show-error", "--fail"]);
    curl.args(["--location", "--proto", "=http,https", "--header", "@-", "--max-filesize", &room])
        .args(["--connect-timeout", "10", "--speed-limit", "1", "--speed-time", "20"])
        .args(["--write-out", "%{http_code} %header{www-authenticate}", "--url", url, "--output"])
        .arg(target);
    let mut curl =
        curl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let header = authorization
        .map(|credentials| format!("Authorization: {credentials}\n"))
        .unwrap_or_default();
    curl.stdin.take().context("no pipe to curl")?.write_all(header.as_bytes()).await?;
    let output = curl.wait_with_output().await?;
    if let Some(challenge) = String::from_utf8_lossy(&output.stdout).strip_prefix("401 ") {
        return Ok(Progress::Challenged(challenge.into()));
    }
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(Progress::Done)
}

async fn keep(path: &Path, digest: &Digest) -> Result<()> {
    ensure!(Digest::of_file(path).await? == *digest, "its hash does not match its digest");
    Ok(blobs::add(path, digest).and_then(|_| blobs::trim())?)
}

impl Cache {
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

    /// Returns once the first bytes have arrived, or else with the download's outcome.
    pub async fn fetch(
        &self,
        url: &str,
        digest: &Digest,
        authorization: Option<&str>,
    ) -> Result<Result<(File, Download), Progress>> {
        loop {
            let of_another = self.downloads.borrow().get(digest).cloned();
            let is_own = of_another.is_none();
            let start = || self.start(url.into(), digest.clone(), authorization.map(String::from));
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
                // That challenge was for the other node's credentials, so try again with this
                // node's.
                Progress::Challenged(_) if !is_own => {}
                other => return Ok(Err(other)),
            }
        }
    }
}
