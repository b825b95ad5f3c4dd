//! Forwards a query to upstream name servers.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use crate::DNS_PORT;

const TIMEOUT: Duration = Duration::from_secs(3);
const TRUNCATED: u8 = 0x02;

/// Returns the untruncated response of the first server that responds. If `servers` is empty, the
/// host's name servers are used.
pub(super) fn ask(query: &[u8], servers: &[SocketAddr]) -> Option<Vec<u8>> {
    // `resolv.conf` is read each time, so that a change of network takes effect at once.
    let servers = if servers.is_empty() { &hosts_servers() } else { servers };
    servers.iter().find_map(|server| ask_one(query, *server).ok())
}

fn hosts_servers() -> Vec<SocketAddr> {
    let text = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let address = |line: &str| {
        line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok()
    };
    text.lines().filter_map(address).map(|ip| SocketAddr::new(ip, DNS_PORT)).collect()
}

fn ask_one(query: &[u8], server: SocketAddr) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(server)?;
    socket.send(query)?;
    let mut answer = vec![0; 1 << 16];
    let length = socket.recv(&mut answer)?;
    answer.truncate(length);
    match answer.get(..3) {
        Some([id @ .., flags]) if query.starts_with(id) && flags & TRUNCATED == 0 => Ok(answer),
        _ => {
            let stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            write_message(&stream, query)?;
            read_message(&stream)
        }
    }
}

pub(super) fn read_message(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; usize::from(u16::from_be_bytes(length))];
    stream.read_exact(&mut message)?;
    Ok(message)
}

pub(super) fn write_message(mut stream: impl Write, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat())
}
