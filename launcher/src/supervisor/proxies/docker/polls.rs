//! Prevents an IDE's polling and its event stream from waking the machine or keeping it awake.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::Cursor;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use http_body_util::Channel;
use http_body_util::channel::Sender;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use slipway_guest::engine_proxy::{Body, Peer, RequestHead};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::DockerProxy;
use crate::engine::http;
use crate::supervisor::sleep::Lease;

/// A request that has come this often since the last sleep is a poll.
const REPEATS: u32 = 2;
const MAX_POLLS: usize = 256;
const MAX_HEAD_BYTES: usize = 4096;
const MAX_ANSWER_BYTES: u64 = 4 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// These endpoints stream their responses for an unlimited time.
const STREAMS: [&str; 7] = ["archive", "events", "export", "get", "logs", "stats", "ws"];

#[derive(Default)]
pub struct Polls(Mutex<HashMap<Vec<u8>, Poll>>);

#[derive(Default)]
struct Poll {
    count: u32,
    /// The response recorded when the machine last fell asleep. Nothing changes while it sleeps.
    answer: Option<Vec<u8>>,
}

impl Polls {
    fn all(&self) -> MutexGuard<'_, HashMap<Vec<u8>, Poll>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The last part of the path, and the query's parameters.
fn split(target: &str) -> (&str, impl Iterator<Item = &str> + Clone) {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    (
        path.rsplit('/').next().unwrap_or_default(),
        query.split('&').filter(|parameter| !parameter.is_empty()),
    )
}

fn has_parameter(target: &str, name: &str) -> bool {
    split(target).1.any(|parameter| {
        parameter.split_once('=').is_some_and(|(key, value)| key == name && !value.is_empty())
    })
}

/// Whether the request is read-only and has a finite response.
fn is_query(head: &RequestHead) -> bool {
    let is_plain_get = head.method == "GET" && !STREAMS.contains(&split(&head.target).0);
    (is_plain_get || head.method == "HEAD") && head.body == Body::Bytes(0) && !head.may_hijack
}

fn resumed_at(target: &str, time: Duration) -> String {
    let others = split(target).1.filter(|parameter| !parameter.starts_with("since="));
    let others: String = others.map(|parameter| format!("&{parameter}")).collect();
    let path = target.split('?').next().unwrap_or_default();
    format!("{path}?since={}.{:09}{others}", time.as_secs(), time.subsec_nanos())
}

impl DockerProxy {
    pub(super) async fn lease_for(&self, head: &RequestHead) -> Lease {
        if !is_query(head) {
            return self.sleep.lease_for_the_engine().await;
        }
        let lease = self.sleep.lease_for_a_poll().await;
        let mut polls = self.polls.all();
        if self.sleep.idle_limit.is_some() && head.bytes.len() <= MAX_HEAD_BYTES {
            if polls.len() >= MAX_POLLS {
                polls.retain(|_, poll| poll.count >= REPEATS);
            }
            if polls.len() < MAX_POLLS {
                let count = &mut polls.entry(head.bytes.clone()).or_default().count;
                *count = count.saturating_add(1);
            }
        }
        lease
    }

    /// The recorded response to a poll, if the machine is asleep. The response closes the
    /// connection.
    pub(super) fn recorded_answer(&self, head: &RequestHead) -> Option<Vec<u8>> {
        let mut polls = self.polls.all();
        let poll = polls.get_mut(&head.bytes).filter(|_| self.sleep.is_asleep())?;
        poll.count = poll.count.saturating_add(1);
        poll.answer.clone()
    }

    async fn fetch(self: &Arc<Self>, head: &[u8]) -> Result<Vec<u8>> {
        let (mut client, ours) = UnixStream::pair()?;
        tokio::spawn(Arc::clone(self).converse(ours));
        let closing = String::from_utf8_lossy(head).replacen('\n', "\nConnection: close\r\n", 1);
        client.write_all(closing.as_bytes()).await?;
        let mut answer = Vec::new();
        let mut client = client.take(MAX_ANSWER_BYTES);
        tokio::time::timeout(ANSWER_TIMEOUT, client.read_to_end(&mut answer)).await??;
        anyhow::ensure!(
            client.limit() > 0 && answer.starts_with(b"HTTP/1.1 2"),
            "no answer to keep"
        );
        Ok(answer)
    }

    /// Records the response to each poll. It is called just before the machine sleeps.
    pub async fn record_polls(self: &Arc<Self>) {
        let is_repeated =
            |(head, poll): (&Vec<u8>, &Poll)| (poll.count >= REPEATS).then(|| head.clone());
        let repeated: Vec<Vec<u8>> = self.polls.all().iter().filter_map(is_repeated).collect();
        let mut recorded = HashMap::new();
        for head in repeated {
            let answer = self.fetch(&head).await.ok();
            recorded.insert(head, Poll { count: 0, answer });
        }
        *self.polls.all() = recorded;
    }

    /// Whether the request opens an endless event stream, which must survive a sleep.
    pub(super) fn is_subscription(&self, head: &RequestHead) -> bool {
        let is_endless = |target| split(target).0 == "events" && !has_parameter(target, "until");
        self.sleep.idle_limit.is_some() && head.method == "GET" && is_endless(&head.target)
    }

    async fn subscribe(&self, target: &str) -> Result<http::Response> {
        let _lease = self.sleep.lease_for_a_poll().await;
        self.api.stream(target).await
    }

    async fn pass_events(
        &self,
        target: &str,
        mut events: Option<http::Response>,
        mut client: Sender<Bytes>,
    ) -> Result<()> {
        loop {
            while let Some(stream) = &mut events {
                tokio::select! {
                    biased;
                    () = self.sleep.until_asleep() => events = None,
                    piece = stream.next() => match piece? {
                        Some(piece) => client.send_data(piece).await?,
                        None => return Ok(()),
                    },
                }
            }
            let resumed = resumed_at(target, SystemTime::UNIX_EPOCH.elapsed()?);
            self.sleep.until_awake().await;
            events = Some(self.subscribe(&resumed).await?);
        }
    }

    pub(super) async fn serve_subscription(&self, head: RequestHead, client: Peer) -> Result<()> {
        let target = head.target;
        let events = match self.sleep.is_asleep() && !has_parameter(&target, "since") {
            true => None,
            false => Some(self.subscribe(&target).await?),
        };
        let status = events.as_ref().map_or(StatusCode::OK, |stream| stream.status);
        let (sender, body) = Channel::new(1);
        let response =
            Response::builder().status(status).header(header::CONTENT_TYPE, "application/json");
        let response = Mutex::new(Some(response.body(body)?));
        // The service is called only once, since keep-alive is off.
        let service = service_fn(|_| {
            let response = response.lock().unwrap_or_else(PoisonError::into_inner).take();
            async { response.ok_or("a second request") }
        });
        let client = TokioIo::new(tokio::io::join(
            Cursor::new(head.bytes).chain(client.reader),
            client.writer,
        ));
        let connection = http1::Builder::new().keep_alive(false).serve_connection(client, service);
        let events = async {
            let _ = self.pass_events(&target, events, sender).await;
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            ended = connection => Ok(ended?),
            never = events => match never {},
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_short_read_can_be_a_poll() {
        for (line, expected) in [
            ("GET /v1.45/containers/json?all=1", true),
            ("HEAD /_ping", true),
            ("GET /images/get?names=a", false),
            ("GET /containers/a/logs?follow=1", false),
            ("POST /images/create", false),
        ] {
            let request = format!("{line} HTTP/1.1\r\n\r\n");
            assert_eq!(
                is_query(&RequestHead::read(&mut request.as_bytes()).await.unwrap()),
                expected,
                "{line}"
            );
        }
        assert_eq!(
            resumed_at("/events?since=1&filters=a", Duration::new(7, 5)),
            "/events?since=7.000000005&filters=a"
        );
    }
}
