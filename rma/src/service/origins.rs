//! Finding and creating the origin of an access.
//!
//! A window has one origin for each target, and for a short time a chain of them: an epoch that
//! opens while the previous one is still closing gets a *successor*.

use farside_core::{Error, ErrorKind, Result};
use farside_message::service::{Engine, Member};
use smallvec::SmallVec;

use super::RmaService;
use super::epoch_key::{EpochKey, EpochScope, epoch_closed_error};
use super::epochs::{IfClosing, already_locked_error};
use crate::origin::Origin;
use crate::wire;

impl RmaService {
    /// The origin of `epoch` on `rank`, if it can be found without a search.
    #[inline(always)]
    pub(crate) fn find_cached_origin(
        &mut self,
        epoch: EpochKey,
        rank: usize,
    ) -> Option<&mut Origin> {
        let key = match epoch.scope() {
            EpochScope::Origin(key) => key,
            EpochScope::Window(index) => self.origin_cache.get(index, rank),
        };
        self.origins
            .get_mut(key)
            .filter(|origin| origin.epoch == epoch.number && origin.rank as usize == rank)
    }

    /// [`with_origin`](RmaService::with_origin) for a fast path, which declines by returning `None`.
    #[inline(always)]
    pub(crate) fn try_with_cached_origin<R>(
        &mut self,
        epoch: EpochKey,
        rank: usize,
        operation: impl FnOnce(&mut Origin) -> Option<R>,
    ) -> Option<R> {
        let origin = self.find_cached_origin(epoch, rank)?;
        let (result, key) = (operation(origin)?, origin.key);
        if let EpochScope::Window(_) = epoch.scope() {
            self.update_target_count(key);
            self.record_if_unflushed(key);
        }
        Some(result)
    }

    /// Runs `operation` on the origin of `epoch` on `rank`.
    #[inline]
    pub(crate) fn with_origin<R>(
        &mut self,
        engine: &mut Engine,
        epoch: EpochKey,
        rank: usize,
        operation: impl FnOnce(&mut Origin, &mut Engine) -> R,
    ) -> Result<R> {
        let key = match self.find_cached_origin(epoch, rank) {
            Some(origin) => origin.key,
            None => self.find_origin_slow(engine, epoch, rank)?,
        };
        self.update_target_count(key);
        let origin = &mut self.origins[key];
        engine.ensure_connected(origin.target)?;
        origin.check_not_denied()?;
        let result = operation(origin, engine);
        if let EpochScope::Window(_) = epoch.scope() {
            self.record_if_unflushed(key);
        }
        Ok(result)
    }

    #[inline(never)]
    fn find_origin_slow(
        &mut self,
        engine: &mut Engine,
        epoch: EpochKey,
        rank: usize,
    ) -> Result<usize> {
        match self.find_window_of(epoch) {
            Some(index) => self.ensure_locked(engine, index, rank),
            None => Err(match self.find_origin_of(epoch) {
                Some(key) => wrong_target_error(rank, self.origins[key].rank),
                None => epoch_closed_error(),
            }),
        }
    }

    /// The key of the origin of `epoch`, if that is open and has one target.
    #[inline]
    pub(super) fn find_origin_of(&self, epoch: EpochKey) -> Option<usize> {
        let EpochScope::Origin(key) = epoch.scope() else { return None };
        (self.origins.get(key)?.epoch == epoch.number).then_some(key)
    }

    /// The index of the window of `epoch`, if that is open and has several targets.
    #[inline]
    pub(super) fn find_window_of(&self, epoch: EpochKey) -> Option<usize> {
        let EpochScope::Window(index) = epoch.scope() else { return None };
        (self.windows.get(index)?.multi_target_epoch == epoch.number).then_some(index)
    }

    /// Returns the key of the newest origin on `member` in window `index`, creating one on first
    /// use.
    #[inline]
    pub(super) fn find_or_create_origin(&mut self, index: usize, member: Member) -> usize {
        let key = self.origin_cache.get(index, member.rank as usize);
        match self.origins.get(key) {
            Some(origin) if origin.window == index && origin.rank == member.rank => key,
            _ => self.find_or_create_origin_slow(index, member),
        }
    }

    #[inline(never)]
    fn find_or_create_origin_slow(&mut self, index: usize, member: Member) -> usize {
        // A removed origin's key may be left there, and be reused for the new one.
        self.origin_cache.remove(index, member.rank as usize);
        let (window, origins) = (&mut self.windows[index], &mut self.origins);
        *window.origins.entry(member.peer).or_insert_with(|| {
            let group = window.group.as_ref();
            let rank = group.expect("an epoch opens only on a window that is not freed").rank();
            let key = origins.vacant_key();
            origins.insert(Origin::new(key, index, window.context, member, rank as u32))
        })
    }

    /// Admits origin `key`, whose epoch is open, to the fast paths. It first orders the origin's
    /// accesses after a [fence](super::fence) that its target may not have completed.
    #[inline]
    pub(super) fn cache_origin(&mut self, engine: &mut Engine, key: usize) {
        let origin = &mut self.origins[key];
        let (index, rank) = (origin.window, origin.rank as usize);
        if let Some(fence_number) = self.windows[index].fences.take_awaited_fence(rank) {
            origin.await_fence(engine, fence_number);
        }
        self.origin_cache.insert(index, rank, key);
    }

    pub(super) fn filter_origins(
        &self,
        index: usize,
        predicate: impl Fn(&Origin) -> bool,
    ) -> SmallVec<usize, 8> {
        let keys = self.windows[index].origins.values().copied();
        keys.filter(|&key| predicate(&self.origins[key])).collect()
    }

    /// For a lock with `flags` on the target of the busy origin `key`: returns the key of a new
    /// origin.
    #[cold]
    pub(super) fn add_successor(
        &mut self,
        key: usize,
        flags: u64,
        if_closing: IfClosing,
    ) -> Result<usize> {
        let Origin { epoch, rank, target, window, .. } = self.origins[key];
        let is_lock_queued = self.origins[self.find_oldest_origin(key)].is_lock_queued();
        if epoch == 0 && flags & wire::TRY != 0 && is_lock_queued {
            return Err(wire::lock_busy_error(target));
        }
        if epoch != 0 || if_closing == IfClosing::Fail {
            return Err(already_locked_error(format_args!("rank {rank}")));
        }
        let successor_key = self.origins.vacant_key();
        let successor = self.origins[key].create_successor(successor_key);
        self.origins.insert(successor);
        self.windows[window].origins.insert(target, successor_key);
        Ok(successor_key)
    }

    /// Removes the idle origin `key` if it is the oldest of several, and so on with its successors.
    #[cold]
    pub(super) fn activate_successor(&mut self, engine: &mut Engine, mut key: usize) {
        while let Origin { predecessor: None, successor: Some(successor), window, .. } =
            self.origins[key]
            && !self.origins[key].is_busy()
        {
            self.windows[window].unflushed.retain(|&listed_key| listed_key != key);
            let predecessor = self.origins.remove(key);
            self.origins[successor].replace_predecessor(engine, predecessor);
            key = successor;
        }
    }

    pub(super) fn find_oldest_origin(&self, mut key: usize) -> usize {
        while let Some(predecessor) = self.origins[key].predecessor {
            key = predecessor;
        }
        key
    }
}

#[cold]
fn wrong_target_error(address_rank: usize, target: u32) -> Error {
    let message =
        format_args!("the address is on rank {address_rank}, but the epoch is on rank {target}");
    Error::new(ErrorKind::BadAddress, message)
}
