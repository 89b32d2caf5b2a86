//! Completion of an origin's operations, and of the acquires, flushes and unlocks that wait for
//! them.

use std::collections::VecDeque;

use farside_core::{Error, ErrorKind, Result};
use farside_message::service::{Engine, OpId, OpResult};

use super::Origin;
use super::outstanding::OpKind;
use super::wait_groups::WaitGroups;
use crate::completion_token::CompletionToken;

/// The condition that a synchronization call waits for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SyncKind {
    /// The lock is granted. Unlike `Acquire`, it leaves the lock's poison for a later call to
    /// report.
    Grant,
    Acquire,
    Flush,
    FlushLocal,
    Unlock,
}

/// The keys of the wait groups that wait for one origin.
#[derive(Default)]
pub(super) struct SyncWaiters {
    /// Flushes, in order, each with the first sequence number that it does not cover.
    flushes: VecDeque<(u64, usize)>,
    /// Calls that wait for the lock's grant, or for the epoch to close.
    lock_waits: Vec<(SyncKind, usize)>,
}

impl Origin {
    /// Whether a flush would wait or fail.
    #[inline]
    pub(crate) fn is_unflushed(&self) -> bool {
        !self.is_flushed(SyncKind::Flush)
    }

    /// Whether a flush of `sync_kind` would succeed immediately.
    #[inline]
    pub(crate) fn is_flushed(&self, sync_kind: SyncKind) -> bool {
        let is_complete = match sync_kind {
            SyncKind::FlushLocal => !self.outstanding.uses_user_buffers(),
            _ => self.outstanding.is_empty(),
        };
        is_complete && !self.has_unreported_error()
    }

    #[inline]
    pub(super) fn has_unreported_error(&self) -> bool {
        self.error.is_some() || self.lock.is_poisoned()
    }

    /// Like `is_unflushed`, but ignores the lock request and a failed try-lock.
    pub(crate) fn has_unflushed_operations(&self) -> bool {
        !self.outstanding.has_only_locks()
            || self.lock.is_poisoned()
            || self.error.as_ref().is_some_and(|error| error.kind() != ErrorKind::WouldBlock)
    }

    /// Tracks operation `id` of `len` bytes, and returns its sequence number. Unless the caller
    /// releases `id`, a request or a blocking call also waits for it.
    pub(super) fn track_operation(
        &mut self,
        engine: &mut Engine,
        id: OpId,
        kind: OpKind,
        len: usize,
    ) -> u32 {
        engine.expect_reply(self.target);
        self.track_without_reply(engine, id, kind, len)
    }

    /// [`track_operation`](Origin::track_operation) for one that needs no frame from the target.
    pub(super) fn track_without_reply(
        &mut self,
        engine: &mut Engine,
        id: OpId,
        kind: OpKind,
        len: usize,
    ) -> u32 {
        self.close_batch(engine);
        let sequence = self.outstanding.insert(kind);
        engine.set_result(id, self.make_result(len));
        engine.set_completion_callback(id, CompletionToken::Outstanding(self.key, sequence).pack());
        sequence
    }

    /// [`track_operation`](Origin::track_operation) for an operation that local flushes wait for.
    pub(super) fn track_user_operation(
        &mut self,
        engine: &mut Engine,
        id: OpId,
        kind: OpKind,
        len: usize,
    ) -> u32 {
        let sequence = self.track_operation(engine, id, kind, len);
        self.outstanding.record_user_buffer();
        sequence
    }

    /// Starts and tracks an operation that the target's reply completes, and returns its id. Only
    /// synchronization calls wait for it.
    pub(super) fn track_reply(&mut self, engine: &mut Engine, kind: OpKind) -> OpId {
        let id = engine.start_internal(Some(self.target));
        self.track_and_release(engine, id, kind);
        id
    }

    /// [`track_reply`](Origin::track_reply) for an operation `id` that has been started.
    pub(super) fn track_and_release(&mut self, engine: &mut Engine, id: OpId, kind: OpKind) {
        self.close_batch(engine);
        let sequence = self.outstanding.insert(kind);
        engine.release_with_callback(id, CompletionToken::Outstanding(self.key, sequence).pack());
        engine.expect_reply(self.target);
    }

    /// Returns the result of `sync_kind` if its condition holds.
    #[inline(always)]
    pub(crate) fn check_complete(&mut self, sync_kind: SyncKind) -> Option<Result<()>> {
        let is_complete = match sync_kind {
            SyncKind::Grant | SyncKind::Acquire => !self.is_awaiting_grant(),
            SyncKind::Flush => self.outstanding.is_empty(),
            SyncKind::FlushLocal => !self.outstanding.uses_user_buffers(),
            SyncKind::Unlock => !self.is_busy(),
        };
        if is_complete { Some(self.take_sync_result(sync_kind)) } else { None }
    }

    #[inline(always)]
    fn take_sync_result(&mut self, sync_kind: SyncKind) -> Result<()> {
        self.take_error(sync_kind)?;
        if sync_kind == SyncKind::Grant { Ok(()) } else { self.lock.take_poison_error() }
    }

    #[inline(always)]
    fn take_error(&mut self, sync_kind: SyncKind) -> Result<()> {
        let Some(error) = &self.error else { return Ok(()) };
        // A bad address is reported once. A denied lock or failed target fails the remainder of the
        // epoch.
        if self.lock.is_denied() || matches!(error.kind(), ErrorKind::PeerFailed(_)) {
            return Err(error.clone());
        }
        let is_reported = !matches!(sync_kind, SyncKind::Grant | SyncKind::Acquire);
        self.error.take_if(|_| is_reported).map_or(Ok(()), Err)
    }

    /// Makes `wait_group` wait until `sync_kind` is complete for this origin.
    pub(crate) fn add_waiter(
        &mut self,
        engine: &mut Engine,
        wait_groups: &mut WaitGroups,
        wait_group: usize,
        sync_kind: SyncKind,
    ) {
        wait_groups.add_member(wait_group);
        match self.check_complete(sync_kind) {
            Some(result) => wait_groups.complete_member(engine, wait_group, result),
            None if matches!(sync_kind, SyncKind::Flush | SyncKind::FlushLocal) => {
                self.close_batch(engine);
                // This flush reports the earlier error. `record_unreported_error` adds later ones.
                wait_groups.record_error(wait_group, self.take_error(sync_kind).err());
                self.sync_waiters.flushes.push_back((self.outstanding.next_sequence(), wait_group));
            }
            None => self.sync_waiters.lock_waits.push((sync_kind, wait_group)),
        }
    }

    /// Handles the completion of operation `sequence`. If `is_released`, no request has its result.
    pub(crate) fn on_operation_completed(
        &mut self,
        engine: &mut Engine,
        wait_groups: &mut WaitGroups,
        sequence: u32,
        result: Result<OpResult>,
        is_released: bool,
    ) {
        let full_sequence = self.outstanding.extend_sequence(sequence);
        let kind = self.outstanding.remove(sequence);
        let (is_lock, is_unlock) = (matches!(kind, OpKind::Lock), matches!(kind, OpKind::Unlock));
        let value = result.as_ref().ok().map(|op_result| op_result.value);
        if is_lock {
            self.backpressure.on_lock_reply();
            if self.lock.record_reply(value) {
                self.post_transfers_awaiting_grant(engine);
            }
        }
        if let (OpKind::Atomic(result_buffer), Some(previous)) = (kind, value) {
            result_buffer.write(previous);
        }
        self.acknowledge_revocations(engine);
        // A failed unlock loses no data, so it is ignored.
        if let Err(error) = &result
            && is_released
            && !is_unlock
        {
            self.record_unreported_error(wait_groups, full_sequence, error);
        }
        self.complete_flushes(engine, wait_groups);
        self.backpressure.wake_waiters(engine, self.outstanding.oldest_pending());
        if self.ordering.has_queued() {
            self.send_queued(engine);
        }
        self.progress_unlock(engine);
        if is_lock || !self.is_busy() {
            self.complete_lock_waits(engine, wait_groups, result.map(drop));
        }
    }

    /// Passes the `error` of operation `sequence` to the flushes that cover it, and keeps it for a
    /// later call unless it is a bad address that one of them reports.
    #[cold]
    pub(super) fn record_unreported_error(
        &mut self,
        wait_groups: &mut WaitGroups,
        sequence: u64,
        error: &Error,
    ) {
        let mut is_reported = false;
        for &(_, wait_group) in self
            .sync_waiters
            .flushes
            .iter()
            .rev()
            .take_while(|(end_sequence, _)| sequence < *end_sequence)
        {
            wait_groups.record_error(wait_group, Some(error.clone()));
            is_reported = true;
        }
        if !is_reported || error.kind() != ErrorKind::BadAddress {
            self.error.get_or_insert_with(|| error.clone());
        }
    }

    fn complete_flushes(&mut self, engine: &mut Engine, wait_groups: &mut WaitGroups) {
        let oldest_pending = self.outstanding.oldest_pending();
        while let Some((_, wait_group)) = self
            .sync_waiters
            .flushes
            .pop_front_if(|(end_sequence, _)| *end_sequence <= oldest_pending)
        {
            let result = if wait_groups.has_failed(wait_group) {
                Ok(())
            } else {
                self.lock.take_poison_error()
            };
            wait_groups.complete_member(engine, wait_group, result);
        }
    }

    /// Completes the waits for the grant with `lock_result`, and those for the unlock if the epoch
    /// has closed.
    fn complete_lock_waits(
        &mut self,
        engine: &mut Engine,
        wait_groups: &mut WaitGroups,
        lock_result: Result<()>,
    ) {
        let is_closed = !self.is_busy();
        let unlock_result =
            if is_closed { self.take_sync_result(SyncKind::Unlock) } else { Ok(()) };
        let mut lock_waits = std::mem::take(&mut self.sync_waiters.lock_waits);
        for (sync_kind, wait_group) in
            lock_waits.extract_if(.., |(sync_kind, _)| is_closed || *sync_kind != SyncKind::Unlock)
        {
            let result = match sync_kind {
                SyncKind::Unlock => unlock_result.clone(),
                _ => lock_result.clone().and_then(|()| self.take_sync_result(sync_kind)),
            };
            wait_groups.complete_member(engine, wait_group, result);
        }
        self.sync_waiters.lock_waits = lock_waits;
    }
}
