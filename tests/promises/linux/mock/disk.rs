//! A virtio-blk driver by vhost-user, with one request at a time. Each number has its own sector.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, ensure};
use vhost::vhost_user::Frontend;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::EventFd;

const SECTOR: usize = 512;
const MAX_DATA_BYTES: usize = 1 << 20;
const QUEUE_SIZE: u16 = 4;
/// Places in memory.
const DESCRIPTORS: u64 = 0x1000;
const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x3000;
const HEADER: u64 = 0x4000;
const STATUS: u64 = 0x5000;
const DATA: u64 = 0x6000;
/// Kinds of request.
const READ: u64 = 0;
const WRITE: u64 = 1;
const FLUSH: u64 = 4;
const VERSION_1_AND_FLUSH: u64 = 1 << 32 | 1 << 9;

pub struct Disk {
    _connection: Frontend,
    memory: File,
    kick: EventFd,
    call: EventFd,
    requests: u16,
}

fn sector_of(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(SECTOR / 8)
}

impl Disk {
    pub fn connect(socket: &Path) -> Result<Self> {
        let device = Frontend::from_stream(UnixStream::connect(socket)?, 1);
        let memory = tempfile::tempfile()?;
        let kick = EventFd::new(0)?;
        let call = EventFd::new(0)?;
        let memory_size = DATA + MAX_DATA_BYTES as u64;
        memory.set_len(memory_size)?;
        device.set_owner()?;
        device.get_features()?;
        device.set_features(VERSION_1_AND_FLUSH)?;
        device.set_mem_table(&[VhostUserMemoryRegionInfo {
            memory_size,
            mmap_handle: memory.as_raw_fd(),
            ..Default::default()
        }])?;
        device.set_vring_num(0, QUEUE_SIZE)?;
        let ring = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: DESCRIPTORS,
            avail_ring_addr: AVAILABLE,
            used_ring_addr: USED,
            ..Default::default()
        };
        device.set_vring_addr(0, &ring)?;
        device.set_vring_call(0, &call)?;
        device.set_vring_kick(0, &kick)?;
        Ok(Self { _connection: device, memory, kick, call, requests: 0 })
    }

    fn put(&self, at: u64, words: &[u64]) -> std::io::Result<()> {
        self.memory
            .write_all_at(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(), at)
    }

    fn request(&mut self, kind: u64, sector: u64, length: usize) -> Result<()> {
        // The length, the flags "there is a next" and "the device writes it", and the next.
        let link = |length: u64, flags: u64, next: u64| length | flags << 32 | next << 48;
        let after_header = if length == 0 { 2 } else { 1 };
        let data = link(length as u64, if kind == READ { 3 } else { 1 }, 2);
        self.put(
            DESCRIPTORS,
            &[HEADER, link(16, 1, after_header), DATA, data, STATUS, link(1, 2, 0)],
        )?;
        self.put(HEADER, &[kind, sector])?;
        // Every entry of the ring stays zero, the first descriptor.
        self.requests = self.requests.wrapping_add(1);
        self.memory.write_all_at(&self.requests.to_le_bytes(), AVAILABLE + 2)?;
        self.kick.write(1)?;
        let mut used = [0; 2];
        let mut status = [0];
        loop {
            self.memory.read_exact_at(&mut used, USED + 2)?;
            if used == self.requests.to_le_bytes() {
                break;
            }
            self.call.read()?;
        }
        self.memory.read_exact_at(&mut status, STATUS)?;
        ensure!(status == [0], "the disk has failed");
        Ok(())
    }

    pub fn store(&mut self, number: u64) -> Result<()> {
        self.memory.write_all_at(&sector_of(number), DATA)?;
        self.request(WRITE, number, SECTOR)?;
        self.request(FLUSH, 0, 0)
    }

    /// The numbers that are on the disk, including at least all those below `end`.
    pub fn stored(&mut self, end: u64) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        let mut data = vec![0; MAX_DATA_BYTES];
        for first in (0..end).step_by(MAX_DATA_BYTES / SECTOR) {
            self.request(READ, first, MAX_DATA_BYTES)?;
            self.memory.read_exact_at(&mut data, DATA)?;
            let sectors = (first..).zip(data.chunks(SECTOR));
            numbers.extend(
                sectors
                    .filter(|(number, bytes)| *bytes == sector_of(*number))
                    .map(|(number, _)| number),
            );
        }
        Ok(numbers)
    }
}
