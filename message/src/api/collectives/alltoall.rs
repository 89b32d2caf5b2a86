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
    /// Sends block `n` of `data` to rank `n`, and receives block `n` of `buffer` from it. Both
    /// slices consist of one equal block per rank.
    ///
    /// # Errors
    /// `InvalidInput` if the lengths of `data` and `buffer` differ, or are not multiples of `size`.
    /// Otherwise a [collective error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let rank = world.rank();
    ///     let mut buffer = [0; 2];
    ///     world.alltoall(&[10 * rank, 10 * rank + 1], &mut buffer)?;
    ///     assert_eq!(buffer, [rank, 10 + rank]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Alltoall")]
    pub fn alltoall<T: Pod>(&self, data: &[T], buffer: &mut [T]) -> Result<()> {
        let blocks = self.create_equal_blocks::<T>(data.len());
        let (data, buffer) = (cast_slice(data), cast_slice_mut(buffer));
        self.trace_collective(
            || CollectiveCall::Alltoall { len: data.len() / self.size() },
            || self.run_alltoall(data, buffer, &blocks),
        )
    }

    /// [`alltoall`](Communicator::alltoall) without blocking.
    ///
    /// # Errors
    /// As for [`alltoall`](Communicator::alltoall). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Ialltoall")]
    pub fn ialltoall<S: SendBuffer, R: RecvBuffer<Element = S::Element>>(
        &self,
        data: S,
        buffer: R,
    ) -> StartedRequest<(S, R)> {
        let blocks = self.create_equal_blocks::<S::Element>(data.elements().len());
        self.spawn_with_buffers((data, buffer), TaskThreads::Any, |data, buffer| {
            self.create_alltoall_task(data, buffer, blocks)
        })
    }

    /// [`alltoall`](Communicator::alltoall) in which block `n` of `data` has `send_counts[n]`
    /// elements, and block `n` of `buffer` has `recv_counts[n]`.
    ///
    /// # Errors
    /// `InvalidInput` if a list of counts does not have one entry per rank, or disagrees with the
    /// length of its buffer. Otherwise a [collective error](crate::Communicator#collective-errors).
    #[doc(alias = "MPI_Alltoallv")]
    pub fn alltoallv<T: Pod>(
        &self,
        (data, send_counts): (&[T], &[usize]),
        (buffer, recv_counts): (&mut [T], &[usize]),
    ) -> Result<()> {
        let blocks = self.create_counted_blocks::<T>(send_counts, recv_counts)?;
        let (data, buffer) = (cast_slice(data), cast_slice_mut(buffer));
        self.trace_collective(
            || CollectiveCall::Alltoallv {
                sent: to_byte_lens::<T>(send_counts),
                received: to_byte_lens::<T>(recv_counts),
            },
            || self.run_alltoall(data, buffer, &blocks),
        )
    }

    /// [`alltoallv`](Communicator::alltoallv) without blocking.
    ///
    /// # Errors
    /// As for [`alltoallv`](Communicator::alltoallv). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Ialltoallv")]
    pub fn ialltoallv<S: SendBuffer, R: RecvBuffer<Element = S::Element>>(
        &self,
        (data, send_counts): (S, &[usize]),
        (buffer, recv_counts): (R, &[usize]),
    ) -> StartedRequest<(S, R)> {
        let blocks = self.create_counted_blocks::<S::Element>(send_counts, recv_counts);
        self.spawn_with_buffers((data, buffer), TaskThreads::Any, |data, buffer| {
            self.create_alltoall_task(data, buffer, blocks?)
        })
    }

    fn create_equal_blocks<T>(&self, elements: usize) -> [Blocks; 2] {
        let len = elements / self.size() * size_of::<T>();
        [Blocks::Equal(len), Blocks::Equal(len)]
    }

    fn create_counted_blocks<T>(
        &self,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<[Blocks; 2]> {
        Ok([
            Blocks::from_counts::<T>(send_counts, self.size())?,
            Blocks::from_counts::<T>(recv_counts, self.size())?,
        ])
    }

    #[inline]
    fn run_alltoall(&self, data: &[u8], buffer: &mut [u8], blocks: &[Blocks; 2]) -> Result<()> {
        let mut collective = self.start_alltoall(ExecutionMode::Blocking, data, buffer, blocks)?;
        run_blocking(collective.alltoall(data, buffer, blocks));
        collective.take_result()
    }

    fn create_alltoall_task(
        &self,
        data: &'static [u8],
        buffer: &'static mut [u8],
        blocks: [Blocks; 2],
    ) -> Result<TaskFuture> {
        let mut collective = self.start_alltoall(ExecutionMode::Task, data, buffer, &blocks)?;
        Ok(box_task(|| async move {
            collective.alltoall(data, buffer, &blocks).await;
            collective.take_task_result()
        }))
    }

    #[inline(always)]
    fn start_alltoall(
        &self,
        mode: ExecutionMode,
        data: &[u8],
        buffer: &[u8],
        blocks: &[Blocks; 2],
    ) -> Result<Collective> {
        blocks[0].check_len(0..self.size(), data)?;
        blocks[1].check_len(0..self.size(), buffer)?;
        let rank = self.rank();
        blocks[1].check_len(rank..rank + 1, &data[blocks[0].get_block_range(rank)])?;
        let signature = match blocks[0] {
            Blocks::Equal(len) => {
                CollectiveSignature::new(CollectiveKind::Alltoall).with_length(len)
            }
            Blocks::Offsets(_) => CollectiveSignature::new(CollectiveKind::Alltoallv),
        };
        Ok(self.start_data_collective(signature, mode))
    }
}
