//! Chooses which of the pending futures drives the engine. No I/O.
//!
//! While replies arrive quickly, one future, the *leader*, keeps waking itself and makes progress for
//! all. The progress thread then stays asleep, and a thousand pending futures cost no more than one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::engine::result::OpId;

/// One poll in this many does not spin. A task whose replies all arrived during spins would never yield.
const POLLS_PER_YIELD: u32 = 32;
/// An executor has other work for its CPU, so an idle leader stops after the timeout divided by this.
/// That is still several times the cost of a hand-off to the progress thread and back.
const IDLE_TIMEOUT_DIVISOR: u32 = 10;

#[derive(Default)]
pub(super) struct PendingFutures {
    /// The operations that hold the waker of their future.
    pending: BTreeSet<OpId>,
    leader: Option<OpId>,
    /// The future that was last woken to become the leader, until it is polled.
    elected: Option<OpId>,
    /// Since when no future has been added or completed, and since when there has been no progress.
    leader_since: Option<Instant>,
    idle_since: Option<Instant>,
    poll_count: u32,
}

/// What makes progress for a pending future.
#[derive(Debug, PartialEq)]
pub(super) enum ProgressSource {
    OwnPolls,
    Leader,
    ProgressThread,
}

impl PendingFutures {
    /// Counts a poll of the future of `id`. Returns whether it may spin briefly.
    #[inline]
    pub(super) fn record_poll(&mut self, id: OpId) -> bool {
        self.poll_count = self.poll_count.wrapping_add(1);
        let is_first_poll = self.leader_since.is_none() && !self.pending.contains(&id);
        (is_first_poll || self.leader == Some(id))
            && !self.poll_count.is_multiple_of(POLLS_PER_YIELD)
    }

    /// The newest future becomes the leader, for at most `timeout`. Progress does not extend that,
    /// since it may be on behalf of another thread.
    pub(super) fn select_progress_source(
        &mut self,
        id: OpId,
        has_progressed: bool,
        now: Instant,
        timeout: Duration,
    ) -> ProgressSource {
        if self.pending.insert(id) && self.elected.take_if(|elected| *elected == id).is_none() {
            self.set_leader(Some(id));
        }
        if self.leader.is_some_and(|leader| leader != id) {
            return ProgressSource::Leader;
        }
        self.idle_since.take_if(|_| has_progressed);
        let [wait_time, idle_time] = [&mut self.leader_since, &mut self.idle_since]
            .map(|start| now - *start.get_or_insert(now));
        if self.leader.is_some()
            && wait_time < timeout
            && idle_time < timeout / IDLE_TIMEOUT_DIVISOR
        {
            return ProgressSource::OwnPolls;
        }
        self.set_leader(None);
        ProgressSource::ProgressThread
    }

    #[inline]
    fn set_leader(&mut self, leader: Option<OpId>) {
        (self.leader, self.leader_since, self.idle_since) = (leader, None, None);
    }

    /// Returns whether `id` was the leader.
    pub(super) fn remove(&mut self, id: OpId) -> bool {
        self.pending.remove(&id);
        self.elected.take_if(|elected| *elected == id);
        self.leader.take_if(|leader| *leader == id).is_some()
    }

    /// Restarts the leader's timeouts. If there is no leader, returns a new one, which must be woken.
    #[inline]
    pub(super) fn elect_leader(&mut self) -> Option<OpId> {
        let elected = if self.leader.is_none() { self.pending.pop_last() } else { None };
        self.set_leader(self.leader.or(elected));
        self.elected = elected.or(self.elected);
        elected
    }
}

#[cfg(test)]
mod tests {
    use super::ProgressSource::*;
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(100);

    /// Polls the future of `id` without progress, `seconds` after `start`.
    fn poll(futures: &mut PendingFutures, id: u32, start: Instant, seconds: u64) -> ProgressSource {
        futures.select_progress_source(
            OpId(id),
            false,
            start + Duration::from_secs(seconds),
            TIMEOUT,
        )
    }

    #[test]
    fn newest_future_is_leader_until_idle_timeout() {
        let (mut futures, start) = (PendingFutures::default(), Instant::now());
        let polls = [(0, 0), (1, 5), (0, 6), (1, 14), (1, 15), (0, 15), (2, 16)];
        assert_eq!(
            polls.map(|(id, seconds)| poll(&mut futures, id, start, seconds)),
            [OwnPolls, OwnPolls, Leader, OwnPolls, ProgressThread, ProgressThread, OwnPolls]
        );
    }

    #[test]
    fn progress_resets_idle_timeout_but_not_total_timeout() {
        let (mut futures, start) = (PendingFutures::default(), Instant::now());
        let poll = |seconds| {
            futures.select_progress_source(
                OpId(0),
                true,
                start + Duration::from_secs(seconds),
                TIMEOUT,
            )
        };
        assert_eq!(
            [0, 50, 99, 100, 101].map(poll),
            [OwnPolls, OwnPolls, OwnPolls, ProgressThread, ProgressThread]
        );
    }

    #[test]
    fn each_future_is_elected_once() {
        let (mut futures, start) = (PendingFutures::default(), Instant::now());
        (0..4).for_each(|id| assert_eq!(poll(&mut futures, id, start, 0), OwnPolls));
        assert!(!futures.remove(OpId(2)));
        assert_eq!(futures.elect_leader(), None);
        for (removed, next) in [(3, Some(1)), (1, Some(0)), (0, None)] {
            assert!(futures.remove(OpId(removed)));
            assert_eq!(futures.elect_leader(), next.map(OpId));
        }
    }

    #[test]
    fn newer_future_replaces_elected_leader() {
        for (newer, source) in [(None, OwnPolls), (Some(2), Leader)] {
            let (mut futures, start) = (PendingFutures::default(), Instant::now());
            (0..2).for_each(|id| assert_eq!(poll(&mut futures, id, start, 0), OwnPolls));
            futures.remove(OpId(1));
            assert_eq!(futures.elect_leader(), Some(OpId(0)));
            newer.into_iter().for_each(|id| assert_eq!(poll(&mut futures, id, start, 0), OwnPolls));
            assert_eq!(poll(&mut futures, 0, start, 0), source);
        }
    }

    #[test]
    fn periodic_polls_do_not_spin() {
        let mut futures = PendingFutures::default();
        let yields = (0..2 * POLLS_PER_YIELD).filter(|_| !futures.record_poll(OpId(0)));
        assert_eq!(yields.count(), 2);
    }

    #[test]
    fn only_leader_spins_after_unsuccessful_poll() {
        let mut futures = PendingFutures::default();
        poll(&mut futures, 0, Instant::now(), 0);
        assert_eq!([0, 1].map(|id| futures.record_poll(OpId(id))), [true, false]);
    }
}
