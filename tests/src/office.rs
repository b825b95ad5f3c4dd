//! An office's proxy, which opens TLS with a certificate authority of its own.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::{Run, Sandbox};

/// The one name that the proxy has a certificate for. It passes nothing on, and has no files.
pub const SERVER: &str = "registry.test";

pub struct Office {
    pub proxy: String,
    requests: Arc<Mutex<String>>,
}

fn head(stream: &mut impl BufRead) -> String {
    stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

fn intercept(
    mut client: TcpStream,
    tls: Arc<ServerConfig>,
    requests: &Mutex<String>,
) -> Result<()> {
    head(&mut BufReader::new(&client));
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let mut opened = StreamOwned::new(ServerConnection::new(tls)?, client);
    let request = head(&mut BufReader::new(&mut opened));
    requests.lock().expect("no panic").push_str(&request);
    let status = if request.starts_with("GET /v2/ ") { "200 OK" } else { "404 Not Found" };
    write!(opened, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")?;
    Ok(opened.flush()?)
}

impl Office {
    /// Leaves the authority's certificate in `home` as `office.pem`.
    pub fn open(home: &Sandbox) -> Result<Self> {
        let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        home.words(&format!("{request} -subj /CN=office -keyout office.key -out office.pem"))
            .text();
        home.words(&format!(
            "{request} -subj /CN=server -CA office.pem -CAkey office.key -keyout server.key -out server.pem \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{SERVER}"
        ))
        .text();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_file(home.path("server.pem"))?],
                PrivateKeyDer::from_pem_file(home.path("server.key"))?,
            )?;
        let (listener, tls) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(tls));
        let office =
            Self { proxy: format!("http://{}", listener.local_addr()?), requests: Arc::default() };
        let requests = Arc::clone(&office.requests);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (tls, requests) = (Arc::clone(&tls), Arc::clone(&requests));
                std::thread::spawn(move || intercept(client, tls, &requests));
            }
        });
        Ok(office)
    }

    /// A client gets this far only by the proxy, and only if it trusts the authority.
    pub fn has_read(&self, text: &str) -> bool {
        self.requests.lock().expect("no panic").contains(text)
    }
}
