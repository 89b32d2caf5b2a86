//! A window's two locks at one target: the epoch lock and the accumulate lock. Each is a word that
//! identifies its owners, so that the target can release it for a rank that has died.
//!
//! | Bits of the epoch lock word | Meaning |
//! |---|---|
//! | 0 to 59 | The local origin with that lock slot holds the lock. It sets its bit by CAS. |
//! | 60, [`OwnerBit::ENGINE`] | The target's engine has granted the lock to one or more origins |
//! | 61, `RESERVED` | A [`LocalWaiter`] is next. The CAS of other local origins fails. |
//! | 62, `QUEUED` | A request is in the target's queue or in flight. Only the engine may grant the lock. |
//! | 63, `EXCLUSIVE` | The only owner holds the lock exclusively |
//!
//! `RESERVED` affects only the order of acquisitions. So it needs no owner: the target clears it
//! whenever a local origin exits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use farside_core::Rank;

/// The number of local origins that can map a window. Further ones use active messages.
pub(crate) const MAX_LOCK_SLOTS: usize = 60;
const RESERVED: u64 = 1 << 61;
const QUEUED: u64 = 1 << 62;
const EXCLUSIVE: u64 = 1 << 63;
const OWNER_MASK: u64 = RESERVED - 1;
/// This many CAS attempts take about as long as a round trip to the target.
pub(crate) const SPIN_COUNT: usize = 100;
/// The attempts on a contended accumulate lock, and the spin hints before each. Every attempt takes
/// the lock's cache line from its holder, which meanwhile completes several operations.
const ACCUMULATE_RETRY_COUNT: usize = 12;
const ACCUMULATE_BACKOFF: usize = 16;

/// The bit of a lock slot, or of the target's engine, in a lock word.
#[derive(Clone, Copy)]
pub(crate) struct OwnerBit(u64);

impl OwnerBit {
    pub(crate) const ENGINE: Self = Self(1 << MAX_LOCK_SLOTS);

    pub(crate) fn for_slot(lock_slot: usize) -> Self {
        assert!(lock_slot < MAX_LOCK_SLOTS);
        Self(1 << lock_slot)
    }
}

/// A blocking lock call that polls the lock word.
pub(crate) struct LocalWaiter {
    is_exclusive: bool,
    may_reserve: bool,
    has_reservation: bool,
}

impl LocalWaiter {
    pub(crate) fn new(is_exclusive: bool) -> Self {
        Self { is_exclusive, may_reserve: false, has_reservation: false }
    }

    pub(crate) fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    pub(crate) fn has_reservation(&self) -> bool {
        self.has_reservation
    }

    /// Makes each later attempt that fails try to set `RESERVED`.
    pub(crate) fn allow_reservation(&mut self) {
        self.may_reserve = true;
    }
}

/// Why an attempt of a [`LocalWaiter`] has failed.
#[derive(Debug, PartialEq)]
pub(crate) enum Contention {
    /// Another origin holds the lock or has reserved it.
    Held,
    /// Requests are in the target's queue.
    Queued,
}

/// Releases the accumulate lock when it is dropped.
pub(crate) struct AccumulateGuard<'a>(&'a AtomicU64);

impl Drop for AccumulateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LockWords<'a> {
    epoch: &'a AtomicU64,
    /// Zero, or 1 + the rank whose writes may be incomplete. It is in the cache line of `epoch`.
    poison: &'a AtomicU64,
    /// The number of group fences that the target has completed. It is in that line too.
    fence_count: &'a AtomicU64,
    accumulate: &'a AtomicU64,
}

impl<'a> LockWords<'a> {
    /// One cache line for each of the two locks.
    pub(crate) const WORD_COUNT: usize = 16;

    #[inline]
    pub(crate) fn new(words: &'a [AtomicU64]) -> Self {
        let words = &words[..Self::WORD_COUNT];
        Self { epoch: &words[0], poison: &words[1], fence_count: &words[2], accumulate: &words[8] }
    }

    /// Tries to acquire the epoch lock for a local origin: with one CAS that expects no owner, and
    /// then up to `retry_count` more times. It fails while `QUEUED` or `RESERVED` is set.
    #[inline(always)]
    pub(crate) fn try_lock(self, owner: OwnerBit, is_exclusive: bool, retry_count: usize) -> bool {
        let locked_word = owner.0 | if is_exclusive { EXCLUSIVE } else { 0 };
        self.epoch.compare_exchange(0, locked_word, SeqCst, Relaxed).is_ok()
            || (retry_count > 0 && self.try_lock_contended(owner, is_exclusive, retry_count))
    }

    fn try_lock_contended(self, owner: OwnerBit, is_exclusive: bool, retry_count: usize) -> bool {
        for _ in 0..retry_count {
            if self.try_add_owner(owner, is_exclusive, QUEUED | RESERVED, 0).is_ok() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// One attempt of `waiter` to acquire the epoch lock.
    pub(crate) fn poll_lock(
        self,
        owner: OwnerBit,
        waiter: &mut LocalWaiter,
    ) -> Result<(), Contention> {
        let own_reservation = if waiter.has_reservation { RESERVED } else { 0 };
        let conflict_mask = (QUEUED | RESERVED) & !own_reservation;
        let Err(word) =
            self.try_add_owner(owner, waiter.is_exclusive, conflict_mask, own_reservation)
        else {
            waiter.has_reservation = false;
            return Ok(());
        };
        if word & QUEUED != 0 {
            return Err(Contention::Queued);
        }
        if waiter.may_reserve && word & RESERVED == 0 {
            waiter.has_reservation = self.epoch.fetch_or(RESERVED, Relaxed) & RESERVED == 0;
        }
        Err(Contention::Held)
    }

    pub(crate) fn clear_reservation(self) {
        self.epoch.fetch_and(!RESERVED, Relaxed);
    }

    /// Tries to acquire the epoch lock for a request in the engine's queue, ignoring `QUEUED` and
    /// `RESERVED`.
    pub(crate) fn try_grant(self, is_exclusive: bool) -> bool {
        self.try_add_owner(OwnerBit::ENGINE, is_exclusive, 0, 0).is_ok()
    }

    /// A success also clears the bits of `cleared_mask`. An error has the word that conflicted.
    fn try_add_owner(
        self,
        owner: OwnerBit,
        is_exclusive: bool,
        extra_conflict_mask: u64,
        cleared_mask: u64,
    ) -> Result<u64, u64> {
        let (conflict_mask, mode) =
            if is_exclusive { (OWNER_MASK, EXCLUSIVE) } else { (EXCLUSIVE, 0) };
        let add_owner = |word| {
            (word & (conflict_mask | extra_conflict_mask) == 0)
                .then_some(word & !cleared_mask | owner.0 | mode)
        };
        self.epoch.try_update(SeqCst, SeqCst, add_owner)
    }

    /// Releases the epoch lock if `owner` holds it. Returns whether `QUEUED` was set, in which case
    /// the target's engine must be notified.
    #[inline(always)]
    pub(crate) fn unlock(self, owner: OwnerBit) -> bool {
        let remove_owner = |word| (word & owner.0 != 0).then_some(word & !(owner.0 | EXCLUSIVE));
        self.epoch.try_update(SeqCst, Relaxed, remove_owner).is_ok_and(|word| word & QUEUED != 0)
    }

    /// An origin sets `QUEUED` before it sends `LOCK`. The engine clears it when its queue is
    /// empty.
    pub(crate) fn set_queued(self, is_queued: bool) {
        if is_queued {
            self.epoch.fetch_or(QUEUED, SeqCst);
        } else if self.epoch.load(Relaxed) & QUEUED != 0 {
            self.epoch.fetch_and(!QUEUED, SeqCst);
        }
    }

    pub(crate) fn is_exclusive(self) -> bool {
        self.epoch.load(SeqCst) & EXCLUSIVE != 0
    }

    pub(crate) fn is_held_by(self, owner: OwnerBit) -> bool {
        self.epoch.load(Relaxed) & owner.0 != 0
    }

    pub(crate) fn is_held_by_any_local_origin(self) -> bool {
        self.epoch.load(Relaxed) & OWNER_MASK & !OwnerBit::ENGINE.0 != 0
    }

    pub(crate) fn is_held_exclusively_by(self, owner: OwnerBit) -> bool {
        self.epoch.load(SeqCst) & !(QUEUED | RESERVED) == EXCLUSIVE | owner.0
    }

    /// Records that the writes of `rank` may be incomplete, and returns the poison value. Call it
    /// before that rank's locks are released.
    pub(crate) fn set_poison(self, rank: Rank) -> u64 {
        let poison = u64::from(rank.0) + 1;
        self.poison.store(poison, Relaxed);
        poison
    }

    /// Returns the poison for a new owner. Only an exclusive owner can repair the data, so only it
    /// clears the poison.
    #[inline]
    pub(crate) fn take_poison(self, is_exclusive: bool) -> u64 {
        let poison = self.poison.load(Relaxed);
        if poison != 0 && is_exclusive {
            self.poison.store(0, Relaxed);
        }
        poison
    }

    pub(crate) fn set_fence_count(self, fence_count: u64) {
        self.fence_count.store(fence_count, Release);
    }

    /// Whether the target has completed fence `number`, and so the puts that preceded it.
    pub(crate) fn has_completed_fence(self, number: u64) -> bool {
        self.fence_count.load(Acquire) >= number
    }

    /// Acquires the accumulate lock. Returns `None` if that stays locked for a few microseconds.
    #[inline(always)]
    pub(crate) fn try_lock_accumulate(self, owner: OwnerBit) -> Option<AccumulateGuard<'a>> {
        let mut retry_count = 0;
        while self.accumulate.compare_exchange(0, owner.0, Acquire, Relaxed).is_err() {
            std::hint::cold_path();
            if retry_count == ACCUMULATE_RETRY_COUNT {
                return None;
            }
            retry_count += 1;
            (0..ACCUMULATE_BACKOFF).for_each(|_| std::hint::spin_loop());
        }
        Some(AccumulateGuard(self.accumulate))
    }

    /// Releases both locks for a local origin that has exited.
    pub(crate) fn force_release(self, owner: OwnerBit) {
        self.unlock(owner);
        self.clear_reservation();
        let _ = self.accumulate.compare_exchange(owner.0, 0, SeqCst, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_word_admits_readers_excludes_writers_and_respects_the_queued_bit() {
        let words: [AtomicU64; LockWords::WORD_COUNT] = Default::default();
        let (locks, [first, last]) =
            (LockWords::new(&words), [0, MAX_LOCK_SLOTS - 1].map(OwnerBit::for_slot));
        assert!(locks.try_lock(first, false, 1) && locks.try_grant(false));
        assert!(!locks.try_lock(last, true, 1));
        locks.set_queued(true);
        assert!(!locks.try_lock(last, false, 1));
        assert!(locks.unlock(OwnerBit::ENGINE) && !locks.try_grant(true));
        locks.force_release(first);
        assert!(locks.try_grant(true) && !locks.try_grant(false));
        locks.force_release(last);
        locks.set_queued(false);
        assert!(
            !locks.try_lock(last, false, 1),
            "releasing a slot that is not an owner must keep the lock exclusive"
        );
        assert!(!locks.unlock(OwnerBit::ENGINE) && locks.try_lock(last, true, 1));
    }

    #[test]
    fn reservation_blocks_other_local_origins_until_it_is_used_or_an_origin_exits() {
        let words: [AtomicU64; LockWords::WORD_COUNT] = Default::default();
        let (locks, [holder, first, second]) =
            (LockWords::new(&words), [0, 1, 2].map(OwnerBit::for_slot));
        let [mut writer, mut reader] = [true, false].map(LocalWaiter::new);
        assert!(locks.try_lock(holder, false, 0));
        assert_eq!(locks.poll_lock(first, &mut writer), Err(Contention::Held));
        assert!(!writer.has_reservation());
        writer.allow_reservation();
        reader.allow_reservation();
        assert_eq!(locks.poll_lock(first, &mut writer), Err(Contention::Held));
        assert_eq!(locks.poll_lock(second, &mut reader), Err(Contention::Held));
        assert!(!locks.unlock(holder) && !locks.try_lock(holder, false, 1));
        assert_eq!(locks.poll_lock(first, &mut writer), Ok(()));

        assert_eq!(locks.poll_lock(second, &mut reader), Err(Contention::Held));
        assert!(reader.has_reservation() && locks.is_held_exclusively_by(first));
        locks.set_queued(true);
        assert!(locks.unlock(first));
        assert_eq!(locks.poll_lock(second, &mut reader), Err(Contention::Queued));
        locks.set_queued(false);
        locks.force_release(second);
        assert!(locks.try_lock(holder, true, 0));
    }
}
