use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::direct::MAX_DIRECT_SIZE;
use super::operands::OperandOrder;
use super::schedule::{Schedule, StepKind};
use super::{Blocks, Collective, Operands, iter_distances};
use crate::group::Interconnect;
use crate::reduce_op::Reduction;

/// Up to this many bytes, saving a step is worth reducing every rank's operand on every rank.
const MAX_GATHERED_LEN: usize = 2 << 10;
/// From this many bytes on, dividing the work among the ranks is worth twice as many messages.
const MIN_HALVING_LEN: usize = 16 << 10;
/// The same for few ranks over TCP, where a step costs about as much as this many bytes.
const MIN_TCP_HALVING_LEN: usize = 64 << 10;

impl Collective {
    #[inline(always)]
    pub(crate) fn allreduce<T: Pod>(
        &mut self,
        mut operands: Operands<'_, T>,
        mut op: impl Reduction<T>,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let ((rank, size), len) = (self.get_rank_and_size(), size_of_val(operands.result));
            if size != 2 || len >= MIN_HALVING_LEN {
                return Box::pin(self.allreduce_in_steps(operands, op)).await;
            }
            // The schedule would be this one `Exchange` step.
            let mut scratch = self.allocate_scratch(operands.get_scratch_len(1));
            let order = OperandOrder { is_local_left: rank == 0, may_swap: false };
            self.exchange_and_reduce((1 - rank, order), (&mut operands, &mut scratch), &mut op)
                .await;
        }
    }

    /// Recursive doubling, or recursive halving for large data.
    async fn allreduce_in_steps<T: Pod>(
        &mut self,
        mut operands: Operands<'_, T>,
        mut op: impl Reduction<T>,
    ) {
        let ((rank, size), len) = (self.get_rank_and_size(), size_of_val(operands.result));
        if size > 2 && len <= MAX_GATHERED_LEN && self.is_direct() {
            return self.allreduce_by_allgather(operands, &mut op).await;
        }
        let min_halving_len = match self.group.interconnect() {
            Interconnect::Tcp if size <= MAX_DIRECT_SIZE => MIN_TCP_HALVING_LEN,
            _ => MIN_HALVING_LEN,
        };
        let kind = if len >= min_halving_len { StepKind::Halve } else { StepKind::Exchange };
        let mut schedule = Schedule::default();
        schedule.add_steps(self.select_reducers(0..size, len, &op), (rank, size - 1), kind);
        if kind == StepKind::Halve {
            return Box::pin(self.allreduce_in_segments(&schedule, operands, &mut op)).await;
        }
        self.reduce_undivided(&schedule, &mut operands, &mut op).await;
        self.broadcast_undivided(&schedule, cast_slice_mut(operands.result)).await;
    }

    /// Gathers all operands, and reduces them in pairs, in the same order as a schedule does.
    async fn allreduce_by_allgather<T: Pod>(
        &mut self,
        operands: Operands<'_, T>,
        op: &mut impl Reduction<T>,
    ) {
        let (size, len) = (self.group.size(), operands.result.len());
        let (mut all, blocks) =
            (self.allocate_scratch::<T>(size * len), Blocks::Equal(size_of_val(operands.result)));
        self.allgather(Some(cast_slice(operands.input())), cast_slice_mut(&mut all), &blocks).await;
        // The reduction of a range of ranks is in the block of its last rank.
        for distance in iter_distances(size) {
            for middle in (distance..size).step_by(2 * distance) {
                let (lower, upper) = all.split_at_mut(middle * len);
                let last_offset = (distance.min(size - middle) - 1) * len;
                self.apply_op(op, &lower[(middle - 1) * len..], &mut upper[last_offset..][..len]);
            }
        }
        operands.result.copy_from_slice(&all[(size - 1) * len..]);
    }
}
