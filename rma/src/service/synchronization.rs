//! The synchronization calls: acquire, flush and unlock.

use std::sync::atomic::{Ordering, fence};

use farside_core::Result;
use farside_message::service::{Engine, OpResult, StartResult};
use smallvec::SmallVec;

use super::epoch_key::{EpochKey, epoch_closed_error};
use super::{RmaService, WindowKey};
use crate::origin::SyncKind;

/// Orders puts through a mapping, which are plain stores, before later loads. An unlock needs it
/// too, because a `NOCHECK` epoch ends without a CAS.
#[inline]
fn fence_mapped_puts(sync_kind: SyncKind) {
    if matches!(sync_kind, SyncKind::Flush | SyncKind::Unlock) {
        fence(Ordering::SeqCst);
    }
}

impl RmaService {
    /// The fast path of a flush of `rank`, or of all targets: it has nothing to wait for or to
    /// report.
    #[inline(always)]
    pub(crate) fn try_flush_fast(
        &mut self,
        epoch: EpochKey,
        rank: Option<usize>,
        sync_kind: SyncKind,
    ) -> Option<()> {
        let is_flushed = match rank {
            Some(rank) => self.find_cached_origin(epoch, rank)?.is_flushed(sync_kind),
            None if let Some(key) = self.find_origin_of(epoch) => {
                self.origins[key].is_flushed(sync_kind)
            }
            None => self.windows[self.find_window_of(epoch)?].unflushed.is_empty(),
        };
        is_flushed.then(|| fence_mapped_puts(sync_kind))
    }

    #[inline(always)]
    pub(crate) fn synchronize(
        &mut self,
        engine: &mut Engine,
        epoch: EpochKey,
        sync_kind: SyncKind,
    ) -> StartResult {
        fence_mapped_puts(sync_kind);
        match self.find_origin_of(epoch) {
            Some(key) => self.synchronize_origin(engine, key, sync_kind),
            None => self.synchronize_all(engine, epoch, sync_kind),
        }
    }

    #[inline(always)]
    fn synchronize_origin(
        &mut self,
        engine: &mut Engine,
        key: usize,
        sync_kind: SyncKind,
    ) -> StartResult {
        if sync_kind == SyncKind::Unlock {
            self.end_epoch(engine, key);
        }
        match self.origins[key].check_complete(sync_kind) {
            Some(Ok(())) => StartResult::completed(OpResult::NONE),
            Some(Err(error)) => engine.start_failed(error),
            None => self.start_wait_group(engine, [key], sync_kind),
        }
    }

    /// [`synchronize`](RmaService::synchronize) for a multi-target `epoch`, without the CPU fence.
    /// An active-target epoch needs none, because its messages have release semantics.
    pub(super) fn synchronize_all(
        &mut self,
        engine: &mut Engine,
        epoch: EpochKey,
        sync_kind: SyncKind,
    ) -> StartResult {
        let Some(index) = self.find_window_of(epoch) else {
            return engine.start_failed(epoch_closed_error());
        };
        match sync_kind {
            SyncKind::Flush | SyncKind::FlushLocal => self.flush_epoch(engine, index, sync_kind),
            SyncKind::Acquire if let Err(error) = self.lock_all_targets(engine, index) => {
                engine.start_failed(error)
            }
            _ => self.start_epoch_wait(engine, index, sync_kind),
        }
    }

    /// Flushes the multi-target epoch of window `index`.
    fn flush_epoch(
        &mut self,
        engine: &mut Engine,
        index: usize,
        sync_kind: SyncKind,
    ) -> StartResult {
        let window = &mut self.windows[index];
        window.unflushed.retain(|&key| {
            let origin = &mut self.origins[key];
            origin.is_in_unflushed_list =
                origin.epoch == window.multi_target_epoch && origin.is_unflushed();
            origin.is_in_unflushed_list
        });
        if window.unflushed.is_empty() {
            return StartResult::completed(OpResult::NONE);
        }
        let keys = SmallVec::<_, 8>::from(&window.unflushed[..]);
        self.start_wait_group(engine, keys, sync_kind)
    }

    fn lock_all_targets(&mut self, engine: &mut Engine, index: usize) -> Result<()> {
        let window = &self.windows[index];
        let list_all_ranks = || (0..window.get_size()).collect();
        let ranks = window.allowed_ranks.clone().unwrap_or_else(list_all_ranks);
        ranks.into_iter().try_for_each(|rank| self.ensure_locked(engine, index, rank).map(drop))
    }

    /// Starts the wait for `sync_kind` on all origins of the multi-target epoch of window `index`.
    /// For an unlock, it first ends the epoch.
    fn start_epoch_wait(
        &mut self,
        engine: &mut Engine,
        index: usize,
        sync_kind: SyncKind,
    ) -> StartResult {
        let keys = std::mem::take(&mut self.windows[index].epoch_origins);
        if sync_kind == SyncKind::Unlock {
            self.windows[index].multi_target_epoch = 0;
            for &key in &keys {
                self.end_epoch(engine, key);
            }
        }
        let start_result = self.start_wait_group(engine, keys.iter().copied(), sync_kind);
        self.windows[index].epoch_origins = keys;
        start_result
    }

    #[inline(always)]
    pub(crate) fn flush_rank(
        &mut self,
        engine: &mut Engine,
        epoch: EpochKey,
        rank: usize,
        sync_kind: SyncKind,
    ) -> StartResult {
        fence_mapped_puts(sync_kind);
        let key = match self.find_cached_origin(epoch, rank) {
            Some(origin) => Ok(Some(origin.key)),
            None => self.find_accessed_origin(epoch, rank),
        };
        match key {
            Ok(Some(key)) => self.synchronize_origin(engine, key, sync_kind),
            Ok(None) => StartResult::completed(OpResult::NONE),
            Err(error) => engine.start_failed(error),
        }
    }

    /// For an origin that is not cached: returns its key if `epoch` has accessed `rank`.
    fn find_accessed_origin(&self, epoch: EpochKey, rank: usize) -> Result<Option<usize>> {
        if self.find_origin_of(epoch).is_some() {
            return Ok(None);
        }
        let window = &self.windows[self.find_window_of(epoch).ok_or_else(epoch_closed_error)?];
        let member = window.group.as_ref().ok_or_else(epoch_closed_error)?.get_member(rank)?;
        let key = window.origins.get(&member.peer).copied();
        Ok(key.filter(|&key| self.origins[key].epoch == epoch.number))
    }

    pub(crate) fn flush_all(&mut self, engine: &mut Engine, window: WindowKey) -> StartResult {
        fence(Ordering::SeqCst);
        let keys = self.filter_origins(window.index, |origin| {
            origin.epoch != 0 && origin.has_unflushed_operations()
        });
        if keys.is_empty() {
            StartResult::completed(OpResult::NONE)
        } else {
            self.start_wait_group(engine, keys, SyncKind::Flush)
        }
    }

    #[inline]
    pub(super) fn record_if_unflushed(&mut self, key: usize) {
        let origin = &mut self.origins[key];
        if origin.is_unflushed() && !std::mem::replace(&mut origin.is_in_unflushed_list, true) {
            self.windows[origin.window].unflushed.push(key);
        }
    }

    #[inline(never)]
    pub(super) fn start_wait_group(
        &mut self,
        engine: &mut Engine,
        keys: impl IntoIterator<Item = usize>,
        sync_kind: SyncKind,
    ) -> StartResult {
        let mut keys = keys.into_iter();
        let first_incomplete =
            keys.find_map(|key| match self.origins[key].check_complete(sync_kind) {
                Some(Ok(())) => None,
                Some(Err(error)) => Some(Err(error)),
                None => Some(Ok(key)),
            });
        let Some(first) = first_incomplete else { return StartResult::completed(OpResult::NONE) };
        let (wait_group, id) = self.wait_groups.create(engine);
        let first =
            first.map_err(|error| self.wait_groups.record_error(wait_group, Some(error))).ok();
        for key in first.into_iter().chain(keys) {
            self.origins[key].add_waiter(engine, &mut self.wait_groups, wait_group, sync_kind);
        }
        self.wait_groups.complete_member(engine, wait_group, Ok(()));
        StartResult::pending(id)
    }
}
