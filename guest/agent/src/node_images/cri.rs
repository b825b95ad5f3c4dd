//! Relays the CRI's image service, and refreshes an image before the runtime is asked for its
//! status.

use std::path::Path;

use anyhow::{Context, Result, bail};
use http_body_util::{BodyExt, Either, Empty, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http2;
use hyper::header::{CONTENT_TYPE, TE};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use prost::Message;
use tokio::net::UnixStream;

const STATUS_PATH: &str = "/runtime.v1.ImageService/ImageStatus";
const PULL_PATH: &str = "/runtime.v1.ImageService/PullImage";
const GRPC: &str = "application/grpc";
const STATUS_HEADER: &str = "grpc-status";
const CAUSE_HEADER: &str = "grpc-message";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const STATUS_UNKNOWN: u16 = 2;
/// A gRPC message's prefix: a compression flag, which the kubelet does not use, and the length.
const PREFIX_BYTES: usize = 5;
/// The same limit as containerd's.
const MAX_REQUEST_BYTES: usize = 16 << 20;

pub type Answer = Response<Either<Incoming, Empty<Bytes>>>;

/// The first field of `ImageStatusRequest`, and of `PullImageRequest`.
#[derive(Message)]
struct ImageRequest {
    #[prost(message, required, tag = "1")]
    spec: ImageSpec,
}

#[derive(Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    image: Option<Image>,
}

#[derive(Message)]
pub struct Image {
    /// The digest of the image's configuration.
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "3")]
    pub repo_digests: Vec<String>,
}

fn request_for(image: &str) -> Full<Bytes> {
    let message = ImageRequest { spec: ImageSpec { image: image.into() } }.encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
}

/// Each call has its own connection, so a restart of the runtime fails only the calls under way.
async fn call(runtime: &Path, request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
    let stream = UnixStream::connect(runtime).await.context("cannot reach containerd")?;
    let (mut sender, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}

/// Makes the gRPC call at `path`, and returns the response message.
async fn ask(runtime: &Path, path: &str, image: &str) -> Result<Bytes> {
    let request = Request::post(format!("http://localhost{path}"));
    let request = request.header(CONTENT_TYPE, GRPC).header(TE, "trailers");
    let (head, body) = call(runtime, request.body(request_for(image))?).await?.into_parts();
    let body = body.collect().await?;
    // A call that fails at once has its status in the headers.
    let outcome = body.trailers().unwrap_or(&head.headers);
    if outcome.get(STATUS_HEADER).is_none_or(|status| status != "0") {
        let cause = outcome.get(CAUSE_HEADER).map(|cause| cause.as_bytes()).unwrap_or_default();
        bail!("{}", percent_decode(cause).decode_utf8_lossy());
    }
    let message = body.to_bytes();
    Ok(message.slice(PREFIX_BYTES.min(message.len())..))
}

/// Unlike `ctr`, this returns only when `ImageStatus` already gives the new image.
pub async fn pull(runtime: &Path, image: &str) -> Result<()> {
    ask(runtime, PULL_PATH, image).await.map(drop).context("the pull has failed")
}

pub async fn status(runtime: &Path, image: &str) -> Result<Option<Image>> {
    Ok(StatusResponse::decode(ask(runtime, STATUS_PATH, image).await?)?.image)
}

async fn pass_on(
    runtime: &Path,
    request: Request<Incoming>,
    refresh: impl AsyncFnOnce(&str) -> Result<()>,
) -> Result<Response<Incoming>> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
    let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    if head.uri.path() == STATUS_PATH {
        let image = ImageRequest::decode(body.get(PREFIX_BYTES..).unwrap_or_default())?.spec.image;
        let failure = || format!("Slipway cannot give this node the engine's {image}");
        refresh(&image).await.with_context(failure)?;
    }
    call(runtime, Request::from_parts(head, body.into())).await
}

/// If `refresh` fails, so does the call, since the kubelet would otherwise start the old image. The
/// kubelet shows the cause in the pod's status.
pub async fn answer(
    runtime: &Path,
    request: Request<Incoming>,
    refresh: impl AsyncFnOnce(&str) -> Result<()>,
) -> hyper::http::Result<Answer> {
    let cause = match pass_on(runtime, request, refresh).await {
        Ok(response) => return Ok(response.map(Either::Left)),
        Err(cause) => format!("{cause:#}"),
    };
    eprintln!("{cause}");
    Response::builder()
        .header(CONTENT_TYPE, GRPC)
        .header(STATUS_HEADER, STATUS_UNKNOWN)
        .header(CAUSE_HEADER, utf8_percent_encode(&cause, ESCAPED).to_string())
        .body(Either::Right(Empty::new()))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use hyper::server::conn::http2::Builder;
    use hyper::service::service_fn;
    use tokio::net::UnixListener;
    use tokio::task::{LocalSet, spawn_local};

    use super::super::OnThisThread;
    use super::*;

    /// Returns the calls that the runtime and `refresh` received, and the error if the call failed.
    async fn relay(method: &str, image: &str) -> (Vec<String>, Option<String>) {
        let directory = tempfile::tempdir().unwrap();
        let [runtime, relay] = ["runtime", "relay"].map(|name| directory.path().join(name));
        let listeners = [&runtime, &relay].map(|path| UnixListener::bind(path).unwrap());
        let heard: Rc<RefCell<Vec<String>>> = Rc::default();
        let log = Rc::clone(&heard);
        spawn_local(async move {
            let serve_runtime = service_fn(|request: Request<Incoming>| {
                log.borrow_mut().push(request.uri().path().rsplit('/').next().unwrap().into());
                async { Response::builder().header(STATUS_HEADER, 0).body(Empty::<Bytes>::new()) }
            });
            let serve_relay = service_fn(|request| {
                let (runtime, log) = (runtime.clone(), Rc::clone(&log));
                async move {
                    let refresh = async |image: &str| {
                        log.borrow_mut().push(image.into());
                        anyhow::ensure!(image != "broken", "100% full");
                        Ok(())
                    };
                    answer(&runtime, request, refresh).await
                }
            });
            let builder = Builder::new(OnThisThread);
            let accept =
                async |index: usize| TokioIo::new(listeners[index].accept().await.unwrap().0);
            let _ = tokio::join!(
                async { builder.serve_connection(accept(0).await, serve_runtime).await },
                async { builder.serve_connection(accept(1).await, serve_relay).await },
            );
        });
        let request =
            Request::post(format!("http://localhost{}", PULL_PATH.replace("PullImage", method)))
                .body(request_for(image));
        let response = call(&relay, request.unwrap()).await.unwrap();
        let cause =
            response.headers().get(CAUSE_HEADER).map(|cause| cause.to_str().unwrap().into());
        (heard.take(), cause)
    }

    #[tokio::test]
    async fn only_a_status_waits_for_a_refresh_and_fails_with_it() {
        let cases = async {
            let heard =
                |calls: &[&str]| calls.iter().map(|call| call.to_string()).collect::<Vec<_>>();
            assert_eq!(
                relay("ImageStatus", "app:dev").await,
                (heard(&["app:dev", "ImageStatus"]), None)
            );
            assert_eq!(relay("RemoveImage", "app:dev").await, (heard(&["RemoveImage"]), None));
            let cause = "Slipway cannot give this node the engine's broken: 100%25 full";
            assert_eq!(
                relay("ImageStatus", "broken").await,
                (heard(&["broken"]), Some(cause.into()))
            );
        };
        LocalSet::new().run_until(cases).await;
    }
}
