//! Reports when a socket in the guest's network namespace starts or stops listening.
//!
//! Linux reports that only to BPF programs. Each program makes a few comparisons, and then writes
//! to a ring buffer only to wake the agent. The numbers are those of `linux/bpf.h`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::bpf::{self, CONTEXT, Instruction, STACK};

const RINGBUF_OUTPUT: i32 = 130;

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

fn program(conditions: &[(i16, i32)], ring: RawFd) -> Vec<Instruction> {
    let check = |&(offset, value): &(i16, i32)| bpf::end_unless(CONTEXT, offset, value);
    let mut code: Vec<_> = conditions.iter().flat_map(check).collect();
    code.extend(bpf::end_in_other_networks());
    code.extend(bpf::load_map(1, ring));
    // Four zero bytes from the stack, with no flags.
    code.extend([
        bpf::set(4, 0),
        bpf::store_32(STACK, -4, 4),
        bpf::copy(2, STACK),
        bpf::add(2, -4),
    ]);
    code.extend([bpf::set(3, 4), bpf::call(RINGBUF_OUTPUT)]);
    code
}

pub struct SocketEvents {
    ring: OwnedFd,
    /// Each program is attached for as long as its link is open.
    _links: Vec<OwnedFd>,
    page: usize,
    /// The ring's first two pages begin with the consumer's and the producer's positions.
    positions: [*mut libc::c_void; 2],
}

impl SocketEvents {
    pub fn subscribe() -> io::Result<Self> {
        // SAFETY: `sysconf` touches no memory.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let ring = bpf::create_ring(page as u32)?;
        let attach = |(program_type, attach_type, conditions): Hook| {
            bpf::attach(program_type, attach_type, &program(conditions, ring.as_raw_fd()))
        };
        let links = HOOKS.into_iter().map(attach).collect::<io::Result<_>>()?;
        let positions = [(libc::PROT_WRITE, 0), (0, page as libc::off_t)].map(|(write, at)| {
            let anywhere = std::ptr::null_mut();
            let rights = libc::PROT_READ | write;
            // SAFETY: the mapping is new, and so overlaps nothing.
            unsafe { libc::mmap(anywhere, page, rights, libc::MAP_SHARED, ring.as_raw_fd(), at) }
        });
        if positions.contains(&libc::MAP_FAILED) {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { ring, _links: links, page, positions })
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
