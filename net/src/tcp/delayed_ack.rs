//! Acknowledges a stream of large segments a few at a time, since each acknowledgement interrupts
//! the guest. smoltcp's delayed ACK does not help: it fires after two MTUs of data, which every
//! large segment exceeds.

use std::time::{Duration, Instant};

/// A sender of such segments has a congestion window with room for more.
const LARGE_SEGMENT_BYTES: usize = 32 << 10;
const MAX_BYTES: usize = 192 << 10;
const MAX_DELAY: Duration = Duration::from_millis(1);

/// The number of unacknowledged bytes, and the deadline for acknowledging them.
#[derive(Default)]
pub(super) struct DelayedAck(Option<(usize, Instant)>);

impl DelayedAck {
    pub fn note_segment(&mut self, length: usize, now: Instant) {
        let (bytes, _) = self.0.get_or_insert((0, now + MAX_DELAY));
        *bytes =
            bytes.saturating_add(if length < LARGE_SEGMENT_BYTES { MAX_BYTES } else { length });
    }

    /// How much longer the acknowledgement can wait. After `None` it must be sent.
    pub fn remaining(&mut self, may_wait: bool, now: Instant) -> Option<Duration> {
        self.0 = self.0.filter(|(bytes, due)| may_wait && *bytes < MAX_BYTES && now < *due);
        self.0.map(|(_, due)| due - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_large_segments_wait_and_not_for_long() {
        let now = Instant::now();
        let wait_after = |segments: &[usize], later: Duration| {
            let mut ack = DelayedAck::default();
            segments.iter().for_each(|length| ack.note_segment(*length, now));
            ack.remaining(true, now + later)
        };
        assert_eq!(wait_after(&[65_000; 3], Duration::ZERO), Some(MAX_DELAY));
        assert_eq!(wait_after(&[65_000], MAX_DELAY), None);
        for segments in [&[][..], &[65_000; 4], &[65_000, 100], &[100, 65_000]] {
            assert_eq!(wait_after(segments, Duration::ZERO), None);
        }
    }
}
