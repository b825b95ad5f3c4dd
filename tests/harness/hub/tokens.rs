//! A token service like Docker Hub's. The registry requires a token even for anonymous pulls.

use std::fs;
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::HOST;
use crate::{Run, Sandbox, corporate_proxy, tls};

const SIGNER: &str = "signer.pem";

/// Who gets a token.
#[derive(Clone, Copy, Default)]
pub enum Access {
    #[default]
    Anyone,
    /// Whoever gives this `USER:PASSWORD`.
    Login(&'static str),
    /// Nobody: the service responds with status 503.
    Down,
}

pub struct Tokens {
    port: u16,
    access: Arc<Mutex<Access>>,
}

fn sign_token(home: &Sandbox, repositories: &[&str]) -> Result<String> {
    home.shell(&format!(
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=signer -keyout signer.key -out {SIGNER}
        openssl x509 -in {SIGNER} -outform der -out signer.der"
    ))
    .text();
    let certificate = BASE64_STANDARD.encode(fs::read(home.path("signer.der"))?);
    let now = UNIX_EPOCH.elapsed()?.as_secs();
    let may_pull = |name| json!({ "type": "repository", "name": name, "actions": ["pull"] });
    let access: Vec<Value> = repositories.iter().map(may_pull).collect();
    let parts = [
        json!({ "typ": "JWT", "alg": "RS256", "x5c": [certificate] }),
        json!({ "iss": HOST, "aud": HOST, "nbf": now, "exp": now + 86_400, "access": access }),
    ];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    fs::write(home.path("claims"), &signed)?;
    home.words("openssl dgst -sha256 -sign signer.key -out signature claims").text();
    Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(fs::read(home.path("signature"))?)))
}

fn answer(client: TcpStream, tls: Arc<ServerConfig>, access: Access, token: &str) -> Result<()> {
    let mut stream = StreamOwned::new(ServerConnection::new(tls)?, client);
    let head = corporate_proxy::head(&mut BufReader::new(&mut stream));
    let (status, body) = match access {
        Access::Down => ("503 Service Unavailable", ""),
        Access::Login(login) if !head.contains(&BASE64_STANDARD.encode(login)) => {
            ("401 Unauthorized", "")
        }
        _ => ("200 OK", token),
    };
    let length = body.len();
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
    )?;
    Ok(stream.flush()?)
}

impl Tokens {
    pub(super) fn serve(home: &Sandbox, repositories: &[&str]) -> Result<Self> {
        let body = json!({ "token": sign_token(home, repositories)? }).to_string();
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let tls = tls::server(&home.path(""))?;
        let tokens = Self { port: listener.local_addr()?.port(), access: Arc::default() };
        let access = Arc::clone(&tokens.access);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let access = *access.lock().unwrap_or_else(PoisonError::into_inner);
                let tls = Arc::clone(&tls);
                let body = body.clone();
                std::thread::spawn(move || answer(client, tls, access, &body));
            }
        });
        Ok(tokens)
    }

    /// The `auth.token` section of the registry's configuration.
    pub(super) fn settings(&self) -> Value {
        let realm = format!("https://{HOST}:{}/token", self.port);
        json!({ "realm": realm, "service": HOST, "issuer": HOST, "rootcertbundle": SIGNER })
    }

    pub fn admit(&self, access: Access) {
        *self.access.lock().unwrap_or_else(PoisonError::into_inner) = access;
    }
}
