//! Keeps a block device busy, bypassing the guest's page cache.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use nix::libc;

const TIME: Duration = Duration::from_secs(2);
const PAGE: usize = 4096;

/// MiB for each second, with `depth` requests of `block` bytes at once. Small ones are scattered.
fn rate(mut disk: &File, block: usize, depth: usize, writes: bool) -> Result<f64> {
    let mut ring = IoUring::new(depth as u32)?;
    let blocks = disk.seek(SeekFrom::End(0))? / block as u64;
    let memory = vec![7_u8; depth * block + PAGE].leak().as_mut_ptr();
    let memory = memory.map_addr(|address| address.next_multiple_of(PAGE));
    let stride = if block == PAGE { 40_503 } else { 1 };
    let (mut free, mut count): (Vec<usize>, u64) = ((0..depth).collect(), 0);
    let start = Instant::now();
    loop {
        if start.elapsed() < TIME {
            for slot in free.drain(..) {
                let file = Fd(disk.as_raw_fd());
                let buffer = memory.wrapping_add(slot * block);
                let offset = count * stride % blocks * block as u64;
                let entry = match writes {
                    true => opcode::Write::new(file, buffer, block as u32).offset(offset).build(),
                    false => opcode::Read::new(file, buffer, block as u32).offset(offset).build(),
                };
                // SAFETY: the buffer is never freed, and no other request has it.
                unsafe { ring.submission().push(&entry.user_data(slot as u64)) }?;
                count += 1;
            }
        } else if free.len() == depth {
            let mib = (count * block as u64) as f64 / f64::from(1 << 20);
            return Ok(mib / start.elapsed().as_secs_f64());
        }
        ring.submit_and_wait(1)?;
        for done in ring.completion() {
            ensure!(done.result() == block as i32, "a request ended with {}", done.result());
            free.push(done.user_data() as usize);
        }
    }
}

/// How many small writes, each with a sync, get done in a second while another thread reads.
fn syncs_beside_a_reader(disk: &File) -> Result<f64> {
    let memory = vec![7_u8; 2 * PAGE];
    let page = &memory[memory.as_ptr().align_offset(PAGE)..][..PAGE];
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| rate(disk, PAGE, 4, false));
        let (start, mut count) = (Instant::now(), 0);
        while !reader.is_finished() {
            disk.write_all_at(page, count * PAGE as u64).and_then(|()| disk.sync_data())?;
            count += 1;
        }
        let seconds = start.elapsed().as_secs_f64();
        reader.join().map_err(|_| anyhow!("the reader has failed"))??;
        Ok(count as f64 / seconds)
    })
}

/// Prints the rates of random reads and writes, of sequential ones, and of syncs.
pub fn measure(device: &str) -> Result<()> {
    let disk = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(device)?;
    for (block, depth) in [(PAGE, 32), (1 << 20, 4)] {
        for writes in [false, true] {
            println!("{}", rate(&disk, block, depth, writes)?);
        }
    }
    // Sync now, or the first measured sync would pay for all earlier writes.
    disk.sync_data()?;
    println!("{}", syncs_beside_a_reader(&disk)?);
    Ok(())
}
