//! Reassembles the guest's IP fragments. The link keeps their order, so a gap means a loss.

use std::collections::VecDeque;

use crate::packet::{Fragment, Header, Packet};

const MAX_UNFINISHED: usize = 16;

#[derive(Default)]
pub(crate) struct Reassembler {
    /// For each incomplete packet: its header and identification, and its payload so far.
    unfinished: VecDeque<((Header, u32), Vec<u8>)>,
}

impl Reassembler {
    /// Adds one fragment, and returns the whole packet if that completes it.
    pub fn add(&mut self, packet: &Packet, fragment: Fragment) -> Option<Vec<u8>> {
        let identity = (packet.header, fragment.identification);
        let mut payload = Vec::new();
        if fragment.offset > 0 {
            let position = (self.unfinished.iter()).position(|(started, payload)| {
                *started == identity && payload.len() == fragment.offset
            })?;
            payload = self.unfinished.remove(position)?.1;
        }
        payload.extend_from_slice(packet.payload);
        if payload.len() > packet.header.max_payload() {
            return None;
        }
        if fragment.is_last {
            return Some(packet.header.before(&payload));
        }
        if self.unfinished.len() == MAX_UNFINISHED {
            self.unfinished.pop_front();
        }
        self.unfinished.push_back((identity, payload));
        None
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::wire::IpProtocol;

    use super::*;

    #[test]
    fn what_was_cut_to_fit_is_joined_again() {
        for ip in ["192.0.2.1", "2001:db8::1"].map(|text| text.parse().unwrap()) {
            let header = Header { from: ip, to: ip, protocol: IpProtocol::Udp };
            for length in [1501 - header.length(), 5000, header.max_payload()] {
                let payload: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
                let mut reassembler = Reassembler::default();
                let whole = header.packets(&payload, 1500, 7).into_iter().find_map(|bytes| {
                    assert!(bytes.len() <= 1500);
                    let packet = Packet::parse(&bytes).unwrap();
                    reassembler.add(&packet, packet.fragment.unwrap())
                });
                assert!(whole == Some(header.before(&payload)), "{ip}, {length} bytes");
            }
        }
    }
}
