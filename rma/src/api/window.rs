//! Dynamic windows.

use std::fmt;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock};

use farside_core::Result;
use farside_message::service::{
    CommunicatorExt, ExecutionMode, MaybeDangling, OpResult, run_blocking,
};
use farside_message::{Communicator, Failed, RecvBuffer, Request};

use super::barrier::start_barrier;
use super::control::ControlChannel;
use super::region::Region;
use crate::address::{Address, Generation};
use crate::service::{RmaEngineRef, WindowKey};

/// A dynamic window: each rank attaches memory at any time, and other ranks read and write that
/// memory without any call by its owner.
///
/// Dropping a window unlocks this rank's epochs, and never waits for a peer. Peers can still access
/// this rank's regions until they have dropped or freed the window too.
///
/// # Examples
/// ```
/// use farside::{Address, Window};
///
/// farside::local(2, |world| {
///     let window = Window::dynamic(&world)?;
///     if world.rank() == 0 {
///         let region = window.attach(vec![0u64])?;
///         world.send(&[region.address()], 1, 0)?;
///         window.free()?;
///         assert_eq!(region.detach(), [7]);
///     } else {
///         let mut address = [Address::default()];
///         world.recv(&mut address, 0, 0)?;
///         let epoch = window.lock_exclusive(0)?;
///         epoch.put(&[7u64], address[0])?;
///         epoch.unlock()?;
///         window.free()?;
///     }
///     Ok(())
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
///
/// # Errors
/// Every collective call can fail with these *collective errors*: `PeerFailed` or `PeerLeft` if a
/// rank has died or finalized, `PeerAborted` if the call has failed on another rank, and `Closed`
/// if this rank has dropped the world.
#[doc(alias = "MPI_Win")]
pub struct Window {
    /// Carries notifications. Its only collective is the barrier that frees the window, on which
    /// memory safety depends.
    pub(super) communicator: Communicator,
    /// Carries all other messages and collectives. It is created on first use.
    pub(super) control_channel: OnceLock<Arc<ControlChannel>>,
    pub(super) rma: RmaEngineRef,
    pub(super) key: WindowKey,
    pub(super) is_freed: bool,
}

impl Window {
    pub(super) fn control_channel(&self) -> &Arc<ControlChannel> {
        self.control_channel.get_or_init(|| {
            let communicator = self.communicator.create_internal_communicator();
            Arc::new(ControlChannel { communicator, rma: self.rma.clone(), window: self.key })
        })
    }

    #[inline]
    pub(super) fn check_ranks(&self, ranks: &[usize]) -> Result<()> {
        ranks.iter().try_for_each(|&rank| self.communicator.group().get_member(rank).map(drop))
    }

    /// This process's rank in the window, which is its rank in the window's communicator.
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.communicator.size()
    }

    /// Translates `rank` to its world rank.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank.
    #[doc(alias = "world_rank")]
    pub fn job_rank(&self, rank: usize) -> Result<usize> {
        self.communicator.job_rank(rank)
    }

    /// The raw [`Address`] of the virtual address `raw` on `rank`, for applications that exchange
    /// plain pointers. It accesses whichever region is attached there at the time of the access.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank.
    #[inline]
    pub fn address_on(&self, rank: usize, raw: u64) -> Result<Address> {
        Ok(Address::new(
            self.communicator.group().get_member(rank)?.rank,
            raw,
            true,
            Generation::RAW,
        ))
    }

    /// Exposes `buffer` to peers until the region is detached or dropped. It is not collective.
    ///
    /// # Errors
    /// `Overlap` if some of its bytes are already attached to this window, `OutOfMemory` if the
    /// region table cannot grow, and `Closed` if this rank has dropped the world. `buffer` is
    /// returned with the error.
    #[doc(alias = "MPI_Win_attach")]
    pub fn attach<B: RecvBuffer>(&self, buffer: B) -> Result<Region<B>, Failed<B>> {
        Region::attach(self, buffer)
    }

    /// [`Epoch::flush`](super::Epoch::flush) for all of this rank's epochs on the window.
    ///
    /// # Errors
    /// As for `Epoch::flush`.
    #[doc(alias = "MPI_Win_flush_all")]
    pub fn flush_all(&self) -> Result<()> {
        self.iflush_all().wait()
    }

    /// The nonblocking form of [`flush_all`](Window::flush_all). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the operations still complete, and a later flush waits for them.
    /// An error that this one has collected is lost.
    pub fn iflush_all(&self) -> Request<()> {
        let start_result =
            self.rma.with_locked(|engine, service| service.flush_all(engine, self.key));
        self.rma.engine_ref().create_request(start_result, MaybeDangling::new(()))
    }

    /// A memory barrier for this thread's own loads and stores of window memory. It also makes
    /// progress on peers' operations, so a loop that polls window memory should call it.
    #[doc(alias = "MPI_Win_sync")]
    pub fn sync(&self) {
        self.communicator.progress();
        fence(Ordering::SeqCst);
    }

    /// Unlocks this rank's epochs, and blocks until every rank has freed or dropped the window.
    /// Peers can then no longer access the regions that are still attached. Collective.
    ///
    /// # Errors
    /// The [collective errors](Window#errors). Ranks forward the barrier's messages for each other,
    /// so it fails with `PeerLeft` if a rank only drops the window, and drops its world before all
    /// have arrived.
    #[doc(alias = "MPI_Win_free")]
    #[inline(always)]
    pub fn free(mut self) -> Result<()> {
        run_blocking(self.free_async(ExecutionMode::Blocking)).map(drop)
    }

    /// The nonblocking form of [`free`](Window::free). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the window is still freed, as if it had been dropped.
    pub fn ifree(mut self) -> Request<()> {
        self.start_free()
    }

    fn start_free(&mut self) -> Request<()> {
        let free_future = self.free_async(ExecutionMode::Task);
        self.rma
            .engine_ref()
            .create_request(self.rma.engine_ref().spawn(free_future), MaybeDangling::new(()))
    }

    /// Ends this rank's epochs, and removes the window after a barrier.
    #[inline(always)]
    pub(super) fn free_async(
        &mut self,
        mode: ExecutionMode,
    ) -> impl Future<Output = Result<OpResult>> + use<> {
        self.is_freed = true;
        let group = self.communicator.group().clone();
        let (rma, key) = (self.rma.clone(), self.key);
        let barrier = start_barrier(&self.communicator, mode);
        async move {
            mode.wait(
                rma.engine_ref(),
                rma.with_locked(|engine, service| service.drain_window(engine, key)),
            )
            .await?;
            let barrier_result = barrier.await;
            rma.with_locked(|engine, service| match barrier_result {
                Ok(()) => service.remove_window(engine, key),
                Err(_) => service.defer_free(engine, key, &group),
            });
            barrier_result?;
            Ok(OpResult::NONE)
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.rma.engine_ref().owner_process().run_destructor(|| {
            if !self.is_freed {
                drop(self.start_free());
            }
        });
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Window").field(&self.communicator).finish()
    }
}
