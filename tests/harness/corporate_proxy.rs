//! A corporate proxy, which terminates TLS with certificates from a private CA.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::{Sandbox, tls};

/// The one name that the proxy has a certificate for. It forwards nothing and serves no files.
pub const SERVER: &str = "registry.test";

pub struct CorporateProxy {
    pub proxy: String,
    requests: Arc<Mutex<String>>,
}

pub(crate) fn head(stream: &mut impl BufRead) -> String {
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

impl CorporateProxy {
    /// Writes the CA certificate to `home` as `office.pem`.
    pub fn open(home: &Sandbox) -> Result<Self> {
        tls::certify(home, &format!("DNS:{SERVER}"));
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let tls = tls::server(&home.path(""))?;
        let corporate =
            Self { proxy: format!("http://{}", listener.local_addr()?), requests: Arc::default() };
        let requests = Arc::clone(&corporate.requests);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let tls = Arc::clone(&tls);
                let requests = Arc::clone(&requests);
                std::thread::spawn(move || intercept(client, tls, &requests));
            }
        });
        Ok(corporate)
    }

    /// Whether a request contained `text`. That proves that the client uses the proxy and trusts
    /// its CA.
    pub fn has_read(&self, text: &str) -> bool {
        self.requests.lock().expect("no panic").contains(text)
    }
}
