//! The sizes of the host's socket buffers.

use std::os::fd::AsFd;

use socket2::SockRef;

const BUFFER_BYTES: usize = 256 << 10;

/// A Mac gives a Unix socket 8 KiB each way, and sends no datagram that is longer than its buffer of
/// 9 KiB. Linux's are large enough. An accepted socket has the sizes of its listener.
pub fn enlarge_buffers(socket: &impl AsFd) {
    if cfg!(target_os = "macos") {
        // It works without.
        let _ = SockRef::from(socket).set_send_buffer_size(BUFFER_BYTES);
        let _ = SockRef::from(socket).set_recv_buffer_size(BUFFER_BYTES);
    }
}
