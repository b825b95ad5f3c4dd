//! Both ends of TCP traffic, for the benchmark and for tests.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const STREAM_TIME: Duration = Duration::from_secs(4);
const BLOCK_BYTES: usize = 256 << 10;
pub const CROWD: usize = 1000;
const BYTES_FOR_EACH: u32 = 32 << 10;

fn allow_many_descriptors() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

fn pour(mut stream: &TcpStream) -> io::Result<()> {
    let start = Instant::now();
    let block = vec![1; BLOCK_BYTES];
    while start.elapsed() < STREAM_TIME {
        stream.write_all(&block)?;
    }
    stream.shutdown(Shutdown::Write)
}

fn drain(mut stream: &TcpStream) -> io::Result<u64> {
    let mut block = vec![0; BLOCK_BYTES];
    let mut total = 0;
    while let count @ 1.. = stream.read(&mut block)? {
        total += count as u64;
    }
    Ok(total)
}

/// A client's first byte says what it wants.
fn answer(mut client: &TcpStream) -> io::Result<()> {
    let mut request = [0];
    client.read_exact(&mut request)?;
    match &request {
        b"<" => pour(client),
        b"?" => io::copy(&mut { client }, &mut client).map(drop),
        b">" => client.write_all(&drain(client)?.to_le_bytes()),
        _ => {
            let mut all = Vec::new();
            client.read_to_end(&mut all)?;
            client.write_all(&all)
        }
    }
}

pub fn serve(listener: &TcpListener) -> Result<()> {
    allow_many_descriptors()?;
    nix::sys::socket::listen(listener, nix::sys::socket::Backlog::MAXCONN)?;
    for client in listener.incoming() {
        let client = client?;
        thread::spawn(move || answer(&client));
    }
    Ok(())
}

/// Opens `count` connections at once, and checks that each gets its own bytes echoed.
pub fn crowd(server: SocketAddr, count: usize, while_open: impl FnOnce()) -> Result<()> {
    allow_many_descriptors()?;
    let payload = |index: usize| -> Vec<u8> {
        (0..BYTES_FOR_EACH / 4).flat_map(|at| (at << 16 | index as u32).to_le_bytes()).collect()
    };
    let mut streams =
        (0..count).map(|_| TcpStream::connect(server)).collect::<io::Result<Vec<_>>>()?;
    for (index, stream) in streams.iter_mut().enumerate() {
        stream.write_all(&[b"e", &payload(index)[..]].concat())?;
    }
    while_open();
    streams.iter().try_for_each(|stream| stream.shutdown(Shutdown::Write))?;
    for (index, stream) in streams.iter_mut().enumerate() {
        let mut echo = Vec::new();
        stream.read_to_end(&mut echo)?;
        ensure!(
            echo == payload(index),
            "connection {index} got back {} bytes, or others",
            echo.len()
        );
    }
    Ok(())
}

/// How often `work` can be done in a second.
fn rate(mut work: impl FnMut() -> io::Result<()>) -> Result<f64> {
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < STREAM_TIME / 2 {
        work()?;
        count += 1;
    }
    Ok(f64::from(count) / start.elapsed().as_secs_f64())
}

/// `up` and `down` return MiB for each second, as the receiver counts them; `crowd` returns seconds. `ping`
/// and `dial` return how many round trips, or connections with one, there are in a second.
pub fn run(kind: &str, server: SocketAddr) -> Result<f64> {
    let start = Instant::now();
    let dial = |request: &[u8]| -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(server)?;
        stream.write_all(request)?;
        Ok(stream)
    };
    let bytes = match kind {
        "crowd" => return crowd(server, CROWD, || {}).map(|()| start.elapsed().as_secs_f64()),
        "ping" => {
            let stream = dial(b"?")?;
            stream.set_nodelay(true)?;
            return rate(|| {
                (&stream).write_all(b".").and_then(|()| (&stream).read_exact(&mut [0]))
            });
        }
        "dial" => return rate(|| dial(b"?.")?.read_exact(&mut [0])),
        "down" => drain(&dial(b"<")?)?,
        "up" => {
            let mut stream = dial(b">")?;
            let mut count = [0; 8];
            pour(&stream)?;
            stream.read_exact(&mut count)?;
            u64::from_le_bytes(count)
        }
        _ => bail!("the kinds are up, down, ping, dial and crowd"),
    };
    Ok(bytes as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64())
}
