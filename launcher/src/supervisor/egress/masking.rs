//! Overwrites the values of secrets in a response, since some servers repeat what they were sent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame};
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

/// The length stays as it is, and so as the headers have announced it.
fn mask(bytes: &mut [u8], texts: &[String]) {
    for text in texts {
        for start in memmem::find_iter(bytes, text).collect::<Vec<_>>() {
            bytes[start..start + text.len()].fill(b'*');
        }
    }
}

pub fn mask_headers(headers: &mut HeaderMap, texts: &[String]) {
    for header in headers.values_mut().filter(|_| !texts.is_empty()) {
        let mut bytes = header.as_bytes().to_vec();
        mask(&mut bytes, texts);
        *header = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
    }
}

pub struct Masked<B> {
    body: B,
    /// They are printable ASCII.
    texts: Vec<String>,
    /// The end of what has come, which may be the start of a text.
    held: Vec<u8>,
    /// What follows the data, once that has ended: trailers, or nothing.
    end: Option<Option<Frame<Bytes>>>,
}

impl<B> Masked<B> {
    pub fn new(body: B, texts: Vec<String>) -> Self {
        Self { body, texts, held: Vec::new(), end: None }
    }

    /// How much is held back does not depend on the secret's characters, which the guest could
    /// otherwise guess one by one. A stream of lines is not delayed.
    fn pass(&mut self, data: Bytes) -> Bytes {
        let Some(longest) = self.texts.iter().map(String::len).max() else { return data };
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend(data);
        mask(&mut bytes, &self.texts);
        let tail =
            bytes.iter().rev().take(longest - 1).take_while(|own| matches!(own, b' '..=b'~'));
        self.held = bytes.split_off(bytes.len() - tail.count());
        bytes.into()
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Masked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = &mut *self;
        while this.end.is_none() {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(context)).transpose()?;
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => match this.pass(data) {
                    data if data.is_empty() => {}
                    data => return Poll::Ready(Some(Ok(Frame::data(data)))),
                },
                other => this.end = Some(other.and_then(Result::err)),
            }
        }
        if !this.held.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut this.held).into()))));
        }
        let mut last = this.end.as_mut().and_then(Option::take);
        if let Some(trailers) = last.as_mut().and_then(Frame::trailers_mut) {
            mask_headers(trailers, &this.texts);
        }
        Poll::Ready(last.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.end.is_none() && self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_masking() {
        slipway_fuzzing::run(&[b"\x03a token\nand tok, tokentoken".to_vec()], |input| {
            let Some((size, whole)) = input.split_first() else { return };
            let mut masked = Masked::new((), vec!["token".into()]);
            let pieces = whole.chunks(usize::from(*size) + 1).map(Bytes::copy_from_slice);
            let mut passed: Vec<u8> = pieces.flat_map(|own| masked.pass(own)).collect();
            assert!(masked.held.is_empty() || !whole.ends_with(b"\n"));
            passed.append(&mut masked.held);
            let mut expected = whole.to_vec();
            mask(&mut expected, &masked.texts);
            assert!(passed == expected && memmem::find(&passed, b"token").is_none());
        });
    }
}
