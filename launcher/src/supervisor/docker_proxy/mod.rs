//! Carries Docker's API into the guest, and steps in where the engine would not know of the host:
//! when a container is created, for its mounts, and when it is started, for its ports. It also
//! keeps `docker save` from writing an archive that kind cannot load.

mod binds;
mod published;
mod request;
mod save;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use slipway_guest::protocol::Target;
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;

use self::request::{Body, Head};
use super::forward::{self, BUFFER_BYTES, Dialer};
use super::ports::Ports;
use crate::agent::Agent;
use crate::engine::EngineApi;
use crate::store::binds::Binds;
use crate::store::{Machine, Record};

/// A larger description of a container goes to the engine unread.
const MAX_DESCRIPTION_BYTES: u64 = 4 << 20;

pub struct DockerProxy {
    machine: Machine,
    api: EngineApi,
    engine: Dialer,
    binds: Binds,
    ports: Arc<Ports>,
    ssh_agent: Option<PathBuf>,
    forwards_ssh_agent: bool,
}

/// The key of a JSON object, which Go reads in any letter case.
fn member<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let mut members = object.as_object_mut()?.iter_mut();
    members.find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

fn refusal(cause: &str) -> String {
    let body = json!({ "message": format!("Slipway: {cause}"), "cause": cause, "response": 500 })
        .to_string();
    format!(
        "HTTP/1.1 500 Internal Server Error\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

impl DockerProxy {
    pub fn new(
        machine: &Machine,
        record: &Record,
        ports: Arc<Ports>,
        ssh_agent: Option<PathBuf>,
    ) -> Arc<Self> {
        let api = EngineApi::of(machine, record);
        Arc::new(Self {
            machine: machine.clone(),
            engine: Dialer::new(Agent::of(machine), Target::Unix(api.engine.service().socket)),
            api,
            binds: Binds::of(record),
            ports,
            ssh_agent,
            forwards_ssh_agent: record.spec.forward_agent,
        })
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            let (client, _) = forward::persistently(|| listener.accept()).await;
            tokio::spawn(Arc::clone(&self).converse(client));
        }
    }

    async fn converse(self: Arc<Self>, client: UnixStream) {
        let Ok(engine) = self.engine.dial().await else { return };
        let (from_client, to_client) = client.into_split();
        let (mut from_engine, mut to_engine) = engine.into_split();
        // Clients wait for each answer, so the next bytes of the engine's belong to the last request.
        let to_client = Mutex::new(to_client);
        let changes_ports = AtomicBool::new(false);
        let requests = async {
            let mut from_client = BufReader::with_capacity(BUFFER_BYTES, from_client);
            while let Ok(head) = Head::read(&mut from_client).await
                && let Ok(refused) =
                    self.admit(&head, &mut from_client, &mut to_engine, &changes_ports).await
                && head.body != Body::Rest
            {
                if let Some(cause) = refused {
                    tracing::info!("a request to the engine is refused: {cause}");
                    let _ = to_client.lock().await.write_all(refusal(&cause).as_bytes()).await;
                }
            }
            let _ = to_engine.shutdown().await;
        };
        let answers = async {
            let mut buffer = Vec::with_capacity(BUFFER_BYTES);
            while from_engine.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
                if changes_ports.swap(false, Ordering::Relaxed) {
                    let _ = self.ports.refresh().await;
                }
                if to_client.lock().await.write_all(&buffer).await.is_err() {
                    break;
                }
                buffer.clear();
            }
            drop(from_engine);
            let _ = to_client.lock().await.shutdown().await;
        };
        tokio::join!(requests, answers);
    }

    async fn settle_container(&self, description: &mut Value) -> Result<(), String> {
        self.settle_binds(description).await?;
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
        changes_ports: &AtomicBool,
    ) -> io::Result<Option<String>> {
        let path: Vec<&str> = head.posted_to.iter().map(String::as_str).collect();
        match (&path[..], &head.body) {
            (
                [kind @ ("containers" | "volumes"), "create"],
                &Body::Bytes(length @ ..=MAX_DESCRIPTION_BYTES),
            ) => {
                let mut body = vec![0; length as usize];
                client.read_exact(&mut body).await?;
                if let Ok(given) = serde_json::from_slice::<Value>(&body) {
                    let mut description = given.clone();
                    let settled = match *kind {
                        "volumes" => self.settle_volume(&mut description).await,
                        _ => self.settle_container(&mut description).await,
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
            (["containers", name, "start" | "restart"], Body::Bytes(_)) => {
                let container = self.api.inspect(name).await.unwrap_or_default();
                if let Some(cause) = published::blocker(&container, &self.ports) {
                    // As the engine does when a start fails. `docker run --rm` waits for it.
                    if container["HostConfig"]["AutoRemove"] == true {
                        let _ = self.api.remove(name).await;
                    }
                    return head
                        .pass_on(client, &mut tokio::io::sink())
                        .await
                        .map(|()| Some(cause));
                }
                changes_ports.store(published::has_ports(&container), Ordering::Relaxed);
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
