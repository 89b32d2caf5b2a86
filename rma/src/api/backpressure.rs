//! Backpressure, and the wait in an epoch's destructor. Neither blocks indefinitely on another
//! rank's lock.

use std::time::{Duration, Instant};

use farside_core::Result;
use farside_message::service::{Engine, StartResult};

use super::epoch::Epoch;
use crate::address::Address;
use crate::origin::{CompletionMode, Drain, DrainStatus, Origin};

/// How long backpressure waits for a queued lock before it doubles the limit. The lock's holder may
/// be waiting for something that this thread does only after it has issued its operations.
const THROTTLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the destructor of an epoch from a blocking call waits for a queued lock. It covers
/// ordinary contention, which a blocking lock over a network defers.
const DROP_TIMEOUT: Duration = Duration::from_millis(100);
/// The engine has no timers, so a wait with a timeout polls.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

impl Epoch {
    /// Blocks while the epoch's pending operations on `rank` exceed their memory limit of up to 4
    /// MiB.
    ///
    /// Blocking calls do this themselves. Request forms never block, so a loop that issues them
    /// without waiting for their requests should call this after each.
    ///
    /// If another rank holds the lock, it returns after one second and doubles the limit until the
    /// lock is granted. So it cannot deadlock with a holder that waits for this thread.
    pub fn apply_backpressure(&self, rank: usize) {
        let is_within_limit = self.rma.try_with_biased(|_, service| {
            (!service.find_cached_origin(self.key, rank)?.exceeds_limit()).then_some(())
        });
        if is_within_limit.is_none()
            && !self.wait_drained(Some(rank), Drain::Excess, THROTTLE_TIMEOUT)
        {
            self.rma.with_locked(|_, service| service.double_limit(self.key, rank));
        }
    }

    /// [`with_origin`](Epoch::with_origin), followed by backpressure if `mode` may block.
    #[inline]
    pub(super) fn issue_with_backpressure<R>(
        &self,
        mode: CompletionMode,
        address: Address,
        operation: impl FnOnce(&mut Origin, &mut Engine) -> R,
    ) -> Result<R> {
        let (result, exceeds_limit) = self.with_origin(address, |origin, engine| {
            (operation(origin, engine), origin.exceeds_limit())
        })?;
        if exceeds_limit && mode.may_block() {
            self.apply_backpressure(address.rank());
        }
        Ok(result)
    }

    /// Waits for the operations on `rank`, whose lock is held.
    pub(super) fn wait_for_pending_operations(&self, rank: usize) {
        self.wait_drained(Some(rank), Drain::All, Duration::ZERO);
    }

    /// For a destructor: waits for the writes that the program may expect to be visible afterwards.
    pub(super) fn wait_for_writes(&self) {
        match self.key.is_nonblocking() {
            true => self.wait_drained(None, Drain::DeferredWrites, Duration::ZERO),
            false => self.wait_drained(None, Drain::Writes, DROP_TIMEOUT),
        };
    }

    /// Waits for the operations on `rank`, or on all ranks. Returns false if a lock is still queued
    /// after `timeout`.
    fn wait_drained(&self, rank: Option<usize>, drain: Drain, timeout: Duration) -> bool {
        let mut deadline = None;
        loop {
            match self
                .rma
                .with_locked(|engine, service| service.poll_drain(engine, self.key, rank, drain))
            {
                DrainStatus::Complete => return true,
                DrainStatus::Pending(id) => drop(self.wait(StartResult::pending(id))),
                DrainStatus::LockQueued => {
                    let now = Instant::now();
                    if now >= *deadline.get_or_insert(now + timeout) {
                        return false;
                    }
                    self.rma.engine_ref().test(None);
                    std::thread::sleep(POLL_INTERVAL);
                }
            }
        }
    }
}
