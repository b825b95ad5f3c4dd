use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::AsyncReadExt;

use super::head::MAX_HEAD_BYTES;
use super::*;

const PIECES: [&str; 6] = [
    "GET /_ping HTTP/1.1\r\n\r\n",
    "POST /v1.45/build HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nPOST\r\n0\r\n\r\n",
    "POST /v5.4.2/libpod/containers/create?name=a/b HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}",
    "POST /volumes/create HTTP/1.0\n\n",
    "POST /containers/a/attach HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
    "POST /containers/typed/start HTTP/1.1\r\n\r\n",
];

/// The requests' paths, and all that was passed on, when the stream comes `step` bytes at a time.
fn pass(stream: &[u8], step: usize) -> (Vec<String>, Vec<u8>) {
    let (mut paths, mut passed) = (Vec::new(), Vec::new());
    let mut stream = BufReader::with_capacity(step, stream);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        while let head = RequestHead::read(&mut stream).await.unwrap()
            && !head.bytes.is_empty()
        {
            passed.extend(&head.bytes);
            let _ = head.body.pass(&mut stream, &mut passed).await;
            paths.push(head.path().join("/"));
        }
    });
    (paths, passed)
}

#[test]
fn requests_are_found_until_the_stream_is_taken_over() {
    for step in [1, 2, 3, 7, 999] {
        assert_eq!(
            pass(PIECES.concat().as_bytes(), step).0,
            ["_ping", "build", "containers/create", "volumes/create", "containers/a/attach"]
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_byte_is_lost_however_the_stream_is_broken(cuts in prop::collection::vec((0..6_usize, 0..120_usize), 0..8), step in 1..99_usize) {
        let cut = |(piece, length): (usize, usize)| PIECES[piece].bytes().take(length);
        let stream: Vec<u8> = cuts.into_iter().flat_map(cut).collect();
        prop_assert_eq!(pass(&stream, step).1, stream);
    }
}

#[tokio::test]
async fn a_body_in_chunks_is_read_whole_up_to_the_limit() {
    let request = "POST /volumes/create HTTP/1.1\r\nExpect: 100-continue\r\nHost: a\r\n\
                   Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1;x\r\n}\r\n0\r\nA: b\r\n\r\nnext";
    let mut stream = request.as_bytes();
    let head = RequestHead::read(&mut stream).await.unwrap();
    assert!(head.awaits_continue);
    assert_eq!(head.body.read(&mut { stream }, 10).await.unwrap(), None);
    let body = head.body.read(&mut stream, 100).await.unwrap().unwrap();
    assert_eq!(stream, b"next");
    assert_eq!(
        head.with_body(&body),
        b"POST /volumes/create HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}"
    );
}

#[tokio::test]
async fn an_endless_head_is_not_waited_for() {
    let endless = "A: b\r\n".repeat(MAX_HEAD_BYTES);
    assert_eq!(read_lines(&mut endless.as_bytes()).await.unwrap().len(), MAX_HEAD_BYTES);
}

/// The far ends of a proxy that adds a key to each JSON answer.
fn proxy() -> (UnixStream, UnixStream) {
    let [(client, near), (engine, far)] = [(); 2].map(|()| UnixStream::pair().unwrap());
    tokio::spawn(async move {
        let (mut client, mut engine) = (Peer::new(near), Peer::new(far));
        let after =
            |_| async { Some(Box::new(|answer: &mut Value| answer["b"] = 2.into()) as Correction) };
        while let Ok(request) = RequestHead::read(&mut client.reader).await
            && exchange(&mut client, &mut engine, &request, None, after).await.unwrap_or(false)
        {
        }
    });
    (client, engine)
}

async fn expect(stream: &mut UnixStream, text: &str) {
    let mut bytes = vec![0; text.len()];
    stream.read_exact(&mut bytes).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), text);
}

async fn send_through(from: &mut UnixStream, to: &mut UnixStream, text: &str) {
    from.write_all(text.as_bytes()).await.unwrap();
    expect(to, text).await;
}

#[tokio::test]
async fn each_kind_of_answer_ends_where_its_framing_says() {
    let (mut client, mut engine) = proxy();
    for (request, answer) in [
        ("HEAD /_ping", "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"),
        ("POST /containers/a/stop", "HTTP/1.1 304 Not Modified\r\n\r\n"),
        ("POST /exec/a/start", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"),
        ("GET /a", "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n"),
        ("GET /a", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nOK\r\n0\r\n\r\n"),
    ] {
        send_through(&mut client, &mut engine, &format!("{request} HTTP/1.1\r\n\r\n")).await;
        send_through(&mut engine, &mut client, answer).await;
    }
    send_through(&mut client, &mut engine, "GET /a HTTP/1.0\r\n\r\n").await;
    let head = "HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n";
    engine.write_all(format!("{head}\r\n{{\"a\":1}}").as_bytes()).await.unwrap();
    drop(engine);
    expect(&mut client, &format!("{head}Content-Length: 14\r\n\r\n{{\"a\":1,\"b\":2}}\n")).await;
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn each_direction_of_a_raw_stream_outlasts_the_other() {
    for (status, client_ends_first) in [("101 UPGRADED", true), ("200 OK", false)] {
        let (mut client, mut engine) = proxy();
        client.write_all(b"POST /exec/a/start HTTP/1.1\r\n\r\nearly").await.unwrap();
        expect(&mut engine, "POST /exec/a/start HTTP/1.1\r\n\r\n").await;
        send_through(&mut engine, &mut client, &format!("HTTP/1.1 {status}\r\n\r\n")).await;
        expect(&mut engine, "early").await;
        let (mut first, mut second) =
            if client_ends_first { (client, engine) } else { (engine, client) };
        first.shutdown().await.unwrap();
        assert_eq!(second.read(&mut [0]).await.unwrap(), 0);
        send_through(&mut second, &mut first, "late").await;
    }
}

#[tokio::test]
async fn an_answer_may_overtake_the_body_and_a_clients_end_cancels_a_stream() {
    let (mut client, mut engine) = proxy();
    send_through(&mut client, &mut engine, "POST /build HTTP/1.1\r\nContent-Length: 4\r\n\r\nab")
        .await;
    send_through(&mut engine, &mut client, "HTTP/1.1 400 Bad\r\nContent-Length: 0\r\n\r\n").await;
    send_through(&mut client, &mut engine, "cdGET /events HTTP/1.1\r\n\r\n").await;
    send_through(&mut engine, &mut client, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        .await;
    drop(client);
    assert_eq!(engine.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_request_without_an_end_is_the_last_of_its_connection() {
    let (mut client, mut engine) = proxy();
    send_through(&mut client, &mut engine, PIECES[4]).await;
    send_through(&mut engine, &mut client, "HTTP/1.1 404 No\r\nContent-Length: 0\r\n\r\n").await;
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
}
