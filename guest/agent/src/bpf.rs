//! Small BPF programs on the root cgroup. The numbers are those of `linux/bpf.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

const BPF_MAP_CREATE: u32 = 0;
const BPF_PROG_LOAD: u32 = 5;
const BPF_LINK_CREATE: u32 = 28;
const BPF_MAP_TYPE_RINGBUF: u32 = 27;
const GET_NETNS_COOKIE: i32 = 122;

/// Holds a call's result. A call takes its arguments from registers 1 to 5, and clobbers them.
pub const RESULT: u8 = 0;
/// Holds the program's context from its start.
pub const CONTEXT: u8 = 6;
/// Points to the stack's end.
pub const STACK: u8 = 10;
/// A placeholder jump offset, which `assemble` resolves to the end of the program.
const END: i16 = i16::MAX;

/// The operation, the destination's register, the source's, an offset and a constant.
#[derive(Clone, Copy)]
pub struct Instruction(u8, u8, u8, i16, i32);

pub fn copy(to: u8, from: u8) -> Instruction {
    Instruction(0xbf, to, from, 0, 0)
}

pub fn set(to: u8, value: i32) -> Instruction {
    Instruction(0xb7, to, 0, 0, value)
}

pub fn add(to: u8, value: i32) -> Instruction {
    Instruction(0x07, to, 0, 0, value)
}

pub fn shift_right(register: u8, bits: i32) -> Instruction {
    Instruction(0x77, register, 0, 0, bits)
}

pub fn to_big_endian_16(register: u8) -> Instruction {
    Instruction(0xdc, register, 0, 0, 16)
}

pub fn load_32(to: u8, base: u8, offset: i16) -> Instruction {
    Instruction(0x61, to, base, offset, 0)
}

pub fn load_64(to: u8, base: u8, offset: i16) -> Instruction {
    Instruction(0x79, to, base, offset, 0)
}

pub fn load_map(to: u8, map: RawFd) -> [Instruction; 2] {
    [Instruction(0x18, to, 1, 0, map), Instruction(0, 0, 0, 0, 0)]
}

pub fn store_16(base: u8, offset: i16, from: u8) -> Instruction {
    Instruction(0x6b, base, from, offset, 0)
}

pub fn store_32(base: u8, offset: i16, from: u8) -> Instruction {
    Instruction(0x63, base, from, offset, 0)
}

pub fn call(helper: i32) -> Instruction {
    Instruction(0x85, 0, 0, 0, helper)
}

pub fn skip_if_null(register: u8, count: i16) -> Instruction {
    Instruction(0x15, register, 0, count, 0)
}

pub fn end() -> Instruction {
    Instruction(0x05, 0, 0, END, 0)
}

pub fn end_if(register: u8, value: i32) -> Instruction {
    Instruction(0x16, register, 0, END, value)
}

pub fn end_if_at_least(register: u8, value: i32) -> Instruction {
    Instruction(0x36, register, 0, END, value)
}

/// Ends the program unless the 32 bits at `offset` from `base` equal `value`. Clobbers register 2.
pub fn end_unless(base: u8, offset: i16, value: i32) -> [Instruction; 2] {
    [load_32(2, base, offset), Instruction(0x56, 2, 0, END, value)]
}

/// Ends the program unless the socket is in the guest's root network namespace. The helper returns
/// that namespace's cookie for a null context.
pub fn end_in_other_networks() -> [Instruction; 6] {
    let end_if_different = Instruction(0x5d, RESULT, 7, END, 0);
    let cookie = call(GET_NETNS_COOKIE);
    [copy(1, CONTEXT), cookie, copy(7, RESULT), set(1, 0), cookie, end_if_different]
}

/// Every program ends by allowing the operation that triggered it.
fn assemble(body: &[Instruction]) -> Vec<u64> {
    let exit = Instruction(0x95, 0, 0, 0, 0);
    let code = [&[copy(CONTEXT, 1)], body, &[set(RESULT, 1), exit]].concat();
    let encode = |(at, Instruction(operation, to, from, offset, constant))| {
        let offset = if offset == END { (body.len() - at) as u16 } else { offset as u16 };
        u64::from(operation)
            | u64::from(to | from << 4) << 8
            | u64::from(offset) << 16
            | u64::from(constant as u32) << 32
    };
    code.into_iter().enumerate().map(encode).collect()
}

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

pub fn create_ring(bytes: u32) -> io::Result<OwnedFd> {
    // SAFETY: no address is given.
    unsafe { bpf(BPF_MAP_CREATE, &[BPF_MAP_TYPE_RINGBUF, 0, 0, bytes]) }
}

/// The program stays attached for as long as the returned link is open.
pub fn attach(program_type: u32, attach_type: u32, body: &[Instruction]) -> io::Result<OwnedFd> {
    let cgroup = File::open("/sys/fs/cgroup")?;
    let code = assemble(body);
    let load = ProgramLoad {
        prog_type: program_type,
        insn_cnt: code.len() as u32,
        insns: code.as_ptr().expose_provenance() as u64,
        license: c"MIT".as_ptr().expose_provenance() as u64,
        expected_attach_type: attach_type,
        ..ProgramLoad::default()
    };
    // SAFETY: the only addresses given are those of `code` and the licence, which outlive the call.
    unsafe {
        let program = bpf(BPF_PROG_LOAD, &load)?;
        bpf(BPF_LINK_CREATE, &[program.as_raw_fd() as u32, cgroup.as_raw_fd() as u32, attach_type])
    }
}
