//! Serves [the nodes' registry](slipway_guest::images). A request that it cannot serve is
//! redirected to the next registry. containerd would also go there after a 404, but would then
//! report any failure as "not found".

mod blobs;
mod cache;
mod engine;
mod origins;
mod reference;
mod request;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use http_body_util::Channel;
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use slipway_guest::images::{
    CACHE_HEADER, CONFIG_PATH, Config, ENGINE_HEADER, NAMED_AT_HEADER, NEXT_HEADER, OWN_REGISTRY,
    TOKEN_HEADER,
};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::task::{LocalSet, spawn_local};

use self::blobs::Digest;
use self::cache::{Cache, Download, Progress};
pub use self::engine::CONTENT_STORE;
use self::engine::{Engine, Manifest};
pub use self::origins::{follow as follow_origins, listed_path};
pub use self::reference::Reference;
use self::request::{Object, Pull};
use crate::tool;

const PIECE_BYTES: u64 = 256 << 10;
const MAX_MANIFEST_BYTES: u64 = 4 << 20;
const IMAGE_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const IMAGE_INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// curl's exit codes for a proxy or a host that cannot be resolved, and for a failed connection.
const UNREACHABLE: [i32; 3] = [5, 6, 7];

type Body = Channel<Bytes, anyhow::Error>;
type Sender = http_body_util::channel::Sender<Bytes, anyhow::Error>;

struct Server {
    token: String,
    engine: Engine,
    cache: Cache,
}

fn command(argv: &[&str]) -> Command {
    let mut command = Command::from(tool::command(argv));
    command.stdin(std::process::Stdio::null());
    command
}

/// What a program prints, if it succeeds.
async fn output(argv: &[&str]) -> Result<String> {
    let output = command(argv).output().await.with_context(|| format!("cannot run {}", argv[0]))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} failed: {}", argv[0], complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// If `fill` fails, the response body is aborted.
fn body(fill: impl AsyncFnOnce(&mut Sender) -> Result<()> + 'static) -> Body {
    let (mut sender, body) = Channel::new(2);
    spawn_local(async move {
        if let Err(cause) = fill(&mut sender).await {
            sender.abort(cause);
        }
    });
    body
}

fn no_body() -> Body {
    Channel::new(1).1
}

/// Sends `file` up to its current end.
async fn send(file: &File, sender: &mut Sender) -> Result<()> {
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
        if file.take(PIECE_BYTES).read_to_end(&mut piece)? == 0 {
            return Ok(());
        }
        sender.send_data(piece.into()).await?;
    }
}

fn whole(file: File, digest: &Digest, kind: &str) -> Result<Response<Body>> {
    let head = Response::builder()
        .header(CONTENT_TYPE, kind)
        .header(CONTENT_LENGTH, file.metadata()?.len())
        .header("docker-content-digest", digest.to_string());
    Ok(head.body(body(async move |sender| send(&file, sender).await))?)
}

fn growing(file: File, mut download: Download) -> Response<Body> {
    Response::new(body(async move |sender| {
        loop {
            let progress = download.progress().await;
            send(&file, sender).await?;
            if progress != Progress::Running {
                ensure!(progress == Progress::Done, "the download has failed");
                return Ok(());
            }
        }
    }))
}

fn header<'a>(request: &'a Request<Incoming>, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

/// Whether neither the node's `next` mirror nor the registry can be reached, as in a sandbox
/// without a network. Any response, a bad certificate or a timeout counts as online, so that the
/// node reports the error itself.
async fn is_offline(pull: &Pull, next: Option<&str>) -> Result<bool> {
    let Some(next) = next else { return Ok(false) };
    let mut places = vec![next, OWN_REGISTRY];
    places.dedup();
    for place in places {
        let Some(url) = pull.url_at(place) else { return Ok(false) };
        let mut curl = command(&["curl", "--disable", "--silent", "--head", "--max-time", "10"]);
        let status = curl.args(["--url", &url]).output().await.context("cannot run curl")?.status;
        if !status.code().is_some_and(|code| UNREACHABLE.contains(&code)) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Server {
    fn manifest(&self, digest: &Digest) -> Result<Option<Response<Body>>> {
        let Some(mut file) = self.engine.open(digest) else { return Ok(None) };
        let manifest: Value =
            serde_json::from_reader(io::BufReader::new((&file).take(MAX_MANIFEST_BYTES)))?;
        let implied = if manifest["manifests"].is_array() { IMAGE_INDEX } else { IMAGE_MANIFEST };
        io::Seek::rewind(&mut file)?;
        whole(file, digest, manifest["mediaType"].as_str().unwrap_or(implied)).map(Some)
    }

    async fn tagged(
        self: Rc<Self>,
        pull: &Pull,
        tag: &str,
        request: &Request<Incoming>,
    ) -> Result<Option<Response<Body>>> {
        let (registry, repository) = (pull.registry.clone(), pull.repository.clone());
        let image = Reference { registry, repository, tag: tag.into() };
        let Some(found) = self.engine.find(&image).await? else { return Ok(None) };
        if !found.is_local {
            if !is_offline(pull, header(request, NEXT_HEADER)).await? {
                return Ok(None);
            }
            eprintln!("the registry of {image} cannot be reached, so the engine's copy is served");
        }
        let mut response = match found.manifest {
            Manifest::Stored(digest) => self.manifest(&digest)?,
            Manifest::ToBeSaved(id) => Some(self.saved_manifest(id, request)?),
        };
        if let Some((response, time)) = response.as_mut().zip(found.named_at) {
            response.headers_mut().insert(NAMED_AT_HEADER, time.into());
        }
        Ok(response)
    }

    fn saved_manifest(
        self: Rc<Self>,
        id: Digest,
        request: &Request<Incoming>,
    ) -> Result<Response<Body>> {
        // containerd waits 30 s for the headers, but indefinitely for the body. If the response to
        // its HEAD has no digest, it requests the body.
        let save = async move |sender: &mut Sender| {
            let digest = self.engine.save(&id).await.inspect_err(|cause| eprintln!("{cause:#}"))?;
            send(&blobs::open(&digest).context("the manifest is gone")?, sender).await
        };
        let body = if request.method() == Method::HEAD { no_body() } else { body(save) };
        Ok(Response::builder().header(CONTENT_TYPE, IMAGE_MANIFEST).body(body)?)
    }

    async fn blob(
        &self,
        request: &Request<Incoming>,
        next: Option<&str>,
        digest: &Digest,
    ) -> Result<Option<Response<Body>>> {
        let wants = |header| request.headers().contains_key(header);
        let of_engine = wants(ENGINE_HEADER).then(|| self.engine.open(digest)).flatten();
        if let Some(file) = of_engine.or_else(|| blobs::open(digest)) {
            return whole(file, digest, "application/octet-stream").map(Some);
        }
        let Some(url) = next.filter(|_| wants(CACHE_HEADER)) else { return Ok(None) };
        Ok(match self.cache.fetch(url, digest, header(request, AUTHORIZATION.as_str())).await? {
            Ok((file, download)) => Some(growing(file, download)),
            // containerd then gets a token with the pod's own secrets, and asks again.
            Err(Progress::Challenged(challenge)) => {
                let head = Response::builder().status(StatusCode::UNAUTHORIZED);
                Some(head.header(WWW_AUTHENTICATE, challenge).body(no_body())?)
            }
            Err(_) => None,
        })
    }

    async fn find(self: Rc<Self>, request: &Request<Incoming>) -> Result<Option<Response<Body>>> {
        let is_of_a_node = header(request, TOKEN_HEADER) == Some(&self.token)
            && [Method::GET, Method::HEAD].contains(request.method());
        let Some(pull) = Pull::of(request.uri()).filter(|_| is_of_a_node) else { return Ok(None) };
        let next = header(request, NEXT_HEADER).and_then(|registry| pull.url_at(registry));
        let found = match &pull.object {
            Object::Blob(digest) => self.blob(request, next.as_deref(), digest).await?,
            _ if header(request, ENGINE_HEADER).is_none() => None,
            Object::Manifest(digest) => self.manifest(digest)?,
            Object::Tag(tag) => self.tagged(&pull, tag, request).await?,
        };
        let (None, Some(url)) = (&found, next) else { return Ok(found) };
        let redirect = Response::builder().status(StatusCode::TEMPORARY_REDIRECT);
        Ok(Some(redirect.header(LOCATION, url).header(CONTENT_LENGTH, 0).body(no_body())?))
    }

    async fn answer(
        self: Rc<Self>,
        request: Request<Incoming>,
    ) -> hyper::http::Result<Response<Body>> {
        let status = match self.find(&request).await {
            Ok(Some(response)) => return Ok(response),
            Ok(None) => StatusCode::NOT_FOUND,
            Err(cause) => {
                eprintln!("cannot serve {}: {cause:#}", request.uri());
                StatusCode::BAD_GATEWAY
            }
        };
        Response::builder().status(status).header(CONTENT_LENGTH, 0).body(no_body())
    }
}

/// Standard input is the listening socket, from systemd.
pub fn run() -> Result<Infallible> {
    let Config { token, store } = serde_json::from_slice(&fs::read(format!("/{CONFIG_PATH}"))?)?;
    let listener = std::net::TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    blobs::prepare()?;
    let server = Rc::new(Server { token, engine: Engine::new(store), cache: Cache::default() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let client = listener.accept().await?.0;
            let _ = client.set_nodelay(true);
            let server = Rc::clone(&server);
            let service = service_fn(move |request| Rc::clone(&server).answer(request));
            spawn_local(http1::Builder::new().serve_connection(TokioIo::new(client), service));
        }
    })
}
