//! A temporary CA, and a server certificate that it signs.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::{Run, Sandbox};

pub const AUTHORITY: &str = "office.pem";
pub const CERTIFICATE: &str = "server.pem";
pub const KEY: &str = "server.key";

/// Writes the three files above to `home`. `name` is a subjectAltName, such as `DNS:server.test`.
pub fn certify(home: &Sandbox, name: &str) {
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    home.words(&format!("{request} -subj /CN=office -keyout office.key -out {AUTHORITY}")).text();
    home.words(&format!(
        "{request} -subj /CN=server -CA {AUTHORITY} -CAkey office.key -keyout {KEY} -out {CERTIFICATE} \
         -addext basicConstraints=CA:FALSE -addext subjectAltName={name}"
    ))
    .text();
}

pub fn server(directory: &Path) -> Result<Arc<ServerConfig>> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_file(directory.join(CERTIFICATE))?],
            PrivateKeyDer::from_pem_file(directory.join(KEY))?,
        )?;
    Ok(Arc::new(config))
}
