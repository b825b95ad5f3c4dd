//! The thread on which a device works.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use super::{Device, Queue, warn};
use crate::lock;

const WORK: u64 = 0;
const STOP: u64 = 1;

/// A device, which its worker keeps locked while it runs.
pub(super) type SharedDevice = Arc<Mutex<Box<dyn Device>>>;

/// The value is what the worker reads from its event.
#[derive(Clone, Copy)]
pub(super) enum Halt {
    Stop = 1,
    Pause = 2,
}

pub(super) struct Worker {
    stop: EventFd,
    thread: Option<JoinHandle<Vec<Queue>>>,
}

impl Worker {
    pub fn start(device: &SharedDevice, features: u64, mut queues: Vec<Queue>) -> io::Result<Self> {
        let epoll = Epoll::new()?;
        let stop = EventFd::new(EFD_CLOEXEC)?;
        watch(&epoll, stop.as_raw_fd(), EventSet::IN, STOP)?;
        for queue in &queues {
            // Every write is an edge, so the counter never needs reading.
            watch(
                &epoll,
                queue.doorbell.as_raw_fd(),
                EventSet::IN | EventSet::EDGE_TRIGGERED,
                WORK,
            )?;
        }
        let name = lock(device).describe().name;
        let device = Arc::clone(device);
        let order = stop.try_clone()?;
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let mut device = lock(&device);
            match work(&mut **device, features, &mut queues, &epoll).and_then(|()| order.read()) {
                Ok(order) if order == Halt::Pause as u64 => device.pause(&mut queues),
                Ok(_) => device.stop(&mut queues),
                Err(error) => {
                    warn(&format!("the {name} device has stopped: {error}"));
                    device.stop(&mut queues);
                }
            }
            queues.iter_mut().for_each(Queue::announce);
            queues
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Returns the queues once the device has let go of guest memory.
    pub fn halt(&mut self, how: Halt) -> Vec<Queue> {
        let _ = self.stop.write(how as u64);
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(queues)) => queues,
            // A device's bug must not pass for a clean stop.
            Some(Err(panic)) if !thread::panicking() => std::panic::resume_unwind(panic),
            _ => Vec::new(),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.halt(Halt::Stop);
    }
}

pub(super) fn watch(
    epoll: &Epoll,
    descriptor: RawFd,
    events: EventSet,
    token: u64,
) -> io::Result<()> {
    epoll.ctl(ControlOperation::Add, descriptor, EpollEvent::new(events, token))
}

/// The events that occur within `timeout_ms`, or none if a signal comes first.
pub(super) fn wait<'a>(
    epoll: &Epoll,
    timeout_ms: i32,
    events: &'a mut [EpollEvent],
) -> io::Result<&'a [EpollEvent]> {
    match epoll.wait(timeout_ms, events) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(&[]),
        count => Ok(&events[..count?]),
    }
}

fn work(
    device: &mut dyn Device,
    features: u64,
    queues: &mut [Queue],
    epoll: &Epoll,
) -> io::Result<()> {
    if let Some(source) = device.start(features)? {
        watch(epoll, source, EventSet::IN, WORK)?;
    }
    let mut events = [EpollEvent::default(); 8];
    loop {
        let timeout = device.process(queues)?;
        queues.iter_mut().for_each(Queue::announce);
        let timeout_ms = timeout
            .map_or(-1, |time| time.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX));
        if wait(epoll, timeout_ms, &mut events)?.iter().any(|event| event.data() == STOP) {
            return Ok(());
        }
    }
}
