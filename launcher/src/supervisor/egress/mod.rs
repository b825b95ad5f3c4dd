//! A sandbox's egress proxy. The guest's network hands it each connection that only a name allows, or
//! that may need a secret. It is not in the VMM's process, so that has no secret and parses no HTTP.

mod masking;
mod protocol;
mod requests;
mod secrets;
#[cfg(test)]
mod tests;
mod upstream;

use std::collections::HashSet;
use std::io::Cursor;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use slipway_net::{
    Connection, Destination, Event, MAX_EVENTS, ProxyMessage, Restrictions, Site, Verdict,
    WEB_PORTS,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use self::protocol::Protocol;
use self::requests::Session;
use self::secrets::Secrets;
use self::upstream::{Roots, Upstream};
use super::tls::{self, Certificates};
use super::{descriptors, forward};
use crate::agent::read_message;
use crate::http_relay::Stream;
use crate::store::authority::Authority;
use crate::store::{Machine, Record, egress_log};

/// For a client that has begun to say what it wants.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(120);
/// A client that has sent part of a line, and no more for this long, may be waiting for an answer.
const PAUSE_WITHIN_A_LINE: Duration = Duration::from_millis(200);

pub struct EgressProxy {
    machine: Machine,
    restrictions: Restrictions,
    secrets: Secrets,
    certificates: Certificates,
    roots: Roots,
    logged: Mutex<HashSet<Event>>,
}

/// `stream`, with what has already been read of it.
fn rewound(read: Vec<u8>, stream: Stream) -> Stream {
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(Cursor::new(read).chain(reader), writer))
}

async fn join(client: Stream, server: Stream) {
    let [(from_client, to_client), (from_server, to_server)] =
        [client, server].map(tokio::io::split);
    tokio::join!(forward::pump(from_client, to_server), forward::pump(from_server, to_client));
}

impl EgressProxy {
    /// The values of the secrets are this process's variables.
    pub fn new(
        machine: &Machine,
        record: &Record,
        restrictions: &Restrictions,
        authority: PathBuf,
    ) -> Result<Arc<Self>> {
        let isolation = &record.isolation;
        Ok(Arc::new(Self {
            machine: machine.clone(),
            restrictions: restrictions.clone(),
            secrets: Secrets::new(&isolation.secrets, isolation.secret_values()?),
            certificates: Certificates::new(move || Authority::open_for_secrets(&authority)),
            roots: Roots::new(record.spec.ca_certificates.clone()),
            logged: Mutex::default(),
        }))
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            let (stream, _) = forward::persistently(|| listener.accept()).await;
            let this = Arc::clone(&self);
            tokio::spawn(async move {
                if let Err(cause) = this.take(stream).await {
                    tracing::debug!("a connection of the sandbox has ended: {cause:#}");
                }
            });
        }
    }

    async fn take(self: Arc<Self>, mut stream: UnixStream) -> Result<()> {
        match read_message(&mut stream).await? {
            ProxyMessage::Event(event) => self.log(event),
            ProxyMessage::Connect(Connection { address, is_proxy: true, .. }) => {
                descriptors::check_room()?;
                self.serve_client_of_proxy(stream, address).await;
            }
            ProxyMessage::Connect(Connection { address, names, .. }) => {
                descriptors::check_room()?;
                let upstream = Upstream::at(address);
                let server = upstream.dial().await?;
                self.carry(Box::new(stream), server, upstream, names).await?;
            }
        }
        Ok(())
    }

    fn log(&self, event: Event) {
        let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
        if logged.len() < MAX_EVENTS && logged.insert(event.clone()) {
            let written = egress_log::append(&self.machine, &event);
            let _ =
                written.inspect_err(|cause| tracing::warn!("the egress log lacks a line: {cause}"));
        }
    }

    /// Whether `site` is one of `names`. If not, that is logged.
    fn admits(&self, names: &[String], site: Site, port: u16) -> bool {
        let is_admitted = matches!(&site, Site::Name(name) if names.contains(name));
        if !is_admitted {
            self.log(Event {
                destination: Destination::at(site, port),
                verdict: Verdict::OtherSite,
            });
        }
        is_admitted
    }

    /// Carries a connection to `server`, which is the first one to `upstream`. If there are `names`,
    /// the client may ask for no other site.
    async fn carry(
        self: Arc<Self>,
        mut client: Stream,
        mut server: Stream,
        upstream: Upstream,
        names: Option<Vec<String>>,
    ) -> Result<()> {
        let port = upstream.port();
        let is_web = WEB_PORTS.contains(&port);
        let (mut begun, mut greeting) = (Vec::new(), Vec::new());
        // Of `begun`. No server of HTTP acts on a first line that has not ended.
        let mut sent_bytes = 0;
        let protocol = loop {
            if let Some(protocol) = Protocol::of(&begun, is_web) {
                break protocol;
            }
            tokio::select! {
                count = client.read_buf(&mut begun) => if count? == 0 {
                    ensure!(!is_web, "the client has said nothing");
                    break Protocol::Other;
                },
                _ = server.read_buf(&mut greeting), if !is_web && sent_bytes == begun.len() => break Protocol::Other,
                () = sleep(PAUSE_WITHIN_A_LINE), if !is_web && sent_bytes < begun.len() => {
                    server.write_all(&begun[sent_bytes..]).await?;
                    sent_bytes = begun.len();
                }
            }
        };
        match protocol {
            Protocol::Other => drop(begun.drain(..sent_bytes)),
            _ if sent_bytes > 0 => server = upstream.dial().await?,
            _ => {}
        }
        let mut client = rewound(begun, client);
        match (protocol, names) {
            (Protocol::Tls, names) => {
                let (hello, name) =
                    timeout(HANDSHAKE_LIMIT, tls::read_hello(&mut client)).await??;
                let client = rewound(hello, client);
                let site = name.as_deref().and_then(Site::of_host);
                let asked = site.clone().unwrap_or(upstream.site());
                let is_admitted =
                    |names: Vec<String>| self.admits(&names, asked, port) && site.is_some();
                ensure!(names.is_none_or(is_admitted), "it has asked for another site");
                match site {
                    Some(Site::Name(name)) if self.secrets.are_for(&name, port) => {
                        let handshake = self.certificates.acceptor(&name)?.accept(client);
                        let client = timeout(HANDSHAKE_LIMIT, handshake).await??;
                        Session::new(self, server, upstream, vec![name], true).serve(client).await;
                    }
                    _ => join(client, server).await,
                }
            }
            (Protocol::Http, Some(names)) => {
                Session::new(self, server, upstream, names, false).serve(client).await
            }
            _ => join(client, rewound(greeting, server)).await,
        }
        Ok(())
    }
}
