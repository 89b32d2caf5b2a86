//! Reductions in which only one rank applies the operation.

use bytemuck::{Pod, cast_slice, cast_slice_mut, zeroed_vec};

use super::operands::OperandOrder;
use super::{Collective, Operands};
use crate::reduce_op::Reduction;
use crate::signature::ResultScope;

impl ResultScope {
    /// Whether `rank` gets a result.
    fn includes(self, rank: usize) -> bool {
        match self {
            Self::Root(root) => rank == root,
            Self::All | Self::Inclusive => true,
            Self::Exclusive => rank > 0,
        }
    }
}

impl Collective {
    /// Every rank sends its input to `reducer_rank`, which reduces them in rank order and sends the
    /// results.
    pub(crate) async fn reduce_linear<T: Pod>(
        &mut self,
        reducer_rank: usize,
        mut operands: Operands<'_, T>,
        mut op: impl Reduction<T>,
        scope: ResultScope,
    ) {
        let (rank, size) = self.get_rank_and_size();
        let mut input_copy;
        let data = if scope.includes(rank) && self.check_result_len(&operands) {
            operands.copy_input_to_result();
            operands.result
        } else {
            input_copy = operands.input().to_vec();
            &mut input_copy
        };
        if rank != reducer_rank {
            self.send(reducer_rank, cast_slice(data)).await;
            if scope.includes(rank) {
                self.receive(reducer_rank, cast_slice_mut(data)).await;
            }
            return;
        }
        let (mut total, mut operand) = (zeroed_vec(data.len()), zeroed_vec(data.len()));
        for from in 0..size {
            match from == rank {
                true => operand.copy_from_slice(data),
                false => self.receive(from, cast_slice_mut(&mut operand)).await,
            }
            if scope == ResultScope::Exclusive && from > 0 {
                self.send_result(from, &total, data).await;
            }
            match from {
                0 => total.copy_from_slice(&operand),
                _ => {
                    let order = OperandOrder { is_local_left: true, may_swap: false };
                    let total = &mut Operands::in_place(&mut total);
                    self.combine_received(&mut op, total, &mut operand, order);
                }
            }
            if scope == ResultScope::Inclusive {
                self.send_result(from, &total, data).await;
            }
        }
        if let ResultScope::Root(_) | ResultScope::All = scope {
            for to in (0..size).filter(|&to| scope.includes(to)) {
                self.send_result(to, &total, data).await;
            }
        }
    }

    /// Sends `result` to `to`, or copies it to `local_result` if `to` is this rank.
    async fn send_result<T: Pod>(&mut self, to: usize, result: &[T], local_result: &mut [T]) {
        match to == self.group.rank() {
            true => local_result.copy_from_slice(result),
            false => self.send(to, cast_slice(result)).await,
        }
    }
}
