//! The service's part of a fence. `api/fence.rs` sends its messages.
//!
//! A weakly synchronized fence does not flush a batch: it sends the target a message, which arrives
//! after the puts, and the target's fence waits for that. With more than two ranks, a third rank
//! could then leave the fence and access the target before the puts have arrived. So every rank
//! tracks each target's state:
//!
//! | State | Meaning | Event | Next state |
//! |---|---|---|---|
//! | Ordered | This rank's accesses follow all operations of earlier epochs | A fence completes, in which some rank had a batch for it | Batch pending |
//! | Batch pending | Its origin is not cached, so an access takes the slow path | An access or lock; sends `AWAIT_FENCE`, unless the target's mapped fence count suffices | Ordered |
//!
//! A target whose fence has failed cannot tell whether its batches have arrived, so it rejects
//! `AWAIT_FENCE`, and the origin's next flush fails.

use farside_message::service::{Engine, ExecutionMode, OpResult, StartResult};

use super::{EpochKey, RmaService, WindowKey};
use crate::batch_matrix::{MAX_RANK_COUNT, RankSet};
use crate::origin::SyncKind;
use crate::wire;

/// The epoch whose operations a fence completes, by a flush or an unlock. The first fence has none.
pub(crate) type FencedEpoch = Option<(EpochKey, SyncKind)>;

/// A fence of two ranks that this rank has entered.
pub(crate) struct PairFence {
    pub(crate) operations: StartResult,
    /// Whether its message may be sent before `operations` is complete, because it cannot overtake
    /// any of them.
    pub(crate) may_send_early: bool,
}

/// A fence of any other number of ranks that this rank has entered.
pub(crate) struct GroupFence {
    pub(crate) operations: StartResult,
    pub(crate) number: u64,
    /// The targets of batches, which `operations` does not cover. Each must be sent a message.
    pub(crate) batch_targets: RankSet,
}

/// The group fences of one window, numbered from 1.
#[derive(Default)]
pub(super) struct FenceState {
    started_count: u64,
    /// All fences up to this number have succeeded.
    completed_count: u64,
    /// The numbers of fences that have succeeded while an earlier, nonblocking one was pending.
    out_of_order_numbers: Vec<u64>,
    has_failed: bool,
    targets_with_pending_batches: RankSet,
    /// The last fence that added to `targets_with_pending_batches`. Every rank has entered it.
    awaited_number: u64,
}

impl FenceState {
    fn start_fence(&mut self) -> u64 {
        self.started_count += 1;
        self.started_count
    }

    fn complete_fence(&mut self, number: u64, is_success: bool, other_targets: RankSet) {
        if !other_targets.is_empty() {
            self.targets_with_pending_batches.extend(other_targets);
            self.awaited_number = self.awaited_number.max(number);
        }
        if !is_success {
            self.has_failed = true;
        } else if number == self.completed_count + 1 {
            self.completed_count = number;
            while self.out_of_order_numbers.contains(&(self.completed_count + 1)) {
                self.completed_count += 1;
            }
            let completed_count = self.completed_count;
            self.out_of_order_numbers.retain(|&other| other > completed_count);
        } else if !self.has_failed {
            self.out_of_order_numbers.push(number);
        }
    }

    /// If a batch for `rank` may be pending, returns the fence that the caller must order its
    /// accesses after.
    #[inline]
    pub(super) fn take_awaited_fence(&mut self, rank: usize) -> Option<u64> {
        self.targets_with_pending_batches.remove(rank).then_some(self.awaited_number)
    }
}

impl RmaService {
    #[inline]
    pub(crate) fn start_pair_fence(
        &mut self,
        engine: &mut Engine,
        epoch: FencedEpoch,
    ) -> PairFence {
        let mut may_send_early = false;
        if let Some((key, sync_kind)) = epoch
            && let Some(index) = self.find_window_of(key)
        {
            let origins = self.windows[index].unflushed.iter().map(|&key| &self.origins[key]);
            let mut unflushed =
                origins.filter(|origin| origin.epoch == key.number && origin.is_unflushed());
            // The batch stays open, and so orders this rank's next accesses after its puts.
            if sync_kind == SyncKind::Flush
                && unflushed.clone().all(|origin| origin.has_only_weak_batch())
            {
                let operations = StartResult::completed(OpResult::NONE);
                return PairFence { operations, may_send_early };
            }
            may_send_early = self.windows[index].multi_target_flags & wire::WEAK != 0
                && unflushed.all(|origin| origin.may_send_fence_early(engine));
        }
        PairFence { operations: self.synchronize_fenced_epoch(engine, epoch), may_send_early }
    }

    /// [`complete_group_fence`](RmaService::complete_group_fence) must follow.
    pub(crate) fn start_group_fence(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        epoch: FencedEpoch,
        mode: ExecutionMode,
    ) -> GroupFence {
        let number = self.find_window(window).map_or(0, |window| window.fences.start_fence());
        let mut batch_targets = RankSet::default();
        // During a nonblocking fence, a further access could overtake the puts of a removed batch.
        if let (Some((key, SyncKind::Flush)), ExecutionMode::Blocking) = (epoch, mode)
            && let Some(index) = self.find_window_of(key)
            && self.windows[index].get_size() <= MAX_RANK_COUNT
        {
            for &origin_key in &self.windows[index].unflushed {
                let origin = &mut self.origins[origin_key];
                if origin.epoch == key.number && origin.try_remove_open_batch(engine) {
                    batch_targets.insert(origin.rank as usize);
                }
            }
        }
        let operations = self.synchronize_fenced_epoch(engine, epoch);
        GroupFence { operations, number, batch_targets }
    }

    /// Records that fence `number` has ended on this rank, and resumes the origins that await it.
    /// `is_success` means that all batches for this rank have arrived. `other_targets` are the other
    /// ranks for which any rank had a batch.
    pub(crate) fn complete_group_fence(
        &mut self,
        engine: &mut Engine,
        key: WindowKey,
        number: u64,
        is_success: bool,
        other_targets: RankSet,
    ) {
        let Some(window) = self.find_window(key) else { return };
        window.fences.complete_fence(number, is_success, other_targets);
        let (fence_count, has_failed) = (window.fences.completed_count, window.fences.has_failed);
        let has_resumable_origins = window
            .target
            .as_mut()
            .is_some_and(|target| target.publish_fence_state(fence_count, has_failed));
        other_targets.iter().for_each(|rank| self.origin_cache.remove(key.index, rank));
        // The messages of the next fence must not overtake the deferred frames.
        if has_resumable_origins {
            self.progress_window(engine, key);
        }
    }

    #[inline(never)]
    fn synchronize_fenced_epoch(&mut self, engine: &mut Engine, epoch: FencedEpoch) -> StartResult {
        match epoch {
            Some((key, sync_kind)) => self.synchronize_all(engine, key, sync_kind),
            None => StartResult::completed(OpResult::NONE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batch_stays_pending_until_the_next_access_to_its_target() {
        let mut state = FenceState::default();
        for target in [Some(1), Some(2), None] {
            let (number, mut other_targets) = (state.start_fence(), RankSet::default());
            if let Some(rank) = target {
                other_targets.insert(rank);
            }
            state.complete_fence(number, true, other_targets);
        }
        let awaited = [0, 1, 1, 2, 1000].map(|rank| state.take_awaited_fence(rank));
        assert_eq!(awaited, [None, Some(2), None, Some(2), None]);
    }

    #[test]
    fn completed_count_stops_before_a_pending_or_failed_fence() {
        let mut state = FenceState::default();
        let completions = [(3, true), (2, true), (1, true), (5, false), (4, true), (6, true)];
        let counts = completions.map(|(number, is_success)| {
            state.complete_fence(number, is_success, RankSet::default());
            state.completed_count
        });
        assert_eq!(counts, [0, 0, 3, 3, 4, 4]);
        assert!(state.has_failed && state.out_of_order_numbers.is_empty());
    }
}
