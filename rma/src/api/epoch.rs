//! Epochs, and the calls that acquire, flush and unlock them.

use std::fmt;
use std::mem::ManuallyDrop;

use farside_core::Result;
use farside_message::service::{Engine, MaybeDangling, OpResult, StartResult};
use farside_message::{Completion, Request};

use crate::address::Address;
use crate::origin::{Origin, SyncKind};
use crate::service::{EpochKey, RmaEngineRef};

/// An access epoch: a lock on one or all ranks of a window, and the operations that it allows.
///
/// Accesses to the same bytes take effect in the order issued. Other puts and gets may take effect
/// in any order, unless a flush separates them. Atomic operations take effect in the order issued,
/// and are atomic with respect to all other atomic operations on the window.
///
/// # Examples
/// ```
/// farside::local(2, |world| {
///     let window = farside::FixedWindow::create(&world, vec![0u32; 4])?;
///     let peer = 1 - world.rank();
///     let address = window.address(peer)?.offset::<u32>(2)?;
///
///     let epoch = window.lock_exclusive(peer)?;
///     epoch.put(&[5u32, 6], address)?;
///     let mut values = [0u32; 2];
///     epoch.get(&mut values, address)?;
///     assert_eq!(values, [5, 6]);
///     epoch.unlock()?;
///
///     assert_eq!(window.free()?, [0, 0, 5, 6]);
///     Ok(())
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
///
/// # Errors
/// Every put, get and atomic operation can fail with these *access errors*:
///
/// | [`ErrorKind`](farside_core::ErrorKind) | Cause |
/// |---|---|
/// | `BadAddress` | The bytes are not attached, or the epoch does not cover the address's rank. The epoch stays usable. |
/// | `PeerFailed`, `PeerLeft` | The target has died or has finalized |
/// | `OutOfMemory` | The target could not allocate the window's lock |
/// | `Closed` | This rank has dropped the window or the world |
///
/// If an operation has no request, or its request was dropped, the next flush or unlock reports its
/// error.
///
/// # Dropping
/// Dropping an epoch completes its operations and unlocks it in the background, and discards any
/// error. Only [`unlock`](Epoch::unlock) guarantees that the operations are complete.
///
/// An epoch that was opened and used only through request forms never blocks in its destructor, so
/// a future that owns it can be cancelled. Any other waits for the target's engine to acknowledge
/// its puts and accumulates. If another rank holds the lock, it stops waiting after at most 100 ms.
pub struct Epoch {
    pub(super) rma: RmaEngineRef,
    pub(super) key: EpochKey,
}

impl Epoch {
    #[inline]
    pub(super) fn new(rma: RmaEngineRef, key: EpochKey) -> Self {
        Self { rma, key }
    }

    /// Blocks until the lock is held; for [`lock_all`](super::Window::lock_all), on every rank.
    ///
    /// # Errors
    /// `Poisoned` if a rank died or panicked while it held the lock exclusively, or died during an
    /// accumulate. The lock is then held and the epoch is usable. Also `PeerFailed`, `PeerLeft`,
    /// `OutOfMemory` and `Closed`, as [for an access](Epoch#errors).
    pub fn acquire(&self) -> Result<()> {
        self.iacquire().wait()
    }

    /// The nonblocking form of [`acquire`](Epoch::acquire). Its request has the same errors.
    ///
    /// # Cancel safety
    /// Cancel safe. If the request is dropped the lock is still acquired, and this can be called
    /// again.
    pub fn iacquire(&self) -> Request<()> {
        self.make_request(self.synchronize(SyncKind::Acquire), ())
    }

    /// Blocks until every operation issued so far is complete, locally and at its target.
    ///
    /// # Errors
    /// The first [access error](Epoch#errors) that no request has reported, or else `Poisoned` as
    /// for [`acquire`](Epoch::acquire), if no earlier call has reported that.
    #[doc(alias = "MPI_Win_flush", alias = "MPI_Win_flush_all")]
    #[inline(always)]
    pub fn flush(&self) -> Result<()> {
        self.flush_blocking(None, SyncKind::Flush)
    }

    /// The nonblocking form of [`flush`](Epoch::flush). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the operations still complete, and a later flush waits for them.
    /// An error that this one has collected is lost.
    pub fn iflush(&self) -> Request<()> {
        self.make_request(self.synchronize(SyncKind::Flush), ())
    }

    /// [`flush`](Epoch::flush) for only the operations whose target is `rank`.
    ///
    /// # Errors
    /// As for `flush`, and `InvalidInput` if a multi-target epoch's window has no such rank.
    #[doc(alias = "MPI_Win_flush")]
    #[inline(always)]
    pub fn flush_rank(&self, rank: usize) -> Result<()> {
        self.flush_blocking(Some(rank), SyncKind::Flush)
    }

    /// The nonblocking form of [`flush_rank`](Epoch::flush_rank). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the operations still complete, and a later flush waits for them.
    /// An error that this one has collected is lost.
    pub fn iflush_rank(&self, rank: usize) -> Request<()> {
        self.make_request(self.synchronize_rank(rank, SyncKind::Flush), ())
    }

    /// Blocks until every operation issued so far is complete locally, so that its buffers can be
    /// reused.
    ///
    /// # Errors
    /// As for [`flush`](Epoch::flush), but only those that are known by then.
    #[doc(alias = "MPI_Win_flush_local", alias = "MPI_Win_flush_local_all")]
    #[inline(always)]
    pub fn flush_local(&self) -> Result<()> {
        self.flush_blocking(None, SyncKind::FlushLocal)
    }

    /// The nonblocking form of [`flush_local`](Epoch::flush_local). Its request has the same
    /// errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the operations still complete, and a later flush waits for them.
    /// An error that this one has collected is lost.
    pub fn iflush_local(&self) -> Request<()> {
        self.make_request(self.synchronize(SyncKind::FlushLocal), ())
    }

    /// [`flush_local`](Epoch::flush_local) for only the operations whose target is `rank`.
    ///
    /// # Errors
    /// As for `flush_local`, and `InvalidInput` if a multi-target epoch's window has no such rank.
    #[doc(alias = "MPI_Win_flush_local")]
    #[inline(always)]
    pub fn flush_local_rank(&self, rank: usize) -> Result<()> {
        self.flush_blocking(Some(rank), SyncKind::FlushLocal)
    }

    /// Flushes the operations on `rank`, or on all ranks.
    #[inline(always)]
    fn flush_blocking(&self, rank: Option<usize>, sync_kind: SyncKind) -> Result<()> {
        let key = self.key;
        match self.rma.try_with_biased(
            #[inline(always)]
            |_, service| service.try_flush_fast(key, rank, sync_kind),
        ) {
            Some(()) => Ok(()),
            None => self.flush_slow(rank, sync_kind),
        }
    }

    #[inline(never)]
    fn flush_slow(&self, rank: Option<usize>, sync_kind: SyncKind) -> Result<()> {
        self.wait(match rank {
            Some(rank) => self.synchronize_rank(rank, sync_kind),
            None => self.synchronize(sync_kind),
        })
    }

    /// Completes every operation, as [`flush`](Epoch::flush) does, and releases the lock.
    ///
    /// # Errors
    /// As for `flush`. The lock is released in any case.
    #[doc(alias = "MPI_Win_unlock", alias = "MPI_Win_unlock_all")]
    #[inline(always)]
    pub fn unlock(self) -> Result<()> {
        // A value that unwinding would drop is kept in memory instead of registers.
        let mut slot = ManuallyDrop::new(Some(self));
        Self::try_unlock_fast(&mut slot);
        match slot.take().map(Self::into_parts) {
            None => Ok(()),
            Some((rma, key)) => Self::unlock_slow(rma, key),
        }
    }

    /// Takes the epoch's fields separately, so that the caller keeps them in registers.
    #[cold]
    #[inline(never)]
    fn unlock_slow(rma: RmaEngineRef, key: EpochKey) -> Result<()> {
        let epoch = ManuallyDrop::new(Self::new(rma, key));
        let result = ManuallyDrop::new(epoch.wait(epoch.synchronize(SyncKind::Unlock)));
        ManuallyDrop::into_inner(epoch).into_parts().0.release();
        ManuallyDrop::into_inner(result)
    }

    /// The nonblocking form of [`unlock`](Epoch::unlock). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the operations still complete and the lock is released, but any
    /// error is lost.
    pub fn iunlock(mut self) -> Request<()> {
        let start_result = self.start_unlock();
        self.make_request(start_result, ())
    }

    #[inline]
    pub(super) fn start_unlock(&mut self) -> StartResult {
        let start_result = self.synchronize(SyncKind::Unlock);
        self.key = EpochKey::NONE;
        start_result
    }

    /// Returns the key to a caller that ends the epoch, so that the destructor does not.
    #[inline]
    pub(super) fn take_key(&mut self) -> EpochKey {
        std::mem::replace(&mut self.key, EpochKey::NONE)
    }

    #[inline(always)]
    pub(super) fn synchronize(&self, sync_kind: SyncKind) -> StartResult {
        self.rma.with_locked(
            #[inline(always)]
            |engine, service| service.synchronize(engine, self.key, sync_kind),
        )
    }

    #[inline(always)]
    fn synchronize_rank(&self, rank: usize, sync_kind: SyncKind) -> StartResult {
        self.rma.with_locked(
            #[inline(always)]
            |engine, service| service.flush_rank(engine, self.key, rank, sync_kind),
        )
    }

    #[inline]
    pub(super) fn with_origin<R>(
        &self,
        address: Address,
        operation: impl FnOnce(&mut Origin, &mut Engine) -> R,
    ) -> Result<R> {
        self.rma.with_locked(|engine, service| {
            service.with_origin(engine, self.key, address.rank(), operation)
        })
    }

    /// The entry of an access's fast path: runs `operation` if this thread owns the engine's biased
    /// lock and the origin needs no search. On `None` nothing has changed, and the caller takes the
    /// slow path.
    #[inline(always)]
    pub(super) fn try_with_origin_fast<R>(
        &self,
        address: Address,
        operation: impl FnOnce(&mut Origin, &mut Engine) -> Option<R>,
    ) -> Option<R> {
        if !address.is_mappable() {
            return None;
        }
        let key = self.key;
        self.rma.try_with_biased(
            #[inline(always)]
            |engine, service| operation(service.find_cached_origin(key, address.rank())?, engine),
        )
    }

    /// [`try_with_origin_fast`](Epoch::try_with_origin_fast) for an `operation` that sends a frame.
    #[inline(always)]
    pub(super) fn try_send_fast(
        &self,
        address: Address,
        operation: impl FnOnce(&mut Origin, &mut Engine) -> Option<StartResult>,
    ) -> Option<StartResult> {
        self.rma.try_with_biased(
            #[inline(always)]
            |engine, service| {
                service.try_with_cached_origin(
                    self.key,
                    address.rank(),
                    #[inline(always)]
                    |origin| operation(origin, engine),
                )
            },
        )
    }

    #[inline(always)]
    pub(super) fn wait(&self, start_result: StartResult) -> Result<()> {
        self.rma.engine_ref().wait(start_result).map(drop)
    }

    #[inline(always)]
    pub(super) fn make_request<P: Completion>(
        &self,
        start_result: StartResult,
        completion: P,
    ) -> Request<P> {
        self.rma.engine_ref().create_request(start_result, MaybeDangling::new(completion))
    }

    pub(super) fn spawn(
        &self,
        future: impl Future<Output = Result<OpResult>> + Send + 'static,
    ) -> Request<()> {
        self.make_request(self.rma.engine_ref().spawn(future), ())
    }

    #[cold]
    fn unlock_on_drop(&mut self) {
        self.rma.engine_ref().owner_process().run_destructor(|| {
            if std::thread::panicking() {
                self.rma.with_locked(|engine, service| service.poison_epoch(engine, self.key));
            } else {
                self.wait_for_writes();
            }
            let start_result = self.start_unlock();
            drop(self.make_request(start_result, ()));
        });
    }
}

impl Drop for Epoch {
    #[inline]
    fn drop(&mut self) {
        if self.key != EpochKey::NONE {
            self.unlock_on_drop();
        }
    }
}

impl fmt::Debug for Epoch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Epoch").finish_non_exhaustive()
    }
}
