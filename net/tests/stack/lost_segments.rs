//! A guest that is short of memory drops segments for which it had offered room.

use std::io::Write;
use std::time::{Duration, Instant};

use slipway_net::{Config, Stack};
use smoltcp::wire::{TcpPacket, TcpSeqNumber};

use crate::{ip_frame, listen};

/// With no `ack`, it is a SYN.
fn segment(port: u16, ack: Option<TcpSeqNumber>, window: u16) -> Vec<u8> {
    let mut segment = TcpPacket::new_unchecked([0; 20]);
    segment.set_src_port(2000);
    segment.set_dst_port(port);
    segment.set_header_len(20);
    segment.set_seq_number(TcpSeqNumber(ack.is_some().into()));
    segment.set_syn(ack.is_none());
    segment.set_ack(ack.is_some());
    segment.set_ack_number(ack.unwrap_or_default());
    segment.set_window_len(window);
    ip_frame(6, &segment.into_inner())
}

/// The sequence number of the next segment that `is_wanted`. The limit is there to end a broken
/// run.
fn await_segment(stack: &mut Stack, is_wanted: impl Fn(TcpPacket<&[u8]>) -> bool) -> TcpSeqNumber {
    let start = Instant::now();
    loop {
        stack.poll().unwrap();
        while let Some(frame) = stack.take_frame() {
            let segment = || TcpPacket::new_unchecked(&frame.bytes[34..]);
            if is_wanted(segment()) {
                return segment().seq_number();
            }
        }
        assert!(start.elapsed() < Duration::from_secs(60), "the connection has stalled");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn what_was_dropped_as_the_window_closed_is_sent_again() {
    let (listener, port) = listen();
    let mut stack = Stack::new(&Config::default(), false).unwrap();
    stack.receive(&segment(port, None, 20_000));
    let first = await_segment(&mut stack, |segment| segment.syn()) + 1;
    stack.receive(&segment(port, Some(first), 20_000));
    let mut server = listener.accept().unwrap().0;
    server.write_all(&[7; 20_000]).unwrap();
    await_segment(&mut stack, |segment| {
        segment.seq_number() + segment.segment_len() == first + 20_000
    });

    stack.receive(&segment(port, Some(first + 1000), 0));
    stack.receive(&segment(port, Some(first + 1000), 3000));
    await_segment(&mut stack, |segment| {
        segment.seq_number() == first + 1000 && segment.segment_len() > 1
    });
}
