//! UDP and ping: one connected host socket for each conversation, whichever side started it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use mio::{Interest, Token};
use socket2::{Domain, Protocol, Socket, Type};

use crate::icmp;
use crate::link::Link;
use crate::packet::Packet;
use crate::watcher::Watcher;

/// At this limit, the conversation that has been idle longest is evicted.
const MAX_CONVERSATIONS: usize = 4096;
const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// While nothing answers, the route of a conversation is looked up again this often.
const ROUTE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Udp,
    /// For ping, the guest's port holds the ICMP echo identifier.
    Echo,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub kind: Kind,
    pub guest: SocketAddr,
    pub remote: SocketAddr,
}

/// The client's address, the guest's port and the guest's address. The guest's address sorts last,
/// so that a conversation can be found without it.
type ClientKey = (SocketAddr, u16, IpAddr);

fn client_key(guest: SocketAddr, client: SocketAddr) -> ClientKey {
    (client, guest.port(), guest.ip())
}

struct Conversation {
    key: Key,
    socket: Socket,
    last_used: Instant,
    /// When the last reply arrived, or the route was last looked up.
    last_confirmed: Instant,
    /// The start of the guest's latest packet, to quote if the host reports an error.
    latest: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Datagrams {
    conversations: HashMap<Token, Conversation>,
    /// The conversations that the guest started.
    tokens: HashMap<Key, Token>,
    /// The conversations that host clients started.
    clients: BTreeMap<ClientKey, Token>,
    readable: BTreeSet<Token>,
    next_sweep: Option<Instant>,
    buffer: Vec<u8>,
}

fn connect(key: Key, host: IpAddr) -> io::Result<Socket> {
    let protocol = match (key.kind, host) {
        (Kind::Udp, _) => Protocol::UDP,
        (Kind::Echo, IpAddr::V4(_)) => Protocol::ICMPV4,
        (Kind::Echo, IpAddr::V6(_)) => Protocol::ICMPV6,
    };
    let address = SocketAddr::new(host, key.remote.port());
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, Some(protocol))?;
    socket.set_nonblocking(true)?;
    crate::enlarge_buffers(&socket);
    socket.connect(&address.into())?;
    Ok(socket)
}

impl Datagrams {
    /// Sends `payload`, which came in the IP packet `packet`, to `host`.
    pub fn send(
        &mut self,
        key: Key,
        host: IpAddr,
        packet: &Packet,
        payload: &[u8],
        watcher: &mut Watcher,
        link: &mut Link,
    ) {
        let sent = self.conversation(key, host, watcher).and_then(|conversation| {
            conversation.last_used = Instant::now();
            icmp::quotation(packet.bytes).clone_into(&mut conversation.latest);
            conversation.socket.send(payload)
        });
        match sent {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                link.refuse(packet, (&error).into())
            }
            _ => {}
        }
    }

    fn conversation(
        &mut self,
        key: Key,
        host: IpAddr,
        watcher: &mut Watcher,
    ) -> io::Result<&mut Conversation> {
        let known = self.tokens.get(&key).and_then(|token| self.conversations.get_mut(token));
        if known.is_some_and(|conversation| conversation.has_lost_its_route(host)) {
            self.forget(|conversation| conversation.key == key);
        }
        if !self.tokens.contains_key(&key) {
            let token = self.add(key, connect(key, host)?, watcher)?;
            self.tokens.insert(key, token);
        }
        self.conversations.get_mut(&self.tokens[&key]).ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn add(&mut self, key: Key, socket: Socket, watcher: &mut Watcher) -> io::Result<Token> {
        if self.conversations.len() == MAX_CONVERSATIONS {
            let oldest =
                self.conversations.values().map(|conversation| conversation.last_used).min();
            self.forget(|conversation| Some(conversation.last_used) == oldest);
        }
        let token = watcher.watch(&socket, Interest::READABLE)?;
        let last_used = Instant::now();
        let conversation =
            Conversation { key, socket, last_used, last_confirmed: last_used, latest: Vec::new() };
        self.conversations.insert(token, conversation);
        self.next_sweep.get_or_insert(last_used + IDLE_LIMIT);
        Ok(token)
    }

    /// Adds a host client. `socket` delivers its datagrams and takes the guest's replies.
    pub fn admit(&mut self, key: Key, socket: Socket, watcher: &mut Watcher) {
        if let Ok(token) = self.add(key, socket, watcher) {
            let earlier = self.clients.insert(client_key(key.guest, key.remote), token);
            if let Some(earlier) = earlier {
                self.conversations.remove(&earlier);
            }
        }
    }

    /// Finds the conversation that a reply belongs to. A server may reply from another address than
    /// the client used, so any conversation on its port is the second choice.
    fn find_client(&self, guest: SocketAddr, client: SocketAddr) -> Option<(ClientKey, Token)> {
        let exact = self.clients.get_key_value(&client_key(guest, client));
        let lowest: ClientKey = (client, guest.port(), Ipv4Addr::UNSPECIFIED.into());
        let highest: ClientKey = (client, guest.port(), Ipv6Addr::from_bits(u128::MAX).into());
        let (&key, &token) = exact.or_else(|| self.clients.range(lowest..=highest).next())?;
        Some((key, token))
    }

    /// Sends a reply to a host client. Returns whether `remote` is a client of `guest`.
    pub fn answer_client(&mut self, guest: SocketAddr, remote: SocketAddr, payload: &[u8]) -> bool {
        let Some((key, token)) = self.find_client(guest, remote) else { return false };
        let Some(conversation) = self.conversations.get_mut(&token) else { return false };
        conversation.last_used = Instant::now();
        let sent = conversation.socket.send(payload);
        let has_ended = sent.is_err_and(|error| error.kind() != ErrorKind::WouldBlock);
        if has_ended {
            self.conversations.remove(&token);
            self.clients.remove(&key);
        }
        !has_ended
    }

    fn forget(&mut self, is_stale: impl Fn(&Conversation) -> bool) {
        for (token, Conversation { key, .. }) in
            self.conversations.extract_if(|_, conversation| is_stale(conversation))
        {
            if self.tokens.get(&key) == Some(&token) {
                self.tokens.remove(&key);
            } else {
                self.clients.remove(&client_key(key.guest, key.remote));
            }
        }
    }

    pub fn notice(&mut self, token: Token) {
        if self.conversations.contains_key(&token) {
            self.readable.insert(token);
        }
    }

    pub fn has_waiting_work(&self) -> bool {
        !self.readable.is_empty()
    }

    /// Relays replies to the guest, and returns the time of the next sweep for idle conversations.
    pub fn work(&mut self, link: &mut Link) -> Option<Instant> {
        // Read a few datagrams from each socket in turn, so that one flood cannot starve the rest.
        for token in std::mem::take(&mut self.readable) {
            let Some(conversation) = self.conversations.get_mut(&token) else { continue };
            self.buffer.resize(1 << 16, 0);
            if (0..16).all(|_| link.is_busy() || conversation.relay_one(&mut self.buffer, link)) {
                self.readable.insert(token);
            }
        }
        let now = Instant::now();
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.forget(|conversation| now - conversation.last_used >= IDLE_LIMIT);
            self.next_sweep = (!self.conversations.is_empty()).then_some(now + IDLE_LIMIT);
        }
        self.next_sweep
    }
}

/// Extracts our echo reply from what a ping socket received. Linux delivers only that socket's
/// replies, under an identifier that it chooses. macOS delivers all ICMP, with the IP header for
/// IPv4.
fn find_echo_reply(received: &[u8], from: IpAddr, identifier: Option<u16>) -> Option<&[u8]> {
    let first = *received.first()?;
    let has_header = from.is_ipv4() && first >> 4 == 4;
    let message = received.get(if has_header { usize::from(first & 0xf) * 4 } else { 0 }..)?;
    let found = icmp::reply_identifier(message, from)?;
    identifier.is_none_or(|expected| expected == found).then_some(message)
}

impl Conversation {
    /// A connected socket keeps its source address, also when the host has moved to another
    /// network.
    fn has_lost_its_route(&mut self, host: IpAddr) -> bool {
        if self.last_confirmed.elapsed() < ROUTE_CHECK_INTERVAL {
            return false;
        }
        self.last_confirmed = Instant::now();
        let source = |socket: &Socket| Some(socket.local_addr().ok()?.as_socket()?.ip());
        connect(self.key, host).is_ok_and(|fresh| source(&fresh) != source(&self.socket))
    }

    /// Returns whether there may be more to read.
    fn relay_one(&mut self, buffer: &mut [u8], link: &mut Link) -> bool {
        let Key { kind, guest, remote } = self.key;
        let received = self.socket.read(buffer);
        if received.is_ok() {
            self.last_confirmed = Instant::now();
        }
        match (received, kind) {
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => return false,
            // The guest has sent nothing that the error could be about.
            (Err(_), _) if self.latest.is_empty() => return false,
            (Err(error), _) => link.send(icmp::error(guest.ip(), &self.latest, (&error).into())),
            (Ok(length), Kind::Udp) => link.send_udp(remote, guest, &buffer[..length]),
            (Ok(length), Kind::Echo) => {
                let identifier = cfg!(target_os = "macos").then_some(guest.port());
                if let Some(echo) = find_echo_reply(&buffer[..length], remote.ip(), identifier) {
                    link.send(icmp::echo_reply(remote.ip(), guest.ip(), guest.port(), echo));
                }
            }
        }
        self.last_used = Instant::now();
        true
    }
}

#[cfg(test)]
mod tests {
    use super::find_echo_reply;

    #[test]
    fn a_reply_is_found_behind_an_ip_header_unless_it_is_anothers() {
        let reply = [0, 0, 0, 0, 0, 7, 0, 1];
        let request = [8, 0, 0, 0, 0, 7, 0, 1];
        let with_header = |message: &[u8]| [&[0x45; 20], message].concat();
        let [ipv4, ipv6] = ["192.0.2.1", "2001:db8::1"].map(|text| text.parse().unwrap());
        assert_eq!(find_echo_reply(&reply, ipv4, None), Some(&reply[..]));
        assert_eq!(find_echo_reply(&with_header(&reply), ipv4, Some(7)), Some(&reply[..]));
        for foreign in [with_header(&reply), with_header(&request), vec![0x4f; 24], Vec::new()] {
            assert_eq!(find_echo_reply(&foreign, ipv4, Some(9)), None);
        }
        assert_eq!(find_echo_reply(&with_header(&request), ipv4, Some(7)), None);
        let reply = [129, 0, 0, 0, 0, 7, 0, 1];
        assert_eq!(
            [7, 9].map(|identifier| find_echo_reply(&reply, ipv6, Some(identifier)).is_some()),
            [true, false]
        );
    }
}
