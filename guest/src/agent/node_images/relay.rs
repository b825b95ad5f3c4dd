//! Carries the kubelet's calls to containerd, and holds back each question for an image's status.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, Builder, Scope};

use anyhow::Result;

use super::cri;
use super::http2::{DATA, Frame, PREFACE, RST_STREAM};

struct Peer {
    socket: UnixStream,
    /// Keeps the frames of several threads apart.
    writing: Mutex<()>,
}

impl Peer {
    fn send(&self, frame: &Frame) -> io::Result<()> {
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        frame.write(&self.socket)
    }
}

struct Relay {
    kubelet: Peer,
    runtime: Peer,
    refresh: fn(&str) -> Result<()>,
}

impl Relay {
    fn pass_answers(&self) -> io::Result<Infallible> {
        let mut answers = BufReader::new(&self.runtime.socket);
        loop {
            self.kubelet.send(&Frame::read(&mut answers)?)?;
        }
    }

    /// Only a call's last DATA frame is held. Other calls overtake it, which HTTP/2 allows for DATA.
    fn pass_calls<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
    ) -> io::Result<Infallible> {
        let mut calls = BufReader::new(&self.kubelet.socket);
        let mut preface = [0; PREFACE.len()];
        calls.read_exact(&mut preface)?;
        (&self.runtime.socket).write_all(&preface)?;
        let mut unfinished: HashMap<u32, Option<String>> = HashMap::new();
        loop {
            let frame = Frame::read(&mut calls)?;
            if frame.kind == DATA {
                unfinished
                    .entry(frame.stream)
                    .or_insert_with(|| cri::image_in_question(&frame.payload));
            }
            let is_last = frame.kind == RST_STREAM || frame.ends_stream();
            let image = if is_last { unfinished.remove(&frame.stream).flatten() } else { None };
            match image {
                Some(image) if frame.kind == DATA => {
                    Builder::new().spawn_scoped(scope, move || self.release(&frame, &image))?;
                }
                _ => self.runtime.send(&frame)?,
            }
        }
    }

    /// If the image cannot be refreshed, the call fails: its answer would start the old image.
    fn release(&self, last_frame: &Frame, image: &str) -> io::Result<()> {
        if let Err(error) = (self.refresh)(image) {
            let cause = format!("Slipway cannot give this node the engine's {image}: {error:#}");
            eprintln!("{cause}");
            self.runtime.send(&Frame::cancel(last_frame.stream))?;
            self.kubelet.send(&cri::refusal(last_frame.stream, &cause))?;
        }
        // Also after a cancellation, so that both peers count the same bytes for flow control.
        self.runtime.send(last_frame)
    }

    fn close(&self) {
        for peer in [&self.kubelet, &self.runtime] {
            let _ = peer.socket.shutdown(Shutdown::Both);
        }
    }
}

/// Returns when either side has gone. `refresh` runs before containerd is asked for an image's status.
pub fn join(kubelet: UnixStream, runtime: UnixStream, refresh: fn(&str) -> Result<()>) {
    let peer = |socket| Peer { socket, writing: Mutex::new(()) };
    let relay = &Relay { kubelet: peer(kubelet), runtime: peer(runtime), refresh };
    thread::scope(|scope| {
        let answers = Builder::new().spawn_scoped(scope, || {
            let _ = relay.pass_answers();
            relay.close();
        });
        if answers.is_ok() {
            let _ = relay.pass_calls(scope);
        }
        relay.close();
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::super::http2::{END_STREAM, HEADERS};
    use super::*;

    /// The kubelet's end, and containerd's.
    fn connect(refresh: fn(&str) -> Result<()>) -> (UnixStream, UnixStream) {
        let (mut kubelet, from_kubelet) = UnixStream::pair().unwrap();
        let (mut runtime, to_runtime) = UnixStream::pair().unwrap();
        thread::spawn(move || join(from_kubelet, to_runtime, refresh));
        kubelet.write_all(PREFACE).unwrap();
        runtime.read_exact(&mut [0; PREFACE.len()]).unwrap();
        (kubelet, runtime)
    }

    fn call(stream: u32, payload: Vec<u8>) -> Frame {
        Frame { kind: DATA, flags: END_STREAM, stream, payload }
    }

    #[test]
    fn a_status_waits_for_the_refresh_and_other_calls_do_not() {
        static REFRESHED: Barrier = Barrier::new(2);
        let (kubelet, runtime) = connect(|_| {
            REFRESHED.wait();
            Ok(())
        });
        let (status, list) = (call(1, cri::request_for("app:dev")), call(3, vec![0; 5]));
        status.write(&kubelet).and_then(|()| list.write(&kubelet)).unwrap();
        assert_eq!(Frame::read(&runtime).unwrap(), list);
        list.write(&runtime).unwrap();
        assert_eq!(Frame::read(&kubelet).unwrap(), list);
        REFRESHED.wait();
        assert_eq!(Frame::read(&runtime).unwrap(), status);
        drop(runtime);
        assert!(Frame::read(&kubelet).is_err());
    }

    #[test]
    fn a_failed_refresh_fails_the_call_with_its_cause() {
        let (kubelet, runtime) = connect(|_| anyhow::bail!("no room"));
        call(5, cri::request_for("app:dev")).write(&kubelet).unwrap();
        assert_eq!(Frame::read(&runtime).unwrap(), Frame::cancel(5));
        let answer = Frame::read(&kubelet).unwrap();
        assert_eq!((answer.kind, answer.stream, answer.ends_stream()), (HEADERS, 5, true));
        assert!(answer.payload.ends_with(b"app:dev: no room"));
    }
}
