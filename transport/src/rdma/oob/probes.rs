//! When to probe the peers whose socket is released. No I/O.
//!
//! The failure detector finds nearly all exits sooner. Probes cover the rest, such as a broken path
//! between just two ranks. A pair's period is proportional to the number of probed peers at its
//! busier end, so that a rank makes and accepts about one probe per interval in a job of any size.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use crate::Rank;
use crate::connect::ConnectionId;

/// The interval is the keepalive timeout divided by this, like that of TCP's keepalive probes.
const INTERVALS_PER_TIMEOUT: u32 = 5;
const MAX_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct ProbeSchedule {
    interval: Duration,
    /// The due time, and the fields of the `ConnectionId` to dial.
    entries: BinaryHeap<Reverse<(Instant, Rank, u32)>>,
    /// Spaces out overdue probes, as after this rank was stopped.
    earliest_time: Option<Instant>,
}

impl ProbeSchedule {
    pub(super) fn new(keepalive_timeout: Duration) -> Self {
        let interval = (keepalive_timeout / INTERVALS_PER_TIMEOUT).min(MAX_INTERVAL);
        Self { interval, ..Self::default() }
    }

    pub(super) fn add(&mut self, id: ConnectionId, probed_peer_count: u32, now: Instant) {
        self.entries.push(Reverse((now + self.interval * probed_peer_count, id.peer, id.channel)));
    }

    pub(super) fn get_next_time(&self) -> Option<Instant> {
        let Reverse((time, ..)) = self.entries.peek()?;
        Some(*time).max(self.earliest_time)
    }

    /// Returns whether the first entry is due. If so, no other is for one interval.
    pub(super) fn take_due(&mut self, now: Instant) -> bool {
        let is_due = self.get_next_time().is_some_and(|time| time <= now);
        if is_due {
            self.earliest_time = Some(now + self.interval);
        }
        is_due
    }

    pub(super) fn pop(&mut self) -> Option<ConnectionId> {
        self.entries.pop().map(|Reverse((_, peer, channel))| ConnectionId { peer, channel })
    }

    /// Removes entries from the front for as long as `is_stale` holds.
    pub(super) fn discard_while(&mut self, is_stale: impl Fn(ConnectionId) -> bool) {
        while let Some(&Reverse((_, peer, channel))) = self.entries.peek()
            && is_stale(ConnectionId { peer, channel })
        {
            self.entries.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn period_grows_with_the_peer_count_and_overdue_probes_are_spaced() {
        let (mut schedule, start) = (ProbeSchedule::new(Duration::from_secs(15)), Instant::now());
        for (peer, peer_count) in [(1, 1000), (2, 1), (3, 2)] {
            schedule.add(Rank(peer).into(), peer_count, start);
        }
        let probed_peers = [2, 100, 102, 103, 2999, 3000].map(|seconds| {
            let is_due = schedule.take_due(start + Duration::from_secs(seconds));
            is_due.then(|| schedule.pop().unwrap().peer.0)
        });
        assert_eq!(probed_peers, [None, Some(2), None, Some(3), None, Some(1)]);
    }
}
