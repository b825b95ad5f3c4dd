//! Sends the guest the host's `/etc/passwd` and the like, when a container that mounts one starts.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use slipway_guest::binds::COPY_NAME;
use slipway_guest::protocol::{self, Request};
use tokio::io::AsyncWriteExt;

use crate::agent::{Agent, read_message};
use crate::platform::copies::{self, Selection};
use crate::platform::paths;
use crate::store::binds::{Binds, Source};
use crate::supervisor::blocking;
use crate::supervisor::retry::forever;

/// Limits how long a stalled client can block the others.
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

fn archive(binds: &Binds, path: &Path) -> Result<Vec<u8>> {
    let is_served =
        paths::cleaned(path)? == path && matches!(binds.source(path, true), Source::Copied);
    // A link to a directory could lead anywhere.
    let is_direct = |above: &Path| {
        !above.is_symlink()
            || !matches!(binds.source(above.parent().unwrap_or(above), true), Source::Copied)
    };
    ensure!(
        is_served && path.ancestors().all(|ancestor| ancestor.is_file() || is_direct(ancestor)),
        "{} is not shared with the machine",
        path.display()
    );
    ensure!(path.exists(), "the host has no {}; remove that mount", path.display());
    let mut archive = Vec::new();
    let is_hidden = &|path: &Path| binds.is_hidden(path);
    copies::pack(
        path,
        COPY_NAME.as_ref(),
        &Selection { is_hidden, is_public: true },
        &mut archive,
    )?;
    Ok(archive)
}

pub async fn serve(agent: Agent, binds: Binds) {
    forever("serve the host's public files", || async {
        loop {
            let mut client = agent.open(Request::AwaitCopyClient).await?;
            let answer = async {
                let (path, binds): (PathBuf, _) = (read_message(&mut client).await?, binds.clone());
                let archive = blocking::look_up(move || archive(&binds, &path)).await;
                let archive = archive
                    .unwrap_or_else(|| Err(anyhow!("the host's file system does not answer")));
                let outcome = archive.as_ref().map(drop).map_err(|cause| format!("{cause:#}"));
                client.write_all(&protocol::encode(&outcome)?).await?;
                client.write_all(&archive.unwrap_or_default()).await
            };
            let _ = tokio::time::timeout(TIMEOUT, answer).await;
        }
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::MountRules;
    use crate::config::shares::Shares;

    #[test]
    fn the_guest_gets_only_the_listed_files_that_are_not_hidden() {
        let binds =
            Binds::new(&Shares::default(), MountRules::of(&["/etc/group:off".parse().unwrap()]));
        assert!(archive(&binds, "/etc/passwd".as_ref()).is_ok());
        for path in
            ["/etc/group", "/etc/shadow", "/etc", "/etc/ssl/certs/../../shadow", "etc/passwd"]
        {
            assert!(
                archive(&binds, path.as_ref()).unwrap_err().to_string().contains("not shared"),
                "{path}"
            );
        }
    }
}
