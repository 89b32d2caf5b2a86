//! Steps in which a rank communicates with every other rank, and nothing is forwarded.
//!
//! Few ranks on one node run all small collectives this way. A message then costs less than the
//! latency of a second step, and on an oversubscribed node each step also takes a context switch.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::DestinationBuffer;

use super::operands::OperandOrder;
use super::segments::Segmentation;
use super::transfer::PendingTransfers;
use super::{Blocks, Collective, Operands, wrap_rank};
use crate::group::Interconnect;
use crate::reduce_op::Reduction;

/// Up to this many ranks, one step of direct messages replaces two steps of a tree or butterfly.
pub(super) const MAX_DIRECT_SIZE: usize = 4;

/// `copy_from_slice` with the library's copy routine, which avoids the slow cases of `memcpy`.
#[inline]
pub(super) fn copy_block(block: &[u8], destination: &mut [u8]) {
    DestinationBuffer::from(destination).copy_from(block);
}

impl Collective {
    /// Whether the group is small enough for direct messages. It is equal on all ranks.
    #[inline(always)]
    pub(super) fn is_direct(&self) -> bool {
        let size = self.group.size();
        size <= 2 || size <= MAX_DIRECT_SIZE && self.group.interconnect() == Interconnect::Local
    }

    /// Yields the other ranks. Each rank starts with a different one, which avoids incast.
    #[inline(always)]
    pub(super) fn iter_peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = self.get_rank_and_size();
        (rank + 1..rank + size).map(move |peer| wrap_rank(peer, size))
    }

    /// Returns this rank's block of `buffer`, and the blocks below and above it.
    #[inline(always)]
    pub(super) fn split_local_block<'a>(
        &self,
        buffer: &'a mut [u8],
        blocks: &Blocks,
    ) -> (&'a mut [u8], [&'a mut [u8]; 2]) {
        let local_range = blocks.get_block_range(self.group.rank());
        let (lower_blocks, rest) = buffer.split_at_mut(local_range.start);
        let (local_block, upper_blocks) = rest.split_at_mut(local_range.len());
        (local_block, [lower_blocks, upper_blocks])
    }

    /// Starts to receive each other rank's block, into the result of
    /// [`Collective::split_local_block`].
    #[inline(always)]
    pub(super) fn start_block_recvs<'a>(
        &mut self,
        pending: &mut PendingTransfers<'a>,
        [mut lower_blocks, mut next_blocks]: [&'a mut [u8]; 2],
        blocks: &Blocks,
        skips_empty_blocks: bool,
    ) {
        for from in self.iter_peers() {
            if from == 0 {
                next_blocks = std::mem::take(&mut lower_blocks);
            }
            let block;
            (block, next_blocks) = next_blocks.split_at_mut(blocks.get_block_len(from));
            if !(skips_empty_blocks && block.is_empty()) {
                self.start_recv(pending, from, block);
            }
        }
    }

    /// Starts to send `operand` to a rank that calls [`Collective::reduce_from_all`].
    #[inline(always)]
    pub(super) fn start_operand_send<'a, T: Pod>(
        &self,
        pending: &mut PendingTransfers<'a>,
        to: usize,
        operand: &'a [T],
        segmentation: Option<Segmentation>,
    ) {
        match segmentation {
            Some(segmentation) => self.start_segment_sends(pending, to, operand, segmentation),
            None => self.start_send(pending, to, cast_slice(operand)),
        }
    }

    /// Returns the number of elements of scratch memory for [`Collective::reduce_from_all`].
    #[inline(always)]
    pub(super) fn get_scratch_len<T: Pod>(
        &self,
        operands: &Operands<T>,
        segmentation: Option<Segmentation>,
    ) -> usize {
        let len = operands.get_scratch_len(self.group.size() - 1);
        segmentation.map_or(len, |segmentation| segmentation.get_scratch_len(len))
    }

    /// Reduces an operand from each other rank into `operands`: first those of the lower ranks in
    /// descending order, and then the higher ones in ascending order. It does not unwind.
    #[inline(always)]
    pub(super) fn reduce_from_all<T: Pod>(
        &mut self,
        (mut operands, scratch): (Operands<T>, &mut [T]),
        op: &mut impl Reduction<T>,
        segmentation: Option<Segmentation>,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let (rank, size) = self.get_rank_and_size();
            for step in 1..size {
                let from = rank.checked_sub(step).unwrap_or(step);
                let order = OperandOrder { is_local_left: rank < from, may_swap: true };
                if let Some(segmentation) = segmentation {
                    let part = Operands { input: operands.input.take(), result: operands.result };
                    let buffers = (part, &mut *scratch);
                    Box::pin(self.reduce_segments((from, order), buffers, op, segmentation)).await;
                } else {
                    self.receive(from, cast_slice_mut(operands.select_buffers(scratch).1)).await;
                    self.combine_received(op, &mut operands, scratch, order);
                }
            }
            operands.copy_input_to_result();
        }
    }
}
