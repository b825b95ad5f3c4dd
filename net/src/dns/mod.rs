//! The guest's name server. Looking a name up blocks, so each query has a thread.

mod answer;
mod upstream;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use mio::Waker;
use socket2::Socket;

use self::answer::Transport;
use crate::Config;
use crate::egress::Filter;

/// Queries beyond this limit are dropped, and the guest retries them.
const MAX_THREADS: usize = 128;
const STREAM_IDLE_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Answer {
    pub client: SocketAddr,
    /// The name server address that the guest sent the query to.
    pub server: IpAddr,
    pub message: Vec<u8>,
}

struct Shared {
    config: Config,
    filter: Arc<Filter>,
    answers: Sender<Answer>,
    waker: Waker,
}

pub(crate) struct Resolver {
    shared: Arc<Shared>,
    answers: Receiver<Answer>,
}

impl Resolver {
    pub fn new(config: &Config, filter: Arc<Filter>, waker: Waker) -> Self {
        let (sender, answers) = mpsc::channel();
        let shared = Shared { config: config.clone(), filter, answers: sender, waker };
        Self { shared: Arc::new(shared), answers }
    }

    fn spawn(&self, work: impl FnOnce(&Shared) + Send + 'static) -> io::Result<()> {
        if Arc::strong_count(&self.shared) > MAX_THREADS {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let shared = Arc::clone(&self.shared);
        thread::Builder::new().name("dns".into()).spawn(move || work(&shared)).map(drop)
    }

    /// Starts resolving a query that arrived over UDP.
    pub fn ask(&self, client: SocketAddr, server: IpAddr, query: &[u8]) {
        let query = query.to_vec();
        let _ = self.spawn(move |shared| {
            if let Some(message) =
                answer::to(&query, Transport::Datagram, &shared.config, &shared.filter)
            {
                let _ = shared.answers.send(Answer { client, server, message });
                let _ = shared.waker.wake();
            }
        });
    }

    pub fn next_answer(&self) -> Option<Answer> {
        self.answers.try_recv().ok()
    }

    /// A non-blocking socket whose other end speaks DNS over TCP.
    pub fn open_stream(&self) -> io::Result<Socket> {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        ours.set_read_timeout(Some(STREAM_IDLE_LIMIT))?;
        ours.set_write_timeout(Some(STREAM_IDLE_LIMIT))?;
        self.spawn(move |shared| {
            while let Ok(query) = upstream::read_message(&ours)
                && let Some(answer) =
                    answer::to(&query, Transport::Stream, &shared.config, &shared.filter)
                && upstream::write_message(&ours, &answer).is_ok()
            {}
        })?;
        Ok(theirs.into())
    }
}
