//! Sending and reducing a large operand in segments, each of which is still in the cache when it is
//! reduced. They also bound the scratch memory, and the time for which a reducing receive holds the
//! engine lock.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::operands::OperandOrder;
use super::transfer::PendingTransfers;
use super::{Collective, Operands};
use crate::reduce_op::Reduction;

/// From this many bytes on, the copy that a reducing receive saves outweighs its set-up.
pub(super) const MIN_SEGMENTED_LEN: usize = 16 << 10;
/// In bytes.
const SEGMENT_LEN: usize = 256 << 10;

/// How the operands of one reduction are divided. It is equal on all ranks.
#[derive(Clone, Copy)]
pub(super) struct Segmentation {
    /// In elements, and a multiple of the operation's unit.
    segment_len: usize,
}

impl Segmentation {
    /// `T` must not be zero-sized.
    pub(super) fn new<T>(op: &impl Reduction<T>) -> Self {
        let unit = op.unit().max(1);
        Self { segment_len: (SEGMENT_LEN / size_of::<T>()).next_multiple_of(unit).max(unit) }
    }

    /// Returns `None` if operands of `len` bytes are sent whole.
    #[inline(always)]
    pub(super) fn select<T>(len: usize, op: &impl Reduction<T>) -> Option<Self> {
        (len >= MIN_SEGMENTED_LEN).then(|| Self::new(op))
    }

    pub(super) fn segment_len(self) -> usize {
        self.segment_len
    }

    /// Returns the length of the scratch memory for a part of `len` elements that is in place.
    pub(super) fn get_scratch_len(self, len: usize) -> usize {
        if len <= self.segment_len { len } else { 2 * self.segment_len }
    }
}

impl Collective {
    /// Starts all sends at once, so that the peer can request each segment without waiting for
    /// this rank.
    #[inline(never)]
    pub(super) fn start_segment_sends<'a, T: Pod>(
        &self,
        pending: &mut PendingTransfers<'a>,
        to: usize,
        operand: &'a [T],
        Segmentation { segment_len }: Segmentation,
    ) {
        for segment in operand.chunks(segment_len) {
            self.start_send(pending, to, cast_slice(segment));
        }
    }

    /// Receives the operand of rank `from` for `part`, and reduces it. It does not unwind.
    pub(super) async fn reduce_segments<T: Pod>(
        &mut self,
        (from, order): (usize, OperandOrder),
        (part, scratch): (Operands<'_, T>, &mut [T]),
        op: &mut impl Reduction<T>,
        Segmentation { segment_len }: Segmentation,
    ) {
        let mut inputs = part.input.unwrap_or_default().chunks(segment_len);
        let results = part.result.chunks_mut(segment_len);
        if let Some(Some(builtin)) = self.call_op(|| op.as_builtin())
            && self.can_reduce_in_receive(from)
        {
            for result in results {
                let input = inputs.next().map(cast_slice);
                let buffers =
                    (Operands { input, result: cast_slice_mut(result) }, cast_slice_mut(scratch));
                self.receive_and_reduce(from, buffers, (builtin, !order.is_local_left), None).await;
            }
            return;
        }
        // Each segment is reduced while the next one is in flight.
        let (mut current_scratch, mut previous_scratch) =
            scratch.split_at_mut(segment_len.min(scratch.len()));
        let mut previous = Operands::in_place(&mut []);
        for result in results {
            let mut current = Operands { input: inputs.next(), result };
            let destination = cast_slice_mut(current.select_buffers(current_scratch).1);
            self.receive_during(from, destination, |collective| {
                collective.combine_received(op, &mut previous, previous_scratch, order)
            })
            .await;
            previous = current;
            std::mem::swap(&mut current_scratch, &mut previous_scratch);
        }
        self.combine_received(op, &mut previous, previous_scratch, order);
    }
}
