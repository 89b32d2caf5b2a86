//! Fences. `service/fence.rs` explains why one synchronization suffices.
//!
//! | Ranks | Synchronization |
//! |---|---|
//! | Two | One message in each direction |
//! | Any other number | A barrier that carries a [`BatchMatrix`], and one message behind each batch |

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;

use farside_core::Result;
use farside_message::service::{ExecutionMode, OpResult, run_blocking};
use farside_message::{Produced, Request};

use super::active_target::open_epoch;
use super::barrier::start_fence_barrier;
use super::control::{ControlChannel, ControlMessage};
use super::epoch::Epoch;
use super::window::Window;
use crate::batch_matrix::BatchMatrix;
use crate::origin::SyncKind;
use crate::service::{EpochKey, FencedEpoch, GroupFence, PairFence};

/// A fence epoch, which all ranks open together. It dereferences to an [`Epoch`] on every rank.
///
/// Dropping it closes it on this rank only, [as for any epoch](Epoch#dropping).
#[doc(alias = "FenceEpoch")]
pub struct Fence {
    epoch: Epoch,
    channel: Arc<ControlChannel>,
}

impl Window {
    /// Opens an epoch on every rank, once all ranks have called this. Collective.
    ///
    /// # Errors
    /// `AlreadyLocked` if this rank has an open epoch on the window, and the
    /// [collective errors](Window#errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0usize])?;
    ///     let fence = window.fence()?;
    ///     fence.put(&[world.rank()], window.address((world.rank() + 1) % 3)?)?;
    ///     fence.end()?;
    ///     assert_eq!(window.free()?, [(world.rank() + 2) % 3]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Win_fence")]
    pub fn fence(&self) -> Result<Fence> {
        let channel = self.control_channel();
        run_fence(channel, None)?;
        run_blocking(Fence::open(Arc::clone(channel), ExecutionMode::Blocking))
    }

    /// The nonblocking form of [`fence`](Window::fence). Its request has the same errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective runs on, and this rank drops the
    /// [`Fence`].
    pub fn ifence(&self) -> Request<Produced<Fence>> {
        let channel = Arc::clone(self.control_channel());
        let fence = start_fence_task(Arc::clone(&channel), None);
        self.rma.engine_ref().spawn_request(async move {
            fence.await?;
            Fence::open(channel, ExecutionMode::Task).await
        })
    }
}

impl Fence {
    async fn open(channel: Arc<ControlChannel>, mode: ExecutionMode) -> Result<Self> {
        Ok(Self { epoch: open_epoch(&channel, None, mode).await?, channel })
    }

    /// A further fence: blocks until every rank has called this, and all operations issued before
    /// it are complete at their targets, unless synchronization is
    /// [weak](Window::enable_weak_synchronization). The epoch stays open. Collective.
    ///
    /// # Errors
    /// Those of [`Epoch::flush`], and the [collective errors](Window#errors).
    #[doc(alias = "MPI_Win_fence")]
    pub fn next(&self) -> Result<()> {
        run_fence(&self.channel, Some((self.epoch.key, SyncKind::Flush)))
    }

    /// The nonblocking form of [`next`](Fence::next). Its request has the same errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped this rank still takes part in the collective, and
    /// any error is lost.
    pub fn inext(&self) -> Request<()> {
        self.spawn_fence(self.epoch.key, SyncKind::Flush)
    }

    /// The last fence: like [`next`](Fence::next), but it also closes the epoch. Collective.
    ///
    /// # Errors
    /// As for `next`. The epoch is closed in any case.
    #[doc(alias = "MPI_MODE_NOSUCCEED")]
    pub fn end(mut self) -> Result<()> {
        let key = self.epoch.take_key();
        run_fence(&self.channel, Some((key, SyncKind::Unlock)))
    }

    /// The nonblocking form of [`end`](Fence::end). Its request has the same errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped this rank still takes part in the collective, and
    /// any error is lost.
    pub fn iend(mut self) -> Request<()> {
        let key = self.epoch.take_key();
        self.spawn_fence(key, SyncKind::Unlock)
    }

    /// Completes this rank's operations and closes the epoch locally, without a barrier.
    ///
    /// # Errors
    /// As for [`Epoch::unlock`].
    #[doc(alias = "close_local")]
    pub fn leave(self) -> Result<()> {
        self.epoch.unlock()
    }

    fn spawn_fence(&self, key: EpochKey, sync_kind: SyncKind) -> Request<()> {
        let fence = start_fence_task(Arc::clone(&self.channel), Some((key, sync_kind)));
        self.epoch.spawn(async move { fence.await.map(|()| OpResult::NONE) })
    }
}

fn run_fence(channel: &ControlChannel, epoch: FencedEpoch) -> Result<()> {
    match channel.communicator.size() {
        2 => run_blocking(start_pair_fence(channel, epoch, ExecutionMode::Blocking)),
        _ => run_blocking(start_group_fence(channel, epoch, ExecutionMode::Blocking)),
    }
}

/// The fence takes its position in the order of fences during the call, not at its first poll.
fn start_fence_task(
    channel: Arc<ControlChannel>,
    epoch: FencedEpoch,
) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> {
    match channel.communicator.size() {
        2 => Box::pin(start_pair_fence(channel, epoch, ExecutionMode::Task)),
        _ => Box::pin(start_group_fence(channel, epoch, ExecutionMode::Task)),
    }
}

#[inline(always)]
fn start_pair_fence<C: Deref<Target = ControlChannel>>(
    channel: C,
    epoch: FencedEpoch,
    mode: ExecutionMode,
) -> impl Future<Output = Result<()>> + use<C> {
    let (peer, message) = (1 - channel.communicator.rank(), ControlMessage::PairFence);
    let PairFence { operations, may_send_early } =
        channel.rma.with_locked(|engine, service| service.start_pair_fence(engine, epoch));
    // A blocking receive is posted last, so that it can take the fast path.
    let receive = (mode == ExecutionMode::Task).then(|| channel.start_recv(peer, message, mode));
    async move {
        let engine_ref = channel.rma.engine_ref();
        let send = may_send_early.then(|| channel.start_send(peer, message));
        let result = mode.wait(engine_ref, operations).await;
        let send = send.unwrap_or_else(|| channel.start_send(peer, message));
        let receive = receive.unwrap_or_else(|| channel.start_recv(peer, message, mode));
        let receive_result = mode.wait(engine_ref, receive).await;
        result.and(receive_result).and(mode.wait(engine_ref, send).await).map(drop)
    }
}

#[inline(always)]
fn start_group_fence<C: Deref<Target = ControlChannel>>(
    channel: C,
    epoch: FencedEpoch,
    mode: ExecutionMode,
) -> impl Future<Output = Result<()>> + use<C> {
    let ControlChannel { communicator, rma, window } = &*channel;
    let GroupFence { operations, number, batch_targets } =
        rma.with_locked(|engine, service| service.start_group_fence(engine, *window, epoch, mode));
    let (rank, message) = (communicator.rank(), ControlMessage::BatchEnd(number));
    for target in batch_targets.iter() {
        // If the target has exited, the barrier fails too.
        let _ = channel.send(target, message);
    }
    let matrix = BatchMatrix::new(communicator.size(), rank, batch_targets);
    let barrier = start_fence_barrier(communicator, matrix, mode);
    async move {
        let engine_ref = channel.rma.engine_ref();
        let origin_result = mode.wait(engine_ref, operations).await.map(drop);
        let (mut target_result, (batch_origins, other_targets)) = match barrier.await {
            Ok(matrix) => (Ok(()), matrix.list_origins_and_targets(rank)),
            Err(error) => (Err(error), Default::default()),
        };
        for origin in batch_origins.iter() {
            let receive = channel.start_recv(origin, message, mode);
            target_result = target_result.and(mode.wait(engine_ref, receive).await.map(drop));
        }
        let is_success = target_result.is_ok();
        channel.rma.with_locked(|engine, service| {
            service.complete_group_fence(engine, channel.window, number, is_success, other_targets)
        });
        origin_result.and(target_result)
    }
}

impl Deref for Fence {
    type Target = Epoch;

    #[inline]
    fn deref(&self) -> &Epoch {
        &self.epoch
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Fence").finish_non_exhaustive()
    }
}
