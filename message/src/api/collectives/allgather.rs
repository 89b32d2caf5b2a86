use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::Result;

use super::start::{StartedRequest, box_task};
use crate::api::{Communicator, RecvBuffer, SendBuffer};
use crate::collective::{Blocks, Collective};
use crate::engine::task::{TaskFuture, TaskThreads};
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::{CollectiveKind, CollectiveSignature};
use crate::trace::{CollectiveCall, to_byte_lens};

impl Communicator {
    /// Writes every rank's `part` to every rank's `all`, in rank order.
    ///
    /// # Errors
    /// `InvalidInput` if `all` is not `size` times as long as `part`, or a [collective
    /// error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let mut all = [0; 3];
    ///     world.allgather(&[world.rank() * 2], &mut all)?;
    ///     assert_eq!(all, [0, 2, 4]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Allgather")]
    pub fn allgather<T: Pod>(&self, part: &[T], all: &mut [T]) -> Result<()> {
        self.allgather_equal_blocks(Some(cast_slice(part)), cast_slice_mut(all), size_of_val(part))
    }

    /// [`allgather`](Communicator::allgather) in which each rank's part is already at its position
    /// in `all`, as with `MPI_IN_PLACE`.
    ///
    /// # Errors
    /// `InvalidInput` if the length of `all` is not a multiple of `size`, or a [collective
    /// error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let mut all = [0; 3];
    ///     all[world.rank()] = world.rank() * 2;
    ///     world.allgather_in_place(&mut all)?;
    ///     assert_eq!(all, [0, 2, 4]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Allgather")]
    pub fn allgather_in_place<T: Pod>(&self, all: &mut [T]) -> Result<()> {
        let len = all.len() / self.size() * size_of::<T>();
        self.allgather_equal_blocks(None, cast_slice_mut(all), len)
    }

    #[inline]
    fn allgather_equal_blocks(
        &self,
        part: Option<&[u8]>,
        all: &mut [u8],
        len: usize,
    ) -> Result<()> {
        self.trace_collective(
            || CollectiveCall::Allgather { len },
            #[inline(always)]
            || self.run_allgather(part, all, &Blocks::Equal(len)),
        )
    }

    /// [`allgather`](Communicator::allgather) without blocking.
    ///
    /// # Errors
    /// As for [`allgather`](Communicator::allgather). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iallgather")]
    pub fn iallgather<S: SendBuffer, R: RecvBuffer<Element = S::Element>>(
        &self,
        part: S,
        all: R,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers((part, all), TaskThreads::Any, |part, all| {
            self.create_allgather_task(Some(part), all, Blocks::Equal(part.len()))
        })
    }

    /// [`allgather_in_place`](Communicator::allgather_in_place) without blocking.
    ///
    /// # Errors
    /// As for [`allgather_in_place`](Communicator::allgather_in_place). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iallgather")]
    pub fn iallgather_in_place<B: RecvBuffer>(&self, all: B) -> StartedRequest<B> {
        self.spawn_with_buffer(all, TaskThreads::Any, |all| {
            let blocks = Blocks::Equal(all.len() / self.size() * size_of::<B::Element>());
            self.create_allgather_task(None, cast_slice_mut(all), blocks)
        })
    }

    /// [`allgather`](Communicator::allgather) in which the `part` of rank `n` has `counts[n]`
    /// elements.
    ///
    /// # Errors
    /// `InvalidInput` if `counts` does not have one entry per rank, or disagrees with the length of
    /// `part` or `all`. Otherwise a [collective error](crate::Communicator#collective-errors).
    #[doc(alias = "MPI_Allgatherv")]
    pub fn allgatherv<T: Pod>(&self, part: &[T], all: &mut [T], counts: &[usize]) -> Result<()> {
        self.allgather_counted_blocks(Some(part), all, counts)
    }

    /// [`allgatherv`](Communicator::allgatherv) in which each rank's part is already at its position
    /// in `all`, as with `MPI_IN_PLACE`.
    ///
    /// # Errors
    /// As for [`allgatherv`](Communicator::allgatherv).
    #[doc(alias = "MPI_Allgatherv")]
    pub fn allgatherv_in_place<T: Pod>(&self, all: &mut [T], counts: &[usize]) -> Result<()> {
        self.allgather_counted_blocks(None, all, counts)
    }

    fn allgather_counted_blocks<T: Pod>(
        &self,
        part: Option<&[T]>,
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let blocks = Blocks::from_counts::<T>(counts, self.size())?;
        let (part, all) = (part.map(cast_slice), cast_slice_mut(all));
        self.trace_collective(
            || CollectiveCall::Allgatherv { lens: to_byte_lens::<T>(counts) },
            || self.run_allgather(part, all, &blocks),
        )
    }

    /// [`allgatherv`](Communicator::allgatherv) without blocking.
    ///
    /// # Errors
    /// As for [`allgatherv`](Communicator::allgatherv). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iallgatherv")]
    pub fn iallgatherv<S: SendBuffer, R: RecvBuffer<Element = S::Element>>(
        &self,
        part: S,
        all: R,
        counts: &[usize],
    ) -> StartedRequest<(S, R)> {
        let blocks = Blocks::from_counts::<S::Element>(counts, self.size());
        self.spawn_with_buffers((part, all), TaskThreads::Any, |part, all| {
            self.create_allgather_task(Some(part), all, blocks?)
        })
    }

    /// [`allgatherv_in_place`](Communicator::allgatherv_in_place) without blocking.
    ///
    /// # Errors
    /// As for [`allgatherv`](Communicator::allgatherv). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iallgatherv")]
    pub fn iallgatherv_in_place<B: RecvBuffer>(
        &self,
        all: B,
        counts: &[usize],
    ) -> StartedRequest<B> {
        self.spawn_with_buffer(all, TaskThreads::Any, |all| {
            let blocks = Blocks::from_counts::<B::Element>(counts, self.size())?;
            self.create_allgather_task(None, cast_slice_mut(all), blocks)
        })
    }

    #[inline(always)]
    fn run_allgather(&self, part: Option<&[u8]>, all: &mut [u8], blocks: &Blocks) -> Result<()> {
        let mut collective = self.start_allgather(ExecutionMode::Blocking, part, all, blocks)?;
        run_blocking(collective.allgather(part, all, blocks));
        collective.take_result()
    }

    fn create_allgather_task(
        &self,
        part: Option<&'static [u8]>,
        all: &'static mut [u8],
        blocks: Blocks,
    ) -> Result<TaskFuture> {
        let mut collective = self.start_allgather(ExecutionMode::Task, part, all, &blocks)?;
        Ok(box_task(|| async move {
            collective.allgather(part, all, &blocks).await;
            collective.take_task_result()
        }))
    }

    #[inline(always)]
    fn start_allgather(
        &self,
        mode: ExecutionMode,
        part: Option<&[u8]>,
        all: &[u8],
        blocks: &Blocks,
    ) -> Result<Collective> {
        blocks.check_len(0..self.size(), all)?;
        if let Some(part) = part {
            blocks.check_len(self.rank()..self.rank() + 1, part)?;
        }
        let kind = if let Blocks::Equal(_) = blocks {
            CollectiveKind::Allgather
        } else {
            CollectiveKind::Allgatherv
        };
        Ok(self
            .start_data_collective(blocks.add_to_signature(CollectiveSignature::new(kind)), mode))
    }
}
