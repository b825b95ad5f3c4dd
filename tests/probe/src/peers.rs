//! Small clients and servers for the conformance cases. An address is `HOST:PORT`, `udp:HOST:PORT`, or
//! the path of a Unix socket.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A server in a container that has just started may not listen yet.
const PATIENCE: Duration = Duration::from_secs(40);

fn resolve(address: &str) -> io::Result<SocketAddr> {
    address.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound.into())
}

fn datagram_client(address: &str) -> io::Result<UdpSocket> {
    let server = resolve(address)?;
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    socket.connect(server)?;
    Ok(socket)
}

fn question(socket: &UdpSocket) -> io::Result<String> {
    let mut answer = [0; 256];
    socket.send(b"?")?;
    let length = socket.recv(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer[..length]).into())
}

fn first_words(mut stream: impl Read) -> io::Result<String> {
    let mut answer = [0; 256];
    match stream.read(&mut answer)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => Ok(String::from_utf8_lossy(&answer[..length]).into()),
    }
}

fn answer_of(address: &str) -> io::Result<String> {
    if let Some(address) = address.strip_prefix("udp:") {
        question(&datagram_client(address)?)
    } else if address.starts_with('/') {
        first_words(UnixStream::connect(address)?)
    } else {
        let stream = TcpStream::connect_timeout(&resolve(address)?, ANSWER_TIMEOUT)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        first_words(stream)
    }
}

fn print(outcome: io::Result<String>) {
    println!("{}", outcome.unwrap_or_else(|error| error.kind().to_string()));
}

/// Prints what the server says, or the kind of error.
pub fn ask(address: &str, is_patient: bool) {
    let start = Instant::now();
    let mut outcome = answer_of(address);
    while outcome.is_err() && is_patient && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(200));
        outcome = answer_of(address);
    }
    print(outcome);
}

/// Prints the body of the answer to a GET at a Unix socket.
pub fn get(socket: &str, target: &str) {
    let fetch = || {
        let mut stream = UnixStream::connect(socket)?;
        write!(stream, "GET {target} HTTP/1.0\r\n\r\n")?;
        let answer = io::read_to_string(stream)?;
        Ok(answer.split_once("\r\n\r\n").map_or("", |(_, body)| body).into())
    };
    print(fetch());
}

fn greet_each<S: Read + Write + Send + 'static>(
    clients: impl Iterator<Item = io::Result<S>>,
    address: &str,
    text: &str,
) {
    println!("listens at {address}");
    for mut client in clients.flatten() {
        println!("a client has come");
        let _ = client.write_all(text.as_bytes());
        thread::spawn(move || io::copy(&mut client, &mut io::stdout()));
    }
}

/// Tells each client `text`, and prints what it sends.
pub fn greet(address: &str, text: &str) -> io::Result<()> {
    if address.starts_with('/') {
        greet_each(UnixListener::bind(address)?.incoming(), address, text);
    } else {
        greet_each(TcpListener::bind(address)?.incoming(), address, text);
    }
    Ok(())
}

/// Answers each `?` with how many datagrams have come since the last, and their bytes.
pub fn count_datagrams(address: &str) -> io::Result<()> {
    let socket = UdpSocket::bind(address)?;
    let mut datagram = vec![0; 1 << 16];
    let (mut count, mut bytes) = (0_usize, 0_usize);
    loop {
        let (length, sender) = socket.recv_from(&mut datagram)?;
        if datagram[..length] == *b"?" {
            socket.send_to(format!("{count} datagrams, {bytes} bytes").as_bytes(), sender)?;
            (count, bytes) = (0, 0);
        } else {
            count += 1;
            bytes += length;
        }
    }
}

/// Sends datagrams at once, and prints what [`count_datagrams`] has got of them.
pub fn burst(address: &str, count: usize, size: usize) -> io::Result<()> {
    let socket = datagram_client(address)?;
    for _ in 0..count {
        socket.send(&vec![b'x'; size])?;
    }
    print(question(&socket));
    Ok(())
}
