//! Finds the end of a message's body.

use std::io;

use httparse::Status;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt};

const MAX_SIZE_LINE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Body {
    Bytes(u64),
    Chunks,
    /// The rest of the stream, which need not be HTTP.
    #[default]
    Rest,
}

/// What the next bytes of a body are.
enum Position {
    /// The body ends after this many.
    Bytes(u64),
    /// The part of a chunk's size line that has arrived.
    SizeLine(Vec<u8>),
    Chunk(u64),
    EndOfChunk,
    /// A line after the last chunk. A blank one ends the body.
    Trailer {
        is_blank: bool,
    },
    Rest,
}

impl Position {
    fn is_at_the_end(&self) -> bool {
        matches!(self, Self::Bytes(0))
    }

    /// Consumes a prefix of `bytes`, which is not empty. Returns the prefix's length, and whether
    /// it is data rather than framing.
    fn step(&mut self, bytes: &[u8]) -> (usize, bool) {
        if let Self::Bytes(left) | Self::Chunk(left) = self {
            let count = (bytes.len() as u64).min(*left);
            *left -= count;
            if matches!(self, Self::Chunk(0)) {
                *self = Self::EndOfChunk;
            }
            return (count as usize, true);
        }
        let line = bytes.split_inclusive(|byte| *byte == b'\n').next().unwrap_or(bytes);
        let is_whole = line.ends_with(b"\n");
        match self {
            Self::SizeLine(known) => {
                known.extend(line);
                *self = match httparse::parse_chunk_size(known) {
                    Ok(Status::Complete((_, 0))) => Self::Trailer { is_blank: true },
                    Ok(Status::Complete((_, size))) => Self::Chunk(size),
                    Ok(Status::Partial) if known.len() < MAX_SIZE_LINE_BYTES => {
                        return (line.len(), false);
                    }
                    // Malformed input is passed on unchanged, for the receiver to reject.
                    _ => Self::Rest,
                };
            }
            Self::EndOfChunk if is_whole => *self = Self::SizeLine(Vec::new()),
            Self::Trailer { is_blank } => {
                *is_blank &= line.trim_ascii().is_empty();
                if is_whole {
                    *self =
                        if *is_blank { Self::Bytes(0) } else { Self::Trailer { is_blank: true } };
                }
            }
            Self::Rest => return (bytes.len(), true),
            _ => {}
        }
        (line.len(), false)
    }

    /// Returns how many of `bytes` belong to the body, and gives those that are data to `take`.
    fn advance(&mut self, bytes: &[u8], mut take: impl FnMut(&[u8])) -> usize {
        let mut used = 0;
        while used < bytes.len() && !self.is_at_the_end() {
            let (count, is_data) = self.step(&bytes[used..]);
            if is_data {
                take(&bytes[used..][..count]);
            }
            used += count;
        }
        used
    }

    fn at_the_end_of_the_stream(&self) -> io::Result<()> {
        match self {
            Self::Rest => Ok(()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Body {
    fn start(self) -> Position {
        match self {
            Self::Bytes(length) => Position::Bytes(length),
            Self::Chunks => Position::SizeLine(Vec::new()),
            Self::Rest => Position::Rest,
        }
    }

    /// Forwards the body as it arrives, with its framing.
    pub async fn pass(
        self,
        from: &mut (impl AsyncBufRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut position = self.start();
        while !position.is_at_the_end() {
            let bytes = from.fill_buf().await?;
            if bytes.is_empty() {
                return position.at_the_end_of_the_stream();
            }
            let count = position.advance(bytes, |_| {});
            to.write_all(&bytes[..count]).await?;
            from.consume(count);
        }
        Ok(())
    }

    /// Returns the body without its framing, or `None` if it exceeds `limit` bytes with the
    /// framing.
    pub async fn read(
        self,
        from: &mut (impl AsyncBufRead + Unpin),
        limit: u64,
    ) -> io::Result<Option<Vec<u8>>> {
        let mut position = self.start();
        let mut data = Vec::new();
        let mut total: u64 = 0;
        while !position.is_at_the_end() && total <= limit {
            let bytes = from.fill_buf().await?;
            if bytes.is_empty() {
                position.at_the_end_of_the_stream()?;
                break;
            }
            let count = position.advance(bytes, |piece| data.extend(piece));
            from.consume(count);
            total += count as u64;
        }
        Ok((total <= limit).then_some(data))
    }
}
