//! Finds the requests in a client's stream, and changes no byte of it.

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAX_HEAD_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Body {
    Bytes(u64),
    Chunks,
    /// The rest of the stream, which need not be HTTP.
    Rest,
}

pub struct Head {
    pub bytes: Vec<u8>,
    /// Of a POST, without the API's version or the query.
    pub posted_to: Vec<String>,
    pub body: Body,
}

impl Head {
    /// What cannot be understood comes back with the rest as its body. So does the stream's end.
    pub async fn read(client: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Self> {
        let mut bytes = Vec::new();
        loop {
            let room = (MAX_HEAD_BYTES - bytes.len()) as u64;
            let count = client.take(room).read_until(b'\n', &mut bytes).await?;
            if count <= 2 || !bytes.ends_with(b"\n") {
                let (posted_to, body) = understand(&bytes).unwrap_or((Vec::new(), Body::Rest));
                return Ok(Self { bytes, posted_to, body });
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

    /// The same request with another body.
    pub fn with_body(&self, body: &[u8]) -> Vec<u8> {
        let line = |line: &[u8]| match line.to_ascii_lowercase().starts_with(b"content-length:") {
            true => format!("Content-Length: {}\r\n", body.len()).into_bytes(),
            false => line.into(),
        };
        let head = self.bytes.split_inclusive(|byte| *byte == b'\n').flat_map(line);
        head.chain(body.iter().copied()).collect()
    }

    /// Passes on the head, and the body as it comes.
    pub async fn pass_on(
        &self,
        client: &mut (impl AsyncBufRead + Unpin),
        engine: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        engine.write_all(&self.bytes).await?;
        match self.body {
            Body::Bytes(length) => {
                tokio::io::copy_buf(&mut client.take(length), engine).await.map(drop)
            }
            Body::Rest => tokio::io::copy_buf(client, engine).await.map(drop),
            Body::Chunks => loop {
                let mut line = Vec::new();
                client.take(4096).read_until(b'\n', &mut line).await?;
                engine.write_all(&line).await?;
                let rest = match httparse::parse_chunk_size(&line) {
                    Ok(httparse::Status::Complete((_, 0))) => {
                        return engine.write_all(&Self::read(client).await?.bytes).await;
                    }
                    Ok(httparse::Status::Complete((_, size))) => size.saturating_add(2),
                    _ => return tokio::io::copy_buf(client, engine).await.map(drop),
                };
                tokio::io::copy_buf(&mut client.take(rest), engine).await?;
            },
        }
    }
}

fn understand(bytes: &[u8]) -> Option<(Vec<String>, Body)> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(bytes).ok()?.is_complete().then_some(())?;
    let header =
        |name: &str| request.headers.iter().find(|own| own.name.eq_ignore_ascii_case(name));
    let is_prefix = |part: &&str| {
        let version = part.strip_prefix('v').unwrap_or("-");
        matches!(*part, "" | "libpod") || version.starts_with(|c: char| c.is_ascii_digit())
    };
    let path: Vec<&str> =
        request.path?.split('?').next()?.split('/').skip_while(is_prefix).collect();
    let is_hijacked = matches!(path[..], ["containers", _, "attach"] | ["exec", _, "start"]);
    let body = match header("content-length") {
        _ if is_hijacked || header("upgrade").or(header("expect")).is_some() => Body::Rest,
        _ if header("transfer-encoding").is_some() => Body::Chunks,
        Some(length) => Body::Bytes(str::from_utf8(length.value).ok()?.trim().parse().ok()?),
        None => Body::Bytes(0),
    };
    let posted_to = path.into_iter().filter(|_| request.method == Some("POST"));
    Some((posted_to.map(String::from).collect(), body))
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
        "POST /containers/a/attach HTTP/1.1\r\n\r\n",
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
