//! Work that may never return, such as a look at a network mount whose server has gone. The supervisor
//! has one thread, which must stay free for `status` and `down`.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, oneshot};

/// Bounds the threads that a hung mount can collect.
static LOOKUPS: Semaphore = Semaphore::const_new(64);
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs `work` on a new thread, since those of Tokio's pool could all be stuck, and the supervisor's
/// exit would wait for them. `None` if no thread can be started.
pub async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).ok()?;
    outcome.await.ok()
}

/// The same, for work that can fail.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    on_a_thread(work).await.context("no thread can be started")?
}

/// For work on the user's paths. `None` if it has not returned in time.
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
