//! Runs in each node, as the kubelet's image service. Unless a pod's policy is `Always`, the
//! kubelet asks whether the node has its image, and runs what is there. Before containerd answers
//! that, the node pulls the engine's image of that name, if it was built, loaded or tagged here.

mod cri;

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use slipway_guest::boot::ADDRESS_FOR_NODES;
use slipway_guest::images::{ENGINE_HEADER, NAMED_AT_HEADER, PORT, TOKEN_HEADER};
use tokio::net::{TcpStream, UnixListener};
use tokio::sync::Mutex;
use tokio::task::{LocalSet, spawn_local};

use crate::images::{CONTENT_STORE, Reference};

const RUNTIME_SOCKET: &str = "/run/containerd/containerd.sock";
const HOSTS_DIRECTORY: &str = "/etc/containerd/certs.d";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The token for the guest's registry, if containerd is configured to get the engine's images of
/// `registry` from there.
fn token_for(hosts_directory: &Path, registry: &str) -> Option<String> {
    let mut places = [registry, "_default"].into_iter().map(|name| hosts_directory.join(name));
    let hosts = fs::read_to_string(places.find(|place| place.exists())?.join("hosts.toml")).ok()?;
    let headers = hosts.lines().find(|line| line.contains(ENGINE_HEADER))?;
    let (_, rest) = headers.split_once(&format!("{TOKEN_HEADER} = \""))?;
    Some(rest.split_once('"')?.0.into())
}

/// When the engine's image got this name, or `None` if the engine has no image that takes
/// precedence. The request names no next registry, so the guest finds only such images.
async fn named_in_the_engine_at(image: &Reference, token: &str) -> Result<Option<SystemTime>> {
    let Reference { registry, repository, tag } = image;
    let connect = TcpStream::connect((ADDRESS_FOR_NODES, PORT));
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, connect)
        .await
        .context("the connection timed out")??;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    spawn_local(connection);
    let request = Request::head(format!("/v2/{repository}/manifests/{tag}?ns={registry}"))
        .header(HOST, format!("{ADDRESS_FOR_NODES}:{PORT}"))
        .header(TOKEN_HEADER, token)
        .header(ENGINE_HEADER, 1);
    let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
    let time =
        response.headers().get(NAMED_AT_HEADER).and_then(|time| time.to_str().ok()?.parse().ok());
    let time = time.map_or_else(SystemTime::now, |time| UNIX_EPOCH + Duration::from_nanos(time));
    match response.status() {
        StatusCode::OK => Ok(Some(time)),
        StatusCode::NOT_FOUND => Ok(None),
        status => {
            bail!("it responded with {status}; see `journalctl -u slipway-images` in the guest")
        }
    }
}

/// When the node's image of this name arrived, if it came from an archive, as with `kind load`.
async fn imported_at(image: &Reference) -> Option<SystemTime> {
    let known = cri::status(RUNTIME_SOCKET.as_ref(), &image.to_string()).await.ok()??;
    let repository = format!("{}/{}@", image.registry, image.repository);
    if known.repo_digests.iter().any(|digest| digest.starts_with(&repository)) {
        return None;
    }
    let configuration = Path::new(CONTENT_STORE).join(known.id.strip_prefix("sha256:")?);
    configuration.metadata().ok()?.modified().ok()
}

/// The kubelet abandons a status call after two minutes. The pull continues, and the kubelet's next
/// call waits for it.
async fn pull_to_the_end(name: String) -> Result<()> {
    thread_local!(static TURNS: RefCell<HashMap<String, Rc<Mutex<()>>>> = RefCell::default());
    let turn = TURNS.with_borrow_mut(|turns| Rc::clone(turns.entry(name.clone()).or_default()));
    let pull = async move {
        let _turn = turn.lock().await;
        cri::pull(RUNTIME_SOCKET.as_ref(), &name).await
    };
    spawn_local(pull).await?
}

fn is_of_the_cluster(image: &Reference) -> bool {
    image.registry == "registry.k8s.io" || image.repository.starts_with("kindest/")
}

async fn refresh(name: &str) -> Result<()> {
    let Some(image) = Reference::parse(name) else { return Ok(()) };
    let Some(token) = token_for(Path::new(HOSTS_DIRECTORY), &image.registry) else { return Ok(()) };
    match named_in_the_engine_at(&image, &token).await {
        Ok(Some(named_at)) if imported_at(&image).await < Some(named_at) => {
            pull_to_the_end(image.to_string()).await?;
            eprintln!("{image} is up to date with the engine");
        }
        Ok(_) => {}
        // The control plane must start even if the guest's registry is out of reach.
        Err(error) if is_of_the_cluster(&image) => {
            eprintln!("cannot ask the guest for {image}: {error:#}");
        }
        // The node's image may be an older build. The kubelet reports this, and tries again.
        Err(error) => return Err(error.context(format!("cannot ask the guest for {image}"))),
    }
    Ok(())
}

/// Runs each call of a connection as a task of the current `LocalSet`.
#[derive(Clone)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, call: F) {
        spawn_local(call);
    }
}

/// Standard input is the listening socket, from the node's systemd.
pub fn run() -> Result<Infallible> {
    let listener =
        std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let listener = UnixListener::from_std(listener)?;
        loop {
            let kubelet = TokioIo::new(listener.accept().await?.0);
            let service =
                service_fn(|request| cri::answer(RUNTIME_SOCKET.as_ref(), request, refresh));
            spawn_local(http2::Builder::new(OnThisThread).serve_connection(kubelet, service));
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_is_asked_only_where_containerd_would_ask_it() {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(token_for(directory.path(), "docker.io"), None);
        for (registry, hosts) in [
            ("_default", "header = { Cookie = \"secret\", x-slipway-engine = \"1\" }"),
            ("cached.test", "header = { Cookie = \"secret\", x-slipway-cache = \"1\" }"),
            ("localhost:5001", "[host.\"http://192.168.211.3:5001\"]"),
        ] {
            fs::create_dir(directory.path().join(registry)).unwrap();
            fs::write(directory.path().join(registry).join("hosts.toml"), hosts).unwrap();
        }
        assert_eq!(token_for(directory.path(), "docker.io").unwrap(), "secret");
        assert_eq!(token_for(directory.path(), "cached.test"), None);
        assert_eq!(token_for(directory.path(), "localhost:5001"), None);
    }
}
