//! Broadcast, gather and scatter.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::Result;

use super::start::{StartedRequest, box_task};
use crate::api::{Communicator, RecvBuffer, SendBuffer};
use crate::collective::Collective;
use crate::engine::task::TaskThreads;
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::{CollectiveKind, CollectiveSignature};
use crate::trace::CollectiveCall;

impl Communicator {
    /// Copies the `data` of `root` into the `data` of every other rank.
    ///
    /// # Errors
    /// `InvalidInput` if `root` is out of range, or a [collective
    /// error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let mut data = [world.rank() + 10];
    ///     world.broadcast(&mut data, 2)?;
    ///     assert_eq!(data, [12]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Bcast")]
    pub fn broadcast<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        let (len, data) = (size_of_val(data), cast_slice_mut(data));
        self.trace_collective(
            || CollectiveCall::Broadcast { len, root },
            #[inline(always)]
            || {
                let mut collective = self.start_rooted(
                    CollectiveKind::Broadcast,
                    len,
                    root,
                    ExecutionMode::Blocking,
                )?;
                run_blocking(collective.broadcast(data, root));
                collective.take_result()
            },
        )
    }

    /// [`broadcast`](Communicator::broadcast) without blocking.
    ///
    /// # Errors
    /// As for [`broadcast`](Communicator::broadcast). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Ibcast")]
    pub fn ibroadcast<B: RecvBuffer>(&self, data: B, root: usize) -> StartedRequest<B> {
        self.spawn_with_buffer(data, TaskThreads::Any, |data| {
            let mut collective = self.start_rooted(
                CollectiveKind::Broadcast,
                size_of_val(data),
                root,
                ExecutionMode::Task,
            )?;
            let data = cast_slice_mut(data);
            Ok(box_task(|| async move {
                collective.broadcast(data, root).await;
                collective.take_task_result()
            }))
        })
    }

    /// Writes every rank's `part` to the `all` of `root`, in rank order. The other ranks' `all` is
    /// ignored.
    ///
    /// # Errors
    /// `InvalidInput` if `root` is out of range, or if the root's `all` is not `size` times as long
    /// as `part`. Otherwise a [collective error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let mut all = vec![0; if world.rank() == 0 { 3 } else { 0 }];
    ///     world.gather(&[world.rank()], &mut all, 0)?;
    ///     assert!(world.rank() != 0 || all == [0, 1, 2]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Gather")]
    pub fn gather<T: Pod>(&self, part: &[T], all: &mut [T], root: usize) -> Result<()> {
        let len = size_of_val(part);
        self.trace_collective(
            || CollectiveCall::Gather { len, root },
            #[inline(always)]
            || {
                let mut collective =
                    self.start_rooted(CollectiveKind::Gather, len, root, ExecutionMode::Blocking)?;
                run_blocking(collective.gather(cast_slice(part), cast_slice_mut(all), root));
                collective.take_result()
            },
        )
    }

    /// [`gather`](Communicator::gather) without blocking.
    ///
    /// # Errors
    /// As for [`gather`](Communicator::gather). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Igather")]
    pub fn igather<S: SendBuffer, R: RecvBuffer<Element = S::Element>>(
        &self,
        part: S,
        all: R,
        root: usize,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers((part, all), TaskThreads::Any, |part, all| {
            let mut collective =
                self.start_rooted(CollectiveKind::Gather, part.len(), root, ExecutionMode::Task)?;
            Ok(box_task(|| async move {
                collective.gather(part, all, root).await;
                collective.take_task_result()
            }))
        })
    }

    /// Splits the `all` of `root` into equal blocks, and writes block `n` to the `part` of rank
    /// `n`. The other ranks' `all` is ignored.
    ///
    /// # Errors
    /// As for [`gather`](Communicator::gather).
    #[doc(alias = "MPI_Scatter")]
    pub fn scatter<T: Pod>(&self, all: &[T], part: &mut [T], root: usize) -> Result<()> {
        let len = size_of_val(part);
        self.trace_collective(
            || CollectiveCall::Scatter { len, root },
            #[inline(always)]
            || {
                let mut collective =
                    self.start_rooted(CollectiveKind::Scatter, len, root, ExecutionMode::Blocking)?;
                run_blocking(collective.scatter(cast_slice(all), cast_slice_mut(part), root));
                collective.take_result()
            },
        )
    }

    /// [`scatter`](Communicator::scatter) without blocking.
    ///
    /// # Errors
    /// As for [`gather`](Communicator::gather). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iscatter")]
    pub fn iscatter<S: SendBuffer, R: RecvBuffer<Element = S::Element>>(
        &self,
        all: S,
        part: R,
        root: usize,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers((all, part), TaskThreads::Any, |all, part| {
            let mut collective =
                self.start_rooted(CollectiveKind::Scatter, part.len(), root, ExecutionMode::Task)?;
            Ok(box_task(|| async move {
                collective.scatter(all, part, root).await;
                collective.take_task_result()
            }))
        })
    }

    /// Checks `root`, and starts a collective of `len` bytes per rank.
    #[inline(always)]
    fn start_rooted(
        &self,
        kind: CollectiveKind,
        len: usize,
        root: usize,
        mode: ExecutionMode,
    ) -> Result<Collective> {
        self.group.get_member(root)?;
        Ok(self.start_data_collective(
            CollectiveSignature::new(kind).with_length(len).with_root(root),
            mode,
        ))
    }
}
