//! A sandbox's egress proxy. The network stack hands it each connection that is allowed only by
//! host name, or that may need a secret. It runs outside the VMM's process, so that the VMM holds
//! no secrets and parses no HTTP.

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
use tokio::time::timeout;

use self::protocol::{Beginning, Protocol};
use self::requests::Session;
use self::secrets::Secrets;
use self::upstream::{Roots, Upstream};
use super::tls::{self, Certificates};
use crate::agent::read_message;
use crate::config::proxy_logins::ProxyLogins;
use crate::http_relay::{Duplex, Stream};
use crate::store::authority::Authority;
use crate::store::{Machine, Record, egress_log};
use crate::supervisor::blocking;
use crate::supervisor::{descriptors, forward};

/// The timeout for each step of a client's TLS handshake.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(120);

pub struct EgressProxy {
    machine: Machine,
    restrictions: Restrictions,
    secrets: Secrets,
    proxy_logins: ProxyLogins,
    certificates: Certificates,
    roots: Roots,
    logged: Mutex<HashSet<Event>>,
}

/// `stream`, with what has already been read of it.
fn rewound(read: Vec<u8>, stream: impl Duplex) -> Stream {
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(Cursor::new(read).chain(reader), writer))
}

impl EgressProxy {
    /// The secrets' values come from this process's environment.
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
            proxy_logins: isolation.proxy_logins.clone(),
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
            ProxyMessage::Event(event) => self.log(event).await,
            ProxyMessage::Connect(Connection { address, is_proxy: true, .. }) => {
                descriptors::check_room()?;
                self.serve_client_of_proxy(stream, address).await;
            }
            ProxyMessage::Connect(Connection { address, names, .. }) => {
                descriptors::check_room()?;
                let server = upstream::connect(address).await?;
                let unread = self.inspect(stream, server, Upstream::at(address), names).await?;
                if let Some((mut network, mut server)) = unread {
                    slipway_net::hand_over(&network, &server)?;
                    // The server's stream is not shut down, since the network stack continues to
                    // use it.
                    tokio::io::copy(&mut network, &mut server).await?;
                }
            }
        }
        Ok(())
    }

    async fn log(&self, event: Event) {
        let is_new = {
            let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
            logged.len() < MAX_EVENTS && logged.insert(event.clone())
        };
        if !is_new {
            return;
        }
        let append = move |machine: &Machine| anyhow::Ok(egress_log::append(machine, &event)?);
        if let Err(cause) = blocking::with_machine(&self.machine, append).await.flatten() {
            tracing::warn!("the egress log lacks a line: {cause}");
        }
    }

    /// Whether `site` is one of `names`. If not, that is logged.
    async fn admits(&self, names: &[String], site: Site, port: u16) -> bool {
        let is_admitted = matches!(&site, Site::Name(name) if names.contains(name));
        if !is_admitted {
            self.log(Event {
                destination: Destination::at(site, port),
                verdict: Verdict::OtherSite,
            })
            .await;
        }
        is_admitted
    }

    /// Serves a connection for as long as it must be inspected, and returns both ends if the rest
    /// needs no inspection. `server` is the first connection to `upstream`. If `names` is set, the
    /// client may request only those sites.
    async fn inspect<C: Duplex, S: Duplex>(
        self: Arc<Self>,
        mut client: C,
        mut server: S,
        upstream: Upstream,
        names: Option<Vec<String>>,
    ) -> Result<Option<(C, S)>> {
        let port = upstream.port();
        let Beginning { protocol, mut bytes, passed } =
            Beginning::read(&mut client, &mut server, WEB_PORTS.contains(&port)).await?;
        match (protocol, names) {
            (Protocol::Tls, names) => {
                let name =
                    timeout(HANDSHAKE_LIMIT, tls::read_hello(&mut client, &mut bytes)).await??;
                let site = name.as_deref().and_then(Site::of_host);
                let asked = site.clone().unwrap_or(upstream.site());
                if let Some(names) = names {
                    let is_admitted = self.admits(&names, asked, port).await && site.is_some();
                    ensure!(is_admitted, "it has asked for another site");
                }
                if let Some(Site::Name(name)) = site
                    && self.secrets.are_for(&name, port)
                {
                    let handshake =
                        self.certificates.acceptor(&name).await?.accept(rewound(bytes, client));
                    let client = timeout(HANDSHAKE_LIMIT, handshake).await??;
                    let first = (passed == 0).then(|| Box::new(server) as Stream);
                    Session::new(self, first, upstream, vec![name], true).serve(client).await;
                    return Ok(None);
                }
            }
            (Protocol::Http, Some(names)) => {
                let first = (passed == 0).then(move || Box::new(server) as Stream);
                Session::new(self, first, upstream, names, false)
                    .serve(rewound(bytes, client))
                    .await;
                return Ok(None);
            }
            _ => {}
        }
        server.write_all(&bytes[passed..]).await?;
        Ok(Some((client, server)))
    }
}
