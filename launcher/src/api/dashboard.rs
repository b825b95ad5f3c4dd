//! The dashboard's server: the API and the page, on the loopback and behind a token.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use axum::extract::{Request, State};
use axum::http::header::{self, CONTENT_TYPE, HeaderName, HeaderValue};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use super::endpoint::{Server, failure};
use super::guard;
use crate::config::values::Name;
use crate::model::ports::Protocol;
use crate::platform::host::IS_MAC;
use crate::platform::paths::Paths;
use crate::platform::sockets::bind;

macro_rules! built {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../dashboard/dist/", $name))
    };
}

const PAGE: &str = built!("index.html");
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Static files. They contain no machine data, so they need no token.
const FILES: [(&str, &str, &str); 5] = [
    ("/main.js", SCRIPT, built!("main.js")),
    ("/terminal.js", SCRIPT, built!("terminal.js")),
    ("/main.css", "text/css; charset=utf-8", built!("main.css")),
    ("/icon.svg", "image/svg+xml", built!("icon.svg")),
    ("/licences.txt", "text/plain; charset=utf-8", built!("licences.txt")),
];
/// With trusted types and no policy for them, no script can turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";
const HEADERS: [(HeaderName, &str); 6] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

fn random_hex() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes)?;
    Ok(hex::encode(bytes))
}

/// The nonce allows the inline style sheets that the terminal widget creates.
async fn page() -> Response {
    let page = |nonce: String| {
        let policy = format!("{POLICY}; style-src 'self' 'nonce-{nonce}'");
        let headers = [
            (CONTENT_TYPE, "text/html; charset=utf-8"),
            (header::CONTENT_SECURITY_POLICY, &policy),
        ];
        (headers, PAGE.replace("{nonce}", &nonce)).into_response()
    };
    random_hex().map_or_else(|cause| failure(None, &cause), page)
}

async fn admit(State(token): State<String>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_public = path == "/" || FILES.iter().any(|(file, ..)| *file == path);
    let verdict = guard::check_site(request.headers()).and_then(|()| {
        if is_public { Ok(()) } else { guard::check_token(request.headers(), &token) }
    });
    let mut response = match verdict {
        Ok(()) => next.run(request).await,
        Err(refusal) => failure(None, &refusal.into()),
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

/// The dashboard's server. Its link is valid until the server is dropped.
pub struct Dashboard {
    listener: TcpListener,
    server: Server,
    token: String,
    link: String,
    redirect: Option<NamedTempFile>,
}

impl Dashboard {
    /// Listens on `port`, or on any free port if it is `None`. The other arguments are those of
    /// [`Slipway::new`](crate::Slipway::new).
    pub fn bind(profile: Name, helper: PathBuf, port: Option<u16>) -> Result<Self> {
        let port = port.unwrap_or(0);
        let socket = bind((Ipv4Addr::LOCALHOST, port).into(), Protocol::Tcp);
        let socket =
            socket.map_err(|cause| cause.into_failure(&format!("cannot listen on port {port}")))?;
        let listener = TcpListener::from_std(socket.into())?;
        let (address, token) = (listener.local_addr()?, random_hex()?);
        anyhow::ensure!(
            address.ip().is_loopback(),
            "port {port} is privileged and cannot be bound to loopback only; choose one above 1023"
        );
        // Browsers do not send the URL fragment, so the token appears in no server log.
        let link = format!("http://{address}/#/{profile}/overview?token={token}");
        Ok(Self { listener, server: Server { profile, helper }, token, link, redirect: None })
    }

    /// The URL, including the token. Anyone who has it has root access to the guests.
    pub fn link(&self) -> &str {
        &self.link
    }

    /// Opens a private file that redirects to the link, because other users can read a program's
    /// arguments.
    pub fn open_in_browser(&mut self) -> Result<()> {
        let directory = super::private_directory(&Paths::find(self.server.helper.clone())?)?;
        let file =
            self.redirect.insert(tempfile::Builder::new().suffix(".html").tempfile_in(directory)?);
        write!(
            file,
            r#"<!doctype html><meta http-equiv="refresh" content="0; url={}">"#,
            self.link
        )?;
        let opener = if IS_MAC { "open" } else { "xdg-open" };
        let mut command = tokio::process::Command::new(opener);
        // A separate process group keeps the Ctrl-C that stops the server from killing the browser.
        command
            .arg(file.path())
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command.spawn().map(drop).with_context(|| format!("cannot run {opener}"))
    }

    /// Serves requests until the future is dropped.
    pub async fn serve(self) -> Result<()> {
        let _redirect = self.redirect;
        let mut router = super::router(self.server).route("/", get(page));
        for (path, media_type, contents) in FILES {
            router = router.route(path, get(([(CONTENT_TYPE, media_type)], contents)));
        }
        let listener = self.listener.tap_io(|client| _ = client.set_nodelay(true));
        Ok(axum::serve(listener, router.layer(middleware::from_fn_with_state(self.token, admit)))
            .await?)
    }
}
