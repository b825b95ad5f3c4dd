//! The logs of containers and pods, as they are written.

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use crate::agent::OutputLines;
use crate::config::values::{Host, Name};
use crate::engine::EngineApi;
use crate::engine::http::escaped;
use crate::model::error::bad_input;
use crate::model::text;
use crate::ops::Slipway;
use crate::ops::containers::listing as containers;

const LAST_LINES: &str = "1000";
const MAX_LINE_BYTES: usize = 4096;
/// The guest searches, since it has the whole log.
const FOLLOW: &str = r#""$1" logs --follow --tail "$2" -- "$3" 2>&1 | LC_ALL=C.UTF-8 grep --line-buffered -aFi -e "$4""#;

/// A log that is being followed.
pub struct LogLines(Source);

enum Source {
    Container(OutputLines),
    Pod { body: Incoming, unread: Vec<u8>, search: String },
}

/// Takes the first line out of `unread`. A long one comes in pieces.
fn take_line(unread: &mut Vec<u8>) -> Option<Vec<u8>> {
    let end = memchr::memchr(b'\n', unread).map(|at| at + 1);
    let end = end.or((unread.len() > MAX_LINE_BYTES).then_some(unread.len()))?;
    Some(unread.drain(..end).collect())
}

impl Source {
    async fn next(&mut self) -> Result<Option<String>> {
        let (body, unread, search) = match self {
            Self::Container(lines) => return lines.next().await,
            Self::Pod { body, unread, search } => (body, unread, search),
        };
        loop {
            match take_line(unread).map(|line| String::from_utf8_lossy(&line).into_owned()) {
                Some(line) if line.to_lowercase().contains(&*search) => return Ok(Some(line)),
                Some(_) => {}
                None => match body
                    .frame()
                    .await
                    .transpose()
                    .context("the log stream was interrupted")?
                {
                    Some(frame) => unread.extend(frame.into_data().unwrap_or_default()),
                    None if unread.is_empty() => return Ok(None),
                    None => unread.push(b'\n'),
                },
            }
        }
    }
}

impl LogLines {
    /// Returns the next line, truncated to 4,096 bytes and without terminal control characters.
    /// `None` once the container has exited.
    pub async fn next(&mut self) -> Result<Option<String>> {
        let shorten = |line: String| {
            text::printable(line[..line.floor_char_boundary(MAX_LINE_BYTES)].trim_end_matches('\n'))
        };
        Ok(self.0.next().await?.map(shorten))
    }
}

fn check(search: &str) -> Result<()> {
    if search.len() > MAX_LINE_BYTES || search.contains(['\n', '\0']) {
        bad_input!("a search is one line of at most {MAX_LINE_BYTES} bytes");
    }
    Ok(())
}

impl Slipway {
    /// Follows a container's log from its last 1,000 lines. With a `search`, returns every line of
    /// the whole log that contains that text, ignoring case.
    pub async fn container_log(&self, name: &str, search: &str) -> Result<LogLines> {
        check(search)?;
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let api = EngineApi::of(&self.machine, &record);
        let id = containers::id_of(&api, name).await?;
        // Podman does not accept `--tail all`.
        let lines = if search.is_empty() { LAST_LINES } else { "-1" };
        let script = api.engine.script(FOLLOW, &[api.engine.client(), lines, &id, search]);
        Ok(LogLines(Source::Container(api.agent.spawn(script).await?)))
    }

    /// Like [`container_log`](Self::container_log), for a container of a pod.
    pub async fn pod_log(
        &self,
        cluster: &Name,
        [namespace, pod, container]: [&Host; 3],
        search: &str,
    ) -> Result<LogLines> {
        check(search)?;
        let [namespace, pod, container] = [namespace, pod, container].map(|name| escaped(&name.0));
        let tail =
            if search.is_empty() { format!("&tailLines={LAST_LINES}") } else { String::new() };
        let path = format!(
            "/api/v1/namespaces/{namespace}/pods/{pod}/log?follow=true&container={container}{tail}"
        );
        let (server, ..) = self.api_server(cluster).await?;
        let body = server.stream(&path).await;
        let body = body.with_context(|| {
            format!("{pod} has no log of {container}, which may not have started yet")
        })?;
        Ok(LogLines(Source::Pod { body, unread: Vec::new(), search: search.to_lowercase() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_waits_for_its_end_but_not_without_bound() {
        let mut unread = b"one\ntw".to_vec();
        assert_eq!([take_line(&mut unread), take_line(&mut unread)], [Some(b"one\n".into()), None]);
        unread.resize(MAX_LINE_BYTES + 1, b'o');
        assert!(take_line(&mut unread).is_some() && unread.is_empty());
    }
}
