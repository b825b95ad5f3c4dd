//! `dashboard` and `api`.

use std::io::Write;

use anyhow::Result;
use slipway::config::Name;
use slipway::{ApiSocket, Dashboard};
use tokio::signal::unix::{SignalKind, signal};

use super::output::print;

/// Returns on a signal instead of being killed by it, so that the server's files are removed.
async fn until_interrupted(server: impl Future<Output = Result<()>>) -> Result<()> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    tokio::select! {
        outcome = server => return outcome,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
    }
    Ok(())
}

pub async fn dashboard(profile: Name, port: Option<u16>, opens_browser: bool) -> Result<()> {
    until_interrupted(async {
        let mut dashboard = Dashboard::bind(profile, std::env::current_exe()?, port)?;
        print(dashboard.link())?;
        if opens_browser && let Err(cause) = dashboard.open_in_browser() {
            let _ = writeln!(std::io::stderr(), "note: {cause:#}; open the link yourself.");
        }
        dashboard.serve().await
    })
    .await
}

pub async fn api(profile: Name) -> Result<()> {
    until_interrupted(async {
        let socket = ApiSocket::bind(profile, std::env::current_exe()?)?;
        print(socket.path().display())?;
        socket.serve().await
    })
    .await
}
