//! The leases of clients that need the machine awake, and the gate at which they wait while it
//! sleeps. Only the lifecycle task closes and opens the gate.

use std::time::{Duration, Instant};

use tokio::sync::watch;

struct State {
    leases: usize,
    last_use: Instant,
    is_asleep: bool,
    has_had_engine_client: bool,
}

#[derive(Clone)]
pub struct Sleep {
    state: watch::Sender<State>,
    /// Not set if the machine never sleeps.
    pub idle_limit: Option<Duration>,
}

/// The machine stays awake while any lease exists.
pub struct Lease {
    sleep: Sleep,
    /// The end of a poll's lease does not restart the idle time.
    pub is_of_a_poll: bool,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.sleep.state.send_if_modified(|state| {
            state.leases -= 1;
            state.leases == 0 && self.sleep.idle_limit.is_some()
        });
        if !self.is_of_a_poll {
            self.sleep.note_use();
        }
    }
}

impl Sleep {
    pub fn new(idle_limit: Option<Duration>) -> Self {
        let state = State {
            leases: 0,
            last_use: Instant::now(),
            is_asleep: false,
            has_had_engine_client: false,
        };
        Self { state: watch::Sender::new(state), idle_limit }
    }

    async fn until(&self, condition: impl Fn(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    async fn take_lease(&self, is_of_a_poll: bool) -> Lease {
        // Every open connection waits on the state, so only a change that matters is announced.
        self.state.send_if_modified(|state| {
            state.leases += 1;
            state.is_asleep
        });
        let lease = Lease { sleep: self.clone(), is_of_a_poll };
        self.until_awake().await;
        lease
    }

    /// Wakes the machine, and returns when it answers.
    pub async fn lease(&self) -> Lease {
        self.take_lease(false).await
    }

    /// For a request that may change something in the engine.
    pub async fn lease_for_the_engine(&self) -> Lease {
        self.state.send_if_modified(|state| {
            state.has_had_engine_client = true;
            false
        });
        self.lease().await
    }

    pub fn has_had_engine_client(&self) -> bool {
        self.state.borrow().has_had_engine_client
    }

    pub async fn lease_for_a_poll(&self) -> Lease {
        self.take_lease(true).await
    }

    pub fn note_use(&self) {
        self.state.send_if_modified(|state| {
            state.last_use = Instant::now();
            false
        });
    }

    pub fn is_asleep(&self) -> bool {
        self.state.borrow().is_asleep
    }

    /// Whether the idle limit has passed. A poll may still hold a lease.
    pub fn is_unused(&self) -> bool {
        self.idle_limit.is_some_and(|limit| self.state.borrow().last_use.elapsed() >= limit)
    }

    /// Zero while there is a lease.
    pub fn idle_time(&self) -> Duration {
        let state = self.state.borrow();
        if state.leases > 0 { Duration::ZERO } else { state.last_use.elapsed() }
    }

    pub fn has_leases(&self) -> bool {
        self.state.borrow().leases > 0
    }

    /// Closes the gate, so that new clients wait. Returns false if the machine is no longer idle.
    pub fn begin(&self) -> bool {
        let may = self.is_unused() && !self.has_leases();
        self.state.send_modify(|state| state.is_asleep |= may);
        may
    }

    pub fn end(&self) {
        self.note_use();
        self.state.send_modify(|state| state.is_asleep = false);
    }

    pub async fn until_asleep(&self) {
        self.until(|state| state.is_asleep).await;
    }

    pub async fn until_awake(&self) {
        self.until(|state| !state.is_asleep).await;
    }

    pub async fn until_wanted(&self) {
        self.until(|state| state.leases > 0).await;
    }

    pub async fn until_unwanted(&self) {
        self.until(|state| state.leases == 0).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(5);

    #[tokio::test]
    async fn a_client_delays_sleep_a_poll_does_not_and_both_wait_for_the_waking() {
        let sleep = Sleep::new(Some(LIMIT));
        let let_time_pass = || sleep.state.send_modify(|state| state.last_use -= LIMIT);
        let client = sleep.lease().await;
        let_time_pass();
        assert!(!sleep.begin());
        drop(client);
        assert!(!sleep.begin());
        let_time_pass();
        drop(sleep.lease_for_a_poll().await);
        assert!(sleep.begin());

        assert!(timeout(Duration::ZERO, sleep.lease()).await.is_err() && !sleep.has_leases());
        let wake = async {
            sleep.until_wanted().await;
            sleep.end();
        };
        tokio::join!(sleep.lease_for_a_poll(), wake);
        assert!(!sleep.is_asleep() && !sleep.begin());
    }
}
