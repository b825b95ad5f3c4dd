//! Limits on decompression, so that a small download cannot exhaust the host's memory or disk.

use std::io::{self, Read};

use liblzma::read::XzDecoder;
use liblzma::stream::Stream;

/// The limit for one member of a package. The largest that we use is under half of it.
const MAX_BYTES: u64 = 1 << 30;
/// Twice what `xz -9` needs.
const MAX_XZ_MEMORY_BYTES: u64 = 130 << 20;

/// A reader that fails at the limit, where `Read::take` would report a clean end of file.
pub struct Bounded<R>(io::Take<R>);

impl<R: Read> Bounded<R> {
    pub fn new(reader: R) -> Self {
        Self(reader.take(MAX_BYTES + 1))
    }
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            _ if self.0.limit() == 0 => {
                Err(io::Error::other("it unpacks to more than the limit of 1 GiB"))
            }
            count => Ok(count),
        }
    }
}

pub fn xz<R: Read>(packed: R) -> io::Result<XzDecoder<R>> {
    Ok(XzDecoder::new_stream(packed, Stream::new_stream_decoder(MAX_XZ_MEMORY_BYTES, 0)?))
}
