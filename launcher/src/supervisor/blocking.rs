//! Work that may never return, such as a look at a network mount whose server has gone. The supervisor
//! has one thread, which must stay free for `status` and `down`.

use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

/// Bounds the threads that a hung mount can collect.
static LOOKUPS: Semaphore = Semaphore::const_new(64);
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// Has a thread of its own, since those of Tokio's pool could all be stuck. `None` if none can be had.
pub async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).ok()?;
    outcome.await.ok()
}

/// For work on the user's paths. `None` if it has not returned in time.
pub async fn look_up<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let in_turn = async {
        let turn = LOOKUPS.acquire().await.ok()?;
        on_a_thread(move || (work(), turn).0).await
    };
    tokio::time::timeout(LOOKUP_TIMEOUT, in_turn).await.ok()?
}
