//! The waits of a lock call: for its grant, and for earlier epochs that are still closing.

use std::thread;

use farside_core::Rank;
use farside_message::service::{Engine, OpResult, StartResult};

use super::epoch_key::{EpochKey, EpochScope, epoch_closed_error};
use super::{LockTargets, RmaService, WindowKey};
use crate::origin::{Drain, DrainStatus, SyncKind};

impl RmaService {
    /// The operation completes when the locks that `epoch` has requested so far are granted.
    pub(crate) fn start_grant_wait(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        epoch: EpochKey,
    ) -> StartResult {
        match epoch.scope() {
            EpochScope::Origin(_) => self.synchronize(engine, epoch, SyncKind::Grant),
            EpochScope::Window(_) => {
                let keys = self.filter_origins(window.index, |origin| origin.epoch == epoch.number);
                self.start_wait_group(engine, keys, SyncKind::Grant)
            }
        }
    }

    /// The operation completes when the ended epochs on `targets` have finished closing.
    pub(crate) fn start_unlock_wait(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        targets: LockTargets,
    ) -> StartResult {
        if !self.is_open(window) {
            return engine.start_failed(epoch_closed_error());
        }
        let is_selected =
            |target| !matches!(targets, LockTargets::One { member, .. } if member.peer != target);
        let keys = self.filter_origins(window.index, |origin| {
            origin.epoch == 0 && origin.is_busy() && is_selected(origin.target)
        });
        self.start_wait_group(engine, keys, SyncKind::Unlock)
    }

    /// For a try-lock that failed with `AlreadyLocked`: the operation completes when a retry can be
    /// answered. Unlike [`RmaService::start_unlock_wait`] it never waits for another rank's unlock.
    /// Returns `None` if an open epoch caused the error.
    pub(crate) fn start_closing_epoch_wait(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        target: Rank,
    ) -> Option<StartResult> {
        let key = *self
            .find_window(window)
            .filter(|state| state.multi_target_epoch == 0)?
            .origins
            .get(&target)?;
        if self.origins[key].epoch != 0 {
            return None;
        }
        let oldest_key = self.find_oldest_origin(key);
        let oldest = &mut self.origins[oldest_key];
        Some(match oldest.poll_drain(engine, Drain::All, oldest.is_lock_queued()) {
            DrainStatus::Pending(id) => StartResult::pending(id),
            DrainStatus::LockQueued => StartResult::completed(OpResult::NONE),
            DrainStatus::Complete => self.start_wait_group(engine, [oldest_key], SyncKind::Unlock),
        })
    }

    /// Starts the wait for the grant of a blocking lock. If the target is on another node, it
    /// records the epoch in `deferred_locks` and returns `None`.
    pub(crate) fn start_or_defer_grant_wait(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        epoch: EpochKey,
    ) -> Option<StartResult> {
        if let Some(key) = self.find_origin_of(epoch)
            && !engine.capabilities(self.origins[key].target).has_shared_memory
        {
            self.deferred_locks.push((thread::current().id(), epoch));
            return None;
        }
        Some(self.start_grant_wait(engine, window, epoch))
    }

    /// Starts the wait for the grant that this thread has deferred, if any. It precedes the
    /// thread's next lock, so that applications that lock in a fixed order cannot deadlock.
    #[inline]
    pub(crate) fn start_deferred_grant_wait(&mut self, engine: &mut Engine) -> Option<StartResult> {
        if self.deferred_locks.is_empty() { None } else { self.take_deferred_lock(engine) }
    }

    fn take_deferred_lock(&mut self, engine: &mut Engine) -> Option<StartResult> {
        self.deferred_locks.retain(|(_, epoch)| match epoch.scope() {
            EpochScope::Origin(key) => self
                .origins
                .get(key)
                .is_some_and(|origin| origin.epoch == epoch.number && origin.is_awaiting_grant()),
            EpochScope::Window(_) => false,
        });
        let index =
            self.deferred_locks.iter().position(|(owner, _)| *owner == thread::current().id())?;
        let (_, epoch) = self.deferred_locks.swap_remove(index);
        Some(self.synchronize(engine, epoch, SyncKind::Grant))
    }
}
