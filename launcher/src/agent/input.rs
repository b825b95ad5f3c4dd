//! Input for the guest, with a length that is known in advance.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use slipway_images::{Progress, Silent};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const PIECE_BYTES: u64 = 1 << 20;

pub struct Input<'a> {
    pub bytes: u64,
    given: u64,
    source: Box<dyn AsyncRead + Send + Unpin + 'a>,
    progress: &'a dyn Progress,
}

impl<'a> Input<'a> {
    pub fn text(text: &'a str) -> Self {
        Self::bytes(text.as_bytes())
    }

    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.len() as u64, given: 0, source: Box::new(bytes), progress: &Silent }
    }

    pub async fn file(path: &Path, progress: &'a dyn Progress) -> Result<Self> {
        let file = tokio::fs::File::open(path).await;
        let file = file.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { bytes: file.metadata().await?.len(), given: 0, source: Box::new(file), progress })
    }

    /// Returns the next chunk, or `None` at the end of the input.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let left = self.bytes - self.given;
        if left == 0 {
            return Ok(None);
        }
        let mut piece = Vec::with_capacity(left.min(PIECE_BYTES) as usize);
        let count = (&mut self.source).take(left).read_buf(&mut piece).await?;
        ensure!(count > 0, "the file shrank while it was being read");
        self.given += count as u64;
        self.progress.detail(&format!("{} of {} MiB", self.given >> 20, self.bytes >> 20));
        Ok(Some(piece))
    }

    /// It is not an error if the guest stops reading, since its response says why.
    pub async fn send(mut self, guest: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        while let Some(piece) = self.next().await?
            && guest.write_all(&piece).await.is_ok()
        {}
        Ok(())
    }
}
