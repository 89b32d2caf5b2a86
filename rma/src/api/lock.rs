//! Passive-target synchronization: opening epochs by taking locks.

use farside_core::{ErrorKind, Result};
use farside_message::service::{CommunicatorExt, ExecutionMode, MaybeDangling, run_blocking};
use farside_message::{Produced, Request};

use super::epoch::Epoch;
use super::window::Window;
use crate::service::{
    EpochKey, IfClosing, LockTargets, RmaEngineRef, WindowKey, epoch_closed_error,
};
use crate::wire::{EXCLUSIVE, NOCHECK, TRY};

impl Window {
    /// Opens an epoch on `target` with a shared lock, which other origins may hold at the same
    /// time.
    ///
    /// If `target` is on this node, the lock is held on return. Over a network the request is sent
    /// with the epoch's first operations, which wait for the lock at the target. [`Epoch::acquire`]
    /// waits for the grant, and so does this thread's next blocking lock. [`Epoch`] has an example.
    ///
    /// # Errors
    /// - `InvalidInput` if the window has no rank `target`.
    /// - `AlreadyLocked` if this rank has an open epoch that covers `target`.
    /// - `PeerFailed` or `PeerLeft` if `target` has died or finalized, and `OutOfMemory` if it
    ///   cannot allocate the lock. Over a network a later call on the epoch may be the first to
    ///   report these.
    /// - `Closed` if this rank has dropped the world.
    #[doc(alias = "MPI_Win_lock", alias = "MPI_LOCK_SHARED")]
    #[inline(always)]
    pub fn lock_shared(&self, target: usize) -> Result<Epoch> {
        self.lock(target, false)
    }

    /// Like [`lock_shared`](Window::lock_shared), but no other origin holds the lock at the same
    /// time.
    ///
    /// # Errors
    /// As for `lock_shared`.
    #[doc(alias = "MPI_Win_lock", alias = "MPI_LOCK_EXCLUSIVE")]
    #[inline(always)]
    pub fn lock_exclusive(&self, target: usize) -> Result<Epoch> {
        self.lock(target, true)
    }

    /// [`lock_exclusive`](Window::lock_exclusive) if `is_exclusive`, or else
    /// [`lock_shared`](Window::lock_shared).
    ///
    /// # Errors
    /// As for `lock_shared`.
    #[doc(alias = "MPI_Win_lock")]
    #[inline(always)]
    pub fn lock(&self, target: usize, is_exclusive: bool) -> Result<Epoch> {
        if let Some(epoch) = self.try_lock_fast(target, is_exclusive) {
            return Ok(epoch);
        }
        std::hint::cold_path();
        self.lock_one_blocking(target, is_exclusive).map(|key| self.make_epoch(key))
    }

    /// Opens an epoch with a shared lock on every rank. This rank's lock is held on return, and
    /// each other rank is locked at its first access.
    ///
    /// # Errors
    /// `AlreadyLocked` if this rank has an open epoch on the window, `OutOfMemory` if it cannot
    /// allocate its lock, and `Closed` if it has dropped the world.
    #[doc(alias = "MPI_Win_lock_all")]
    pub fn lock_all(&self) -> Result<Epoch> {
        self.lock_blocking(LockTargets::All { flags: 0 }).map(|key| self.make_epoch(key))
    }

    /// Opens an epoch on `target` without taking its lock, for an application that excludes
    /// conflicting epochs by other means. The epoch neither waits for other epochs nor delays them,
    /// and does not poison the lock.
    ///
    /// # Errors
    /// As for [`lock_shared`](Window::lock_shared).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0usize])?;
    ///     let peer = 1 - world.rank();
    ///     let epoch = window.lock_nocheck(peer)?;
    ///     epoch.put(&[world.rank()], window.address(peer)?)?;
    ///     epoch.unlock()?;
    ///     assert_eq!(window.free()?, [peer]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_MODE_NOCHECK")]
    pub fn lock_nocheck(&self, target: usize) -> Result<Epoch> {
        self.lock_blocking(self.make_lock_target(target, NOCHECK)?).map(|key| self.make_epoch(key))
    }

    /// [`lock_nocheck`](Window::lock_nocheck) for an epoch on every rank.
    ///
    /// # Errors
    /// As for [`lock_all`](Window::lock_all).
    pub fn lock_all_nocheck(&self) -> Result<Epoch> {
        self.lock_blocking(LockTargets::All { flags: NOCHECK }).map(|key| self.make_epoch(key))
    }

    /// The nonblocking form of [`lock_shared`](Window::lock_shared). The epoch can be used
    /// immediately, and the request completes when the lock is held. It may be dropped: the unlock
    /// reports its error too. If an earlier epoch on `target` was dropped and is still closing,
    /// this one is queued behind it.
    ///
    /// # Errors
    /// As for `lock_shared`, from the call or from its request.
    ///
    /// # Cancel safety
    /// Cancel safe. Dropping the request leaves the epoch as it is, and dropping the epoch unlocks
    /// it [in the background](Epoch#dropping).
    pub fn ilock_shared(&self, target: usize) -> Result<(Epoch, Request<()>)> {
        self.ilock(self.make_lock_target(target, 0)?)
    }

    /// Like [`ilock_shared`](Window::ilock_shared), with an exclusive lock.
    ///
    /// # Errors
    /// As for `ilock_shared`.
    ///
    /// # Cancel safety
    /// Cancel safe. Dropping the request leaves the epoch as it is, and dropping the epoch unlocks
    /// it [in the background](Epoch#dropping).
    pub fn ilock_exclusive(&self, target: usize) -> Result<(Epoch, Request<()>)> {
        self.ilock(self.make_lock_target(target, EXCLUSIVE)?)
    }

    /// The nonblocking form of [`lock_all`](Window::lock_all). The request completes when this
    /// rank's own lock is held.
    ///
    /// # Errors
    /// As for `lock_all`, from the call or from its request.
    ///
    /// # Cancel safety
    /// Cancel safe. Dropping the request leaves the epoch as it is, and dropping the epoch unlocks
    /// it [in the background](Epoch#dropping).
    pub fn ilock_all(&self) -> Result<(Epoch, Request<()>)> {
        self.ilock(LockTargets::All { flags: 0 })
    }

    fn ilock(&self, targets: LockTargets) -> Result<(Epoch, Request<()>)> {
        request_lock(&self.rma, self.key, targets, IfClosing::Queue, ExecutionMode::Task)
    }

    /// Like [`lock_shared`](Window::lock_shared), but returns `None` instead of waiting for other
    /// ranks' epochs. Over a network it waits for the target's reply, and a lock whose unlock is
    /// still in flight counts as held.
    ///
    /// # Errors
    /// As for `lock_shared`.
    pub fn try_lock_shared(&self, target: usize) -> Result<Option<Epoch>> {
        run_blocking(self.try_lock_async(target, TRY, ExecutionMode::Blocking)?)
    }

    /// Like [`try_lock_shared`](Window::try_lock_shared), with an exclusive lock.
    ///
    /// # Errors
    /// As for [`lock_shared`](Window::lock_shared).
    pub fn try_lock_exclusive(&self, target: usize) -> Result<Option<Epoch>> {
        run_blocking(self.try_lock_async(target, TRY | EXCLUSIVE, ExecutionMode::Blocking)?)
    }

    /// The nonblocking form of [`try_lock_shared`](Window::try_lock_shared).
    ///
    /// # Errors
    /// `InvalidInput` if the window has no rank `target`. The request has the other errors of
    /// [`lock_shared`](Window::lock_shared).
    ///
    /// # Cancel safety
    /// Cancel safe. If the request is dropped, a lock that it acquires is released in the
    /// background.
    pub fn itry_lock_shared(&self, target: usize) -> Result<Request<Produced<Option<Epoch>>>> {
        Ok(self.rma.engine_ref().spawn_request(self.try_lock_async(
            target,
            TRY,
            ExecutionMode::Task,
        )?))
    }

    /// The nonblocking form of [`try_lock_exclusive`](Window::try_lock_exclusive).
    ///
    /// # Errors
    /// As for [`itry_lock_shared`](Window::itry_lock_shared).
    ///
    /// # Cancel safety
    /// Cancel safe. If the request is dropped, a lock that it acquires is released in the
    /// background.
    pub fn itry_lock_exclusive(&self, target: usize) -> Result<Request<Produced<Option<Epoch>>>> {
        Ok(self.rma.engine_ref().spawn_request(self.try_lock_async(
            target,
            TRY | EXCLUSIVE,
            ExecutionMode::Task,
        )?))
    }

    fn try_lock_async(
        &self,
        target: usize,
        flags: u64,
        mode: ExecutionMode,
    ) -> Result<impl Future<Output = Result<Option<Epoch>>> + use<>> {
        let (rma, key, targets) =
            (self.rma.clone(), self.key, self.make_lock_target(target, flags)?);
        let peer = self.communicator.group().get_member(target)?.peer;
        Ok(async move {
            let start_closing_wait = || {
                rma.with_locked(|engine, service| {
                    service.start_closing_epoch_wait(engine, key, peer)
                })
            };
            let result = loop {
                match request_lock(&rma, key, targets, IfClosing::Fail, mode) {
                    Ok((epoch, grant)) => break mode.wait_request(grant).await.map(|()| epoch),
                    Err(error)
                        if error.kind() == ErrorKind::AlreadyLocked
                            && let Some(closing) = start_closing_wait() =>
                    {
                        // Any error belongs to the earlier epoch.
                        let _ = mode.wait(rma.engine_ref(), closing).await;
                    }
                    Err(error) => break Err(error),
                }
            };
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                result => result.map(Some),
            }
        })
    }

    #[inline]
    fn make_lock_target(&self, target: usize, flags: u64) -> Result<LockTargets> {
        Ok(LockTargets::One { member: self.communicator.group().get_member(target)?, flags })
    }

    #[inline]
    fn make_epoch(&self, key: EpochKey) -> Epoch {
        Epoch::new(self.rma.clone(), key)
    }

    /// A separate function whose arguments and result are passed in registers.
    #[inline(never)]
    fn lock_one_blocking(&self, target: usize, is_exclusive: bool) -> Result<EpochKey> {
        let member = self.communicator.group().get_member(target)?;
        if let Some(key) = self.try_lock_locally(member, is_exclusive) {
            return Ok(key);
        }
        let flags = if is_exclusive { EXCLUSIVE } else { 0 };
        self.lock_blocking(LockTargets::One { member, flags })
    }

    fn lock_blocking(&self, targets: LockTargets) -> Result<EpochKey> {
        let result = self.rma.with_locked(|engine, service| {
            match service.start_deferred_grant_wait(engine) {
                Some(deferred_grant) => Err(deferred_grant),
                None => Ok(service.lock(engine, self.key, targets, IfClosing::Fail)),
            }
        });
        match result {
            Ok(Ok((key, true))) => Ok(key),
            Ok(Ok((key, false))) => self.wait_for_grant(key),
            Ok(Err(error)) if error.kind() != ErrorKind::AlreadyLocked => Err(error),
            Ok(Err(_)) => self.lock_after_unlocks(targets),
            Err(deferred_grant) => {
                // Any error belongs to the earlier epoch.
                let _ = self.rma.engine_ref().wait(deferred_grant);
                self.lock_after_unlocks(targets)
            }
        }
    }

    #[cold]
    fn lock_after_unlocks(&self, targets: LockTargets) -> Result<EpochKey> {
        let lock = || {
            self.rma.with_locked(|engine, service| {
                service.lock(engine, self.key, targets, IfClosing::Fail)
            })
        };
        self.wait_for_grant(
            run_blocking(open_after_unlocks(
                &self.rma,
                self.key,
                targets,
                ExecutionMode::Blocking,
                lock,
            ))?
            .0,
        )
    }

    fn wait_for_grant(&self, key: EpochKey) -> Result<EpochKey> {
        let grant = self.rma.with_locked(|engine, service| {
            service.start_or_defer_grant_wait(engine, self.key, key)
        });
        let grant_result = grant.map(|grant| self.rma.engine_ref().wait(grant)).transpose();
        grant_result.map(|_| key).inspect_err(|_| drop(self.make_epoch(key)))
    }
}

fn request_lock(
    rma: &RmaEngineRef,
    window: WindowKey,
    targets: LockTargets,
    if_closing: IfClosing,
    mode: ExecutionMode,
) -> Result<(Epoch, Request<()>)> {
    let (key, grants) = rma.with_locked(|engine, service| {
        if !service.is_open(window) {
            return Err(epoch_closed_error());
        }
        let (key, _) = service.lock(engine, window, targets, if_closing)?;
        Ok((key, service.start_grant_wait(engine, window, key)))
    })?;
    Ok((
        Epoch::new(rma.clone(), key.with_execution_mode(mode)),
        rma.engine_ref().create_request(grants, MaybeDangling::new(())),
    ))
}

/// Calls `try_open`. If that fails with `AlreadyLocked`, an earlier epoch may still be closing, so
/// it waits for pending unlocks on `targets` and retries once.
pub(super) async fn open_after_unlocks<T>(
    rma: &RmaEngineRef,
    window: WindowKey,
    targets: LockTargets,
    mode: ExecutionMode,
    try_open: impl Fn() -> Result<T>,
) -> Result<T> {
    match try_open() {
        Err(error) if error.kind() == ErrorKind::AlreadyLocked => {}
        result => return result,
    }
    let unlocks =
        rma.with_locked(|engine, service| service.start_unlock_wait(engine, window, targets));
    // Any error belongs to the earlier epoch.
    let _ = mode.wait(rma.engine_ref(), unlocks).await;
    try_open()
}
