//! Detects from a client's first bytes whether it speaks TLS or HTTP, which both name the site.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::http_relay::Duplex;
use crate::supervisor::proxies::tls::HANDSHAKE;

const MAX_LINE_BYTES: usize = 8192;
/// A client that has sent part of a line, and no more for this long, may be waiting for an answer.
const PAUSE_WITHIN_A_LINE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Tls,
    /// HTTP, or anything that a lenient server might accept as HTTP.
    Http,
    Other,
}

impl Protocol {
    /// Returns `None` until there are enough bytes. If `is_web`, anything but TLS counts as HTTP.
    pub fn of(bytes: &[u8], is_web: bool) -> Option<Self> {
        match bytes {
            [] | [HANDSHAKE] => return None,
            [HANDSHAKE, 3, ..] => return Some(Self::Tls),
            _ if is_web || bytes.len() >= MAX_LINE_BYTES && Self::of_line(bytes).is_none() => {
                return Some(Self::Http);
            }
            _ => {}
        }
        Self::of_line(bytes)
    }

    fn of_line(bytes: &[u8]) -> Option<Self> {
        let text = bytes.trim_ascii_start();
        let after_method =
            text.iter().find(|byte| !byte.is_ascii_alphanumeric() && !b"-_".contains(byte))?;
        if !b" \t".contains(after_method) {
            return Some(Self::Other);
        }
        let line = &text[..memchr::memchr(b'\n', text)?];
        let is_http = line.windows(4).any(|word| word.eq_ignore_ascii_case(b"http"));
        Some(if is_http { Self::Http } else { Self::Other })
    }
}

/// A client's first bytes.
pub struct Beginning {
    pub protocol: Protocol,
    pub bytes: Vec<u8>,
    /// How many bytes were already sent to the server. No server acts on an incomplete HTTP request
    /// line.
    pub passed: usize,
}

impl Beginning {
    /// If the server speaks first, the protocol is neither TLS nor HTTP, and its greeting is passed
    /// on.
    pub async fn read(
        client: &mut impl Duplex,
        server: &mut impl Duplex,
        is_web: bool,
    ) -> Result<Self> {
        let (mut bytes, mut passed, mut greeting) = (Vec::new(), 0, Vec::new());
        let protocol = loop {
            if let Some(protocol) = Protocol::of(&bytes, is_web) {
                break protocol;
            }
            let has_passed_all = passed == bytes.len();
            tokio::select! {
                count = client.read_buf(&mut bytes) => if count? == 0 {
                    ensure!(!is_web, "the client has said nothing");
                    break Protocol::Other;
                },
                _ = server.read_buf(&mut greeting), if !is_web && has_passed_all => {
                    client.write_all(&greeting).await?;
                    break Protocol::Other;
                }
                () = tokio::time::sleep(PAUSE_WITHIN_A_LINE), if !is_web && !has_passed_all => {
                    server.write_all(&bytes[passed..]).await?;
                    passed = bytes.len();
                }
            }
        };
        Ok(Self { protocol, bytes, passed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLES: [(&str, Option<Protocol>); 9] = [
        ("\x16\x03\x01", Some(Protocol::Tls)),
        ("GET / HTTP/1.1\r\n", Some(Protocol::Http)),
        ("\r\n get\t/  http/1.1\n", Some(Protocol::Http)),
        ("PRI * HTTP/2.0\r\n", Some(Protocol::Http)),
        ("GET / HT", None),
        ("SSH-2.0-OpenSSH", Some(Protocol::Other)),
        ("get key\r\n", Some(Protocol::Other)),
        ("\0\0\0\x08", Some(Protocol::Other)),
        ("\x16\x01\0\0", Some(Protocol::Other)),
    ];

    #[test]
    fn what_could_be_http_is_taken_for_it() {
        for (begun, protocol) in SAMPLES {
            assert_eq!(Protocol::of(begun.as_bytes(), false), protocol, "{begun:?}");
        }
        assert_eq!(Protocol::of(b"SSH-2.0", true), Some(Protocol::Http));
        assert_eq!(Protocol::of(&[b' '; MAX_LINE_BYTES], false), Some(Protocol::Http));
    }

    #[test]
    fn fuzz_first_bytes() {
        slipway_fuzzing::run(&SAMPLES.map(|sample| sample.0.into()), |input| {
            let input = &input[..input.len().min(MAX_LINE_BYTES - 1)];
            // However the client cuts its bytes, the answer is the same.
            let early = Protocol::of(&input[..input.len() / 2], false);
            assert!(early.is_none() || early == Protocol::of(input, false));
            let mut request = httparse::Request::new(&mut []);
            let _ = request.parse(input);
            let is_plain = |method: &str| method.bytes().all(|byte| byte.is_ascii_alphabetic());
            if request.version.is_some() && request.method.is_some_and(is_plain) {
                assert_ne!(Protocol::of(input, false), Some(Protocol::Other));
            }
        });
    }
}
