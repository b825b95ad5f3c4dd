//! Carries Docker's API into the guest, and steps in where the engine would not know of the host:
//! when a container is created, for its mounts, and when it is started, for its ports. It also
//! takes over ranges of ports, and keeps `docker save` from writing an archive that kind cannot load.

mod binds;
mod published;
mod ranges;
mod request;
mod save;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use slipway_guest::protocol::Target;
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, Interest};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, oneshot};

use self::request::{Body, Head};
use super::descriptors;
use super::forward::{self, BUFFER_BYTES, Dialer};
use super::ports::Ports;
use crate::agent::Agent;
use crate::engine::EngineApi;
use crate::store::binds::Binds;
use crate::store::{Machine, Record};

/// Of a container or a volume that is to be created.
const MAX_DESCRIPTION_BYTES: u64 = 16 << 20;
const HANG_UP_INTERVAL: Duration = Duration::from_secs(5);

/// What the two directions of one connection share. Clients wait for each answer, so the engine's
/// next bytes belong to the last request.
struct Connection {
    to_client: Mutex<OwnedWriteHalf>,
    changes_ports: AtomicBool,
    engine_has_ended: AtomicBool,
    /// Is told whether the next answer takes the connection over.
    on_answer: Mutex<Option<oneshot::Sender<bool>>>,
}

impl Connection {
    async fn answer(&self, bytes: &[u8]) -> io::Result<()> {
        self.to_client.lock().await.write_all(bytes).await
    }

    /// Nobody reads from a client while the engine does not, so its death would go unnoticed.
    async fn until_client_has_gone(&self) {
        loop {
            let readiness = self.to_client.lock().await.ready(Interest::WRITABLE).await;
            // Also after a hang-up, so that what the client has sent can still arrive.
            tokio::time::sleep(HANG_UP_INTERVAL).await;
            if readiness.is_ok_and(|ready| ready.is_write_closed()) {
                return;
            }
        }
    }
}

pub struct DockerProxy {
    machine: Machine,
    api: EngineApi,
    engine: Dialer,
    host_paths: Arc<binds::HostPaths>,
    ports: Arc<Ports>,
    takes_ranges: bool,
}

/// The key of a JSON object, which Go reads in any letter case.
fn member<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let mut members = object.as_object_mut()?.iter_mut();
    members.find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

fn response(status: &str, body: &Value) -> Vec<u8> {
    let body = body.to_string();
    let length = body.len();
    format!("HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}").into()
}

fn refusal(cause: &str) -> Vec<u8> {
    let body = json!({ "message": format!("Slipway: {cause}"), "cause": cause, "response": 500 });
    response("500 Internal Server Error", &body)
}

/// Go's clients drop an answer that comes before their request.
async fn refuse(mut client: UnixStream, cause: &str) {
    let _ = tokio::time::timeout(Duration::from_millis(20), client.read(&mut [0; 4096])).await;
    let _ = client.write_all(&refusal(cause)).await;
}

impl DockerProxy {
    pub fn new(
        machine: &Machine,
        record: &Record,
        ports: Arc<Ports>,
        ssh_agent: Option<PathBuf>,
    ) -> Arc<Self> {
        let api = EngineApi::of(machine, record);
        let has_default_address = ranges::DEFAULT_ADDRESS_KEYS
            .iter()
            .any(|key| record.spec.docker.0.0.contains_key(*key));
        Arc::new(Self {
            takes_ranges: api.engine.features().publishes_by_proxy && !has_default_address,
            machine: machine.clone(),
            engine: Dialer::new(Agent::of(machine), Target::Unix(api.engine.service().socket)),
            api,
            host_paths: Arc::new(binds::HostPaths {
                machine: machine.clone(),
                binds: Binds::of(record),
                ssh_agent,
                forwards_ssh_agent: record.spec.forward_agent,
            }),
            ports,
        })
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            let (client, _) = forward::persistently(|| listener.accept()).await;
            match descriptors::check_room() {
                Ok(()) => drop(tokio::spawn(Arc::clone(&self).converse(client))),
                Err(cause) => refuse(client, &cause.to_string()).await,
            }
        }
    }

    async fn converse(self: Arc<Self>, client: UnixStream) {
        let engine = match self.engine.dial().await {
            Ok(engine) => engine,
            Err(cause) => return refuse(client, &format!("{cause:#}")).await,
        };
        let (from_client, to_client) = client.into_split();
        let (from_engine, mut to_engine) = engine.into_split();
        let connection = Connection {
            to_client: Mutex::new(to_client),
            changes_ports: AtomicBool::new(false),
            engine_has_ended: AtomicBool::new(false),
            on_answer: Mutex::new(None),
        };
        let requests = async {
            let mut from_client = BufReader::with_capacity(BUFFER_BYTES, from_client);
            let _ = self.pass_requests(&mut from_client, &mut to_engine, &connection).await;
            let _ = to_engine.shutdown().await;
        };
        let both = async { tokio::join!(requests, self.pass_answers(from_engine, &connection)) };
        tokio::select! {
            _ = both => {}
            () = connection.until_client_has_gone() => {}
        }
    }

    async fn pass_requests(
        &self,
        client: &mut (impl AsyncBufRead + Unpin),
        engine: &mut (impl AsyncWrite + Unpin),
        connection: &Connection,
    ) -> io::Result<()> {
        loop {
            let head = Head::read(client).await?;
            let (on_answer, is_hijack) = oneshot::channel();
            *connection.on_answer.lock().await = head.may_hijack.then_some(on_answer);
            if let Some(target) = head.fetched()
                && let Some(answer) = self.answer_with_ranges(target).await
            {
                connection.answer(&response("200 OK", &answer)).await?;
                if head.is_last {
                    return Ok(());
                }
            } else if let Some(cause) = self.admit(&head, client, engine, connection).await? {
                tracing::info!("a request to the engine is refused: {cause}");
                connection.answer(&refusal(&cause)).await?;
            } else if head.body == Body::Rest || connection.engine_has_ended.load(Ordering::Relaxed)
            {
                return Ok(());
            } else if head.may_hijack && is_hijack.await.unwrap_or(true) {
                return tokio::io::copy_buf(client, engine).await.map(drop);
            }
        }
    }

    async fn pass_answers(&self, mut engine: OwnedReadHalf, connection: &Connection) {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        let mut head = Vec::new();
        while engine.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
            if connection.changes_ports.swap(false, Ordering::Relaxed) {
                let _ = self.ports.refresh().await;
            }
            if let waiting @ Some(_) = &mut *connection.on_answer.lock().await {
                head.extend(&buffer);
                if let Some(is_hijack) = request::is_hijack(&head) {
                    let _ = waiting.take().map(|on_answer| on_answer.send(is_hijack));
                    head = Vec::new();
                }
            }
            if connection.answer(&buffer).await.is_err() {
                break;
            }
            buffer.clear();
        }
        drop(engine);
        connection.engine_has_ended.store(true, Ordering::Relaxed);
        connection.on_answer.lock().await.take();
        let _ = connection.to_client.lock().await.shutdown().await;
    }

    async fn settle_container(
        &self,
        head: &Head,
        description: &mut Value,
        connection: &Connection,
    ) -> Result<(), String> {
        self.settle_binds(description).await?;
        if self.takes_ranges
            && head.version.is_none_or(|minor| minor >= ranges::FIRST_API_WITH_ANNOTATIONS)
            && self.take_ranges(description).await
        {
            connection.changes_ports.store(true, Ordering::Relaxed);
        }
        published::settle_addresses(description);
        if self.machine.is_sandbox {
            if description["HostConfig"]["PublishAllPorts"] == true
                && let Some(name) = description["Image"].as_str()
                && let Ok(image) = self.api.inspect_image(name).await
            {
                published::name_all_ports(description, &image);
            }
            published::pick_ports(description);
        }
        Ok(())
    }

    /// Passes a request on, or returns why not.
    async fn admit(
        &self,
        head: &Head,
        client: &mut (impl AsyncBufRead + Unpin),
        engine: &mut (impl AsyncWrite + Unpin),
        connection: &Connection,
    ) -> io::Result<Option<String>> {
        if head.removes {
            // An agent that was saved by an older Slipway has no reserve.
            let _ = self.api.agent.release_reserve().await;
        }
        let path: Vec<&str> = head.posted_to.iter().map(String::as_str).collect();
        match (&path[..], &head.body) {
            ([kind @ ("containers" | "volumes"), "create"], Body::Bytes(_) | Body::Chunks) => {
                if head.awaits_continue {
                    connection.answer(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
                }
                let Some(mut body) = head.read_body(client, MAX_DESCRIPTION_BYTES).await? else {
                    let cause = format!(
                        "the description is over {} MiB; pass such data in a file",
                        MAX_DESCRIPTION_BYTES >> 20
                    );
                    connection.answer(&refusal(&cause)).await?;
                    return Err(io::Error::other(cause));
                };
                if let Ok(given) = serde_json::from_slice::<Value>(&body) {
                    let mut description = given.clone();
                    let settled = match *kind {
                        "volumes" => self.settle_volume(&mut description).await,
                        _ => self.settle_container(head, &mut description, connection).await,
                    };
                    if let Err(cause) = settled {
                        return Ok(Some(cause));
                    }
                    if description != given {
                        body = description.to_string().into();
                    }
                }
                return engine.write_all(&head.with_body(&body)).await.map(|()| None);
            }
            (["containers", name, "start" | "restart"], Body::Bytes(_) | Body::Chunks) => {
                let container = self.api.inspect(name).await.unwrap_or_default();
                let wanted = published::fixed_ports(&container);
                let conflict = self.range_conflict(&container, &wanted).await;
                if let Some(cause) = conflict.or_else(|| self.ports.blocker(&wanted)) {
                    // As the engine does when a start fails. `docker run --rm` waits for it.
                    if container["HostConfig"]["AutoRemove"] == true {
                        let _ = self.api.remove(name).await;
                    }
                    return head
                        .pass_on(client, &mut tokio::io::sink())
                        .await
                        .map(|()| Some(cause));
                }
                connection.changes_ports.store(published::has_ports(&container), Ordering::Relaxed);
            }
            // Ranges and UDP are forwarded to the container's own address, which this changes.
            (["networks", _, "connect" | "disconnect"], _) => {
                connection.changes_ports.store(true, Ordering::Relaxed);
            }
            ([], Body::Bytes(0)) if self.api.engine.features().saves_every_platform => {
                if let Some(target) =
                    save::narrowed(&self.api, head.fetched().unwrap_or_default()).await
                {
                    return engine.write_all(&head.fetching(&target)).await.map(|()| None);
                }
            }
            _ => {}
        }
        head.pass_on(client, engine).await.map(|()| None)
    }
}
