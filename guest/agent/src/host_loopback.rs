//! Redirects traffic for a port of 127.0.0.1 to the host, if no socket in the guest is bound to it.
//!
//! The address is changed before a packet exists, so a port that the host does not hold either is
//! refused as usual. The numbers are those of `linux/bpf.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use slipway_guest::boot::HostLoopback;

use crate::bpf::{self, CONTEXT, Instruction, RESULT, STACK};

const BPF_PROG_TYPE_CGROUP_SOCK_ADDR: u32 = 18;

const BPF_CGROUP_INET4_CONNECT: u32 = 10;
const BPF_CGROUP_INET6_CONNECT: u32 = 11;
const BPF_CGROUP_UDP4_SENDMSG: u32 = 14;
const BPF_CGROUP_UDP4_RECVMSG: u32 = 19;
const BPF_CGROUP_UDP6_RECVMSG: u32 = 20;
const BPF_CGROUP_INET4_GETPEERNAME: u32 = 29;
const BPF_CGROUP_INET6_GETPEERNAME: u32 = 30;

const GET_CURRENT_PID_TGID: i32 = 14;
const SK_RELEASE: i32 = 86;
const BPF_F_CURRENT_NETNS: i32 = -1;
/// Each protocol, with the helper that looks up its sockets.
const TCP: (i32, i32) = (libc::IPPROTO_TCP, 84);
const UDP: (i32, i32) = (libc::IPPROTO_UDP, 85);

/// Offsets in `struct bpf_sock_addr`.
const USER_IP4: i16 = 4;
const USER_IP6: i16 = 8;
const USER_PORT: i16 = 24;
const PROTOCOL: i16 = 36;
const MSG_SRC_IP4: i16 = 40;
const SOCKET: i16 = 64;
/// Offsets in `struct bpf_sock`.
const SRC_IP4: i16 = 24;
const SRC_PORT: i16 = 44;

/// An IPv6 socket, which Java uses for everything, has an IPv4 address in the last of its four
/// words.
#[derive(Clone, Copy)]
enum Family {
    Ipv4,
    MappedIpv4,
}

fn word(address: Ipv4Addr) -> i32 {
    i32::from_ne_bytes(address.octets())
}

impl Family {
    fn offset(self) -> i16 {
        match self {
            Self::Ipv4 => USER_IP4,
            Self::MappedIpv4 => USER_IP6 + 12,
        }
    }

    /// Replaces the address `from` with `to`, unless `conditions` end the program.
    fn replace(self, from: Ipv4Addr, to: Ipv4Addr, conditions: &[Instruction]) -> Vec<Instruction> {
        let mut code = Vec::from(bpf::end_unless(CONTEXT, self.offset(), word(from)));
        if let Self::MappedIpv4 = self {
            let prefix = [(0, 0), (4, 0), (8, i32::from_ne_bytes([0, 0, 0xff, 0xff]))];
            code.extend(
                prefix.map(|(at, value)| bpf::end_unless(CONTEXT, USER_IP6 + at, value)).concat(),
            );
        }
        code.extend(bpf::end_in_other_networks());
        code.extend(conditions);
        code.extend([bpf::set(2, word(to)), bpf::store_32(CONTEXT, self.offset(), 2)]);
        code
    }
}

fn end_if_port_is_held((protocol, look_up): (i32, i32)) -> Vec<Instruction> {
    let mut code = Vec::from(bpf::end_unless(CONTEXT, PROTOCOL, protocol));
    // The agent's own connections come from the host, so redirecting them would loop forever.
    code.extend([bpf::call(GET_CURRENT_PID_TGID), bpf::shift_right(RESULT, 32)]);
    code.push(bpf::end_if(RESULT, std::process::id() as i32));
    // A socket that is bound to the loopback could not reach the host.
    code.push(bpf::load_64(3, CONTEXT, SOCKET));
    code.extend(bpf::end_unless(3, SRC_IP4, 0));
    // `struct bpf_sock_tuple`. Its source finds the client to which a UDP server replies.
    code.extend([
        bpf::set(2, word(Ipv4Addr::LOCALHOST)),
        bpf::store_32(STACK, -12, 2),
        bpf::store_32(STACK, -8, 2),
        bpf::load_32(2, 3, SRC_PORT),
        bpf::to_big_endian_16(2),
        bpf::store_16(STACK, -4, 2),
        bpf::load_32(2, CONTEXT, USER_PORT),
        bpf::store_16(STACK, -2, 2),
    ]);
    code.extend([bpf::copy(1, CONTEXT), bpf::copy(2, STACK), bpf::add(2, -12), bpf::set(3, 12)]);
    code.extend([bpf::set(4, BPF_F_CURRENT_NETNS), bpf::set(5, 0), bpf::call(look_up)]);
    code.extend([
        bpf::skip_if_null(RESULT, 3),
        bpf::copy(1, RESULT),
        bpf::call(SK_RELEASE),
        bpf::end(),
    ]);
    code
}

/// A server's reply to a client on the host must keep its address, or the firewall would not
/// recognize it.
fn end_if_port_is_a_senders(first_port: u16) -> [Instruction; 3] {
    [
        bpf::load_32(2, CONTEXT, USER_PORT),
        bpf::to_big_endian_16(2),
        bpf::end_if_at_least(2, first_port.into()),
    ]
}

/// The redirection lasts while the returned BPF links are open.
pub fn redirect(loopback: HostLoopback) -> io::Result<Vec<OwnedFd>> {
    use Family::{Ipv4, MappedIpv4};
    let host = loopback.address;
    let outward = |family: Family, protocol| {
        let mut conditions = end_if_port_is_held(protocol);
        if protocol == UDP {
            conditions.extend(end_if_port_is_a_senders(loopback.first_sender_port));
        }
        family.replace(Ipv4Addr::LOCALHOST, host, &conditions)
    };
    let inward = |family: Family| family.replace(host, Ipv4Addr::LOCALHOST, &[]);
    let without_source = bpf::end_unless(CONTEXT, MSG_SRC_IP4, 0);
    let programs = [
        (BPF_CGROUP_INET4_CONNECT, outward(Ipv4, TCP)),
        (BPF_CGROUP_INET4_CONNECT, outward(Ipv4, UDP)),
        (BPF_CGROUP_INET6_CONNECT, outward(MappedIpv4, TCP)),
        (BPF_CGROUP_INET6_CONNECT, outward(MappedIpv4, UDP)),
        (BPF_CGROUP_UDP4_SENDMSG, [&without_source, &outward(Ipv4, UDP)[..]].concat()),
        (BPF_CGROUP_UDP4_RECVMSG, inward(Ipv4)),
        (BPF_CGROUP_UDP6_RECVMSG, inward(MappedIpv4)),
        (BPF_CGROUP_INET4_GETPEERNAME, inward(Ipv4)),
        (BPF_CGROUP_INET6_GETPEERNAME, inward(MappedIpv4)),
    ];
    let attach =
        |(place, code): &(u32, Vec<_>)| bpf::attach(BPF_PROG_TYPE_CGROUP_SOCK_ADDR, *place, code);
    programs.iter().map(attach).collect()
}
