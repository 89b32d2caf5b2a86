//! The origin's side of the epoch lock. `target/lock.rs` is the target's side.
//!
//! | [`LockState`] | Meaning | Event | Next state |
//! |---|---|---|---|
//! | `Unlocked` | No epoch | Lock call; the CAS on the mapped lock word succeeds | `HeldByCas` |
//! | | | Try-lock call; the CAS fails | `Denied` |
//! | | | A `NOCHECK` epoch opens, and the target has registered this origin | `Granted` |
//! | | | Any other lock call; sends `LOCK` | `Requested` |
//! | `HeldByCas` | This rank's bit is in the lock word | The epoch has ended, and no operation is outstanding; clears the bit, and sends `LOCK_RELEASED` if `QUEUED` was set | `Unlocked` |
//! | `Requested` | `LOCK` has been sent, and active messages may follow it | `REPLY` | `Granted` |
//! | | | `NACK`, or the connection fails | `Denied` |
//! | | | As for `Granted` | `Unlocking` |
//! | `Granted` | The target's engine has granted the lock | The epoch has ended, and no rendezvous, RDMA operation or queued frame remains; sends `UNLOCK` | `Unlocking` |
//! | `Denied` | Accesses fail with the lock's error | The epoch has ended, and no operation is outstanding | `Unlocked` |
//! | `Unlocking` | `UNLOCK` has been sent | No operation is outstanding | `Unlocked` |
//!
//! An epoch *ends* when the application unlocks or drops it. It is then *closing* until the state
//! is `Unlocked`. A `NOCHECK` epoch sends no `UNLOCK`, and so skips `Unlocking`.

use farside_core::{Error, ErrorKind, Result, SourceBuffer};
use farside_message::service::{Engine, PendingReport};
use farside_transport::SendHint;

use super::Origin;
use super::ordering::NO_BARRIER;
use super::outstanding::OpKind;
use crate::shared::{Contention, LocalWaiter, SPIN_COUNT};
use crate::wire::{self, Header};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum LockState {
    #[default]
    Unlocked,
    HeldByCas,
    Requested,
    Granted,
    Denied,
    Unlocking,
}

/// An origin's view of one target's epoch lock.
#[derive(Default)]
pub(super) struct EpochLock {
    state: LockState,
    is_exclusive: bool,
    /// In the states `Requested` and `Granted`: the epoch's flags `NOCHECK` and `WEAK`.
    is_nocheck: bool,
    is_weak: bool,
    /// Whether the target has granted a `NOCHECK` request, so that later ones need no frame.
    is_registered: bool,
    /// Whether the last `LOCK` had the `NESTED` flag, or has been marked nested since.
    is_nested: bool,
    /// Whether a panic ended the epoch. The `UNLOCK` frame carries it.
    is_panicking: bool,
    /// Zero, or 1 + the rank that poisoned the lock, until a call without another error reports it.
    poison: u64,
}

impl EpochLock {
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        matches!(self.state, LockState::HeldByCas | LockState::Granted)
    }

    #[inline]
    pub(super) fn is_granted(&self) -> bool {
        self.state == LockState::Granted
    }

    /// Whether the epoch is a weakly synchronized active-target epoch.
    #[inline]
    pub(super) fn is_weak(&self) -> bool {
        self.is_weak && matches!(self.state, LockState::Requested | LockState::Granted)
    }

    #[inline]
    pub(super) fn is_denied(&self) -> bool {
        self.state == LockState::Denied
    }

    #[inline]
    pub(super) fn is_poisoned(&self) -> bool {
        self.poison != 0
    }

    /// Records the target's reply to `LOCK`: the poison of a grant, or `None` for a denial. Returns
    /// whether the state changed, which it does not once `UNLOCK` has been sent.
    pub(super) fn record_reply(&mut self, grant: Option<u64>) -> bool {
        self.record_poison(grant.unwrap_or(0));
        // While the lock is poisoned, each epoch must ask the target whether it still is.
        self.is_registered = grant == Some(0) && (self.is_registered || self.is_nocheck);
        let is_requested = self.state == LockState::Requested;
        if is_requested {
            self.state = if grant.is_some() { LockState::Granted } else { LockState::Denied };
        }
        is_requested
    }

    #[inline]
    fn record_poison(&mut self, poison: u64) {
        if poison != 0 {
            self.poison = poison;
        }
    }

    /// Returns the `Poisoned` error, once for each poisoning.
    #[inline]
    pub(super) fn take_poison_error(&mut self) -> Result<()> {
        if self.poison == 0 {
            Ok(())
        } else {
            Err(poisoned_error(std::mem::take(&mut self.poison) as usize - 1))
        }
    }
}

impl Origin {
    /// Whether an epoch is open or still closing.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.lock.state != LockState::Unlocked
    }

    #[inline]
    pub(crate) fn is_awaiting_grant(&self) -> bool {
        self.lock.state == LockState::Requested
    }

    /// Fails if the lock was denied, as when the connection is delayed. Otherwise the target would
    /// execute the accesses without the lock.
    #[inline]
    pub(crate) fn check_not_denied(&self) -> Result<()> {
        match (self.lock.state, &self.error) {
            (LockState::Denied, Some(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Opens `epoch`. `flags` are those of a `LOCK` frame. Returns whether the lock is already
    /// held.
    #[inline]
    pub(crate) fn lock(&mut self, engine: &mut Engine, epoch: u64, flags: u64) -> bool {
        let is_exclusive = flags & wire::EXCLUSIVE != 0;
        let retry_count = if engine.is_oversubscribed() { 1 } else { SPIN_COUNT };
        (self.lock.is_nocheck, self.lock.is_weak) =
            (flags & wire::NOCHECK != 0, flags & wire::WEAK != 0);
        if self.lock.is_nocheck {
            return self.open_without_lock(engine, epoch, flags);
        }
        self.error = None;
        if self.try_lock_by_cas(epoch, is_exclusive, retry_count) {
            return true;
        }
        (self.epoch, self.lock.is_exclusive) = (epoch, is_exclusive);
        if let Some(mapping) = &self.mapping {
            if flags & wire::TRY != 0 {
                self.lock.state = LockState::Denied;
                self.error = Some(wire::lock_busy_error(self.target));
                return false;
            }
            // Blocks the CAS of other local origins even before the target has received the
            // request.
            mapping.lock_words().set_queued(true);
        }
        self.send_lock_request(engine, flags);
        false
    }

    fn open_without_lock(&mut self, engine: &mut Engine, epoch: u64, flags: u64) -> bool {
        (self.epoch, self.error) = (epoch, self.batches.take_late_error());
        if !self.lock.is_registered {
            self.send_lock_request(engine, flags);
            return false;
        }
        if let Some(mapping) = &self.mapping {
            self.lock.record_poison(mapping.lock_words().take_poison(false));
        }
        self.lock.state = LockState::Granted;
        true
    }

    /// One attempt of `waiter` to open `epoch`. Returns `None` if the origin is busy, or the lock
    /// word is not mapped.
    pub(crate) fn poll_lock(
        &mut self,
        epoch: u64,
        waiter: &mut LocalWaiter,
    ) -> Option<Result<(), Contention>> {
        let mapping = self.mapping.as_ref().filter(|_| !self.is_busy())?;
        let result = mapping.lock_words().poll_lock(mapping.owner_bit(), waiter);
        if result.is_ok() {
            let poison = mapping.lock_words().take_poison(waiter.is_exclusive());
            self.error = None;
            self.record_cas_success(epoch, waiter.is_exclusive(), poison);
        }
        Some(result)
    }

    pub(crate) fn clear_reservation(&self) {
        self.mapping.iter().for_each(|mapping| mapping.lock_words().clear_reservation());
    }

    /// Opens `epoch` if the lock word is mapped and a CAS acquires it. Otherwise it changes
    /// nothing. The origin must not be busy.
    #[inline(always)]
    pub(crate) fn try_lock_by_cas(
        &mut self,
        epoch: u64,
        is_exclusive: bool,
        retry_count: usize,
    ) -> bool {
        debug_assert!(!self.is_busy());
        let Some(mapping) = &self.mapping else { return false };
        let lock_words = mapping.lock_words();
        if !lock_words.try_lock(mapping.owner_bit(), is_exclusive, retry_count) {
            return false;
        }
        let poison = lock_words.take_poison(is_exclusive);
        self.record_cas_success(epoch, is_exclusive, poison);
        true
    }

    #[inline]
    fn record_cas_success(&mut self, epoch: u64, is_exclusive: bool, poison: u64) {
        self.lock.record_poison(poison);
        self.epoch = epoch;
        (self.lock.state, self.lock.is_exclusive) = (LockState::HeldByCas, is_exclusive);
    }

    fn send_lock_request(&mut self, engine: &mut Engine, flags: u64) {
        let needs_mapping =
            self.mapping.is_none() && engine.capabilities(self.target).has_shared_memory;
        let value = flags | (u64::from(needs_mapping) * wire::REQUEST_MAPPING);
        let id = self.track_reply(engine, OpKind::Lock).to_bits();
        let header = Header { value, ..Header::new(wire::LOCK, id, self.context) };
        let barrier = self.predecessor.map(|_| NO_BARRIER);
        self.send_or_enqueue(engine, barrier, (header, None), SourceBuffer::EMPTY);
        self.lock.state = LockState::Requested;
        (self.lock.is_nested, self.lock.is_panicking) = (flags & wire::NESTED != 0, false);
    }

    /// Adds the `NESTED` flag to a lock request that may be queued at the target. Returns whether
    /// the request lacked that flag.
    pub(crate) fn mark_lock_nested(&mut self, engine: &mut Engine) -> bool {
        if std::mem::replace(&mut self.lock.is_nested, true) {
            return false;
        }
        if self.predecessor.is_some() {
            self.ordering.mark_queued_lock_nested();
        } else if matches!(self.lock.state, LockState::Requested | LockState::Unlocking) {
            let header = Header::new(wire::MARK_NESTED, 0, self.context);
            engine.send_header(self.target, &header, SendHint::More);
        }
        true
    }

    /// Whether [`Origin::end_epoch`] would release the lock immediately, with no error to report.
    #[inline]
    pub(crate) fn can_unlock_fast(&self) -> bool {
        self.lock.state == LockState::HeldByCas && !self.is_unflushed()
    }

    /// Ends the open epoch. The origin stays busy until the lock has been released.
    #[inline(always)]
    pub(crate) fn end_epoch(&mut self, engine: &mut Engine) {
        self.epoch = 0;
        self.progress_unlock(engine);
    }

    /// If the epoch has ended, releases the lock as soon as the outstanding operations allow.
    #[inline(always)]
    pub(super) fn progress_unlock(&mut self, engine: &mut Engine) {
        if self.epoch != 0 {
            return;
        }
        // The target executes active messages in order, so `UNLOCK` need not wait for their
        // replies.
        if matches!(self.lock.state, LockState::Requested | LockState::Granted)
            && !self.lock.is_nocheck
            && !self.outstanding.has_transfers()
            && !self.ordering.has_queued()
        {
            self.send_unlock(engine);
        }
        if !self.outstanding.is_empty() {
            return self.close_batch(engine);
        }
        if let (LockState::HeldByCas, Some(mapping)) = (self.lock.state, &self.mapping)
            && mapping.lock_words().unlock(mapping.owner_bit())
        {
            self.send_lock_released(engine);
        }
        self.lock.state = LockState::Unlocked;
    }

    fn send_unlock(&mut self, engine: &mut Engine) {
        // `FLUSH` then shares the packet of `UNLOCK`.
        self.close_batch(engine);
        // Without a reply, the next CAS of a local origin could find its own previous lock still
        // held.
        let needs_reply = engine.capabilities(self.target).has_shared_memory
            && engine.ensure_connected(self.target).is_ok();
        let id = if needs_reply {
            self.track_reply(engine, OpKind::Unlock).to_bits()
        } else {
            wire::NO_REPLY
        };
        let value = self.lock.is_panicking.into();
        let header = Header { value, ..Header::new(wire::UNLOCK, id, self.context) };
        engine.send_header(self.target, &header, SendHint::Flush);
        self.lock.state = LockState::Unlocking;
    }

    /// Hands the lock off: the target's engine grants it to the head of its queue.
    #[cold]
    fn send_lock_released(&self, engine: &mut Engine) {
        let header = Header::new(wire::LOCK_RELEASED, 0, self.context);
        engine.send_header(self.target, &header, SendHint::Flush);
        engine.wake_if_idle(self.target);
    }

    /// Handles a `POISON` frame: the lock was poisoned after this rank had acquired it.
    pub(crate) fn on_poison(&mut self, poison: u64) {
        self.lock.is_registered = false;
        if self.is_busy() {
            self.lock.record_poison(poison);
        }
    }

    /// For an epoch that a panic ends: poisons the lock, if it is exclusive.
    #[cold]
    pub(crate) fn poison_on_unlock(&mut self, engine: &Engine) {
        self.lock.is_panicking = true;
        if self.lock.state == LockState::HeldByCas
            && self.lock.is_exclusive
            && let Some(mapping) = &self.mapping
        {
            mapping.lock_words().set_poison(engine.rank_context().rank);
        }
    }

    pub(crate) fn list_pending(&self, report: &mut PendingReport) {
        let kind = match self.lock.state {
            LockState::Requested | LockState::Granted if self.lock.is_nocheck => return,
            LockState::HeldByCas | LockState::Granted => "held",
            LockState::Requested => "requested",
            LockState::Unlocking => "pending release of",
            LockState::Unlocked | LockState::Denied => return,
        };
        let mode = if self.lock.is_exclusive { "exclusive" } else { "shared" };
        let window = PendingReport::get_communicator_id(self.context);
        report.add(kind, format_args!("{mode} lock on {}, window {window}", self.target));
    }
}

#[cold]
fn poisoned_error(rank: usize) -> Error {
    let message = format_args!(
        "rank {rank} died or panicked while it held this lock exclusively or during an accumulate, so its writes may be incomplete"
    );
    Error::new(ErrorKind::Poisoned(rank), message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reply_changes_the_state_only_before_the_unlock() {
        for (state, grant, expected) in [
            (LockState::Requested, Some(0), LockState::Granted),
            (LockState::Requested, None, LockState::Denied),
            (LockState::Unlocking, Some(0), LockState::Unlocking),
            (LockState::Unlocking, None, LockState::Unlocking),
        ] {
            let mut lock = EpochLock { state, ..EpochLock::default() };
            assert_eq!(lock.record_reply(grant), state != expected);
            assert_eq!(lock.state, expected);
        }
    }

    #[test]
    fn poison_of_a_grant_is_reported_once_even_after_the_unlock() {
        let mut lock = EpochLock { state: LockState::Unlocking, ..EpochLock::default() };
        lock.record_reply(Some(4));
        assert_eq!(lock.take_poison_error().unwrap_err().kind(), ErrorKind::Poisoned(3));
        assert!(lock.take_poison_error().is_ok());
    }
}
