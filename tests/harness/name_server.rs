//! A name server on the loopback that knows a few names.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::Result;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

type Names = [(&'static str, &'static str)];

fn answer(query: &[u8], names: &Names, asked: &Sender<String>) -> Result<Vec<u8>> {
    let mut reply = Packet::parse(query)?.into_reply();
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    for question in reply.questions.clone() {
        let name = question.qname.to_string().to_ascii_lowercase();
        let known = names.iter().find(|(known, _)| *known == name);
        let _ = asked.send(name);
        let data = match known.map(|(_, ip)| ip.parse()).transpose()? {
            Some(IpAddr::V4(ip)) if question.qtype == TYPE::A.into() => RData::A(ip.into()),
            Some(IpAddr::V6(ip)) if question.qtype == TYPE::AAAA.into() => RData::AAAA(ip.into()),
            Some(_) => continue,
            None => {
                *reply.rcode_mut() = RCODE::NameError;
                continue;
            }
        };
        reply.answers.push(ResourceRecord::new(question.qname, CLASS::IN, 60, data));
    }
    Ok(reply.build_bytes_vec()?)
}

/// Serves `names`, which are pairs of name and IP address. Returns the server's address, and a
/// channel that receives each queried name.
pub fn serve(names: &'static Names) -> Result<(SocketAddr, Receiver<String>)> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    let address = socket.local_addr()?;
    let (sender, asked) = mpsc::channel();
    std::thread::spawn(move || {
        let mut query = [0; 4096];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            let _ = answer(&query[..length], names, &sender)
                .map(|reply| socket.send_to(&reply, client));
        }
    });
    Ok((address, asked))
}
