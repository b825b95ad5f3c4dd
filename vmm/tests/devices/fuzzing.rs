//! Each piece of an input is one action of a hostile driver.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use slipway_fuzzing::{altered, fields, joined, pieces};
use slipway_vmm::disk;
use slipway_vmm::virtio::BAR_BYTES;
use vm_memory::{Bytes, GuestAddress};

use crate::driver::{Driver, EVENT_IDX, VERSION_1};
use crate::hostile::{Host, KINDS};

const REQUEST: u8 = 0;
const SCRIBBLE: u8 = 1;
const REGISTER: u8 = 2;
const PCI_REGISTER: u8 = 3;
const POINT_ANYWHERE: u8 = 4;
const DIAL: u8 = 5;
const TALK: u8 = 6;
const SETTLE: u8 = 7;

fn deed(kind: u8, queue: u8, number: u16, bytes: &[u8]) -> Vec<u8> {
    [&[kind, queue][..], &number.to_le_bytes(), &[16], bytes].concat()
}

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Returns once the device has looked at its queues.
fn settle(driver: &mut Driver) {
    driver.pci.save();
    driver.pci.resume();
}

/// Returns the host's clients of the device.
fn act(driver: &mut Driver, host: &Host, queues: usize, input: &[u8]) -> Vec<UnixStream> {
    let mut clients: Vec<UnixStream> = Vec::new();
    for piece in pieces(input) {
        let ([kind, queue, low, high, split], bytes) = fields(piece);
        let queue = usize::from(queue) % queues;
        let number = usize::from(u16::from_le_bytes([low, high]));
        let register = &bytes[..bytes.len().min(8)];
        match kind % 8 {
            REQUEST => {
                let (head, rest) = bytes.split_at(bytes.len().min(split.into()));
                let chain =
                    [driver.bytes(head), driver.bytes(rest), driver.space(number), driver.space(1)];
                driver.submit(
                    queue,
                    &chain.into_iter().filter(|buffer| buffer.1 > 0).collect::<Vec<_>>(),
                );
            }
            SCRIBBLE => {
                let at = GuestAddress(driver.ring_base(queue) + number as u64);
                driver.memory.write_slice(bytes, at).unwrap();
                driver.kick(queue);
            }
            REGISTER => {
                driver.pci.write_bar(number % BAR_BYTES as usize, register);
                driver.pci.read_bar(number % BAR_BYTES as usize, &mut register.to_vec());
            }
            PCI_REGISTER => {
                driver.pci.write_config(number, register);
                driver.pci.read_config(number, &mut register.to_vec());
            }
            POINT_ANYWHERE => {
                let (address, rest) = fields(bytes);
                let (length, head) = fields(rest);
                let stray =
                    (u64::from_le_bytes(address), u32::from_le_bytes(length), split % 2 == 0);
                let chain = [driver.bytes(head), stray, driver.space(1)];
                driver.submit(queue, &chain);
            }
            DIAL => clients.extend(UnixStream::connect(host.socket())),
            TALK if !clients.is_empty() => {
                let index = usize::from(split) % clients.len();
                clients[index].set_nonblocking(true).unwrap();
                let _ = (clients[index].write(bytes), clients[index].read(&mut vec![0; number]));
                if bytes.is_empty() {
                    clients.remove(index);
                }
            }
            _ => settle(driver),
        }
    }
    settle(driver);
    clients
}

fn drive(kinds: &[&str], seeds: &[Vec<Vec<u8>>]) {
    // A chain of one descriptor that leads to itself, and a ring that claims too much.
    let circle = [
        deed(SCRIBBLE, 0, 0, &words(&[1 << 20, 0, 16, 1])),
        deed(SCRIBBLE, 0, 0x4000, &[0, 0, 9, 9]),
    ];
    let registers = [deed(REGISTER, 0, 0x14, &[0]), deed(PCI_REGISTER, 0, 0x10, &[0xff; 4])];
    let stray = [deed(POINT_ANYWHERE, 0, 0, &words(&[0x3ff_f000, 0, 0x2000, 0, 0, 0, 0]))];
    let scripts: Vec<_> = seeds
        .iter()
        .map(|pieces| joined(pieces))
        .chain([joined(&circle), joined(&registers), joined(&stray)])
        .collect();
    let for_kind = |kind: u8| {
        scripts.iter().map(move |script| [&[kind, 0xff, 0xff, 0xff, 0xff], &script[..]].concat())
    };
    slipway_fuzzing::run(&(0..kinds.len() as u8).flat_map(for_kind).collect::<Vec<_>>(), |input| {
        let ([kind, wanted @ ..], deeds) = fields::<5>(input);
        let host = Host::new();
        let device = host.device(kinds[usize::from(kind) % kinds.len()]);
        let description = device.describe();
        let features = (description.features | EVENT_IDX) & u64::from(u32::from_le_bytes(wanted));
        let mut driver = Driver::start_boxed(device, features | VERSION_1);
        let _clients = act(&mut driver, &host, description.queue_sizes.len(), deeds);
        host.reset_and_check(&mut driver);
    });
}

fn block_requests() -> Vec<Vec<u8>> {
    let request = |kind: u32, room: u16, data: &[u8]| {
        deed(REQUEST, 0, room, &[&words(&[kind, 0, 3, 0]), data].concat())
    };
    let range = words(&[8, 0, 16, 0]);
    vec![
        request(1, 0, &[7; 512]),
        request(0, 1024, &[]),
        request(4, 0, &[]),
        request(8, 20, &[]),
        request(11, 0, &range),
        request(13, 0, &range),
    ]
}

fn vsock_packets() -> Vec<Vec<u8>> {
    let packet = |operation: u32, flags: u32, payload: &[u8]| {
        let header = words(&[
            3,
            0,
            2,
            0,
            1024,
            1024,
            payload.len() as u32,
            1 | operation << 16,
            flags,
            4096,
            0,
        ]);
        deed(REQUEST, 1, 0, &[&header, payload].concat())
    };
    let room = deed(REQUEST, 0, 100, &[]);
    let pause = deed(SETTLE, 0, 0, &[]);
    let mut deeds = vec![
        room.clone(),
        room.clone(),
        room,
        deed(DIAL, 0, 0, &[]),
        pause.clone(),
        packet(2, 0, &[]),
    ];
    deeds.extend([
        packet(5, 0, b"data"),
        deed(TALK, 0, 9, b"reply"),
        pause,
        packet(7, 0, &[]),
        packet(4, 2, &[]),
    ]);
    deeds
}

fn frames() -> Vec<Vec<u8>> {
    let mac = slipway_net::GUEST_MAC;
    let gateway = slipway_net::GATEWAY.octets();
    let arp =
        [&[0; 12][..], &[0xff; 6], &mac, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &mac, &[9; 10], &gateway];
    vec![deed(REQUEST, 1, 0, &arp.concat()), deed(REQUEST, 0, 20, &[]), deed(REQUEST, 0, 2000, &[])]
}

fn file_requests() -> Vec<Vec<u8>> {
    let request = |opcode: u32, body: &[u8]| {
        let header = words(&[40 + body.len() as u32, opcode, 7, 0, 1, 0, 0, 0, 1, 0]);
        deed(REQUEST, 1, 400, &[&header, body].concat())
    };
    let create = [&words(&[2, 0o100_644, 0, 0])[..], b"file\0"].concat();
    vec![
        request(26, &words(&[7, 31, 0, 0])),
        request(35, &create),
        request(1, b"file\0"),
        request(27, &[0; 8]),
    ]
}

fn pages() -> Vec<Vec<u8>> {
    (0..3).map(|queue| deed(REQUEST, queue, 8192, &[1, 0, 0, 0])).collect()
}

#[test]
fn fuzz_block() {
    drive(&["block", "block without io_uring"], &[block_requests()]);
}

#[test]
fn fuzz_vsock() {
    drive(&["vsock"], &[vsock_packets()]);
}

/// The traffic of the first two devices has its own tests, in `net` and `share`.
#[test]
fn fuzz_other_devices() {
    drive(&["net", "fs", "balloon", "entropy"], &[frames(), file_requests(), pages()]);
}

/// A device in mid-work is restored from a damaged state, or a disk is read by a damaged map.
#[test]
fn fuzz_snapshots() {
    let work = [block_requests(), vsock_packets(), frames(), file_requests(), pages(), pages()];
    let changes = joined(&[[2, 1, 1, 0, 0, 0, 5, 1], [4, 1, 0, 0, 0, 0, 4, 0]]);
    let mut seeds: Vec<_> = (0..6).map(|kind| [&[kind], &changes[..]].concat()).collect();
    seeds.push([&b"\x06slipway disk map 1\n"[..], &[0x55; 40]].concat());
    slipway_fuzzing::run(&seeds, |input| {
        let ([kind], changes) = fields(input);
        let host = Host::new();
        let Some((kind, deeds)) = KINDS.iter().zip(&work).nth(usize::from(kind) % 7) else {
            return read_by_map(changes);
        };
        let device = host.device(kind);
        let queues = device.describe().queue_sizes.len();
        let mut driver = Driver::start_boxed(device, EVENT_IDX);
        act(&mut driver, &host, queues, &joined(deeds));
        let saved = serde_json::to_value(driver.pci.save()).unwrap();
        // The first device still holds its disk.
        let host = Host::new();
        if let Ok(state) = serde_json::from_value(altered(&saved, changes))
            && driver.replace(host.device(kind), state).is_ok()
        {
            act(&mut driver, &host, queues, &joined(&deeds[..2]));
        }
        host.reset_and_check(&mut driver);
    });
}

/// The header's page is mostly padding, which the input leaves out.
fn read_by_map(input: &[u8]) {
    let directory = tempfile::tempdir().unwrap();
    let [base, layers, copy] = ["base", "layers", "copy"].map(|name| directory.path().join(name));
    fs::write(&base, [1; 1 << 16]).and_then(|()| fs::create_dir(&layers)).unwrap();
    disk::layer_over(&base, &layers).unwrap();
    let (header, bits) = fields::<19>(input);
    fs::write(layers.join("map"), [&header[..], &[0; 4096 - 19], bits].concat()).unwrap();
    if disk::copy(&layers, &copy).is_ok() {
        for (sector, bytes) in fs::read(copy).unwrap().chunks(512).enumerate() {
            let is_in_top = bits.get(sector / 8).is_some_and(|byte| byte >> (sector % 8) & 1 == 1);
            assert!(bytes == [u8::from(!is_in_top); 512], "sector {sector}");
        }
    }
}
