//! Bytes for the guest, whose number is known in advance.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use slipway_images::{Progress, Silent};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub struct Input<'a> {
    pub bytes: u64,
    source: Box<dyn AsyncRead + Send + Unpin + 'a>,
    progress: &'a dyn Progress,
}

impl<'a> Input<'a> {
    pub fn text(text: &'a str) -> Self {
        Self { bytes: text.len() as u64, source: Box::new(text.as_bytes()), progress: &Silent }
    }

    pub async fn file(path: &Path, progress: &'a dyn Progress) -> Result<Self> {
        let file = tokio::fs::File::open(path).await;
        let file = file.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { bytes: file.metadata().await?.len(), source: Box::new(file), progress })
    }

    /// It is no error if the guest stops reading: its answer says why.
    pub async fn send(self, guest: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        let mut source = self.source.take(self.bytes);
        let mut buffer = vec![0; self.bytes.min(1 << 20) as usize];
        while source.limit() > 0 {
            let count = source.read(&mut buffer).await?;
            ensure!(count > 0, "the file shrank while it was being read");
            if guest.write_all(&buffer[..count]).await.is_err() {
                break;
            }
            let sent = self.bytes - source.limit();
            self.progress.detail(&format!("{} of {} MiB", sent >> 20, self.bytes >> 20));
        }
        Ok(())
    }
}
