//! Large reductions and broadcasts. On a schedule of `Halve` steps, each rank sends and receives
//! less than twice the data's length, whatever the number of ranks. The schedules here have no
//! `Exchange` step.
//!
//! | Collective | Forward | In reverse |
//! |---|---|---|
//! | Allreduce (Rabenseifner) | Reduce-scatter | Allgather |
//! | Reduce | Reduce-scatter | Gather |
//! | Broadcast (van de Geijn) | Scatter | Allgather |

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::schedule::{Schedule, Step};
use super::segments::Segmentation;
use super::transfer::PendingTransfers;
use super::{Collective, Operands};
use crate::reduce_op::Reduction;

const CACHE_LINE_LEN: usize = 64;

impl Collective {
    pub(super) async fn allreduce_in_segments<T: Pod>(
        &mut self,
        schedule: &Schedule,
        mut operands: Operands<'_, T>,
        op: &mut impl Reduction<T>,
    ) {
        let (len, unit, mut step_count) = (operands.result.len(), op.unit().max(1), schedule.len());
        for (index, &step) in schedule.iter().enumerate() {
            let parts = schedule.get_parts(index, len, unit);
            if index + 1 == schedule.len()
                && self.try_reduce_with_write_back(step, parts.clone(), &mut operands, op).await
            {
                step_count = index;
            } else {
                self.reduce_parts(step, parts, &mut operands, op).await;
            }
        }
        operands.copy_input_to_result();
        let data: &mut [u8] = cast_slice_mut(operands.result);
        for index in (0..step_count).rev() {
            let parts = schedule.get_parts(index, data.len(), unit * size_of::<T>());
            self.transfer_parts(schedule[index], data, parts).await;
        }
    }

    /// `operands.result` may be empty if this rank only sends to its parent.
    pub(super) async fn reduce_in_segments<T: Pod>(
        &mut self,
        schedule: &Schedule,
        mut operands: Operands<'_, T>,
        op: &mut impl Reduction<T>,
    ) {
        let (len, unit) = (operands.input().len(), op.unit().max(1));
        for (index, &step) in schedule.iter().enumerate() {
            self.reduce_parts(step, schedule.get_parts(index, len, unit), &mut operands, op).await;
        }
        operands.copy_input_to_result();
        let data: &mut [u8] = cast_slice_mut(operands.result);
        for index in (0..schedule.len()).rev() {
            let (step, [local, remote]) =
                (schedule[index], schedule.get_parts(index, data.len(), unit * size_of::<T>()));
            if !step.is_root_side {
                return self.transfer_parts(step, data, [local, 0..0]).await;
            }
            self.transfer_parts(step, data, [0..0, remote]).await;
        }
    }

    /// No rank receives a byte twice.
    pub(super) async fn broadcast_by_halving(&mut self, schedule: &Schedule, data: &mut [u8]) {
        // The step in which the scatter reaches this rank. It has all parts of the later steps.
        let receiving_index = schedule.iter().rposition(|step| !step.is_root_side);
        for index in receiving_index.unwrap_or(0)..schedule.len() {
            let [local, remote] = schedule.get_parts(index, data.len(), CACHE_LINE_LEN);
            let parts = if Some(index) == receiving_index { [0..0, local] } else { [remote, 0..0] };
            self.transfer_parts(schedule[index], data, parts).await;
        }
        for index in (0..schedule.len()).rev() {
            let [local, remote] = schedule.get_parts(index, data.len(), CACHE_LINE_LEN);
            let sent = if Some(index) == receiving_index { 0..0 } else { local };
            let received = if Some(index) > receiving_index { 0..0 } else { remote };
            self.transfer_parts(schedule[index], data, [sent, received]).await;
        }
    }

    /// Sends the first of `parts`, and receives the second. An empty part has no message.
    async fn transfer_parts(&mut self, step: Step, data: &mut [u8], parts: [Range<usize>; 2]) {
        let [sent, received] = data.get_disjoint_mut(parts).expect("the parts are disjoint");
        let mut pending = PendingTransfers::new();
        if !sent.is_empty() {
            self.start_send(&mut pending, step.peer(), sent);
        }
        if !received.is_empty() {
            self.start_recv(&mut pending, step.peer(), received);
        }
        self.wait_transfers(&mut pending).await;
    }

    /// Runs `step` forward: sends the `remote` elements, and reduces the `local` ones into
    /// `operands.result`.
    async fn reduce_parts<T: Pod>(
        &mut self,
        step: Step,
        [local, remote]: [Range<usize>; 2],
        operands: &mut Operands<'_, T>,
        op: &mut impl Reduction<T>,
    ) {
        let (outgoing, part) = match operands.input.take() {
            Some(input) => {
                let result = &mut operands.result[local.clone()];
                (&input[remote], Operands { input: Some(&input[local]), result })
            }
            None => {
                let parts = operands.result.get_disjoint_mut([local, remote]);
                let [result, outgoing] = parts.expect("the parts are disjoint");
                (&*outgoing, Operands::in_place(result))
            }
        };
        let segmentation = Segmentation::new(op);
        let mut scratch =
            self.allocate_scratch(segmentation.get_scratch_len(part.get_scratch_len(1)));
        let (mut pending, source) = (PendingTransfers::new(), (step.peer(), step.into()));
        self.start_segment_sends(&mut pending, step.peer(), outgoing, segmentation);
        self.reduce_segments(source, (part, &mut scratch), op, segmentation).await;
        self.wait_transfers(&mut pending).await;
    }
}
