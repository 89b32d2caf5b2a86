//! The last `Halve` step of a large allreduce on one node, fused with its reverse.
//!
//! A rank whose operand is heap memory *stages* each segment in library memory. Its peer reduces
//! into that copy, and the rank then copies the result out. Each cache line so moves between the
//! CPUs twice. Through a ring it would also be invalidated twice, and cross-memory attach is slower
//! still.
//!
//! | Message, in each direction | Content |
//! |---|---|
//! | First | Whether the sender stages. If neither rank does, the two steps run separately. |
//! | For each segment | The operand |
//! | | The result, or nothing if that has been written back to the staged copy |

use std::ops::Range;

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use farside_core::Span;
use farside_core::prefetch::prefetch_for_write;

use super::direct::copy_block;
use super::schedule::{Step, StepKind};
use super::segments::Segmentation;
use super::transfer::PendingTransfers;
use super::{Collective, Operands};
use crate::group::Interconnect;
use crate::reduce_op::{Op, Reduction, ScalarKind};

/// In bytes. Scratch memory for a shorter part would not be library memory.
const MIN_STAGED_LEN: usize = super::scratch::MIN_LIBRARY_LEN;
const CACHE_LINE_LEN: usize = 64;
const PREFETCH_DISTANCE: usize = 1 << 10;

/// One segment of both parts of a step.
struct SegmentPair<'a, T> {
    /// The part that this rank reduces.
    local: Operands<'a, T>,
    /// The part that its peer reduces.
    remote: Operands<'a, T>,
}

/// The temporary buffers of a step.
struct StepBuffers<'a, T> {
    /// `None` unless this rank stages its operand.
    staging: Option<&'a mut [T]>,
    scratch: &'a mut [T],
}

impl Collective {
    /// Runs `step`, which must be the last of its schedule, forward and in reverse. Returns false
    /// on both ranks if it has done neither. `parts` are in elements.
    pub(super) async fn try_reduce_with_write_back<T: Pod>(
        &mut self,
        step: Step,
        [local, remote]: [Range<usize>; 2],
        operands: &mut Operands<'_, T>,
        op: &mut impl Reduction<T>,
    ) -> bool {
        // A replay has no predefined operations, and must send the same messages as its recording.
        let is_eligible = step.kind == StepKind::Halve
            && !self.group.is_job_traced()
            && self.group.interconnect() == Interconnect::Local
            && local.len().min(remote.len()) * size_of::<T>() >= MIN_STAGED_LEN;
        let Some(builtin) = op.as_builtin().filter(|_| is_eligible) else { return false };
        let (peer, arena) = (step.peer(), &self.engine_ref.rank_context().arena);
        let is_staging = !arena.contains(Span::of(&operands.input()[remote.clone()]))
            && self.can_reduce_in_receive(peer);
        let (staging_flag, mut peer_staging_flag) = (u8::from(is_staging), 0u8);
        self.sendrecv(
            (peer, bytes_of(&staging_flag)),
            (peer, bytes_of_mut(&mut peer_staging_flag)),
        )
        .await;
        if !is_staging && peer_staging_flag == 0 {
            return false;
        }

        let (max_len, input) = (local.len().max(remote.len()), operands.input.take());
        let segment_len = Segmentation::new(op).segment_len().min(max_len);
        let mut staging = is_staging.then(|| self.allocate_scratch::<T>(segment_len));
        let mut scratch = self.allocate_scratch(if input.is_none() { segment_len } else { 0 });
        for offset in (0..max_len).step_by(segment_len) {
            let ranges = [&local, &remote].map(|part| {
                part.end.min(part.start + offset)..part.end.min(part.start + offset + segment_len)
            });
            let [local_input, remote_input] = ranges.clone().map(|range| Some(&input?[range]));
            let [local_result, remote_result] =
                operands.result.get_disjoint_mut(ranges).expect("the parts are disjoint");
            let segments = SegmentPair {
                local: Operands { input: local_input, result: local_result },
                remote: Operands { input: remote_input, result: remote_result },
            };
            let buffers = StepBuffers { staging: staging.as_deref_mut(), scratch: &mut scratch };
            self.allreduce_segments(
                (step, peer_staging_flag != 0),
                segments,
                buffers,
                (op, builtin),
            )
            .await;
        }
        true
    }

    async fn allreduce_segments<T: Pod>(
        &mut self,
        (step, is_peer_staging): (Step, bool),
        SegmentPair { mut local, remote }: SegmentPair<'_, T>,
        StepBuffers { staging, scratch }: StepBuffers<'_, T>,
        (op, builtin): (&mut impl Reduction<T>, (Op, ScalarKind)),
    ) {
        let (peer, operand): (_, &[u8]) = (step.peer(), cast_slice(remote.input()));
        let mut staging =
            staging.map(|staging| &mut cast_slice_mut::<T, u8>(staging)[..operand.len()]);
        let mut operand_send = PendingTransfers::new();
        match &mut staging {
            Some(staging) => {
                copy_block(operand, staging);
                self.start_staged_send(&mut operand_send, peer, staging);
            }
            None => self.start_send(&mut operand_send, peer, operand),
        }

        let mut has_written_back = false;
        if self.can_reduce_in_receive(peer) {
            let (input, result) = (local.input.map(cast_slice), cast_slice_mut(local.result));
            let buffers = (Operands { input, result }, cast_slice_mut(scratch));
            let write_back = is_peer_staging.then_some(&mut has_written_back);
            self.receive_and_reduce(peer, buffers, (builtin, !step.is_left), write_back).await;
        } else {
            self.receive(peer, cast_slice_mut(local.select_buffers(scratch).1)).await;
            self.combine_received(op, &mut local, scratch, step.into());
        }

        let mut result_send = PendingTransfers::new();
        let result = if has_written_back { &[] } else { cast_slice(local.result) };
        self.start_send(&mut result_send, peer, result);
        self.wait_transfers(&mut operand_send).await;
        let remote_result = cast_slice_mut(remote.result);
        match staging {
            Some(staging) => {
                if !self.receive_or_empty(peer, remote_result).await {
                    copy_from_staging(staging, remote_result);
                }
            }
            None => self.receive(peer, remote_result).await,
        }
        self.wait_transfers(&mut result_send).await;
    }
}

/// Loads each cache line of `staging` in exclusive state, so that staging the next segment needs no
/// invalidation.
fn copy_from_staging(staging: &[u8], result: &mut [u8]) {
    let (lines, tail) = staging.as_chunks::<CACHE_LINE_LEN>();
    let (result_lines, result_tail) = result.as_chunks_mut::<CACHE_LINE_LEN>();
    for (line, result_line) in lines.iter().zip(result_lines) {
        prefetch_for_write(line.as_ptr().wrapping_add(PREFETCH_DISTANCE));
        *result_line = *line;
    }
    result_tail.copy_from_slice(tail);
}
