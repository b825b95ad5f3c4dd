//! Proxies Docker's API into the guest, and intervenes where the engine cannot know about the host.
//! Requests pass through the hooks in `requests.rs`, and responses through those in `answers.rs`.

mod answers;
mod binds;
mod networks;
mod polls;
mod published;
mod ranges;
mod requests;
mod save;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use slipway_guest::engine_proxy::{self, Peer, RequestHead};
use slipway_guest::protocol::Target;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use self::requests::Verdict;
use super::host_sockets::HostSockets;
use crate::agent::Agent;
use crate::config::{DaemonSettings, Table};
use crate::engine::EngineApi;
use crate::store::{Machine, Record};
use crate::supervisor::descriptors;
use crate::supervisor::forward::{self, Dialer};
use crate::supervisor::ports::Ports;
use crate::supervisor::sleep::Sleep;

pub struct DockerProxy {
    machine: Machine,
    api: EngineApi,
    engine: Dialer,
    host_paths: Arc<binds::HostPaths>,
    host_sockets: Arc<HostSockets>,
    ports: Arc<Ports>,
    takes_ranges: bool,
    has_cloud_kernel: bool,
    sleep: Sleep,
    polls: polls::Polls,
}

/// An error response to a request that is not sent to the engine.
struct Refusal {
    status: u16,
    cause: String,
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self { status: 500, cause }
    }
}

impl Refusal {
    /// Docker's clients show `message`, and Podman's `cause`.
    fn to_bytes(&self) -> Vec<u8> {
        let Self { status, cause } = self;
        response(
            *status,
            &json!({ "message": format!("Slipway: {cause}"), "cause": cause, "response": status }),
        )
    }
}

/// Looks up a key of a JSON object case-insensitively, as Go does.
fn member<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let mut members = object.as_object_mut()?.iter_mut();
    members.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

fn members(object: Option<&mut Value>) -> impl Iterator<Item = (&String, &mut Value)> {
    object.and_then(Value::as_object_mut).into_iter().flatten()
}

fn response(status: u16, body: &Value) -> Vec<u8> {
    let status = hyper::StatusCode::from_u16(status).unwrap_or_default();
    let body = body.to_string();
    let length = body.len();
    format!("HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}").into()
}

/// Waits briefly for the request, since Go's clients drop a response that arrives before it is
/// sent.
async fn refuse(mut client: UnixStream, cause: String) {
    let _ = tokio::time::timeout(Duration::from_millis(20), client.read(&mut [0; 4096])).await;
    let _ = client.write_all(&Refusal::from(cause).to_bytes()).await;
}

impl DockerProxy {
    pub fn new(
        machine: &Machine,
        record: &Record,
        ports: Arc<Ports>,
        ssh_agent: Option<PathBuf>,
        sleep: Sleep,
    ) -> Arc<Self> {
        let api = EngineApi::of(machine, record);
        let DaemonSettings(Table(daemon_keys)) = &record.spec.docker;
        let has_default_address =
            ranges::DEFAULT_ADDRESS_KEYS.iter().any(|key| daemon_keys.contains_key(*key));
        Arc::new(Self {
            takes_ranges: api.engine.features().publishes_by_proxy && !has_default_address,
            has_cloud_kernel: record.spec.kernel.is_none() && !record.spec.has_generic_kernel,
            machine: machine.clone(),
            engine: Dialer::new(Agent::of(machine), Target::Unix(api.engine.service().socket)),
            host_paths: Arc::new(binds::HostPaths::new(machine, record, ssh_agent)),
            host_sockets: HostSockets::new(machine.clone(), api.clone(), sleep.clone()),
            api,
            ports,
            sleep,
            polls: polls::Polls::default(),
        })
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        let host_paths = Arc::clone(&self.host_paths);
        tokio::spawn(
            Arc::clone(&self.host_sockets)
                .keep(move |path| host_paths.why_not_carried(path).is_none()),
        );
        loop {
            let (client, _) = forward::persistently(|| listener.accept()).await;
            match descriptors::check_room() {
                Ok(()) => drop(tokio::spawn(Arc::clone(&self).converse(client))),
                Err(cause) => refuse(client, cause.to_string()).await,
            }
        }
    }

    /// Waits for the client's next request. Returns `engine` if that connection can still carry it.
    async fn until_next_request(&self, client: &mut Peer, engine: Option<Peer>) -> Option<Peer> {
        let mut engine = engine?;
        tokio::select! {
            biased;
            () = engine.until_readable() => None,
            () = self.sleep.until_asleep() => None,
            () = client.until_readable() => Some(engine),
        }
    }

    async fn converse(self: Arc<Self>, client: UnixStream) -> io::Result<()> {
        let mut client = Peer::new(client);
        let mut idle_engine: Option<Peer> = None;
        loop {
            let usable_engine = self.until_next_request(&mut client, idle_engine.take()).await;
            let request = RequestHead::read(&mut client.reader).await?;
            if request.bytes.is_empty() {
                return Ok(());
            }
            if let Some(answer) = self.recorded_answer(&request) {
                return client.writer.write_all(&answer).await;
            }
            if self.is_subscription(&request) {
                return self.serve_subscription(request, client).await.map_err(io::Error::other);
            }
            let _lease = self.lease_for(&request).await;
            let mut engine = match usable_engine {
                Some(engine) => engine,
                None => match self.engine.dial().await {
                    Ok(stream) => Peer::new(stream),
                    Err(cause) => {
                        return client
                            .writer
                            .write_all(&Refusal::from(format!("{cause:#}")).to_bytes())
                            .await;
                    }
                },
            };
            let stays_open = match self.before(&request, &mut client).await? {
                Verdict::Pass { rewritten, sequel } => {
                    let after = |status| self.after(&request, status, sequel);
                    engine_proxy::exchange(&mut client, &mut engine, &request, rewritten, after)
                        .await?
                }
                Verdict::Refuse { refusal, is_read } => {
                    tracing::info!("a request to the engine is refused: {}", refusal.cause);
                    client.writer.write_all(&refusal.to_bytes()).await?;
                    is_read && !request.is_last
                }
            };
            if !stays_open {
                return Ok(());
            }
            idle_engine = Some(engine);
        }
    }
}
