//! Runs the stack for a hypervisor that sends each frame as a datagram.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use crate::{Config, MAX_FRAME_BYTES, Stack};

/// The MTU is large because each frame costs a system call on both sides, and a datagram socket has
/// no segmentation offload.
pub const MTU: u16 = 65_520;
/// macOS reports a full socket as writable, so the only way to find room is to retry.
const RETRY_PAUSE: Duration = Duration::from_micros(200);
/// After this many frames from the guest, the replies are sent.
const FRAMES_AT_ONCE: usize = 64;

fn must_wait(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        || error.raw_os_error() == Some(libc::ENOBUFS)
}

/// Serves the guest at the other end of `cable`, until that is closed.
pub fn serve(config: &Config, cable: &UnixDatagram) -> io::Result<Infallible> {
    let reserve = crate::DescriptorReserve::of_this_process();
    let mut stack = Stack::with_mtu(config, false, MTU.into())?.leaving(reserve);
    let mut frame = vec![0; MAX_FRAME_BYTES];
    cable.set_nonblocking(true)?;
    stack.wake_for(cable)?;
    let mut pause = Some(Duration::ZERO);
    loop {
        pause = stack.poll_within(pause)?;
        while let Some(next) = stack.peek_frame() {
            match cable.send(&next.bytes) {
                Ok(_) => drop(stack.take_frame()),
                Err(error) if must_wait(&error) => {
                    pause = Some(RETRY_PAUSE);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        for _ in 0..FRAMES_AT_ONCE {
            match cable.recv(&mut frame) {
                Ok(length) => stack.receive(&frame[..length]),
                Err(error) if must_wait(&error) => break,
                Err(error) => return Err(error),
            }
            pause = Some(Duration::ZERO);
        }
        if stack.has_waiting_work() {
            pause = Some(Duration::ZERO);
        }
    }
}
