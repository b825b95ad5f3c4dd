//! Joins the guest's IPv4 fragments. The link keeps their order, so a gap means a loss.

use std::collections::VecDeque;

use smoltcp::wire::Ipv4Packet;

const MAX_UNFINISHED: usize = 16;

#[derive(Default)]
pub(crate) struct Reassembler {
    unfinished: VecDeque<Vec<u8>>,
}

impl Reassembler {
    /// Returns the whole packet once `fragment` has completed it.
    pub fn add(&mut self, fragment: &Ipv4Packet<&[u8]>) -> Option<Vec<u8>> {
        if fragment.frag_offset() == 0 {
            if self.unfinished.len() == MAX_UNFINISHED {
                self.unfinished.pop_front();
            }
            self.unfinished
                .push_back(fragment.as_ref()[..usize::from(fragment.total_len())].to_vec());
            return None;
        }
        let identity =
            |p: &Ipv4Packet<&[u8]>| (p.src_addr(), p.dst_addr(), p.next_header(), p.ident());
        let position = self.unfinished.iter().position(|bytes| {
            let first = Ipv4Packet::new_unchecked(bytes.as_slice());
            identity(&first) == identity(fragment)
                && bytes.len() - usize::from(first.header_len())
                    == usize::from(fragment.frag_offset())
        })?;
        let mut bytes = self.unfinished.remove(position)?;
        bytes.extend_from_slice(fragment.payload());
        let length = u16::try_from(bytes.len()).ok()?;
        if fragment.more_frags() {
            self.unfinished.push_back(bytes);
            return None;
        }
        let mut whole = Ipv4Packet::new_unchecked(bytes);
        whole.set_total_len(length);
        whole.set_more_frags(false);
        Some(whole.into_inner())
    }
}
