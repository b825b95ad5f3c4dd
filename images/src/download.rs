//! Downloads one file: resumes it, waits for a busy server, and goes on to the next mirror.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

use crate::{Artifact, Progress, digest};

const MAX_UNKNOWN_BYTES: u64 = 1 << 30;
const FRUITLESS_ATTEMPTS: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// The longest total wait for a busy server while no bytes arrive.
const MAX_BUSY_TIME: Duration = Duration::from_secs(900);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

enum Failure {
    /// This URL will not give the file.
    Refused(String),
    /// Another attempt may get further.
    Interrupted(String),
    /// The server is overloaded or limits our rate, and may have said for how long.
    Busy { status: u16, retry_after: Option<Duration> },
    /// The file cannot be stored, wherever it comes from.
    Local(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

pub(crate) struct Downloader<'a> {
    pub client: ureq::Agent,
    /// Called with the size of each chunk that arrives.
    pub report: &'a (dyn Fn(u64) + Sync),
    pub progress: &'a dyn Progress,
}

fn length_of(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

/// The header holds seconds or a date (RFC 9110, 10.2.3).
fn parse_retry_after(value: &str) -> Option<Duration> {
    value.trim().parse().map(Duration::from_secs).ok().or_else(|| {
        let date = httpdate::parse_http_date(value).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

impl Downloader<'_> {
    pub fn download(&self, artifact: &Artifact, path: &Path) -> Result<()> {
        let partial = path.with_extension("part");
        let mut causes = String::new();
        for url in &artifact.urls {
            let cause = match self.download_from(url, artifact, &partial) {
                Ok(()) => return Ok(fs::rename(&partial, path)?),
                Err(Failure::Refused(cause) | Failure::Interrupted(cause)) => cause,
                Err(Failure::Busy { status, retry_after }) => format!(
                    "the server stays busy (HTTP status {status}); try again in {} minutes",
                    retry_after.unwrap_or(MAX_BUSY_TIME).as_secs().div_ceil(60)
                ),
                Err(Failure::Local(error)) => {
                    return Err(error)
                        .with_context(|| format!("cannot write {}", partial.display()));
                }
            };
            causes.push_str(&format!("\n  {url}: {cause}"));
        }
        bail!(
            "cannot download {}:{causes}\nCheck the network and any proxy, or name another mirror \
             under `mirrors` in slipway.yaml, then run the command again. Finished downloads are kept.",
            artifact.name
        )
    }

    /// Keeps trying for as long as each few attempts bring new bytes.
    fn download_from(&self, url: &str, artifact: &Artifact, partial: &Path) -> Result<(), Failure> {
        let mut furthest = length_of(partial);
        let mut inherited = furthest > 0;
        (self.report)(furthest);
        let mut fruitless = 0;
        let mut backoff = FIRST_BACKOFF;
        let mut busy_time = Duration::ZERO;
        let mut timeout = TIMEOUT;
        loop {
            let size = artifact.size.unwrap_or(MAX_UNKNOWN_BYTES);
            let pause = match self.append_rest(url, size, partial, timeout) {
                Ok(()) => {
                    let actual = digest::of_file(partial)?;
                    if actual == artifact.sha256 {
                        return Ok(());
                    }
                    fs::remove_file(partial)?;
                    // An earlier run's partial file may be the damaged part, so retry once from the
                    // start.
                    if !std::mem::take(&mut inherited) {
                        return Err(Failure::Refused(format!(
                            "its SHA-256 is {actual}, but the lock file says {}; the mirror or a \
                             proxy has altered the file",
                            artifact.sha256
                        )));
                    }
                    continue;
                }
                Err(Failure::Interrupted(cause)) => {
                    // A server without ranges must be given time for the whole file.
                    timeout = (timeout * 2).min(TIMEOUT * 32);
                    if length_of(partial) > furthest {
                        furthest = length_of(partial);
                        fruitless = 0;
                        backoff = FIRST_BACKOFF;
                        busy_time = Duration::ZERO;
                        continue;
                    }
                    fruitless += 1;
                    if fruitless == FRUITLESS_ATTEMPTS {
                        return Err(Failure::Interrupted(cause));
                    }
                    backoff
                }
                Err(Failure::Busy { status, retry_after }) => {
                    let pause = retry_after.unwrap_or_default().max(backoff);
                    busy_time = busy_time.saturating_add(pause);
                    if busy_time > MAX_BUSY_TIME {
                        return Err(Failure::Busy { status, retry_after });
                    }
                    self.progress.detail(&format!(
                        "the server of {} is busy (HTTP status {status}); retrying in {pause:.0?}",
                        artifact.name
                    ));
                    pause
                }
                Err(failure) => return Err(failure),
            };
            std::thread::sleep(pause);
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    fn append_rest(
        &self,
        url: &str,
        size: u64,
        partial: &Path,
        timeout: Duration,
    ) -> Result<(), Failure> {
        let mut have = length_of(partial);
        if have >= size {
            return Ok(());
        }
        let settings = self.client.get(url).config().http_status_as_error(false);
        let mut request = settings.timeout_recv_body(Some(timeout)).build();
        if have > 0 {
            request = request.header("Range", format!("bytes={have}-"));
        }
        let response = request.call().map_err(|error| Failure::Interrupted(error.to_string()))?;
        match response.status().as_u16() {
            // The partial file is already complete.
            416 if have > 0 => return Ok(()),
            status @ (429 | 503) => {
                let header = response.headers().get("Retry-After");
                let retry_after = header.and_then(|value| parse_retry_after(value.to_str().ok()?));
                return Err(Failure::Busy { status, retry_after });
            }
            status @ (408 | 500..) => {
                return Err(Failure::Interrupted(format!("HTTP status {status}")));
            }
            status @ 300.. => return Err(Failure::Refused(format!("HTTP status {status}"))),
            _ => {}
        }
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
                    (self.report)(count as u64);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(parse_retry_after(" 120"), Some(Duration::from_secs(120)));
        assert_eq!(parse_retry_after("Sun, 06 Nov 1994 08:49:37 GMT"), Some(Duration::ZERO));
        let far = parse_retry_after("Fri, 01 Jan 2500 00:00:00 GMT");
        assert!(far.is_some_and(|pause| pause > MAX_BUSY_TIME));
        assert_eq!(parse_retry_after("soon"), None);
    }
}
