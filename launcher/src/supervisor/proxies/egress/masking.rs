//! Overwrites the values of secrets in a response, since some servers repeat what they were sent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame};
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

/// The header of a gRPC message: a compression flag and a four-byte length.
const GRPC_HEAD_BYTES: usize = 5;

/// Masks in `copy` every occurrence of `texts` in `original`, including overlapping ones. The
/// length is preserved, since the headers have announced it.
fn mask(original: &[u8], copy: &mut [u8], texts: &[String]) {
    for text in texts {
        let (finder, mut from) = (memmem::Finder::new(text), 0);
        while let Some(offset) = original.get(from..).and_then(|rest| finder.find(rest)) {
            copy[from + offset..][..text.len()].fill(b'*');
            from += offset + 1;
        }
    }
}

pub fn mask_headers(headers: &mut HeaderMap, texts: &[String]) {
    for header in headers.values_mut().filter(|_| !texts.is_empty()) {
        let mut bytes = header.as_bytes().to_vec();
        mask(header.as_bytes(), &mut bytes, texts);
        *header = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
    }
}

/// Follows the framing of gRPC.
#[derive(Default)]
struct Messages {
    head: Vec<u8>,
    /// The bytes that remain of the current message.
    missing_bytes: usize,
}

impl Messages {
    fn ends_with(&mut self, mut data: &[u8]) -> bool {
        while let Some((first, rest)) = data.split_first() {
            let skipped = self.missing_bytes.min(data.len());
            if skipped > 0 {
                (self.missing_bytes, data) = (self.missing_bytes - skipped, &data[skipped..]);
                continue;
            }
            data = rest;
            self.head.push(*first);
            if let Ok([_, length @ ..]) = <[u8; GRPC_HEAD_BYTES]>::try_from(&self.head[..]) {
                self.missing_bytes = u32::from_be_bytes(length) as usize;
                self.head.clear();
            }
        }
        self.head.is_empty() && self.missing_bytes == 0
    }
}

pub struct Masked<B> {
    body: B,
    /// The texts to mask, which are printable ASCII.
    texts: Vec<String>,
    /// Set if the body is gRPC.
    messages: Option<Messages>,
    /// The last bytes received, which may be the start of a text.
    tail: Vec<u8>,
    /// The masked form of `tail`, which has not been passed on yet.
    held: Vec<u8>,
    /// What follows the data, once that has ended: trailers, or nothing.
    end: Option<Option<Frame<Bytes>>>,
}

impl<B> Masked<B> {
    pub fn new(body: B, texts: Vec<String>, is_grpc: bool) -> Self {
        let messages = is_grpc.then(Messages::default);
        Self { body, texts, messages, tail: Vec::new(), held: Vec::new(), end: None }
    }

    /// How much is held back does not depend on the secret's characters, which the guest could
    /// otherwise guess one by one. No whole line is delayed, and no whole message.
    fn pass(&mut self, data: Bytes) -> Bytes {
        let Some(longest) = self.texts.iter().map(String::len).max() else { return data };
        let is_whole = self.messages.as_mut().is_some_and(|messages| messages.ends_with(&data));
        let [mut original, mut masked] =
            [&self.tail, &self.held].map(|earlier| [earlier, &*data].concat());
        mask(&original, &mut masked, &self.texts);
        let tail = original.iter().rev().take(if is_whole { 0 } else { longest - 1 });
        let passed = original.len() - tail.take_while(|byte| matches!(byte, b' '..=b'~')).count();
        (self.tail, self.held) = (original.split_off(passed), masked.split_off(passed));
        masked.into()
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

    fn texts() -> Vec<String> {
        ["tok", "token", "enter"].map(String::from).into()
    }

    #[test]
    fn no_part_of_a_text_stays_where_another_overlaps_it() {
        let mut masked = Masked::new((), texts(), false);
        let passed = ["a tok", "e", "nter b\n"].map(|piece| masked.pass(piece.into())).concat();
        assert_eq!(passed, b"a ******** b\n");
    }

    #[test]
    fn a_message_of_grpc_is_masked_and_passed_on_as_soon_as_it_is_whole() {
        let mut masked = Masked::new((), texts(), true);
        let pieces = ["\0\0\0", "\0\x07a to", "ken", "\0\0\0\0\0\0\0\0\0\x01z"];
        let passed = pieces.map(|piece| masked.pass(piece.into()));
        assert_eq!(passed, [pieces[0], "\0\x07", "a *****", pieces[3]]);
    }

    #[test]
    fn fuzz_masking() {
        slipway_fuzzing::run(&[b"\x03a token\nand tok, tokentokenter".to_vec()], |input| {
            let Some((size, whole)) = input.split_first() else { return };
            let mut masked = Masked::new((), texts(), false);
            let pieces = || whole.chunks(usize::from(*size) + 1).map(Bytes::copy_from_slice);
            let mut passed: Vec<u8> = pieces().flat_map(|piece| masked.pass(piece)).collect();
            assert!(masked.held.is_empty() || !whole.ends_with(b"\n"));
            passed.append(&mut masked.held);
            let mut expected = whole.to_vec();
            mask(whole, &mut expected, &masked.texts);
            assert!(passed == expected && memmem::find(&passed, b"tok").is_none());

            let mut messages = Messages::default();
            let is_whole = pieces().fold(true, |_, piece| messages.ends_with(&piece));
            assert_eq!(is_whole, Messages::default().ends_with(whole));
        });
    }
}
