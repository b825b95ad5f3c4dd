//! Carries Docker's API into the guest, and steps in where the engine would not know of the host:
//! when a container is created, for its mounts, and when it is started, for its ports. It also
//! takes over ranges of ports, and keeps `docker save` from writing an archive that kind cannot load.

mod binds;
mod moved;
mod polls;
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
use tokio::sync::{Mutex, Notify, oneshot};

use self::request::{Body, Head};
use super::descriptors;
use super::forward::{self, Dialer};
use super::ports::Ports;
use super::sleep::{Lease, Sleep};
use super::web_ports;
use crate::agent::Agent;
use crate::engine::EngineApi;
use crate::platform::sockets::BUFFER_BYTES;
use crate::store::binds::Binds;
use crate::store::{Machine, Record};

/// Of a container or a volume that is to be created.
const MAX_DESCRIPTION_BYTES: u64 = 16 << 20;
const HANG_UP_INTERVAL: Duration = Duration::from_secs(5);
/// After this much silence the answer to a poll counts as whole.
const ANSWER_PAUSE: Duration = Duration::from_millis(100);

/// What the two directions of one connection share. Clients wait for each answer, so the engine's
/// next bytes belong to the last request.
struct Connection {
    to_client: Mutex<OwnedWriteHalf>,
    changes_ports: AtomicBool,
    engine_has_ended: AtomicBool,
    /// Is told whether the next answer takes the connection over.
    on_answer: Mutex<Option<oneshot::Sender<bool>>>,
    /// That of the last request, and whether its answer has begun.
    lease: Mutex<Option<(Lease, bool)>>,
    has_answered: Notify,
}

impl Connection {
    async fn answer(&self, bytes: &[u8]) -> io::Result<()> {
        self.lease.lock().await.iter_mut().for_each(|(_, is_answered)| *is_answered = true);
        self.has_answered.notify_one();
        self.to_client.lock().await.write_all(bytes).await
    }

    /// A client may keep its connection for ever after a poll.
    async fn keep_ending_polls(&self) {
        loop {
            self.has_answered.notified().await;
            while tokio::time::timeout(ANSWER_PAUSE, self.has_answered.notified()).await.is_ok() {}
            self.lease.lock().await.take_if(|(own, is_answered)| own.is_of_a_poll && *is_answered);
        }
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
    sleep: Sleep,
    polls: polls::Polls,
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
        sleep: Sleep,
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
            sleep,
            polls: polls::Polls::default(),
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
        let (from_client, to_client) = client.into_split();
        let mut from_client = BufReader::with_capacity(BUFFER_BYTES, from_client);
        let head = Head::read(&mut from_client).await.ok().filter(|own| !own.bytes.is_empty());
        let Some(head) = head else { return };
        let connection = Connection {
            to_client: Mutex::new(to_client),
            changes_ports: AtomicBool::new(false),
            engine_has_ended: AtomicBool::new(false),
            on_answer: Mutex::new(None),
            lease: Mutex::new(None),
            has_answered: Notify::new(),
        };
        let subscription = match self.recorded_answer(&head) {
            Some(answer) => connection.answer(&answer).await.ok().and(None),
            None if self.is_subscription(&head) => Some(head),
            None => self.relay(head, &mut from_client, &connection).await,
        };
        if let Some(head) = subscription {
            drop(connection.lease);
            let _ =
                self.serve_subscription(head, from_client, connection.to_client.into_inner()).await;
        }
    }

    /// Returns at the connection's end, or with a request that is a subscription.
    async fn relay(
        &self,
        first: Head,
        from_client: &mut (impl AsyncBufRead + Unpin),
        connection: &Connection,
    ) -> Option<Head> {
        *connection.lease.lock().await = Some((self.lease_for(&first).await, false));
        let (from_engine, mut to_engine) = match self.engine.dial().await {
            Ok(engine) => engine.into_split(),
            Err(cause) => {
                return connection.answer(&refusal(&format!("{cause:#}"))).await.ok().and(None);
            }
        };
        let requests = async {
            if let Ok(Some(head)) =
                self.pass_requests(first, from_client, &mut to_engine, connection).await
            {
                return Err(head);
            }
            let _ = to_engine.shutdown().await;
            Ok(())
        };
        let answers = async {
            self.pass_answers(from_engine, connection).await;
            Ok(())
        };
        tokio::select! {
            ended = async { tokio::try_join!(requests, answers) } => ended.err(),
            () = connection.until_client_has_gone() => None,
            () = connection.keep_ending_polls(), if self.sleep.idle_limit.is_some() => None,
            // It is idle then, and its client makes another.
            () = self.sleep.until_asleep() => None,
        }
    }

    async fn pass_requests(
        &self,
        mut head: Head,
        client: &mut (impl AsyncBufRead + Unpin),
        engine: &mut (impl AsyncWrite + Unpin),
        connection: &Connection,
    ) -> io::Result<Option<Head>> {
        loop {
            let (on_answer, is_hijack) = oneshot::channel();
            *connection.on_answer.lock().await = head.may_hijack.then_some(on_answer);
            if let Some(target) = head.fetched()
                && let Some(answer) = self.answer_with_host_ports(target).await
            {
                connection.answer(&response("200 OK", &answer)).await?;
                if head.is_last {
                    return Ok(None);
                }
            } else if let Some(cause) = self.admit(&head, client, engine, connection).await? {
                tracing::info!("a request to the engine is refused: {cause}");
                connection.answer(&refusal(&cause)).await?;
            } else if head.body == Body::Rest || connection.engine_has_ended.load(Ordering::Relaxed)
            {
                return Ok(None);
            } else if head.may_hijack && is_hijack.await.unwrap_or(true) {
                return tokio::io::copy_buf(client, engine).await.map(|_| None);
            }
            head = Head::read(client).await?;
            if self.is_subscription(&head) {
                return Ok(Some(head));
            }
            if !head.bytes.is_empty() {
                let lease = self.lease_for(&head).await;
                *connection.lease.lock().await = Some((lease, false));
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
                web_ports::vacate(wanted.iter().map(|own| own.0.port()).collect()).await;
                let conflict = self.range_conflict(&container, &wanted).await;
                let id = container["Id"].as_str().unwrap_or_default();
                let can_move = self.ports.movable.is_inherited(id);
                let blocker = || if can_move { None } else { self.ports.blocker(&wanted) };
                if let Some(cause) = conflict.or_else(blocker) {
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
