//! The library's operations over HTTP: on a socket for programs, and on the loopback for the
//! dashboard.

mod dashboard;
mod description;
mod endpoint;
mod guard;
mod routes;
mod terminal;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::UnixListener;

pub use self::dashboard::Dashboard;
use self::endpoint::{Server, failure};
use crate::config::values::Name;
use crate::model::error::BadInput;
use crate::platform::paths::Paths;
use crate::platform::{files, socket_links};

/// The OpenAPI document, which is derived from the operations' types.
pub fn openapi() -> serde_json::Value {
    routes::all().description.finish()
}

fn router(server: Server) -> Router {
    let api = routes::all();
    let document = axum::Json(api.description.finish());
    let unknown = || BadInput("there is no such operation; see /v1/openapi.json".into()).into();
    (api.router)
        .route("/v1/openapi.json", get(document))
        .route(terminal::PATH, get(terminal::open))
        .fallback(async move || failure(Some(StatusCode::NOT_FOUND), &unknown()))
        .with_state(server)
}

/// The directory is next to the machines' directories, so other users and guests cannot access it.
fn private_directory(paths: &Paths) -> Result<PathBuf> {
    let directory = paths.machines.join(".api");
    files::create_private_directory(&directory)?;
    Ok(directory)
}

/// The API on a Unix socket that only the user can open. Dropping it removes the socket.
pub struct ApiSocket {
    listener: Option<UnixListener>,
    path: PathBuf,
    server: Server,
    _lock: File,
}

impl ApiSocket {
    /// The arguments are those of [`Slipway::new`](crate::Slipway::new). Sandboxes take their
    /// settings from `profile`.
    pub fn bind(profile: Name, helper: PathBuf) -> Result<Self> {
        let directory = private_directory(&Paths::find(helper.clone())?)?;
        let path = socket_links::create(&directory)?.join("api.sock");
        let lock = files::try_lock(&directory.join("lock"))?;
        let lock = lock
            .with_context(|| format!("another `slipway api` serves {} already", path.display()))?;
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Self { listener: Some(listener), path, server: Server { profile, helper }, _lock: lock })
    }

    /// The socket's path, which is the same on every run.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Serves requests until the future is dropped.
    pub async fn serve(mut self) -> Result<()> {
        let listener = self.listener.take().context("the socket is closed")?;
        Ok(axum::serve(listener, router(self.server.clone())).await?)
    }
}

impl Drop for ApiSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
