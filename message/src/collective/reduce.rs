use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::direct::MAX_DIRECT_SIZE;
use super::operands::OperandOrder;
use super::schedule::{Participants, Schedule, StepKind};
use super::segments::{MIN_SEGMENTED_LEN, Segmentation};
use super::transfer::PendingTransfers;
use super::{Collective, Operands};
use crate::reduce_op::Reduction;

/// From this many bytes on, dividing the work among the ranks is worth a gather of the results.
/// Between two ranks it is not: the gather would add half as much traffic again.
const MIN_HALVING_LEN: usize = 64 << 10;
/// The same for up to [`MAX_DIRECT_SIZE`] ranks, where it saves at most a quarter of a tree's time.
const MIN_SMALL_GROUP_HALVING_LEN: usize = 256 << 10;

impl Collective {
    /// Only the root's `operands.result` is written.
    #[inline(always)]
    pub(crate) fn reduce<T: Pod>(
        &mut self,
        operands: Operands<'_, T>,
        mut op: impl Reduction<T>,
        root: usize,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let ((rank, size), len) = (self.get_rank_and_size(), size_of_val(operands.input()));
            if size > 2 && !(self.is_direct() && len < MIN_SEGMENTED_LEN) {
                return Box::pin(self.reduce_among(0..size, operands, op, root)).await;
            }
            let segmentation = Segmentation::select(len, &op);
            if rank != root {
                let mut pending = PendingTransfers::new();
                self.start_operand_send(&mut pending, root, operands.input(), segmentation);
                return self.wait_transfers(&mut pending).await;
            }
            let mut replacement;
            let operands = if self.check_result_len(&operands) {
                operands
            } else {
                replacement = operands.input().to_vec();
                Operands::in_place(&mut replacement)
            };
            let mut scratch = self.allocate_scratch(self.get_scratch_len(&operands, segmentation));
            self.reduce_from_all((operands, &mut scratch), &mut op, segmentation).await;
        }
    }

    /// Reduces the data of `ranks` up a binomial tree, or by recursive halving if it is large.
    pub(super) async fn reduce_among<T: Pod>(
        &mut self,
        ranks: Range<usize>,
        operands: Operands<'_, T>,
        mut op: impl Reduction<T>,
        root: usize,
    ) {
        let (rank, len) = (self.group.rank(), size_of_val(operands.input()));
        let is_halved = match ranks.len() {
            ..=2 => false,
            3..=MAX_DIRECT_SIZE => len >= MIN_SMALL_GROUP_HALVING_LEN,
            _ => len >= MIN_HALVING_LEN,
        };
        let kind = if is_halved { StepKind::Halve } else { StepKind::Tree };
        let mut schedule = Schedule::default();
        schedule.add_steps(self.select_reducers(ranks, len, &op), (rank, root), kind);
        let mut partial;
        let mut operands = if rank == root && self.check_result_len(&operands) {
            operands
        } else {
            let (input, is_leaf) =
                (operands.input(), rank != root && schedule.count_receives() == 0);
            partial = self.allocate_scratch(if is_leaf { 0 } else { input.len() });
            Operands { input: Some(input), result: &mut partial }
        };
        if len >= MIN_SEGMENTED_LEN {
            return Box::pin(self.reduce_in_segments(&schedule, operands, &mut op)).await;
        }
        self.reduce_undivided(&schedule, &mut operands, &mut op).await;
    }

    /// Runs `schedule` forward, with all data in each message.
    pub(super) async fn reduce_undivided<T: Pod>(
        &mut self,
        schedule: &Schedule,
        operands: &mut Operands<'_, T>,
        op: &mut impl Reduction<T>,
    ) {
        let mut scratch =
            self.allocate_scratch(operands.get_scratch_len(schedule.count_receives()));
        let scratch = &mut *scratch;
        for &step in schedule.iter() {
            let (peer, order) = (step.peer(), step.into());
            if step.is_to_parent() {
                return self.send(peer, cast_slice(operands.input())).await;
            } else if step.is_to_child() {
                self.receive(peer, cast_slice_mut(operands.select_buffers(scratch).1)).await;
                self.combine_received(op, operands, scratch, order);
            } else {
                self.exchange_and_reduce((peer, order), (operands, scratch), op).await;
            }
        }
        operands.copy_input_to_result();
    }

    /// An `Exchange` step, with all data in one message.
    #[inline(always)]
    pub(super) fn exchange_and_reduce<T: Pod>(
        &mut self,
        (peer, order): (usize, OperandOrder),
        (operands, scratch): (&mut Operands<'_, T>, &mut [T]),
        op: &mut impl Reduction<T>,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let (local, destination) = operands.select_buffers(scratch);
            self.sendrecv((peer, cast_slice(local)), (peer, cast_slice_mut(destination))).await;
            self.combine_received(op, operands, scratch, order);
        }
    }

    /// [`Collective::select_participants`] for a reduction of `len` bytes. The result depends only
    /// on the signature, which does not say whether a user's operation commutes, and has no element
    /// type if `len` is zero.
    #[inline(always)]
    pub(super) fn select_reducers<T>(
        &self,
        ranks: Range<usize>,
        len: usize,
        op: &impl Reduction<T>,
    ) -> Participants<'_> {
        self.select_participants(ranks, || {
            len == 0 || op.as_builtin().is_some_and(|(op, kind)| op.commutes_on(kind))
        })
    }
}
