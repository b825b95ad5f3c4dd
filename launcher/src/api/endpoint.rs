//! Turns an operation into an HTTP endpoint. Each request gets a thread, since operations may block
//! for minutes.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use axum::body::{Body, Bytes};
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::description::{Description, Failed};
use crate::config::values::Name;
use crate::model::error::{BadInput, ErrorCode, ErrorReport};
use crate::ops::Slipway;
use crate::ops::helper::block_on;
use crate::platform::reporter::Observer;
use crate::store::DEFAULT_PROFILE;

pub const JSON: &str = "application/json";
/// How far an operation may get ahead of a slow client.
const PIECES_AHEAD: usize = 256;

#[derive(Clone)]
pub struct Server {
    /// The profile for requests that do not name one.
    pub profile: Name,
    pub helper: PathBuf,
}

/// The response to a completed change.
#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Done<T> {
    result: T,
    /// The messages that the command line would have printed.
    messages: Vec<String>,
}

/// By default the status follows from the error's code.
pub fn failure(status: Option<StatusCode>, error: &anyhow::Error) -> Response {
    report(status, ErrorReport::of(error))
}

fn report(status: Option<StatusCode>, error: ErrorReport) -> Response {
    let status = status.unwrap_or(match error.code {
        ErrorCode::BadInput => StatusCode::BAD_REQUEST,
        ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::NoMachine | ErrorCode::NoSandbox => StatusCode::NOT_FOUND,
        ErrorCode::NotRunning | ErrorCode::Asleep => StatusCode::CONFLICT,
        _ => StatusCode::UNPROCESSABLE_ENTITY,
    });
    (status, Json(Failed { error })).into_response()
}

#[derive(Clone, Default)]
struct Messages(Arc<Mutex<Vec<String>>>);

impl Observer for Messages {
    fn message(&self, text: &str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(text.into());
    }
}

/// A request's parameters, from both its path and its query.
pub struct Call {
    server: Server,
    parameters: String,
    messages: Messages,
}

fn bad_parameters(cause: impl ToString) -> anyhow::Error {
    BadInput(format!("{}; see /v1/openapi.json", cause.to_string())).into()
}

impl FromRequestParts<Server> for Call {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, server: &Server) -> Result<Self, Response> {
        let refuse = |cause: String| failure(None, &bad_parameters(cause));
        let of_path = RawPathParams::from_request_parts(parts, server).await;
        let of_path =
            of_path.map_err(|rejection: RawPathParamsRejection| refuse(rejection.to_string()))?;
        let mut server = server.clone();
        if let Some((_, profile)) = of_path.iter().find(|(key, _)| *key == "profile") {
            server.profile = profile.parse().map_err(refuse)?;
        }
        let of_path = serde_urlencoded::to_string(Vec::from_iter(&of_path)).unwrap_or_default();
        let parameters = format!("{of_path}&{}", parts.uri.query().unwrap_or_default());
        Ok(Self { server, parameters, messages: Messages::default() })
    }
}

impl Call {
    pub fn input<I: DeserializeOwned>(&self) -> Result<I> {
        serde_urlencoded::from_str(&self.parameters).map_err(bad_parameters)
    }

    pub fn slipway(&self) -> Result<Slipway> {
        Slipway::new(self.server.profile.clone(), self.server.helper.clone(), self.messages.clone())
    }
}

/// Streams a response body in chunks. Sending the first chunk commits to status 200.
#[derive(Clone)]
pub struct Sink(mpsc::Sender<Result<Vec<u8>>>);

impl Sink {
    pub async fn send(&self, piece: impl Into<Vec<u8>>) -> Result<()> {
        self.0.send(Ok(piece.into())).await.ok().context("the client disconnected")
    }

    pub async fn send_json(&self, value: &impl Serialize) -> Result<()> {
        self.send(serde_json::to_string(value)? + "\n").await
    }
}

type Work = Arc<dyn Fn(Call, Sink) -> LocalBoxFuture<'static, Result<()>> + Send + Sync>;

/// When the client disconnects, a read is cancelled, but a change runs to completion.
async fn answer(work: Work, call: Call, is_read: bool, media_type: &'static str) -> Response {
    let profile = call.server.profile.clone();
    let (sender, mut pieces) = mpsc::channel(PIECES_AHEAD);
    let run = move || {
        let outcome = block_on(async {
            tokio::select! {
                outcome = work(call, Sink(sender.clone())) => outcome,
                () = sender.closed(), if is_read => Ok(()),
            }
        });
        if let Err(cause) = outcome {
            let _ = sender.blocking_send(Err(cause));
        }
    };
    if let Err(cause) = std::thread::Builder::new().spawn(run) {
        return failure(
            Some(StatusCode::SERVICE_UNAVAILABLE),
            &anyhow!(cause).context("cannot start a thread"),
        );
    }
    let first = match pieces.recv().await {
        Some(Ok(first)) => first,
        Some(Err(cause)) if profile.0 == DEFAULT_PROFILE => return failure(None, &cause),
        Some(Err(cause)) => return report(None, ErrorReport::of(&cause).for_profile(&profile.0)),
        None => {
            let cause =
                anyhow!("the operation crashed; please report this with the server's output");
            return failure(Some(StatusCode::INTERNAL_SERVER_ERROR), &cause);
        }
    };
    let rest = stream::poll_fn(move |context| pieces.poll_recv(context));
    let body = stream::iter([Ok(first)]).chain(rest).map(|piece| piece.map(Bytes::from));
    ([(CONTENT_TYPE, media_type)], Body::from_stream(body)).into_response()
}

/// A path, the operation's name, and what it does.
pub type Heading = [&'static str; 3];

/// The parameters of an endpoint of [`Api`].
pub trait Input: DeserializeOwned + JsonSchema + 'static {}

impl<T: DeserializeOwned + JsonSchema + 'static> Input for T {}

#[derive(Default)]
pub struct Api {
    pub router: Router<Server>,
    pub description: Description,
}

impl Api {
    fn route(&mut self, method: &Method, path: &str, media_type: &'static str, work: Work) {
        let is_read = method == Method::GET;
        let filter = MethodFilter::try_from(method.clone()).unwrap_or(MethodFilter::GET);
        let handler =
            async move |call: Call| answer(Arc::clone(&work), call, is_read, media_type).await;
        self.router = std::mem::take(&mut self.router).route(path, on(filter, handler));
    }

    /// Adds an endpoint that streams values of type `O`. Like every read, it never wakes the
    /// machine.
    pub fn stream<I: Input, O: JsonSchema>(
        &mut self,
        heading: Heading,
        media_type: &'static str,
        operation: impl AsyncFn(Slipway, I, Sink) -> Result<()> + Copy + Send + Sync + 'static,
    ) {
        self.description.add::<I, O>(&Method::GET, heading, media_type);
        let work = move |call: Call, sink: Sink| -> LocalBoxFuture<_> {
            Box::pin(async move {
                operation(call.slipway()?.without_waking(), call.input()?, sink).await
            })
        };
        self.route(&Method::GET, heading[0], media_type, Arc::new(work));
    }

    pub fn read<I: Input, O: Serialize + JsonSchema>(
        &mut self,
        heading: Heading,
        operation: impl AsyncFn(Slipway, I) -> Result<O> + Copy + Send + Sync + 'static,
    ) {
        self.stream::<I, O>(heading, JSON, async move |slipway, input, sink: Sink| {
            sink.send_json(&operation(slipway, input).await?).await
        });
    }

    pub fn change<I: Input, O: Serialize + JsonSchema>(
        &mut self,
        method: Method,
        heading: Heading,
        operation: impl AsyncFn(Slipway, I) -> Result<O> + Copy + Send + Sync + 'static,
    ) {
        self.description.add::<I, Done<O>>(&method, heading, JSON);
        let work = move |call: Call, sink: Sink| -> LocalBoxFuture<_> {
            Box::pin(async move {
                let result = operation(call.slipway()?, call.input()?).await?;
                let messages =
                    call.messages.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
                sink.send_json(&Done { result, messages }).await
            })
        };
        self.route(&method, heading[0], JSON, Arc::new(work));
    }
}
