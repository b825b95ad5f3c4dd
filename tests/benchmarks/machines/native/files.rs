//! A share, beside virtiofsd's and the host's own calls. The messages are those of `linux/fuse.h`.

use std::fs::File;
use std::time::Instant;

use anyhow::{Result, ensure};
use slipway_tests::Sandbox;

use super::frontend::{Device, EVENT_INDEX, SLOTS, room};
use super::{MIB, TIME, hosts_own_rate, offset};
use crate::report::{Row, Target};
use crate::turns::compare;

const REQUESTS: usize = 1;
const LOOKUP: u64 = 1;
const OPEN: u64 = 14;
const READ: u64 = 15;
const WRITE: u64 = 16;
const INIT: u64 = 26;
const ROOT: u64 = 1;
const NAME: u64 = u64::from_le_bytes(*b"data\0\0\0\0");
/// Places in a slot.
const REPLY: u64 = 1024;
const DATA: u64 = 4096;
const REPLY_HEADER_BYTES: usize = 16;

fn submit(share: &mut Device, slot: usize, request: (u64, u64), arguments: &[u64]) {
    submit_to(share, (REQUESTS, slot), request, arguments);
}

fn submit_to(
    share: &mut Device,
    (queue, slot): (usize, usize),
    (opcode, node): (u64, u64),
    arguments: &[u64],
) {
    let at = room(queue, slot);
    // A name ends at its zero.
    let length = 40 + if opcode == LOOKUP { 5 } else { 8 * arguments.len() };
    let whole = length + if opcode == WRITE { MIB } else { 0 };
    let header = [whole as u64 | opcode << 32, 2 * slot as u64 + 2, node, 0, 0];
    let bytes: Vec<u8> =
        header.iter().chain(arguments).flat_map(|word| word.to_le_bytes()).collect();
    share.put(at, &bytes);
    let (request, reply) = ((at, length, false), (at + REPLY, 256, true));
    let chain: &[_] = match opcode {
        READ => &[request, (at + REPLY, REPLY_HEADER_BYTES, true), (at + DATA, MIB, true)],
        WRITE => &[request, (at + DATA, MIB, false), reply],
        _ => &[request, reply],
    };
    share.submit(queue, slot, chain);
}

/// The reply's length, its error, and its first word.
fn reply(share: &Device, slot: usize) -> (usize, u32, u64) {
    let [lengths, _, first]: [u64; 3] = share.get(room(REQUESTS, slot) + REPLY);
    (lengths as u32 as usize, (lengths >> 32) as u32, first)
}

struct Share {
    device: Device,
    node: u64,
    handle: u64,
}

impl Share {
    fn open(home: &Sandbox, socket: &str) -> Result<Self> {
        let mut device = Device::connect(home, socket, 2, 0)?;
        let mut ask = |request: (u64, u64), arguments: &[u64]| {
            submit(&mut device, 0, request, arguments);
            device.answer(REQUESTS)?;
            let (_, error, first) = reply(&device, 0);
            ensure!(error == 0, "{socket} answers {request:?} with {}", error as i32);
            Ok(first)
        };
        // Version 7.31, with large writes and as many pages as the server takes.
        ask((INIT, 0), &[7 | 31 << 32, (1 << 5 | 1 << 22) << 32])?;
        let node = ask((LOOKUP, ROOT), &[NAME])?;
        let handle = ask((OPEN, node), &[nix::libc::O_RDWR as u64])?;
        Ok(Self { device, node, handle })
    }

    fn stream(&mut self, opcode: u64, depth: usize) -> f64 {
        let Self { node, handle, .. } = *self;
        let next = |share: &mut Device, slot: usize, number: usize| {
            submit(share, slot, (opcode, node), &[handle, offset(number, MIB), MIB as u64, 0, 0])
        };
        let is_whole = |share: &Device, slot: usize| match reply(share, slot) {
            (length, 0, _) if opcode == READ => length == REPLY_HEADER_BYTES + MIB,
            (_, error, written) => error == 0 && written == MIB as u64,
        };
        self.device.rate(REQUESTS, depth, next, is_whole)
    }

    fn look_up(&mut self) -> f64 {
        let next = |share: &mut Device, slot, _| submit(share, slot, (LOOKUP, ROOT), &[NAME]);
        self.device.rate(REQUESTS, 1, next, |share, slot| reply(share, slot).1 == 0)
    }
}

/// Lookups in a second, with every slot of the first `queues` request queues in use. The driver
/// shares the cores with the device, so it works in batches.
fn lookups_on(device: &mut Device, queues: usize) -> f64 {
    let queues = REQUESTS..REQUESTS + queues;
    for queue in queues.clone() {
        (0..SLOTS).for_each(|slot| submit_to(device, (queue, slot), (LOOKUP, ROOT), &[NAME]));
    }
    let (start, mut outstanding, mut done) = (Instant::now(), queues.len() * SLOTS, 0);
    while outstanding > 0 {
        let goes_on = start.elapsed() < TIME;
        device.interrupt_after(REQUESTS, SLOTS as u16 / 2);
        let mut first = device.wait(REQUESTS, 1);
        for queue in queues.clone() {
            while let Some((slot, written)) = first.take().or_else(|| device.take(queue)) {
                assert!(written > REPLY_HEADER_BYTES, "a lookup has failed");
                done += 1;
                if goes_on { device.submit_again(queue, slot) } else { outstanding -= 1 }
            }
            device.kick(queue);
        }
    }
    done as f64 / start.elapsed().as_secs_f64()
}

pub fn rows(home: &Sandbox) -> Result<Vec<Row>> {
    let mut shares = [Share::open(home, "ours.vu")?, Share::open(home, "virtiofsd.sock")?];
    let file = File::options().read(true).write(true).open(home.path("peer/data"))?;
    let (names, target) = (["Slipway", "virtiofsd"], Target::AtLeast(1.2));
    let what = ("With no vCPU, lookups on a share", "a second");
    let mut rows = vec![compare(what, names, target, |side, _| shares[side].look_up())];
    let mut wide = Device::connect(home, "wide.vu", 3, EVENT_INDEX)?;
    let what = ("With no vCPU, lookups on two queues", "a second");
    let measure = |side: usize, _| lookups_on(&mut wide, 2 - side);
    rows.push(compare(what, ["two queues", "one queue"], Target::AtLeast(1.6), measure));
    for (verb, opcode) in [("reads", READ), ("writes", WRITE)] {
        for depth in [1, 4] {
            let what = format!("With no vCPU, 1 MiB {verb} on a share, {depth} at once");
            let measure = |side: usize, _| shares[side].stream(opcode, depth);
            rows.push(compare((&what, "MiB/s"), names, target, measure));
        }
        let what = format!("With no vCPU, 1 MiB {verb} on a share, beside the limit");
        let measure = |side, _| match side {
            0 => shares[0].stream(opcode, 1),
            _ => hosts_own_rate(&file, MIB, opcode == WRITE),
        };
        rows.push(compare((&what, "MiB/s"), ["Slipway", "the host"], Target::None, measure));
    }
    Ok(rows)
}
