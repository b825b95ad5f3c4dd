//! Reads and writes the headers of IPv4 and IPv6 alike.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr, IpVersion, Ipv4Packet, Ipv6FragmentHeader, Ipv6Packet};

const IPV6_FRAGMENT_HEADER: usize = 8;
/// Linux accepts a neighbour advertisement only with this hop limit.
const HOP_LIMIT: u8 = 255;

/// Both addresses are of one family.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Header {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: IpProtocol,
}

#[derive(Clone, Copy)]
pub(crate) struct Fragment {
    pub identification: u32,
    /// The fragment's offset in bytes.
    pub offset: usize,
    pub is_last: bool,
}

pub(crate) struct Packet<'a> {
    pub header: Header,
    pub fragment: Option<Fragment>,
    pub payload: &'a [u8],
    /// The whole packet, including its header.
    pub bytes: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        bytes.first()?;
        match IpVersion::of_packet(bytes).ok()? {
            IpVersion::Ipv4 => Self::parse_ipv4(bytes),
            IpVersion::Ipv6 => Self::parse_ipv6(bytes),
        }
    }

    fn parse_ipv4(bytes: &'a [u8]) -> Option<Self> {
        let packet =
            Ipv4Packet::new_checked(bytes).ok().filter(|packet| packet.header_len() >= 20)?;
        let (from, to) = (packet.src_addr().into(), packet.dst_addr().into());
        let fragment = Fragment {
            identification: packet.ident().into(),
            offset: packet.frag_offset().into(),
            is_last: !packet.more_frags(),
        };
        Some(Self {
            header: Header { from, to, protocol: packet.next_header() },
            fragment: (fragment.offset > 0 || !fragment.is_last).then_some(fragment),
            payload: packet.payload(),
            bytes,
        })
    }

    /// Any extension header but that of a fragment counts as an unknown protocol.
    fn parse_ipv6(bytes: &'a [u8]) -> Option<Self> {
        let packet = Ipv6Packet::new_checked(bytes).ok()?;
        let (from, to) = (packet.src_addr().into(), packet.dst_addr().into());
        let header = Header { from, to, protocol: packet.next_header() };
        if header.protocol != IpProtocol::Ipv6Frag {
            return Some(Self { header, fragment: None, payload: packet.payload(), bytes });
        }
        let ([protocol, _, fields @ ..], payload) =
            packet.payload().split_first_chunk::<IPV6_FRAGMENT_HEADER>()?;
        let fields = Ipv6FragmentHeader::new_unchecked(fields);
        let fragment = Fragment {
            identification: fields.ident(),
            offset: usize::from(fields.frag_offset()) * 8,
            is_last: !fields.more_frags(),
        };
        let header = Header { protocol: (*protocol).into(), ..header };
        Some(Self { header, fragment: Some(fragment), payload, bytes })
    }

    /// The port is 0 for a protocol without ports, such as ICMP.
    pub fn destination(&self) -> SocketAddr {
        // TCP and UDP have the destination port at the same offset.
        let port = match (self.header.protocol, self.payload) {
            (IpProtocol::Tcp | IpProtocol::Udp, &[_, _, high, low, ..]) => [high, low],
            _ => [0; 2],
        };
        SocketAddr::new(self.header.to, u16::from_be_bytes(port))
    }
}

impl Header {
    /// The header's length in an unfragmented packet.
    pub fn length(self) -> usize {
        self.with(self.protocol, 0).header_len()
    }

    /// The longest payload that the packet's length field can describe.
    pub fn max_payload(self) -> usize {
        usize::from(u16::MAX) - if self.to.is_ipv4() { self.length() } else { 0 }
    }

    fn with(self, protocol: IpProtocol, payload_length: usize) -> IpRepr {
        IpRepr::new(self.from.into(), self.to.into(), protocol, payload_length, HOP_LIMIT)
    }

    /// Builds a packet from this header and `payload`.
    pub fn before(self, payload: &[u8]) -> Vec<u8> {
        let mut bytes = [&vec![0; self.length()], payload].concat();
        self.with(self.protocol, payload.len()).emit(&mut bytes, &ChecksumCapabilities::default());
        bytes
    }

    /// One packet with all of `payload`, or its fragments if that would be longer than `mtu`.
    pub fn packets(self, payload: &[u8], mtu: usize, identification: u16) -> Vec<Vec<u8>> {
        let room = mtu - self.length();
        let piece_length =
            if payload.len() <= room { room } else { (room - IPV6_FRAGMENT_HEADER) & !7 };
        let packet = |(index, piece): (usize, &[u8])| {
            let offset = index * piece_length;
            let has_more = offset + piece.len() < payload.len();
            if self.to.is_ipv4() {
                let mut packet = Ipv4Packet::new_unchecked(self.before(piece));
                packet.set_ident(identification);
                packet.set_dont_frag(false);
                packet.set_frag_offset(offset as u16);
                packet.set_more_frags(has_more);
                packet.fill_checksum();
                return packet.into_inner();
            }
            if piece.len() == payload.len() {
                return self.before(piece);
            }
            let mut fields = Ipv6FragmentHeader::new_unchecked([0; 6]);
            fields.set_ident(identification.into());
            fields.set_frag_offset((offset / 8) as u16);
            fields.set_more_frags(has_more);
            let extended = [&[self.protocol.into(), 0][..], &fields.into_inner(), piece].concat();
            Self { protocol: IpProtocol::Ipv6Frag, ..self }.before(&extended)
        };
        payload.chunks(piece_length).enumerate().map(packet).collect()
    }
}
