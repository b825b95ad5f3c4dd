//! Asks a cluster's API server from the host, by the way that kubectl will take.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio::sync::Notify;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::config::cluster::credentials::Credentials;

#[derive(Clone)]
pub struct ApiServer {
    client: ureq::Agent,
    server: String,
}

impl ApiServer {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let authority = Certificate::from_pem(&BASE64_STANDARD.decode(&credentials.authority)?)?;
        let certificate =
            Certificate::from_pem(&BASE64_STANDARD.decode(&credentials.certificate)?)?;
        let key = PrivateKey::from_pem(&BASE64_STANDARD.decode(&credentials.key)?)?;
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, and this stays on the host"
        )]
        let provider = rustls::crypto::ring::default_provider();
        // The client would panic on a key that it cannot use, or that is not the certificate's.
        let pair = (
            vec![certificate.der().to_vec().into()],
            key.der().to_vec().try_into().map_err(anyhow::Error::msg)?,
        );
        rustls::sign::CertifiedKey::from_der(pair.0, pair.1, &provider)?;
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&[authority]))
            .client_cert(Some(ClientCert::new_with_certs(&[certificate], key)))
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .build();
        let config = ureq::Agent::config_builder().tls_config(tls).proxy(None).max_redirects(0);
        Ok(Self {
            client: config.timeout_global(Some(Duration::from_secs(30))).build().into(),
            server: credentials.server(),
        })
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        let request = self.client.get(format!("{}{path}", self.server));
        tokio::task::spawn_blocking(move || {
            Ok(serde_json::from_slice(&request.call()?.body_mut().read_to_vec()?)?)
        })
        .await?
    }

    /// `None` if the server has no such path.
    pub async fn find(&self, path: &str) -> Result<Option<Value>> {
        match self.get(path).await {
            Err(error) if matches!(error.downcast_ref(), Some(ureq::Error::StatusCode(404))) => {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        let request = self.client.patch(format!("{}{path}", self.server));
        let request = request.content_type("application/merge-patch+json");
        let body = patch.to_string();
        tokio::task::spawn_blocking(move || Ok(request.send(body).map(drop)?)).await?
    }

    /// Notifies `changed` at once, and at each change of the list at `query`, until the server ends
    /// the watch or nobody else has `changed`.
    pub async fn watch(&self, query: &str, changed: Arc<Notify>) -> Result<()> {
        let request = self.client.get(format!("{}{query}&watch=1", self.server));
        let request = request.config().timeout_global(None).build();
        tokio::task::spawn_blocking(move || {
            let mut events = request.call()?.into_body().into_reader();
            changed.notify_one();
            while Arc::strong_count(&changed) > 1 && events.read(&mut [0; 8192])? > 0 {
                changed.notify_one();
            }
            Ok(())
        })
        .await?
    }
}
