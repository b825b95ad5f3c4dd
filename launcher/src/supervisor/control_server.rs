//! Answers the [requests](super::control) of commands.

use std::sync::Arc;

use anyhow::Result;
use slipway_guest::protocol;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Notify;

use super::control::{Request, Status};
use super::forward;
use super::lifecycle::Lifecycle;
use super::phase::Stop;
use super::ports::Ports;
use super::ports::balancers::Balancers;
use super::proxies::names::NameProxy;
use super::sleep::Sleep;
use super::sync::Clock;
use crate::agent::read_message;
use crate::driver;
use crate::model::error::{ErrorCode, Failure};

pub struct ControlServer {
    pub lifecycle: Lifecycle,
    pub ports: Arc<Ports>,
    pub balancers: Arc<Balancers>,
    pub clock: Arc<Clock>,
    pub merge_wanted: Arc<Notify>,
    pub sleep: Sleep,
    pub names: Option<Arc<NameProxy>>,
}

fn failure_of(error: anyhow::Error) -> Failure {
    let failure = Failure::of(&error);
    if error.is::<driver::Stopped>() {
        return Failure::new(
            ErrorCode::NotRunning,
            failure.cause,
            "start it again with `slipway up`",
        );
    }
    failure
}

impl ControlServer {
    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            let (stream, _) = forward::persistently(|| listener.accept()).await;
            tokio::spawn(Arc::clone(&self).answer(stream));
        }
    }

    async fn answer(self: Arc<Self>, mut stream: UnixStream) -> Result<()> {
        match read_message(&mut stream).await? {
            Request::KeepAwake => {
                let _lease = self.sleep.lease().await;
                self.send_status(&mut stream, Ok(())).await?;
                let _ = stream.read_u8().await;
                Ok(())
            }
            Request::FollowPhase => self.send_phases(stream).await,
            Request::Suspend => {
                let outcome = self.lifecycle.suspend().await;
                let has_suspended = outcome.is_ok();
                // The response is sent first, since the stop exits this process.
                let answered = self.send_status(&mut stream, outcome).await;
                if has_suspended {
                    self.lifecycle.stop(Stop::AtOnce);
                }
                answered
            }
            request => {
                let outcome = self.obey(request).await;
                self.send_status(&mut stream, outcome).await
            }
        }
    }

    async fn obey(&self, request: Request) -> Result<()> {
        match request {
            Request::RefreshPorts => {
                *self.ports.conflict() = None;
                let _ = self.ports.refresh().await;
            }
            Request::InheritPorts => self.ports.inherit().await?,
            Request::Stop(how) => self.lifecycle.stop(how),
            Request::Cluster(name, credentials) => self.balancers.set(name, credentials).await,
            Request::CatchUp => {
                tokio::try_join!(self.clock.set(), self.ports.refresh())?;
            }
            Request::Snapshot(directory) => self.lifecycle.snapshot(directory).await?,
            Request::SnapshotUnusedDisk(directory) => {
                self.lifecycle.snapshot_disk(directory).await?;
                anyhow::ensure!(
                    !self.sleep.has_had_engine_client(),
                    "a client has used the engine meanwhile"
                );
            }
            Request::MergeLayers => self.merge_wanted.notify_one(),
            Request::Status | Request::KeepAwake | Request::FollowPhase | Request::Suspend => {}
        }
        Ok(())
    }

    async fn send_status(&self, stream: &mut UnixStream, outcome: Result<()>) -> Result<()> {
        let failure = outcome.err().map(failure_of);
        let status = Status {
            phase: self.lifecycle.phase(),
            ports: self.ports.status(),
            error: failure.as_ref().map(Failure::to_string),
            failure,
            conflict: *self.ports.conflict(),
            names: self.names.as_ref().map(|proxy| proxy.status()),
        };
        Ok(stream.write_all(&protocol::encode(&status)?).await?)
    }

    /// Returns when the subscriber hangs up.
    async fn send_phases(&self, mut stream: UnixStream) -> Result<()> {
        let mut phases = self.lifecycle.subscribe();
        loop {
            let phase = *phases.borrow_and_update();
            stream.write_all(&protocol::encode(&phase)?).await?;
            tokio::select! {
                changed = phases.changed() => changed?,
                _ = stream.read_u8() => return Ok(()),
            }
        }
    }
}
