//! Reads a TLS client's server name (SNI), and issues certificates for the names whose TLS we
//! terminate.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::Mutex;
use tokio_rustls::TlsAcceptor;

use crate::platform::tls_provider;
use crate::store::authority::Authority;
use crate::supervisor::blocking;

/// A TLS connection begins with this byte, and no HTTP request does.
pub const HANDSHAKE: u8 = 22;
const MAX_HELLO_BYTES: usize = 64 << 10;
const MAX_KEPT: usize = 256;
/// Cached certificates expire after this time, so that a new CA takes effect.
const KEEPING_TIME: Duration = Duration::from_secs(600);

/// Reads into `bytes`, which may hold earlier data, until the ClientHello is complete. Returns its
/// server name.
pub async fn read_hello(
    client: &mut (impl AsyncRead + Unpin),
    bytes: &mut Vec<u8>,
) -> Result<Option<String>> {
    let (mut acceptor, mut known) = (Acceptor::default(), 0);
    bytes.reserve(4096);
    loop {
        let mut new = &bytes[known..];
        while !new.is_empty() && acceptor.read_tls(&mut new)? > 0 {}
        if let Some(accepted) = acceptor.accept().map_err(|(cause, _)| cause)? {
            return Ok(accepted.client_hello().server_name().map(str::to_ascii_lowercase));
        }
        known = bytes.len();
        ensure!(known < MAX_HELLO_BYTES && client.read_buf(bytes).await? > 0, "no hello");
    }
}

pub struct Certificates {
    open_authority: Arc<dyn Fn() -> Result<Authority> + Send + Sync>,
    kept: Mutex<HashMap<String, (SystemTime, TlsAcceptor)>>,
}

impl Certificates {
    pub fn new(open_authority: impl Fn() -> Result<Authority> + Send + Sync + 'static) -> Self {
        Self { open_authority: Arc::new(open_authority), kept: Mutex::default() }
    }

    pub async fn acceptor(&self, host: &str) -> Result<TlsAcceptor> {
        let mut kept = self.kept.lock().await;
        let is_full = kept.len() >= MAX_KEPT;
        kept.retain(|_, (made, _)| !is_full && made.elapsed().is_ok_and(|age| age < KEEPING_TIME));
        if let Some((_, acceptor)) = kept.get(host) {
            return Ok(acceptor.clone());
        }
        let (open_authority, name) = (Arc::clone(&self.open_authority), host.to_owned());
        let issued = blocking::look_up(move || open_authority()?.certify(&name)).await;
        let (certificate, key) = issued.context("reading the CA's key has timed out")??;
        let mut config = ServerConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        kept.insert(host.into(), (SystemTime::now(), acceptor.clone()));
        Ok(acceptor)
    }
}
