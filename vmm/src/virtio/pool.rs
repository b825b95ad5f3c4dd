//! Threads for a device's calls that block.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use vmm_sys_util::eventfd::EventFd;

use crate::lock;

type Job<T> = Box<dyn FnOnce() -> T + Send>;

/// A thread is started when all others are busy, and ends when the pool is dropped.
pub(super) struct Pool<T> {
    name: &'static str,
    threads: usize,
    max_threads: usize,
    unfinished: usize,
    jobs: Sender<Job<T>>,
    inbox: Arc<Mutex<Receiver<Job<T>>>>,
    outbox: Sender<T>,
    results: Receiver<T>,
    finished: Arc<EventFd>,
}

impl<T: Send + 'static> Pool<T> {
    /// `finished` is written after each job.
    pub fn new(name: &'static str, max_threads: usize, finished: Arc<EventFd>) -> Self {
        let (jobs, inbox) = mpsc::channel();
        let (outbox, results) = mpsc::channel();
        let inbox = Arc::new(Mutex::new(inbox));
        Self {
            name,
            threads: 0,
            max_threads,
            unfinished: 0,
            jobs,
            inbox,
            outbox,
            results,
            finished,
        }
    }

    fn add_thread(&self) -> io::Result<()> {
        let (inbox, outbox) = (Arc::clone(&self.inbox), self.outbox.clone());
        let next = move || lock(&inbox).recv().ok();
        let finished = Arc::clone(&self.finished);
        let work = move || {
            while let Some(job) = next() {
                let _ = outbox.send(job());
                let _ = finished.write(1);
            }
        };
        thread::Builder::new().name(self.name.into()).spawn(work).map(drop)
    }

    /// Queues a job. If no thread can be started at all, the job runs on the calling thread.
    pub fn push(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        self.unfinished += 1;
        if self.threads < self.unfinished.min(self.max_threads) && self.add_thread().is_ok() {
            self.threads += 1;
        }
        // Sending cannot fail, because the pool holds the other end of each channel.
        if self.threads > 0 {
            let _ = self.jobs.send(Box::new(job));
        } else {
            let _ = self.outbox.send(job());
            let _ = self.finished.write(1);
        }
    }

    /// The jobs whose results have not been taken.
    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// With `wait`, it is `None` only if there is no job.
    pub fn next_result(&mut self, wait: bool) -> Option<T> {
        let result = match (self.unfinished, wait) {
            (0, _) => None,
            (_, true) => self.results.recv().ok(),
            (_, false) => self.results.try_recv().ok(),
        };
        result.inspect(|_| self.unfinished -= 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_blocks_holds_no_other_up() {
        let mut pool = Pool::new("test", 2, EventFd::new(0).unwrap().into());
        let (release, released) = mpsc::channel();
        pool.push(move || released.recv().unwrap());
        (1..4).for_each(|number| pool.push(move || number));
        assert_eq!(
            [true, true, true, false].map(|wait| pool.next_result(wait)),
            [Some(1), Some(2), Some(3), None]
        );
        release.send(0).unwrap();
        assert_eq!([(); 2].map(|()| pool.next_result(true)), [Some(0), None]);
    }
}
