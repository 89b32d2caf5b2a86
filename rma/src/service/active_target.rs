//! Opening active-target epochs, and ending access epochs. [`fence`](super::fence) has the fences.

use farside_core::Result;
use farside_message::service::{Engine, StartResult};
use smallvec::SmallVec;

use super::{EpochKey, IfClosing, RmaService, WindowKey};
use crate::completion_token::CompletionToken;
use crate::origin::SyncKind;
use crate::wire;

/// The ranks of an access epoch. The neighbors in a three-dimensional grid need no allocation.
pub(crate) type RankList = SmallVec<usize, 6>;

impl RmaService {
    pub(crate) fn enable_weak_synchronization(&mut self, window: WindowKey) {
        if let Some(window) = self.find_window(window) {
            window.is_weak = true;
        }
    }

    /// Opens an access epoch on `targets`, which are sorted, or a fence epoch on all ranks.
    pub(crate) fn open_active_target_epoch(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        targets: Option<&[usize]>,
    ) -> Result<EpochKey> {
        let is_weak = self.find_window(window).is_some_and(|window| window.is_weak);
        let flags = if is_weak { wire::NOCHECK | wire::WEAK } else { 0 };
        let epoch = self.open_multi_target_epoch(window, targets, flags, IfClosing::Fail)?;
        if is_weak && let Some(&[target, ..]) = targets {
            // This lets the first access take the fast path. An error recurs at that access.
            let _ = self.ensure_locked(engine, window.index, target);
        }
        Ok(epoch)
    }

    /// Ends the access `epoch`. When the operation has completed, the caller notifies the targets.
    pub(crate) fn end_access_epoch(&mut self, engine: &mut Engine, epoch: EpochKey) -> StartResult {
        if let Some(index) = self.find_window_of(epoch) {
            for &key in &self.windows[index].epoch_origins {
                self.origins[key].try_remove_open_batch(engine);
            }
        }
        self.synchronize_all(engine, epoch, SyncKind::Unlock)
    }

    /// Returns an operation that completes when all `messages` have, with their first error.
    pub(crate) fn join_messages(
        &mut self,
        engine: &mut Engine,
        messages: &[StartResult],
    ) -> StartResult {
        let (wait_group, id) = self.wait_groups.create(engine);
        for message in messages.iter().filter_map(StartResult::pending_id) {
            self.wait_groups.add_member(wait_group);
            engine.release_with_callback(message, CompletionToken::WaitGroup(wait_group).pack());
        }
        self.wait_groups.complete_member(engine, wait_group, Ok(()));
        StartResult::pending(id)
    }
}
