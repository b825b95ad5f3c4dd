//! Carries a stream with half-closes over a transport that can only be closed completely.
//!
//! Docker's clients half-close while they still wait for output, and Apple does not document that
//! its vsock passes that on. A frame is a little-endian `u32` length and that many bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

const MAX_FRAME_BYTES: usize = 64 << 10;
/// Special lengths: the sender has finished writing, or the reader on its side has gone.
const END: u32 = 0;
const DEAF: u32 = u32::MAX;
const STACK_BYTES: usize = 256 << 10;

/// Which end closes the carrier. The other end waits for that, so no data in flight is lost.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Closes,
    Waits,
}

struct Relay<'a> {
    plain: &'a UnixStream,
    carrier: &'a UnixStream,
    side: Side,
    sending: Mutex<()>,
    one_half_has_ended: AtomicBool,
}

/// Returns when both directions have ended, or the carrier has.
pub fn join(plain: &UnixStream, carrier: &UnixStream, side: Side) {
    let relay =
        Relay { plain, carrier, side, sending: Mutex::new(()), one_half_has_ended: false.into() };
    thread::scope(|scope| {
        let sender = thread::Builder::new().stack_size(STACK_BYTES);
        if sender.spawn_scoped(scope, || relay.send()).is_ok() {
            let _ = relay.receive();
        }
        // macOS refuses to shut down both halves if one has been.
        for (stream, half) in
            [(plain, Shutdown::Write), (plain, Shutdown::Read), (carrier, Shutdown::Write)]
        {
            let _ = stream.shutdown(half);
        }
    });
}

impl Relay<'_> {
    fn end_half(&self) {
        if self.one_half_has_ended.swap(true, Ordering::SeqCst) && self.side == Side::Closes {
            let _ = self.carrier.shutdown(Shutdown::Both);
        }
    }

    fn send(&self) {
        let mut plain = self.plain;
        let mut carrier = self.carrier;
        let mut frame = vec![0; 4 + MAX_FRAME_BYTES];
        loop {
            let length = match plain.read(&mut frame[4..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                read => read.unwrap_or(END as usize),
            };
            frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
            let _turn = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
            if carrier.write_all(&frame[..4 + length]).is_err() || length == END as usize {
                return self.end_half();
            }
        }
    }

    fn receive(&self) -> io::Result<()> {
        let mut plain = self.plain;
        let mut carrier = self.carrier;
        let mut head = [0; 4];
        let mut buffer = vec![0; MAX_FRAME_BYTES];
        let mut has_told = false;
        loop {
            carrier.read_exact(&mut head)?;
            match u32::from_le_bytes(head) {
                END => {
                    let _ = plain.shutdown(Shutdown::Write);
                    self.end_half();
                }
                DEAF => drop(plain.shutdown(Shutdown::Read)),
                length => {
                    let bytes = buffer.get_mut(..length as usize).ok_or(ErrorKind::InvalidData)?;
                    carrier.read_exact(bytes)?;
                    // Do not block on the lock: the sender may be stuck until more is read here.
                    if !has_told
                        && plain.write_all(bytes).is_err()
                        && let Ok(_turn) = self.sending.try_lock()
                    {
                        has_told = carrier.write_all(&DEAF.to_le_bytes()).is_ok();
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives `talk` the two far ends, and returns when the relays have ended.
    fn across(talk: impl FnOnce(UnixStream, UnixStream)) {
        let [(client, near), (one, other), (far, server)] =
            [(); 3].map(|()| UnixStream::pair().unwrap());
        thread::scope(|scope| {
            scope.spawn(move || join(&near, &one, Side::Waits));
            scope.spawn(move || join(&far, &other, Side::Closes));
            talk(client, server);
        });
    }

    #[test]
    fn an_answer_can_follow_the_end_of_its_question() {
        let bytes: Vec<u8> = (0..1 << 20).map(|at| (at % 251) as u8).collect();
        across(|mut client, mut server| {
            let echo = thread::spawn(move || {
                let mut question = Vec::new();
                server.read_to_end(&mut question).and_then(|_| server.write_all(&question))
            });
            client.write_all(&bytes).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
            let mut answer = Vec::new();
            client.read_to_end(&mut answer).unwrap();
            assert!(answer == bytes && echo.join().unwrap().is_ok());
        });
    }

    #[test]
    fn a_writer_learns_that_its_reader_has_gone() {
        for from_the_client in [true, false] {
            across(|client, server| {
                let (mut writer, reader) =
                    if from_the_client { (client, server) } else { (server, client) };
                drop(reader);
                assert!(io::copy(&mut io::repeat(1), &mut writer).is_err());
            });
        }
    }

    #[test]
    fn an_oversized_frame_ends_the_stream() {
        let [(mut client, near), (one, mut hostile)] =
            [(); 2].map(|()| UnixStream::pair().unwrap());
        hostile.write_all(&(1_u32 << 30).to_le_bytes()).unwrap();
        join(&near, &one, Side::Waits);
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
}
