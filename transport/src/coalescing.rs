//! Detects bursts of sends, which are coalesced. A single send is not, since a peer may wait for
//! it.

use std::time::{Duration, Instant};

/// A send within this time of the last transmission, with no poll in between, continues a burst.
const MAX_BURST_GAP: Duration = Duration::from_micros(20);

/// A burst starts after `MIN_TRANSMISSIONS` transmissions with no poll in between.
#[derive(Default)]
pub(crate) struct BurstDetector<const MIN_TRANSMISSIONS: u32> {
    /// The transport's poll count at the last transmission.
    poll_count: u64,
    /// The number of transmissions at that poll count.
    transmission_count: u32,
    last_transmission_time: Option<Instant>,
}

impl<const MIN_TRANSMISSIONS: u32> BurstDetector<MIN_TRANSMISSIONS> {
    #[inline]
    pub(crate) fn in_burst(&self, poll_count: u64) -> bool {
        self.poll_count == poll_count
            && self.last_transmission_time.is_some_and(|last_transmission_time| {
                last_transmission_time.elapsed() < MAX_BURST_GAP
            })
    }

    #[inline]
    pub(crate) fn record_transmission(&mut self, poll_count: u64) {
        let is_consecutive = std::mem::replace(&mut self.poll_count, poll_count) == poll_count;
        self.transmission_count =
            if is_consecutive { self.transmission_count.saturating_add(1) } else { 1 };
        self.last_transmission_time =
            (self.transmission_count >= MIN_TRANSMISSIONS).then(Instant::now);
    }
}
