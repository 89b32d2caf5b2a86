//! The target's side of the epoch lock. `origin/lock.rs` is the origin's side.
//!
//! The target's engine sees each origin in one of these states:
//!
//! | State | Recorded in | Event | Next state |
//! |---|---|---|---|
//! | Idle | | The origin's CAS succeeds; the engine is not involved | Holder by CAS |
//! | | | `LOCK`, and the lock is available; sends `REPLY` | Holder by grant |
//! | | | `LOCK`, and it is not; sets `QUEUED`, sends `LOCK_QUEUED` | Waiter |
//! | | | `LOCK` with `NOCHECK`; sends `REPLY` | Idle |
//! | | | `LOCK` with `TRY`, and it is not, or the target is finalizing; sends `NACK` | Idle |
//! | | | `LOCK`, and the lock word cannot be allocated; sends `NACK` | Denied |
//! | Holder by CAS | Its bit of the lock word | The origin clears its bit, and sends `LOCK_RELEASED` if `QUEUED` was set | Idle |
//! | Holder by grant | The queue's holders, and the `ENGINE` bit | `UNLOCK` | Idle |
//! | Waiter | The queue; its later frames are in `deferred_frames` | It is first in the queue and the lock is available, or it bypasses; sends `REPLY` | Holder by grant |
//! | Denied | `denied_origins`; its accesses get `NACK` | `LOCK` | As from Idle |
//!
//! Each release, including that for a disconnected origin, calls [`Target::grant_queued_locks`].

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use farside_core::{Rank, Result};
use farside_message::service::{Engine, PendingReport};
use farside_transport::SendHint;

use super::Target;
use super::handlers::FrameResult;
use super::lock_queue::Waiter;
use crate::shared::{LockWords, OwnedAtomics, OwnerBit};
use crate::wire::{self, Header};

impl Target {
    /// Handles a `LOCK` frame.
    #[inline(never)]
    pub(super) fn handle_lock(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
    ) -> FrameResult {
        let reject = |engine: &mut Engine, value| {
            let rejection = Header { kind: wire::NACK, value, ..*header };
            engine.send_header(origin, &rejection, SendHint::More);
            FrameResult::Handled
        };
        let has_flag = |flag: u64| header.value & flag != 0;
        if self.is_closed {
            return reject(engine, wire::FINALIZING);
        }
        if self.ensure_lock_words(engine).is_err() {
            self.denied_origins.push(origin);
            return reject(engine, wire::NO_MEMORY);
        }
        self.denied_origins.retain(|&denied| denied != origin);
        if has_flag(wire::REQUEST_MAPPING) && engine.capabilities(origin).has_shared_memory {
            self.register_local_origin(engine, origin);
        }
        if has_flag(wire::NOCHECK) {
            self.nocheck_origins.insert(origin);
            let poison = self.lock_words().map_or(0, |locks| locks.take_poison(false));
            engine.send_header(origin, &header.make_reply(poison), SendHint::More);
            return FrameResult::Handled;
        }
        self.lock_queue.push_waiter(origin, header.id, has_flag(wire::EXCLUSIVE));
        if has_flag(wire::NESTED) {
            self.lock_queue.mark_nested(origin);
        }
        self.grant_queued_locks(engine);
        if self.lock_queue.iter_waiters().next_back() != Some(origin) {
            return FrameResult::Handled;
        }
        if has_flag(wire::TRY) {
            self.lock_queue.remove_waiter(origin);
            self.grant_queued_locks(engine);
            return reject(engine, wire::LOCK_BUSY);
        }
        let notification = Header::new(wire::LOCK_QUEUED, 0, self.context);
        engine.send_header(origin, &notification, SendHint::More);
        FrameResult::LockQueued
    }

    fn ensure_lock_words(&mut self, engine: &Engine) -> Result<()> {
        if self.lock_words.is_none() {
            self.lock_words =
                Some(OwnedAtomics::new(&engine.rank_context().arena, LockWords::WORD_COUNT)?);
        }
        Ok(())
    }

    /// Handles an `UNLOCK` frame.
    pub(super) fn handle_unlock(&mut self, engine: &mut Engine, origin: Rank, header: &Header) {
        let is_panicking = header.value != 0;
        if is_panicking {
            self.poison_if_held_by(origin);
        }
        self.partial_accumulates.remove(&origin);
        self.release_lock(engine, origin);
        if header.id != wire::NO_REPLY {
            engine.send_header(origin, &header.make_reply(0), SendHint::More);
        }
    }

    /// Releases the lock if the engine has granted it to `origin`, and hands it off.
    pub(super) fn release_lock(&mut self, engine: &mut Engine, origin: Rank) {
        if let Some(words) = &self.lock_words {
            self.lock_queue.remove_holder(LockWords::new(words), origin);
        }
        self.grant_queued_locks(engine);
    }

    /// Lock hand-off: grants the lock to each waiter that can have it now, and schedules the frames
    /// that were deferred behind its request.
    pub(super) fn grant_queued_locks(&mut self, engine: &mut Engine) {
        let Some(locks) = self.lock_words.as_deref().map(LockWords::new) else { return };
        while let Some(Waiter { rank, id, is_exclusive, .. }) = self.lock_queue.grant_next(locks) {
            let value = locks.take_poison(is_exclusive);
            let grant = Header { value, ..Header::new(wire::REPLY, id, self.context) };
            engine.send_header(rank, &grant, SendHint::More);
            if self.deferred_frames.contains_key(&rank) {
                self.resumable_origins.push(rank);
            }
        }
    }

    /// Poisons the epoch lock if `rank` holds it exclusively.
    pub(super) fn poison_if_held_by(&self, rank: Rank) {
        let Some(locks) = self.lock_words() else { return };
        let slot_bit = self.find_lock_slot(rank).map(OwnerBit::for_slot);
        let engine_bit = self.lock_queue.is_held_by(rank).then_some(OwnerBit::ENGINE);
        if slot_bit.into_iter().chain(engine_bit).any(|owner| locks.is_held_exclusively_by(owner)) {
            locks.set_poison(rank);
        }
    }

    /// Poisons the epoch lock if `rank` is in the middle of an accumulate. An accumulate needs only
    /// a shared lock, so other epochs may be open: their origins get a `POISON` frame.
    pub(super) fn poison_if_accumulating(&mut self, engine: &mut Engine, rank: Rank) {
        let is_accumulating = self.partial_accumulates.remove(&rank)
            || self.find_lock_slot(rank).is_some_and(|lock_slot| {
                self.local_origins[lock_slot].activity().is_accumulating()
            });
        let Some(locks) = self.lock_words().filter(|_| is_accumulating) else { return };
        let value = locks.set_poison(rank);
        // A local origin that acquires the lock concurrently either reads the poison or is listed
        // below.
        fence(SeqCst);
        let header = Header { value, ..Header::new(wire::POISON, 0, self.context) };
        let holders = self.iter_holders(locks).filter(|rank| !self.nocheck_origins.contains(rank));
        for origin in holders.chain(self.nocheck_origins.iter().copied()) {
            if origin != rank {
                engine.send_header(origin, &header, SendHint::Flush);
            }
        }
    }

    fn iter_holders(&self, locks: LockWords) -> impl Iterator<Item = Rank> {
        (0..self.local_origins.len())
            .filter(move |&lock_slot| locks.is_held_by(OwnerBit::for_slot(lock_slot)))
            .map(|lock_slot| self.local_origins[lock_slot].rank)
            .chain(self.lock_queue.iter_holders())
    }

    pub(crate) fn list_pending(&self, report: &mut PendingReport) {
        let Some(locks) = self.lock_words() else { return };
        let window = PendingReport::get_communicator_id(self.context);
        for holder in self.iter_holders(locks) {
            report.add("lock granted", format_args!("to {holder}, window {window}"));
        }
        for waiter in self.lock_queue.iter_waiters() {
            report.add("queued lock request", format_args!("from {waiter}, window {window}"));
        }
    }
}
