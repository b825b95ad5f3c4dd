//! Finds the requests in a client's stream, and changes no byte of it.

use std::io;

use httparse::Status;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAX_HEAD_BYTES: usize = 1 << 20;
const MAX_HEADERS: usize = 128;
const MAX_CHUNK_LINE_BYTES: u64 = 4096;

#[derive(Debug, Default, PartialEq)]
pub enum Body {
    Bytes(u64),
    Chunks,
    /// The rest of the stream, which need not be HTTP.
    #[default]
    Rest,
}

#[derive(Default)]
pub struct Head {
    pub bytes: Vec<u8>,
    /// Of a POST, without the API's version or the query.
    pub posted_to: Vec<String>,
    /// The API's minor version, if the path names one.
    pub version: Option<u32>,
    /// It removes something, for which the engine needs a little room on its disk.
    pub removes: bool,
    pub body: Body,
    /// The engine may take the connection over for a raw stream, which its answer tells.
    pub may_hijack: bool,
    /// The client reads the answer until the connection is closed.
    pub is_last: bool,
    /// The client sends the body only after a `100 Continue`.
    pub awaits_continue: bool,
}

impl Head {
    /// What cannot be understood comes back with the rest as its body. So does the stream's end.
    pub async fn read(client: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Self> {
        let mut bytes = Vec::new();
        loop {
            let room = (MAX_HEAD_BYTES - bytes.len()) as u64;
            let count = client.take(room).read_until(b'\n', &mut bytes).await?;
            if count <= 2 || !bytes.ends_with(b"\n") {
                let head = understand(&bytes).unwrap_or_default();
                return Ok(Self { bytes, ..head });
            }
        }
    }

    /// The path and query of a GET.
    pub fn fetched(&self) -> Option<&str> {
        str::from_utf8(self.bytes.strip_prefix(b"GET ")?.split(|byte| *byte == b' ').next()?).ok()
    }

    /// The same GET of another path and query.
    pub fn fetching(&self, target: &str) -> Vec<u8> {
        let rest = &self.bytes["GET ".len() + self.fetched().map_or(0, str::len)..];
        [b"GET ", target.as_bytes(), rest].concat()
    }

    /// The same request with another body, which is sent whole and at once.
    pub fn with_body(&self, body: &[u8]) -> Vec<u8> {
        let is_kept = |line: &&[u8]| {
            let names = ["content-length:", "transfer-encoding:", "expect:"];
            let line = line.trim_ascii().to_ascii_lowercase();
            !line.is_empty() && !names.iter().any(|name| line.starts_with(name.as_bytes()))
        };
        let kept: Vec<&[u8]> =
            self.bytes.split_inclusive(|byte| *byte == b'\n').filter(is_kept).collect();
        [&kept.concat(), format!("Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body]
            .concat()
    }

    /// Passes on the head, and the body as it comes.
    pub async fn pass_on(
        &self,
        client: &mut (impl AsyncBufRead + Unpin),
        engine: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        engine.write_all(&self.bytes).await?;
        self.copy_body(client, engine, true).await
    }

    /// The body without its framing, or `None` if it takes more than `limit` bytes with that.
    pub async fn read_body(
        &self,
        client: &mut (impl AsyncBufRead + Unpin),
        limit: u64,
    ) -> io::Result<Option<Vec<u8>>> {
        let mut client = client.take(limit + 1);
        let mut body = Vec::new();
        self.copy_body(&mut client, &mut body, false).await?;
        Ok((client.limit() > 0).then_some(body))
    }

    async fn copy_body(
        &self,
        client: &mut (impl AsyncBufRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        with_framing: bool,
    ) -> io::Result<()> {
        match self.body {
            Body::Bytes(length) => {
                tokio::io::copy_buf(&mut client.take(length), to).await.map(drop)
            }
            Body::Rest => tokio::io::copy_buf(client, to).await.map(drop),
            Body::Chunks => loop {
                let mut framing = Vec::new();
                client.take(MAX_CHUNK_LINE_BYTES).read_until(b'\n', &mut framing).await?;
                if with_framing {
                    to.write_all(&framing).await?;
                }
                let Ok(Status::Complete((_, size))) = httparse::parse_chunk_size(&framing) else {
                    return tokio::io::copy_buf(client, to).await.map(drop);
                };
                tokio::io::copy_buf(&mut client.take(size), to).await?;
                // The end of the chunk's line, or after the last chunk any trailers.
                let end = Self::read(client).await?.bytes;
                if with_framing {
                    to.write_all(&end).await?;
                }
                if size == 0 {
                    return Ok(());
                }
            },
        }
    }
}

fn header<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|own| own.name.eq_ignore_ascii_case(name)).map(|own| own.value)
}

fn understand(bytes: &[u8]) -> Option<Head> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(bytes).ok()?.is_complete().then_some(())?;
    let has = |name: &str| header(request.headers, name).is_some();
    let is_prefix = |part: &&str| {
        let version = part.strip_prefix('v').unwrap_or("-");
        matches!(*part, "" | "libpod") || version.starts_with(|c: char| c.is_ascii_digit())
    };
    let path: Vec<&str> =
        request.path?.split('?').next()?.split('/').skip_while(is_prefix).collect();
    let may_hijack =
        has("upgrade") || matches!(path[..], ["containers", _, "attach"] | ["exec", _, "start"]);
    let body = match header(request.headers, "content-length") {
        // Some clients go on from such a body to standard input, and never end it.
        _ if has("transfer-encoding") && may_hijack => Body::Rest,
        _ if has("transfer-encoding") => Body::Chunks,
        Some(length) => Body::Bytes(str::from_utf8(length).ok()?.trim().parse().ok()?),
        None => Body::Bytes(0),
    };
    let removes = request.method == Some("DELETE") || path.last() == Some(&"prune");
    let version =
        request.path?.strip_prefix("/v1.").and_then(|rest| rest.split('/').next()?.parse().ok());
    let posted_to = path.into_iter().filter(|_| request.method == Some("POST"));
    Some(Head {
        bytes: Vec::new(),
        posted_to: posted_to.map(String::from).collect(),
        version,
        removes,
        body,
        may_hijack,
        is_last: request.version == Some(0)
            || header(request.headers, "connection")
                .is_some_and(|own| own.eq_ignore_ascii_case(b"close")),
        awaits_continue: has("expect"),
    })
}

/// Whether the answer that starts with `bytes` is followed by a raw stream, once that can be told.
pub fn is_hijack(bytes: &[u8]) -> Option<bool> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    match response.parse(bytes) {
        Ok(Status::Partial) if bytes.len() < MAX_HEAD_BYTES => None,
        Ok(Status::Complete(_)) if response.code >= Some(200) => {
            let framing =
                ["content-length", "transfer-encoding"].map(|name| header(response.headers, name));
            Some(framing == [None, None])
        }
        // A `101`, or what is not understood, and so is best passed on as it is.
        _ => Some(true),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// What was posted to, and all that was passed on.
    fn pass(mut stream: &[u8]) -> (Vec<String>, Vec<u8>) {
        let mut paths = Vec::new();
        let mut passed = Vec::new();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            while !stream.is_empty() {
                let head = Head::read(&mut stream).await.unwrap();
                head.pass_on(&mut stream, &mut passed).await.unwrap();
                paths.push(head.posted_to.join("/"));
            }
        });
        (paths, passed)
    }

    const PIECES: [&str; 6] = [
        "GET /_ping HTTP/1.1\r\n\r\n",
        "POST /v1.45/build HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nPOST\r\n0\r\n\r\n",
        "POST /v5.4.2/libpod/containers/create?name=a/b HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}",
        "POST /volumes/create HTTP/1.0\n\n",
        "POST /containers/a/attach HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST /containers/typed/start HTTP/1.1\r\n\r\n",
    ];

    #[test]
    fn requests_are_found_until_the_stream_is_taken_over() {
        let paths = pass(PIECES.concat().as_bytes()).0;
        assert_eq!(
            paths,
            ["", "build", "containers/create", "volumes/create", "containers/a/attach"]
        );
    }

    #[tokio::test]
    async fn a_body_in_chunks_is_read_whole_up_to_the_limit() {
        let request = "POST /volumes/create HTTP/1.1\r\nExpect: 100-continue\r\nHost: a\r\n\
                       Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1;x\r\n}\r\n0\r\nA: b\r\n\r\nnext";
        let mut stream = request.as_bytes();
        let head = Head::read(&mut stream).await.unwrap();
        assert!(head.awaits_continue);
        assert_eq!(head.read_body(&mut { stream }, 10).await.unwrap(), None);
        let body = head.read_body(&mut stream, 100).await.unwrap().unwrap();
        assert_eq!(stream, b"next");
        assert_eq!(
            head.with_body(&body),
            b"POST /volumes/create HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}"
        );
    }

    #[tokio::test]
    async fn neither_an_endless_head_nor_the_body_of_an_attach_is_waited_for() {
        let endless = "A: b\r\n".repeat(MAX_HEAD_BYTES);
        assert_eq!(Head::read(&mut endless.as_bytes()).await.unwrap().bytes.len(), MAX_HEAD_BYTES);
        assert_eq!(Head::read(&mut PIECES[4].as_bytes()).await.unwrap().body, Body::Rest);
    }

    #[test]
    fn only_an_answer_without_an_end_takes_the_connection_over() {
        for (answer, expected) in [
            ("HTTP/1.1 101 UPGRADED\r\nUpgrade: tcp\r\n\r\n", Some(true)),
            (
                "HTTP/1.1 200 OK\r\nContent-Type: application/vnd.docker.raw-stream\r\n\r\nout",
                Some(true),
            ),
            ("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", Some(false)),
            ("HTTP/1.1 404 Not Found\r\nTransfer-Encoding: chunked\r\n\r\n", Some(false)),
            ("HTTP/1.1 101 UPGRADED\r\nContent-Length: 0\r\n\r\n", Some(true)),
            ("HTTP/1.1 200 OK\r\nContent-", None),
            (&format!("HTTP/1.1 200 OK\r\nA: {}", "b".repeat(MAX_HEAD_BYTES)), Some(true)),
            ("\x01\0\0\0", Some(true)),
        ] {
            assert_eq!(is_hijack(answer.as_bytes()), expected, "{answer}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_byte_is_lost_however_the_stream_is_broken(cuts in prop::collection::vec((0..6_usize, 0..120_usize), 0..8)) {
            let cut = |(piece, length): (usize, usize)| PIECES[piece].bytes().take(length);
            let stream: Vec<u8> = cuts.into_iter().flat_map(cut).collect();
            prop_assert_eq!(pass(&stream).1, stream);
        }
    }
}
