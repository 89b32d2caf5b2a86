//! Applies the waits of `origin/backpressure.rs` to the origins of an epoch.

use farside_message::service::Engine;
use smallvec::SmallVec;

use super::{EpochKey, RmaService};
use crate::origin::{Drain, DrainStatus};

impl RmaService {
    /// Tells origin `key` how many targets share its window's memory limit.
    #[inline]
    pub(super) fn update_target_count(&mut self, key: usize) {
        let origin = &mut self.origins[key];
        origin.set_target_count(self.windows[origin.window].epoch_counts.busy_count());
    }

    /// The origins of `epoch` that may have pending operations, on `rank` or on all ranks.
    fn list_pending_origins(&mut self, epoch: EpochKey, rank: Option<usize>) -> SmallVec<usize, 8> {
        if let Some(origin) = rank.and_then(|rank| self.find_cached_origin(epoch, rank)) {
            return SmallVec::from_iter([origin.key]);
        }
        let unflushed = self.find_window_of(epoch).map(|index| &self.windows[index].unflushed);
        let keys = unflushed.into_iter().flatten().copied().chain(self.find_origin_of(epoch));
        keys.filter(|&key| {
            let origin = &self.origins[key];
            origin.epoch == epoch.number && rank.is_none_or(|rank| rank == origin.rank as usize)
        })
        .collect()
    }

    /// Returns [`DrainStatus::LockQueued`] only if no origin is left that the caller could wait
    /// for.
    pub(crate) fn poll_drain(
        &mut self,
        engine: &mut Engine,
        epoch: EpochKey,
        rank: Option<usize>,
        drain: Drain,
    ) -> DrainStatus {
        let mut status = DrainStatus::Complete;
        for key in self.list_pending_origins(epoch, rank) {
            let is_lock_queued = self.origins[self.find_oldest_origin(key)].is_lock_queued();
            match self.origins[key].poll_drain(engine, drain, is_lock_queued) {
                DrainStatus::Complete => {}
                DrainStatus::LockQueued => status = DrainStatus::LockQueued,
                pending @ DrainStatus::Pending(_) => return pending,
            }
        }
        status
    }

    /// The lock of the oldest origin `key` is queued, and its successors wait behind it.
    pub(super) fn on_lock_queued(&mut self, engine: &mut Engine, key: usize) {
        self.origins[key].set_lock_queued();
        let mut next = Some(key);
        while let Some(key) = next {
            self.origins[key].interrupt_drains(engine);
            next = self.origins[key].successor;
        }
    }

    pub(crate) fn double_limit(&mut self, epoch: EpochKey, rank: usize) {
        for key in self.list_pending_origins(epoch, Some(rank)) {
            self.origins[key].double_limit();
        }
    }
}
