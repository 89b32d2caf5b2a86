//! The steps of a blocking lock call that polls the mapped lock word of a target on this node.

use farside_message::service::{Engine, Member};

use super::epoch_key::{EpochKey, EpochScope};
use super::{RmaService, WindowKey};
use crate::shared::{Contention, LocalWaiter};

impl RmaService {
    /// One attempt of `waiter` to open an epoch on `target`. On `None` the caller must use
    /// [`lock`](RmaService::lock), which handles all other cases.
    pub(crate) fn poll_local_lock(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        target: Member,
        waiter: &mut LocalWaiter,
    ) -> Option<Result<EpochKey, Contention>> {
        if self.windows[window.index].multi_target_epoch != 0
            || !self.deferred_locks.is_empty()
            || !engine.is_usable_fast(target.peer)
        {
            return None;
        }
        let (key, epoch) = (self.find_or_create_origin(window.index, target), self.last_epoch + 1);
        Some(self.origins[key].poll_lock(epoch, waiter)?.map(|()| {
            self.last_epoch = epoch;
            self.record_lock(engine, window.index, key);
            self.cache_origin(engine, key);
            EpochKey::new(epoch, EpochScope::Origin(key))
        }))
    }

    /// For a waiter that stops polling while it has reserved the lock of `target`.
    pub(crate) fn clear_reservation(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        target: Member,
    ) {
        // Otherwise the mapping may be invalid. The target clears the bit when this rank disconnects.
        if engine.is_usable_fast(target.peer) {
            let key = self.find_or_create_origin(window.index, target);
            self.origins[self.find_oldest_origin(key)].clear_reservation();
        }
    }
}
