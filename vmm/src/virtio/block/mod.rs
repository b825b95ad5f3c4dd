//! A disk, read and written straight from guest memory.

mod request;
mod threads;
mod uring;

use std::collections::VecDeque;
use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::mem::offset_of;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_WRITE_ZEROES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::request::{Geometry, Operation, Request, SECTOR};
use super::pool::Pool;
use super::{Description, Device, Queue, bits, has_feature, warn};
use crate::Disk;
use crate::disk::{self, Chain, Map, MapUpdate};

const QUEUE_SIZE: u16 = 256;
const RETRY_WHEN_FULL: Duration = Duration::from_secs(1);

/// Carries out requests without blocking the device's thread.
trait Engine: Send {
    /// Readable while there are results to collect.
    fn descriptor(&self) -> RawFd;
    /// At most `QUEUE_SIZE` requests are unfinished at once.
    fn push(&mut self, request: Request, file: &Arc<File>);
    /// Starts what was pushed, and collects results. With `wait`, it blocks until there is one.
    fn exchange(
        &mut self,
        wait: bool,
        results: &mut Vec<(Request, io::Result<usize>)>,
    ) -> io::Result<()>;
}

/// A flush of layers, with the outcomes of syncing the top and of then storing the map.
type LayerFlush = (Request, MapUpdate, io::Result<io::Result<()>>);

pub struct Block {
    chain: Chain,
    /// Flushes of layers that wait for their turn. Each must also cover what an earlier one fails
    /// to store.
    flushes: VecDeque<Request>,
    /// Runs one layer flush at a time. The pool lasts until the next pause.
    flusher: Option<Pool<LayerFlush>>,
    geometry: Geometry,
    /// An io_uring must be created before confinement, which forbids that. Threads are created
    /// after it.
    engine: Option<Box<dyn Engine>>,
    /// A driver that knows of no flush counts on every write being durable.
    write_through: bool,
    in_flight: usize,
    /// Writes that found the host's disk full. The guest waits for them, and loses nothing.
    awaiting_room: Vec<Request>,
    next_retry: Option<Instant>,
}

fn is_for_want_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Locks the top before it reads any map, into which another machine might still be storing.
fn lock_and_read(files: Vec<File>, read_only: bool) -> io::Result<Chain> {
    let top = Chain::top_among(&files)?;
    match if read_only { top.try_lock_shared() } else { top.try_lock() } {
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another machine is using it")),
        _ => Chain::of(files),
    }
}

impl Block {
    pub fn open(&Disk { ref path, read_only }: &Disk) -> io::Result<Self> {
        let chain = lock_and_read(disk::open_files(path, !read_only)?, read_only)?;
        let ring = uring::Uring::new().ok();
        Ok(Self {
            geometry: Geometry {
                bytes: chain.top().metadata()?.len() / SECTOR * SECTOR,
                read_only,
            },
            chain,
            flushes: VecDeque::new(),
            flusher: None,
            engine: ring.map(|ring| Box::new(ring) as _),
            write_through: false,
            in_flight: 0,
            awaiting_room: Vec::new(),
            next_retry: None,
        })
    }

    /// Uses threads, as on a host that forbids io_uring.
    pub fn without_io_uring(self) -> Self {
        Self { engine: None, ..self }
    }

    fn await_room(&mut self, request: Request) {
        if self.next_retry.is_none() {
            warn("the host's disk is full; the guest's writes wait until there is room");
            self.next_retry = Some(Instant::now() + RETRY_WHEN_FULL);
        }
        self.awaiting_room.push(request);
    }

    fn submit(&mut self, mut request: Request) {
        if matches!(request.operation, Operation::Flush) && self.chain.map().is_some() {
            return self.flushes.push_back(request);
        }
        let mut file = self.chain.top();
        if let Operation::Read(read) = &mut request.operation {
            let length;
            (file, length) =
                self.chain.locate(read.offset..read.offset + read.buffers.len() as u64);
            read.shorten_step(length as usize);
        }
        if let Some(engine) = &mut self.engine {
            engine.push(request, file);
            self.in_flight += 1;
        }
    }

    fn unfinished(&self) -> usize {
        self.in_flight + self.flushes.len() + self.flusher.as_ref().map_or(0, Pool::unfinished)
    }

    /// Ends the flush of layers that is under way, if it is done, and begins the next.
    fn flush_layers(&mut self, wait: bool, queue: &mut Queue) {
        let Some((top, map)) = self.chain.top_with_map() else { return };
        let doorbell = &queue.doorbell;
        let flusher =
            self.flusher.get_or_insert_with(|| Pool::new("block-flush", 1, Arc::clone(doorbell)));
        let mut ended = None;
        if let Some((request, update, outcome)) = flusher.next_result(wait) {
            if !matches!(outcome, Ok(Ok(()))) {
                map.give_back(update);
            }
            ended = Some((request, outcome));
        }
        if flusher.unfinished() == 0
            && let Some(request) = self.flushes.pop_front()
        {
            // Taken before the sync, so that no sector is stored as written ahead of its data.
            let (update, top) = (map.take_update(), Arc::clone(top));
            flusher.push(move || {
                let outcome = top.sync_data().map(|()| update.store());
                (request, update, outcome)
            });
        }
        match ended {
            // Only a failure to store the map is retried. After a failed sync of the top, the next
            // sync would succeed without its data.
            Some((request, Ok(Err(error)))) if is_for_want_of_room(&error) => {
                self.await_room(request)
            }
            Some((request, outcome)) => self.settle(request, outcome.flatten().map(|()| 0), queue),
            None => {}
        }
    }

    /// Returns whether any request got further.
    fn collect(&mut self, wait: bool, queue: &mut Queue) -> io::Result<bool> {
        let mut results = Vec::new();
        if let Some(engine) = &mut self.engine {
            engine.exchange(wait && self.in_flight > 0, &mut results)?;
        }
        self.in_flight -= results.len();
        let has_results = !results.is_empty();
        let before = self.unfinished();
        for (request, result) in results {
            self.settle(request, result, queue);
        }
        self.flush_layers(false, queue);
        Ok(has_results || self.unfinished() < before)
    }

    fn settle(&mut self, mut request: Request, result: io::Result<usize>, queue: &mut Queue) {
        match (self.chain.map(), &result, &request.operation) {
            // A sector that was cut short is marked when its end is written.
            (Some(map), Ok(done), Operation::Write(write)) => {
                map.mark(write.offset..(write.offset + *done as u64) / SECTOR * SECTOR)
            }
            // A discard is marked too, so that a merge frees those sectors in the layers below.
            (Some(map), Ok(_), Operation::Punch { bytes, .. }) => map.mark(bytes.clone()),
            _ => {}
        }
        let status = match (result, &mut request.operation) {
            (Ok(done), Operation::Read(transfer) | Operation::Write(transfer))
                if done < transfer.buffers.len() =>
            {
                if done > 0 {
                    transfer.advance(done);
                    return self.submit(request);
                }
                VIRTIO_BLK_S_IOERR
            }
            (Ok(_), Operation::Write(_) | Operation::Punch { .. }) if self.write_through => {
                return self.submit(Request { operation: Operation::Flush, ..request });
            }
            (Ok(_), _) => VIRTIO_BLK_S_OK,
            (Err(error), Operation::Write(_) | Operation::Punch { is_hint: false, .. })
                if is_for_want_of_room(&error) =>
            {
                return self.await_room(request);
            }
            // Linux then writes the zeros itself.
            (Err(error), Operation::Punch { is_hint, .. })
                if error.kind() == ErrorKind::Unsupported =>
            {
                if *is_hint {
                    VIRTIO_BLK_S_OK
                } else {
                    VIRTIO_BLK_S_UNSUPP
                }
            }
            (Err(_), _) => VIRTIO_BLK_S_IOERR,
        };
        request.reply.send(status, queue);
    }

    fn retry_writes(&mut self) {
        if self.next_retry.is_some_and(|due| due <= Instant::now()) {
            self.next_retry =
                (!self.awaiting_room.is_empty()).then(|| Instant::now() + RETRY_WHEN_FULL);
            for request in std::mem::take(&mut self.awaiting_room) {
                self.submit(request);
            }
        }
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        // The configuration ends before the fields of features that are not offered.
        let mut config = vec![0; offset_of!(virtio_blk_config, max_secure_erase_sectors)];
        let mut set = |at: usize, bytes: &[u8]| config[at..][..bytes.len()].copy_from_slice(bytes);
        set(offset_of!(virtio_blk_config, capacity), &(self.geometry.bytes / SECTOR).to_le_bytes());
        for (at, value) in [
            // A request's header and its status take a descriptor each.
            (offset_of!(virtio_blk_config, seg_max), u32::from(QUEUE_SIZE) - 2),
            (offset_of!(virtio_blk_config, max_discard_sectors), u32::MAX >> 10),
            (offset_of!(virtio_blk_config, max_discard_seg), 1),
            (offset_of!(virtio_blk_config, discard_sector_alignment), 8),
            (offset_of!(virtio_blk_config, max_write_zeroes_sectors), u32::MAX >> 10),
            (offset_of!(virtio_blk_config, max_write_zeroes_seg), 1),
            (offset_of!(virtio_blk_config, write_zeroes_may_unmap), 1),
        ] {
            set(at, &value.to_le_bytes());
        }
        let access = match self.geometry.read_only {
            true => bits(&[VIRTIO_BLK_F_RO]),
            false => bits(&[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]),
        };
        let features = bits(&[VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_FLUSH]) | access;
        Description {
            name: "block",
            kind: VIRTIO_ID_BLOCK,
            features,
            queue_sizes: &[QUEUE_SIZE],
            config,
        }
    }

    fn start(&mut self, features: u64) -> io::Result<Option<RawFd>> {
        self.write_through = !has_feature(features, VIRTIO_BLK_F_FLUSH);
        let engine = match self.engine.take() {
            Some(engine) => engine,
            None => Box::new(threads::Threads::new()?),
        };
        Ok(Some(self.engine.insert(engine).descriptor()))
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let queue = &mut queues[0];
        self.retry_writes();
        for _ in 0..QUEUE_SIZE {
            if self.unfinished() + self.awaiting_room.len() == usize::from(QUEUE_SIZE) {
                break;
            }
            match queue.pop().map(|chain| Request::parse(&chain, self.geometry)) {
                Some(Ok(request)) => self.submit(request),
                Some(Err((reply, status))) => {
                    reply.send(status, queue);
                    queue.ring_again();
                }
                None => break,
            }
        }
        if self.collect(false, queue)? {
            // A result may have made room for a request, or left a remainder to start.
            return Ok(Some(Duration::ZERO));
        }
        Ok(self.next_retry.map(|due| due.saturating_duration_since(Instant::now())))
    }

    fn pause(&mut self, queues: &mut [Queue]) {
        while self.in_flight > 0 && self.collect(true, &mut queues[0]).is_ok() {}
        // Only a broken engine leaves requests unfinished.
        if std::mem::take(&mut self.in_flight) > 0 {
            self.engine = None;
        }
        while self.unfinished() > 0 {
            self.flush_layers(true, &mut queues[0]);
        }
        self.flusher = None;
    }

    fn stop(&mut self, queues: &mut [Queue]) {
        self.pause(queues);
        for request in self.awaiting_room.drain(..) {
            request.reply.send(VIRTIO_BLK_S_IOERR, &mut queues[0]);
        }
        self.next_retry = None;
    }

    fn sync(&mut self) -> io::Result<()> {
        if !self.awaiting_room.is_empty() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.chain.top().sync_data()?;
        self.chain.map().map_or(Ok(()), Map::store)
    }

    fn replace_disk(&mut self, files: &mut Vec<File>) -> io::Result<()> {
        if self.geometry.read_only {
            return Ok(());
        }
        // The new top may be the same file.
        let _ = self.chain.top().unlock();
        self.chain = lock_and_read(std::mem::take(files), false)?;
        Ok(())
    }
}
