//! Resets the inbound connections that a restored guest still considers open.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

use crate::HOST_LOOPBACK;
use crate::link::Link;
use crate::packet::Header;

/// An open inbound connection. This type is part of a machine's saved state.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InboundConnection {
    target: SocketAddr,
    #[serde(default = "host_loopback")]
    source_ip: IpAddr,
    source_port: u16,
}

fn host_loopback() -> IpAddr {
    HOST_LOOPBACK.into()
}

impl InboundConnection {
    pub(super) fn new(source: SocketAddr, target: SocketAddr) -> Self {
        Self { target, source_ip: source.ip(), source_port: source.port() }
    }

    /// Sends a SYN to provoke a challenge ACK (RFC 5961). The guest accepts only a reset with the
    /// right sequence number, and that ACK reveals it. The stack then resets the connection, as it
    /// does any unknown one.
    pub(crate) fn provoke_reset(self, link: &mut Link) {
        let header =
            Header { from: self.source_ip, to: self.target.ip(), protocol: IpProtocol::Tcp };
        let syn = TcpRepr {
            src_port: self.source_port,
            dst_port: self.target.port(),
            control: TcpControl::Syn,
            seq_number: TcpSeqNumber(0),
            ack_number: None,
            window_len: 0,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        if self.target.is_ipv4() == self.source_ip.is_ipv4() {
            let mut segment = vec![0; syn.buffer_len()];
            let checksums = ChecksumCapabilities::default();
            syn.emit(
                &mut TcpPacket::new_unchecked(segment.as_mut_slice()),
                &header.from.into(),
                &header.to.into(),
                &checksums,
            );
            link.send((header, segment));
        }
    }
}
