//! A name server on the loopback that knows one name.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use anyhow::Result;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

use super::{ADDRESS, HOST};

fn answer(query: &[u8]) -> Result<Vec<u8>> {
    let mut reply = Packet::parse(query)?.into_reply();
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    for question in reply.questions.clone() {
        if !question.qname.to_string().eq_ignore_ascii_case(HOST) {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == TYPE::A.into() {
            let address = RData::A(ADDRESS.parse::<Ipv4Addr>()?.into());
            reply.answers.push(ResourceRecord::new(question.qname, CLASS::IN, 60, address));
        }
    }
    Ok(reply.build_bytes_vec()?)
}

pub fn serve() -> Result<SocketAddr> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    let address = socket.local_addr()?;
    std::thread::spawn(move || {
        let mut query = [0; 4096];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            let _ = answer(&query[..length]).map(|reply| socket.send_to(&reply, client));
        }
    });
    Ok(address)
}
