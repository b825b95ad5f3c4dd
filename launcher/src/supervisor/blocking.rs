//! Runs work that may block forever, such as a `stat` on a network mount whose server is gone. The
//! supervisor has one thread, which must stay free for `status` and `down`.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, oneshot};

use crate::store::Machine;

/// Limits how many threads can be stuck on a hung mount.
static LOOKUPS: Semaphore = Semaphore::const_new(64);
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs `work` on a new thread, since those of Tokio's pool could all be stuck, and the
/// supervisor's exit would wait for them. `None` if no thread can be started.
pub async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).ok()?;
    outcome.await.ok()
}

/// Like [`on_a_thread`], for work that can fail.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    on_a_thread(work).await.context("no thread can be started")?
}

/// Runs work that accesses the machine's own files.
pub async fn with_machine<T: Send + 'static>(
    machine: &Machine,
    work: impl FnOnce(&Machine) -> T + Send + 'static,
) -> Result<T> {
    let machine = machine.clone();
    run(move || Ok(work(&machine))).await
}

/// Runs work that accesses the user's paths. Returns `None` on a timeout.
pub async fn look_up<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let in_turn = async {
        let turn = LOOKUPS.acquire().await.ok()?;
        let work_in_turn = move || {
            let _turn = turn;
            work()
        };
        on_a_thread(work_in_turn).await
    };
    tokio::time::timeout(LOOKUP_TIMEOUT, in_turn).await.ok()?
}
