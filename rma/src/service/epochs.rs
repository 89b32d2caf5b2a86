//! Opening and closing epochs.

use std::sync::atomic::{Ordering, fence};

use farside_core::{Error, ErrorKind, Result};
use farside_message::service::{Engine, Member};

use super::epoch_counts::Nesting;
use super::epoch_key::{EpochKey, EpochScope, epoch_closed_error};
use super::{RankList, RmaService, WindowKey};
use crate::wire;

/// The targets of a lock call. `flags` are those of a `LOCK` frame.
#[derive(Clone, Copy)]
pub(crate) enum LockTargets {
    One { member: Member, flags: u64 },
    All { flags: u64 },
}

/// What a lock call does if an earlier epoch on its target has ended but is still closing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfClosing {
    /// Fails with `AlreadyLocked`, so that the caller can wait and retry.
    Fail,
    Queue,
}

impl RmaService {
    /// Opens an epoch. Returns its key, and whether the lock is already held.
    #[inline]
    pub(crate) fn lock(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        targets: LockTargets,
        if_closing: IfClosing,
    ) -> Result<(EpochKey, bool)> {
        let (member, flags) = match targets {
            LockTargets::One { member, flags } => (member, flags),
            LockTargets::All { flags } => return self.lock_all(engine, window, flags, if_closing),
        };
        if self.windows[window.index].multi_target_epoch != 0 {
            return Err(already_locked_error("every rank"));
        }
        self.last_epoch += 1;
        let (key, is_granted) =
            self.lock_one(engine, window.index, member, self.last_epoch, flags, if_closing)?;
        Ok((EpochKey::new(self.last_epoch, EpochScope::Origin(key)), is_granted))
    }

    /// The fast path of [`lock`](RmaService::lock): the target's origin is cached, the window
    /// has no other epoch, and the first CAS succeeds.
    #[inline(always)]
    pub(crate) fn try_lock_fast(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        rank: usize,
        is_exclusive: bool,
    ) -> Option<EpochKey> {
        let key = self.origin_cache.get(window.index, rank);
        let origin = self.origins.get_mut(key)?;
        if origin.window != window.index || origin.rank as usize != rank {
            return None;
        }
        let state = self.windows.get_mut(window.index)?;
        let is_eligible = state.multi_target_epoch == 0
            && state.epoch_counts.busy_count() == 0
            && self.deferred_locks.is_empty()
            && engine.is_usable_fast(origin.target)
            && origin.error.is_none();
        let epoch = self.last_epoch + 1;
        if !is_eligible || !origin.try_lock_by_cas(epoch, is_exclusive, 0) {
            return None;
        }
        state.epoch_counts.record_outermost_lock(key);
        self.last_epoch = epoch;
        Some(EpochKey::new(epoch, EpochScope::Origin(key)))
    }

    /// The fast path of an unlock: the epoch has one target, and releasing its lock needs no wait
    /// and reports no error.
    #[inline(always)]
    pub(crate) fn try_unlock_fast(&mut self, engine: &mut Engine, epoch: EpochKey) -> Option<()> {
        let key = self.find_origin_of(epoch)?;
        let origin = &mut self.origins[key];
        if !origin.can_unlock_fast() {
            return None;
        }
        // Orders puts through the mapping before later loads. On x86 the CAS below does that.
        if cfg!(not(target_arch = "x86_64")) {
            fence(Ordering::SeqCst);
        }
        origin.end_epoch(engine);
        // `on_origin_idle` has nothing to do: while an epoch is open its origin has no successor,
        // and its window is not being drained.
        self.windows[origin.window].epoch_counts.record_unlock();
        Some(())
    }

    fn lock_all(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        flags: u64,
        if_closing: IfClosing,
    ) -> Result<(EpochKey, bool)> {
        engine.check_open()?;
        let epoch = self.open_multi_target_epoch(window, None, flags, if_closing)?;
        let origin_rank =
            self.windows[window.index].group.as_ref().ok_or_else(epoch_closed_error)?.rank();
        let key = self.ensure_locked(engine, window.index, origin_rank)?;
        Ok((epoch, !self.origins[key].is_awaiting_grant()))
    }

    /// Opens an epoch that locks each rank with `flags` at its first access. `allowed` is sorted.
    pub(super) fn open_multi_target_epoch(
        &mut self,
        window: WindowKey,
        allowed: Option<&[usize]>,
        flags: u64,
        if_closing: IfClosing,
    ) -> Result<EpochKey> {
        self.last_epoch += 1;
        let (number, is_closed) = (self.last_epoch, self.is_closed);
        let state = self
            .find_window(window)
            .filter(|window| window.group.is_some() && !is_closed)
            .ok_or_else(epoch_closed_error)?;
        if state.multi_target_epoch != 0 {
            return Err(already_locked_error("every rank"));
        }
        let is_busy = state.epoch_counts.busy_count() > 0;
        if state.epoch_counts.has_open_epoch() || (is_busy && if_closing == IfClosing::Fail) {
            return Err(already_locked_error("some rank"));
        }
        (state.multi_target_epoch, state.multi_target_flags) = (number, flags);
        state.epoch_origins.clear();
        state.allowed_ranks = allowed.map(RankList::from);
        Ok(EpochKey::new(number, EpochScope::Window(window.index)))
    }

    #[inline]
    fn lock_one(
        &mut self,
        engine: &mut Engine,
        index: usize,
        member: Member,
        epoch: u64,
        mut flags: u64,
        if_closing: IfClosing,
    ) -> Result<(usize, bool)> {
        engine.ensure_connected(member.peer)?;
        let mut key = self.find_or_create_origin(index, member);
        if self.origins[key].is_busy() {
            key = self.add_successor(key, flags, if_closing)?;
        }
        if self.record_lock(engine, index, key) {
            flags |= wire::NESTED;
        }
        let is_granted = self.origins[key].lock(engine, epoch, flags);
        self.cache_origin(engine, key);
        Ok((key, is_granted))
    }

    /// Records that origin `key` of window `index` opens an epoch. Returns whether it is nested.
    #[inline]
    pub(super) fn record_lock(&mut self, engine: &mut Engine, index: usize, key: usize) -> bool {
        let nesting = self.windows[index].epoch_counts.record_lock(key);
        let Nesting::Nested { outermost_origin } = nesting else { return false };
        self.mark_locks_nested(engine, outermost_origin);
        self.mark_locks_nested(engine, self.origins[key].predecessor);
        true
    }

    /// Marks the lock request of origin `key` as nested, and those of the predecessors it waits
    /// for.
    fn mark_locks_nested(&mut self, engine: &mut Engine, mut key: Option<usize>) {
        while let Some(origin) = key.map(|key| &mut self.origins[key])
            && origin.mark_lock_nested(engine)
        {
            key = origin.predecessor;
        }
    }

    /// Returns the key of the origin on `rank` of the open multi-target epoch of window `index`. It
    /// locks `rank` on first use.
    #[inline(never)]
    pub(super) fn ensure_locked(
        &mut self,
        engine: &mut Engine,
        index: usize,
        rank: usize,
    ) -> Result<usize> {
        let window = &self.windows[index];
        let is_allowed = window
            .allowed_ranks
            .as_ref()
            .is_none_or(|allowed| allowed.binary_search(&rank).is_ok());
        let member = window
            .group
            .as_ref()
            .and_then(|group| group.get_member(rank).ok())
            .filter(|_| is_allowed);
        let Some(member) = member else {
            let message =
                format_args!("the address is on rank {rank}, which the epoch does not cover");
            return Err(Error::new(ErrorKind::BadAddress, message));
        };
        let (epoch, flags) = (window.multi_target_epoch, window.multi_target_flags);
        let key = self.find_or_create_origin(index, member);
        if self.origins[key].epoch == epoch {
            self.cache_origin(engine, key);
            return Ok(key);
        }
        let (key, _) = self.lock_one(engine, index, member, epoch, flags, IfClosing::Queue)?;
        self.windows[index].epoch_origins.push(key);
        Ok(key)
    }

    pub(super) fn end_epochs(&mut self, engine: &mut Engine, index: usize) {
        self.windows[index].multi_target_epoch = 0;
        if self.windows[index].origins.is_empty() {
            return;
        }
        for key in self.filter_origins(index, |origin| origin.epoch != 0) {
            if std::thread::panicking() {
                self.origins[key].poison_on_unlock(engine);
            }
            self.end_epoch(engine, key);
        }
    }

    /// Poisons the lock of an exclusive epoch that is dropped during a panic.
    pub(crate) fn poison_epoch(&mut self, engine: &Engine, epoch: EpochKey) {
        if let Some(key) = self.find_origin_of(epoch) {
            self.origins[key].poison_on_unlock(engine);
        }
    }

    /// Ends the open epoch of origin `key`.
    #[inline]
    pub(super) fn end_epoch(&mut self, engine: &mut Engine, key: usize) {
        let origin = &mut self.origins[key];
        origin.end_epoch(engine);
        let epoch_counts = &mut self.windows[origin.window].epoch_counts;
        if origin.is_busy() {
            epoch_counts.record_closing();
        } else {
            epoch_counts.record_unlock();
            self.on_origin_idle(engine, key);
        }
    }

    /// After an operation of origin `key` has completed: records whether that closed its epoch.
    #[inline]
    pub(super) fn record_if_closed(&mut self, engine: &mut Engine, key: usize) {
        let origin = &self.origins[key];
        if !origin.is_busy() {
            self.windows[origin.window].epoch_counts.record_closed();
            self.on_origin_idle(engine, key);
        }
    }

    /// Resumes what waits for origin `key` to release its lock: its window's drain, and its
    /// successor.
    #[inline]
    fn on_origin_idle(&mut self, engine: &mut Engine, key: usize) {
        let origin = &self.origins[key];
        let window = &mut self.windows[origin.window];
        if let Some(id) = window.drain_operation.take_if(|_| window.epoch_counts.busy_count() == 0)
        {
            engine.complete(id, Ok(0));
        }
        if origin.successor.is_some() {
            self.activate_successor(engine, key);
        }
    }
}

#[cold]
pub(super) fn already_locked_error(targets: impl std::fmt::Display) -> Error {
    let message = format_args!(
        "cannot open an epoch: this rank already has one on {targets} of this window; unlock that first"
    );
    Error::new(ErrorKind::AlreadyLocked, message)
}
