//! Waits for an origin's pending operations that must not depend on another rank's call:
//! backpressure, and the wait in an epoch's destructor.
//!
//! Pending operations need only the target's engine, unless the lock is queued behind another
//! rank's epoch. The target reports that with a `LOCK_QUEUED` frame, which ends these waits.

use farside_message::service::{Engine, OpId};

use super::Origin;
use super::select::CompletionMode;

/// Limits on the memory of pending operations: for one target, and divided among a window's locked
/// targets.
const MAX_COST_PER_TARGET: usize = 4 << 20;
const MAX_COST_PER_WINDOW: usize = 16 << 20;
/// Each target's share is at least this, so that operations are still pipelined in a large job.
const MIN_COST_PER_TARGET: usize = 64 << 10;

/// Selects the pending operations that [`Origin::poll_drain`] waits for.
#[derive(Clone, Copy)]
pub(crate) enum Drain {
    /// All operations, including the lock and the unlock.
    All,
    /// The operations that exceed the memory limit.
    Excess,
    /// All puts and accumulates.
    Writes,
    /// The puts and accumulates whose completion at the target no request reports.
    DeferredWrites,
}

pub(crate) enum DrainStatus {
    Complete,
    /// The caller waits for this operation, which cannot fail, and polls again.
    Pending(OpId),
    /// The operations cannot complete before another rank unlocks.
    LockQueued,
}

#[derive(Default)]
pub(super) struct Backpressure {
    /// End sequences of the last write, and of the last deferred one.
    write_end_sequence: u64,
    deferred_write_end_sequence: u64,
    /// Waiting operations, each with the sequence number that the oldest pending entry must reach.
    waiters: Vec<(u64, OpId)>,
    is_lock_queued: bool,
    /// The number of targets that share the window's limit.
    target_count: usize,
    /// How often the limit has been doubled for the lock that is queued.
    limit_shift: u32,
}

impl Backpressure {
    #[inline]
    pub(super) fn record_write(&mut self, end_sequence: u64, mode: CompletionMode) {
        self.write_end_sequence = end_sequence;
        if mode.is_local_completion() {
            self.deferred_write_end_sequence = end_sequence;
        }
    }

    /// The target has granted or denied the lock.
    pub(super) fn on_lock_reply(&mut self) {
        (self.is_lock_queued, self.limit_shift) = (false, 0);
    }

    #[inline]
    pub(super) fn wake_waiters(&mut self, engine: &mut Engine, oldest_pending: u64) {
        if !self.waiters.is_empty() {
            self.wake_waiters_slow(engine, oldest_pending);
        }
    }

    #[cold]
    fn wake_waiters_slow(&mut self, engine: &mut Engine, oldest_pending: u64) {
        for (_, id) in self.waiters.extract_if(.., |waiter| waiter.0 <= oldest_pending) {
            engine.complete(id, Ok(0));
        }
    }

    #[inline]
    fn exceeds_limit(&self, cost: usize) -> bool {
        let cost = cost >> self.limit_shift;
        cost > MIN_COST_PER_TARGET
            && (cost > MAX_COST_PER_TARGET || cost * self.target_count > MAX_COST_PER_WINDOW)
    }
}

impl Origin {
    #[inline]
    pub(crate) fn exceeds_limit(&self) -> bool {
        self.backpressure.exceeds_limit(self.outstanding.cost())
    }

    #[inline]
    pub(crate) fn set_target_count(&mut self, target_count: usize) {
        self.backpressure.target_count = target_count;
    }

    pub(crate) fn double_limit(&mut self) {
        self.backpressure.limit_shift += u32::from(self.exceeds_limit());
    }

    pub(crate) fn set_lock_queued(&mut self) {
        self.backpressure.is_lock_queued = self.is_busy();
    }

    pub(crate) fn interrupt_drains(&mut self, engine: &mut Engine) {
        self.backpressure.wake_waiters(engine, u64::MAX);
    }

    pub(crate) fn is_lock_queued(&self) -> bool {
        self.backpressure.is_lock_queued
    }

    /// `is_lock_queued` is the state of the oldest predecessor, or of this origin if it has none.
    pub(crate) fn poll_drain(
        &mut self,
        engine: &mut Engine,
        drain: Drain,
        is_lock_queued: bool,
    ) -> DrainStatus {
        let oldest_pending = self.outstanding.oldest_pending();
        let end_sequence = match drain {
            // Wait for half of the entries, so that the other half keeps the target busy.
            Drain::Excess if self.exceeds_limit() => {
                (oldest_pending + self.outstanding.next_sequence()).div_ceil(2)
            }
            Drain::Excess => 0,
            Drain::All => self.outstanding.next_sequence(),
            Drain::Writes => self.backpressure.write_end_sequence,
            Drain::DeferredWrites => self.backpressure.deferred_write_end_sequence,
        };
        if end_sequence <= oldest_pending {
            return DrainStatus::Complete;
        }
        if is_lock_queued {
            return DrainStatus::LockQueued;
        }
        self.close_batch(engine);
        let id = engine.start_internal(None);
        self.backpressure.waiters.push((end_sequence, id));
        engine.expect_reply(self.target);
        DrainStatus::Pending(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_share_the_window_limit_down_to_a_minimum() {
        for (target_count, limit_shift, limit) in [
            (1, 0, 4 << 20),
            (4, 0, 4 << 20),
            (16, 0, 1 << 20),
            (10_000, 0, 64 << 10),
            (1, 2, 16 << 20),
        ] {
            let backpressure =
                Backpressure { target_count, limit_shift, ..Backpressure::default() };
            assert!(!backpressure.exceeds_limit(limit) && backpressure.exceeds_limit(limit + 4));
        }
    }
}
