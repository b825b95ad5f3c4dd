//! Hears when a socket of the guest's own network begins or ceases to listen.
//!
//! Linux tells that only to BPF programs. Each here is a few comparisons, and then writes to a ring
//! whose one use is to wake us. The numbers are those of `linux/bpf.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

const BPF_MAP_CREATE: u32 = 0;
const BPF_PROG_LOAD: u32 = 5;
const BPF_LINK_CREATE: u32 = 28;
const BPF_MAP_TYPE_RINGBUF: u32 = 27;

const BPF_PROG_TYPE_CGROUP_SOCK: u32 = 9;
const BPF_PROG_TYPE_SOCK_OPS: u32 = 13;

const BPF_CGROUP_SOCK_OPS: u32 = 3;
const BPF_CGROUP_INET4_POST_BIND: u32 = 12;
const BPF_CGROUP_INET6_POST_BIND: u32 = 13;
const BPF_CGROUP_INET_SOCK_RELEASE: u32 = 34;

/// Offsets in `struct bpf_sock_ops` and `struct bpf_sock`.
const SOCK_OPS_OP: i16 = 0;
const SOCK_TYPE: i16 = 8;
const SOCK_STATE: i16 = 72;

const BPF_SOCK_OPS_TCP_LISTEN_CB: i32 = 11;
/// Also the state of a UDP socket that is not connected.
const BPF_TCP_CLOSE: i32 = 7;
const BPF_TCP_LISTEN: i32 = 10;

/// A program's type, where it is attached, and the offsets and values that its context must have.
type Hook = (u32, u32, &'static [(i16, i32)]);

const IS_UDP: (i16, i32) = (SOCK_TYPE, libc::SOCK_DGRAM);
const HOOKS: [Hook; 5] = [
    (BPF_PROG_TYPE_SOCK_OPS, BPF_CGROUP_SOCK_OPS, &[(SOCK_OPS_OP, BPF_SOCK_OPS_TCP_LISTEN_CB)]),
    (BPF_PROG_TYPE_CGROUP_SOCK, BPF_CGROUP_INET4_POST_BIND, &[IS_UDP]),
    (BPF_PROG_TYPE_CGROUP_SOCK, BPF_CGROUP_INET6_POST_BIND, &[IS_UDP]),
    (BPF_PROG_TYPE_CGROUP_SOCK, BPF_CGROUP_INET_SOCK_RELEASE, &[(SOCK_STATE, BPF_TCP_LISTEN)]),
    (
        BPF_PROG_TYPE_CGROUP_SOCK,
        BPF_CGROUP_INET_SOCK_RELEASE,
        &[IS_UDP, (SOCK_STATE, BPF_TCP_CLOSE)],
    ),
];

/// The start of `union bpf_attr` for `BPF_PROG_LOAD`.
#[derive(Default)]
#[repr(C)]
struct ProgramLoad {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    /// From `log_level` to `prog_ifindex`.
    unused: [u32; 11],
    expected_attach_type: u32,
}

fn program(conditions: &[(i16, i32)], ring: RawFd) -> Vec<u64> {
    const MOVE: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const LOAD_WORD: u8 = 0x61;
    const LOAD_MAP: u8 = 0x18;
    const STORE_CONSTANT: u8 = 0x7a;
    const LEAVE_UNLESS_CONSTANT: u8 = 0x55;
    const LEAVE_UNLESS_REGISTER: u8 = 0x5d;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    const GET_NETNS_COOKIE: i32 = 122;
    const RINGBUF_OUTPUT: i32 = 130;

    // Operation, destination, source, offset, constant.
    let mut code: Vec<(u8, u8, u8, i16, i32)> = Vec::new();
    for &(offset, value) in conditions {
        code.extend([(LOAD_WORD, 2, 1, offset, 0), (LEAVE_UNLESS_CONSTANT, 2, 0, 0, value)]);
    }
    code.extend([
        // The socket's network, and then, for no socket, the guest's own.
        (CALL, 0, 0, 0, GET_NETNS_COOKIE),
        (MOVE, 6, 0, 0, 0),
        (SET, 1, 0, 0, 0),
        (CALL, 0, 0, 0, GET_NETNS_COOKIE),
        (LEAVE_UNLESS_REGISTER, 0, 6, 0, 0),
        (STORE_CONSTANT, 10, 0, -8, 0),
        (LOAD_MAP, 1, 1, 0, ring),
        (0, 0, 0, 0, 0),
        (MOVE, 2, 10, 0, 0),
        (ADD, 2, 0, 0, -8),
        (SET, 3, 0, 0, 8),
        (SET, 4, 0, 0, 0),
        (CALL, 0, 0, 0, RINGBUF_OUTPUT),
    ]);
    let end = code.len();
    code.extend([(SET, 0, 0, 0, 1), (EXIT, 0, 0, 0, 0)]);
    let encode =
        |(at, (operation, to, from, offset, constant)): (usize, (u8, u8, u8, i16, i32))| {
            let leaves = matches!(operation, LEAVE_UNLESS_CONSTANT | LEAVE_UNLESS_REGISTER);
            let offset = if leaves { (end - at - 1) as u16 } else { offset as u16 };
            u64::from(operation)
                | u64::from(to | from << 4) << 8
                | u64::from(offset) << 16
                | u64::from(constant as u32) << 32
        };
    code.into_iter().enumerate().map(encode).collect()
}

/// # Safety
/// Each address among `attributes` must be of memory that the command may read.
unsafe fn bpf<T>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: these commands only read, and return a new descriptor.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>())
        {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as RawFd)),
        }
    }
}

pub struct SocketEvents {
    ring: OwnedFd,
    /// Each program is attached for as long as its link is open.
    _links: Vec<OwnedFd>,
    page: usize,
    /// The ring's first two pages begin with how far it has been read and written.
    positions: [*mut libc::c_void; 2],
}

impl SocketEvents {
    pub fn subscribe() -> io::Result<Self> {
        let cgroup = File::open("/sys/fs/cgroup")?;
        // SAFETY: `sysconf` touches no memory. The only addresses given are those of `code` and the
        // licence, which outlive the call. The mappings are new, and so overlap nothing.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let ring = bpf(BPF_MAP_CREATE, &[BPF_MAP_TYPE_RINGBUF, 0, 0, page as u32])?;
            let mut links = Vec::new();
            for (kind, place, conditions) in HOOKS {
                let code = program(conditions, ring.as_raw_fd());
                let load = ProgramLoad {
                    prog_type: kind,
                    insn_cnt: code.len() as u32,
                    insns: code.as_ptr().expose_provenance() as u64,
                    license: c"MIT".as_ptr().expose_provenance() as u64,
                    expected_attach_type: place,
                    ..ProgramLoad::default()
                };
                let loaded = bpf(BPF_PROG_LOAD, &load)?;
                let link = [loaded.as_raw_fd() as u32, cgroup.as_raw_fd() as u32, place];
                links.push(bpf(BPF_LINK_CREATE, &link)?);
            }
            let positions = [(libc::PROT_WRITE, 0), (0, page as libc::off_t)].map(|(write, at)| {
                let anywhere = std::ptr::null_mut();
                let rights = libc::PROT_READ | write;
                libc::mmap(anywhere, page, rights, libc::MAP_SHARED, ring.as_raw_fd(), at)
            });
            if positions.contains(&libc::MAP_FAILED) {
                return Err(io::Error::last_os_error());
            }
            Ok(Self { ring, _links: links, page, positions })
        }
    }

    pub fn clear(&self) {
        // SAFETY: both are mapped and aligned, the kernel uses them atomically, and a relaxed load
        // is allowed from a page that cannot be written.
        let [read, written] = self.positions.map(|page| unsafe { &*page.cast::<AtomicUsize>() });
        read.store(written.load(Ordering::Relaxed), Ordering::SeqCst);
    }
}

/// Readable from an event until the next `clear`.
impl AsFd for SocketEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl Drop for SocketEvents {
    fn drop(&mut self) {
        for position in self.positions {
            // SAFETY: this value made the mapping, and nothing else points into it.
            unsafe { libc::munmap(position, self.page) };
        }
    }
}
