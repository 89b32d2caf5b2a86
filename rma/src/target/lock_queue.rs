//! The queue of `LOCK` requests at a target. It grants the epoch lock in FIFO order.
//!
//! There is one exception. Readers that each hold one target's lock and request another's, as under
//! `lock_all`, could deadlock through the writers that are queued ahead of them. So after
//! [`READER_BYPASS_DELAY`] such a *nested* reader bypasses the queue and joins the current readers.
//! [`BypassThrottle`] keeps that from starving writers.

use std::collections::VecDeque;
use std::time::Instant;

use farside_core::Rank;
use rustc_hash::FxHashSet;

use super::bypass::{BypassThrottle, READER_BYPASS_DELAY};
use crate::shared::{LockWords, OwnerBit};

#[derive(Default)]
pub(super) struct LockQueue {
    waiters: VecDeque<Waiter>,
    /// The origins that share the `ENGINE` bit of the lock word.
    holders: FxHashSet<Rank>,
    /// Whether any waiter may have a `bypass_deadline`. If not, frames skip the search of
    /// `waiters`.
    has_nested_waiters: bool,
    /// The holders that bypassed the writer at the head of the queue.
    bypassers: FxHashSet<Rank>,
    /// Created at the first bypass of that writer.
    throttle: Option<BypassThrottle>,
}

#[derive(Clone, Copy)]
pub(super) struct Waiter {
    pub(super) rank: Rank,
    /// The origin's operation, which the grant completes.
    pub(super) id: u32,
    pub(super) is_exclusive: bool,
    /// For a nested reader: the time from which it may bypass a writer.
    bypass_deadline: Option<Instant>,
}

impl LockQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn iter_holders(&self) -> impl Iterator<Item = Rank> {
        self.holders.iter().copied()
    }

    pub(super) fn iter_waiters(&self) -> impl DoubleEndedIterator<Item = Rank> {
        self.waiters.iter().map(|waiter| waiter.rank)
    }

    pub(super) fn push_waiter(&mut self, rank: Rank, id: u32, is_exclusive: bool) {
        self.waiters.push_back(Waiter { rank, id, is_exclusive, bypass_deadline: None });
    }

    /// Grants the lock to the head of the queue if the lock word allows, or else to a bypassing
    /// reader.
    pub(super) fn grant_next(&mut self, locks: LockWords) -> Option<Waiter> {
        let Some(&head) = self.waiters.front() else {
            locks.set_queued(false);
            self.has_nested_waiters = false;
            self.reset_bypass();
            return None;
        };
        if !locks.try_grant(head.is_exclusive) {
            // A local origin that unlocks after this sends `LOCK_RELEASED`. The retry sees an
            // earlier unlock.
            locks.set_queued(true);
            if !locks.try_grant(head.is_exclusive) {
                return if self.has_nested_waiters { self.grant_bypass(locks) } else { None };
            }
        }
        self.reset_bypass();
        self.holders.insert(head.rank);
        self.waiters.pop_front()
    }

    fn grant_bypass(&mut self, locks: LockWords) -> Option<Waiter> {
        let now = Instant::now();
        let may_bypass =
            |waiter: &Waiter| waiter.bypass_deadline.is_some_and(|deadline| deadline <= now);
        let index = self.waiters.iter().position(may_bypass)?;
        // While an earlier holder remains, the writer would wait even without any bypass.
        let delays_writer =
            self.holders.len() == self.bypassers.len() && !locks.is_held_by_any_local_origin();
        let throttle = self.throttle.as_mut().filter(|_| delays_writer);
        if throttle.is_some_and(|throttle| !throttle.try_admit(now)) || !locks.try_grant(false) {
            return None;
        }
        self.throttle.get_or_insert_with(|| BypassThrottle::new(now));
        self.holders.insert(self.waiters[index].rank);
        self.bypassers.insert(self.waiters[index].rank);
        self.waiters.remove(index)
    }

    fn reset_bypass(&mut self) {
        if self.throttle.take().is_some() {
            self.bypassers.clear();
        }
    }

    /// Whether a waiter could be granted the lock without any further frame, when its deadline
    /// passes.
    pub(super) fn depends_on_time(&self, locks: LockWords) -> bool {
        self.has_nested_waiters
            && self.waiters.iter().any(|waiter| waiter.bypass_deadline.is_some())
            && !locks.is_exclusive()
    }

    pub(super) fn remove_holder(&mut self, locks: LockWords, rank: Rank) {
        self.bypassers.remove(&rank);
        if self.holders.remove(&rank) && self.holders.is_empty() {
            locks.unlock(OwnerBit::ENGINE);
        }
    }

    pub(super) fn is_held_by(&self, rank: Rank) -> bool {
        self.holders.contains(&rank)
    }

    /// If `rank` waits for a shared lock, lets it bypass writers after `READER_BYPASS_DELAY`.
    pub(super) fn mark_nested(&mut self, rank: Rank) {
        if let Some(reader) =
            self.waiters.iter_mut().rfind(|waiter| waiter.rank == rank && !waiter.is_exclusive)
        {
            reader.bypass_deadline.get_or_insert_with(|| Instant::now() + READER_BYPASS_DELAY);
            self.has_nested_waiters = true;
        }
    }

    pub(super) fn remove_waiter(&mut self, rank: Rank) {
        self.waiters.retain(|waiter| waiter.rank != rank);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn reader_does_not_bypass_a_queued_writer() {
        let words: [AtomicU64; LockWords::WORD_COUNT] = Default::default();
        let (locks, mut queue) = (LockWords::new(&words), LockQueue::default());
        for (rank, is_exclusive) in [(0, false), (1, false), (2, true), (3, false)] {
            queue.push_waiter(Rank(rank), 0, is_exclusive);
        }
        let mut release_and_grant = |released: &[u32]| {
            released.iter().for_each(|&rank| queue.remove_holder(locks, Rank(rank)));
            std::iter::from_fn(|| queue.grant_next(locks))
                .map(|waiter| waiter.rank.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(release_and_grant(&[]), [0, 1]);
        assert!(!locks.try_lock(OwnerBit::for_slot(0), false, 1));
        assert_eq!(release_and_grant(&[0]), []);
        assert_eq!(release_and_grant(&[1]), [2]);
        assert_eq!(release_and_grant(&[2]), [3]);
        assert!(locks.try_lock(OwnerBit::for_slot(0), false, 1));
    }

    #[test]
    fn nested_reader_bypasses_a_queued_writer_after_its_deadline() {
        let words: [AtomicU64; LockWords::WORD_COUNT] = Default::default();
        let (locks, mut queue) = (LockWords::new(&words), LockQueue::default());
        assert!(locks.try_lock(OwnerBit::for_slot(0), false, 0));
        for (rank, is_exclusive) in [(1, true), (2, false), (3, false)] {
            queue.push_waiter(Rank(rank), 0, is_exclusive);
        }
        queue.mark_nested(Rank(3));
        assert!(queue.depends_on_time(locks));
        *queue.waiters[2].bypass_deadline.as_mut().unwrap() -= READER_BYPASS_DELAY;
        assert_eq!(queue.grant_next(locks).map(|waiter| waiter.rank), Some(Rank(3)));
        assert!(queue.grant_next(locks).is_none());
        assert!(queue.iter_waiters().eq([Rank(1), Rank(2)]));
    }
}
