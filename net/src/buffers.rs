//! The sizes of the host's socket buffers.

use std::os::fd::AsFd;

use socket2::SockRef;

const BUFFER_BYTES: usize = 256 << 10;

/// Enlarges a socket's buffers on macOS, which gives a Unix socket 8 KiB each way and sends no
/// datagram longer than its 9 KiB buffer. Linux's defaults are large enough. An accepted socket
/// inherits its listener's sizes.
pub fn enlarge_buffers(socket: &impl AsFd) {
    if cfg!(target_os = "macos") {
        // Errors are ignored, because the socket also works with the default sizes.
        let _ = SockRef::from(socket).set_send_buffer_size(BUFFER_BYTES);
        let _ = SockRef::from(socket).set_recv_buffer_size(BUFFER_BYTES);
    }
}
