//! Asks a cluster's API server from the host.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use slipway_guest::protocol::Target;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::TlsConnector;

use crate::agent::Agent;
use crate::config::cluster::credentials::Credentials;
use crate::engine::{Container, EngineApi};
use crate::model::json::elements;
use crate::platform::tls_provider;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub struct ApiServer {
    tls: TlsConnector,
    /// The server's address on the host.
    address: SocketAddr,
    /// A route through the agent that avoids the host's port.
    bypass: Option<(Agent, Target)>,
}

/// The items of a Kubernetes list.
pub fn items(list: &Value) -> &[Value] {
    elements(&list["items"])
}

impl ApiServer {
    /// Connects through the host's port, as kubectl does.
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let certificate = |text: &str| {
            anyhow::Ok(CertificateDer::from_pem_slice(&BASE64_STANDARD.decode(text)?)?)
        };
        let key = PrivateKeyDer::from_pem_slice(&BASE64_STANDARD.decode(&credentials.key)?)?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate(&credentials.authority)?)?;
        let config = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate(&credentials.certificate)?], key)?;
        Ok(Self { tls: Arc::new(config).into(), address: credentials.address, bypass: None })
    }

    /// Connects straight to the container that publishes the server. A client of the host's port
    /// would keep the machine awake.
    pub fn within(self, api: &EngineApi, containers: &[Container]) -> Self {
        let mut published = containers.iter().flat_map(|container| container.published(api.engine));
        let port = published.find(|port| port.is_slipways && port.on_host == self.address);
        Self {
            bypass: port.map(|port| (api.agent.clone(), Target::Tcp(port.route.for_the_agent))),
            ..self
        }
    }

    /// Like [`Self::within`], for a server whose port has another number on the host, as in a fork.
    pub fn within_moved(self, api: &EngineApi, in_guest: impl Fn(u16) -> Option<u16>) -> Self {
        let Some(port) = in_guest(self.address.port()) else { return self };
        let target = Target::Tcp((self.address.ip(), port).into());
        Self { bypass: Some((api.agent.clone(), target)), ..self }
    }

    async fn exchange(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>> {
        // kind puts `localhost` in every certificate.
        let name = match self.address.ip() {
            any if any.is_unspecified() => ServerName::try_from("localhost")?,
            ip => ip.into(),
        };
        let stream = TokioIo::new(self.tls.connect(name, stream).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        // The task ends when the response has been read or dropped.
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?)
    }

    /// `None` if the server has no such path.
    async fn send(&self, path: &str, patch: Option<&Value>) -> Result<Option<Incoming>> {
        let request = Request::builder()
            .method(patch.map_or(Method::GET, |_| Method::PATCH))
            .uri(path)
            .header(HOST, self.address.to_string())
            .header(CONTENT_TYPE, "application/merge-patch+json")
            .body(patch.map(Value::to_string).unwrap_or_default().into())?;
        let response = match &self.bypass {
            Some((agent, target)) => {
                self.exchange(agent.connect(target.clone()).await?, request).await
            }
            None => self.exchange(TcpStream::connect(self.address).await?, request).await,
        };
        let response = response.context("the cluster's API server does not answer")?;
        let status = response.status();
        ensure!(
            status.is_success() || status == StatusCode::NOT_FOUND,
            "the cluster's API server answers {status}"
        );
        Ok(status.is_success().then(|| response.into_body()))
    }

    async fn ask(&self, path: &str, patch: Option<&Value>) -> Result<Option<Value>> {
        let ask = async {
            let Some(body) = self.send(path, patch).await? else { return Ok(None) };
            let bytes = Limited::new(body, MAX_ANSWER_BYTES)
                .collect()
                .await
                .map_err(|error| anyhow!(error))?;
            Ok(Some(serde_json::from_slice(&bytes.to_bytes())?))
        };
        tokio::time::timeout(ANSWER_TIMEOUT, ask)
            .await
            .context("the cluster's API server does not answer")?
    }

    /// `None` if the server has no such path.
    pub async fn find(&self, path: &str) -> Result<Option<Value>> {
        self.ask(path, None).await
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.find(path).await?.with_context(|| format!("the cluster has no {path}"))
    }

    /// Applies a merge patch. It is not an error if the object has been deleted.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        self.ask(path, Some(patch)).await.map(drop)
    }

    /// Sends a GET request whose response is streamed.
    pub async fn stream(&self, path: &str) -> Result<Incoming> {
        self.send(path, None).await?.with_context(|| format!("the cluster has no {path}"))
    }

    /// Notifies `changed` at once, and at each change of the list at `query`, until the server ends the watch.
    pub async fn watch(&self, query: &str, changed: &Notify) -> Result<()> {
        let mut events = self.stream(&format!("{query}&watch=1")).await?;
        changed.notify_one();
        while events.frame().await.transpose()?.is_some() {
            changed.notify_one();
        }
        Ok(())
    }
}
