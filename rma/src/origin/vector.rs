//! Vector operations as active messages: accumulates, and puts and gets of small segments.
//!
//! An operation is sent as `CHUNK` frames. Each describes its target segments, so the target
//! executes it independently. Few chunks are in flight at a time, and the remaining operations wait
//! in the origin's [queue](super::ordering).

use farside_core::{DestinationBuffer, Error, Result, Run, Segments, Span};
use farside_core::{DestinationSegments, SourceBuffer, SourceSegments};
use farside_message::service::{Engine, OpId, OpResult, StartResult};
use farside_transport::SendHint;
use slab::Slab;

use super::Origin;
use super::ordering::{NO_BARRIER, Path, Queued};
use super::outstanding::OpKind;
use super::overlap::Footprint;
use super::select::CompletionMode;
use crate::address::Address;
use crate::completion_token::CompletionToken;
use crate::element_op::{ELEMENT_SIZE_LCM, ElementOp};
use crate::memory;
use crate::wire::{self, ChunkHeader, Header};

/// The number of full frames that fit a ring, or a connection's credit, without being copied.
const MAX_FRAMES_IN_FLIGHT: usize = 8;
/// The flow-control cost of a chunk in addition to its data, in bytes.
const CHUNK_COST: usize = 128;
/// The memory that a pending vector operation uses in addition to its entry in `OutstandingOps`.
const VECTOR_OP_COST: usize = 512;

/// An [`ElementOp`] on many elements. `operands` and `result`, if used, have the length of
/// `target`.
pub(crate) struct VectorOp {
    pub(crate) element_op: ElementOp,
    pub(crate) operands: SourceSegments<'static>,
    pub(crate) result: DestinationSegments<'static>,
    /// The segments in the target's address space.
    pub(crate) target: Segments,
    /// The address of `target.memory()`.
    pub(crate) address: Address,
    /// The number of bytes that have been executed or sent.
    pub(crate) completed_len: usize,
    /// Whether the operation is counted in this rank's [`Activity`](crate::shared::Activity) at the
    /// target.
    pub(crate) is_published: bool,
}

impl VectorOp {
    #[inline]
    pub(super) fn get_footprint(&self) -> Footprint {
        Footprint::new(
            self.address.raw(),
            self.target.memory().len(),
            self.element_op.has_operands(),
        )
    }

    /// Moves the operation out, and leaves an empty one.
    pub(super) fn take(&mut self) -> Self {
        Self {
            operands: std::mem::replace(&mut self.operands, SourceBuffer::EMPTY.into()),
            result: std::mem::replace(&mut self.result, DestinationBuffer::EMPTY.into()),
            target: std::mem::replace(&mut self.target, Span::EMPTY.into()),
            ..*self
        }
    }
}

#[derive(Default)]
pub(super) struct VectorOps {
    pending: Slab<PendingVectorOp>,
    chunks: Slab<InFlightChunk>,
    /// The total cost of `chunks`.
    cost: usize,
}

struct InFlightChunk {
    /// The key of its operation in `pending`.
    key: usize,
    cost: usize,
}

struct PendingVectorOp {
    vector_op: VectorOp,
    id: OpId,
    /// The number of chunks in flight, plus one until the last chunk has been sent.
    ref_count: usize,
    error: Option<Error>,
    /// Replaces `vector_op.operands` if the caller returned before they could be sent.
    copied_operands: Option<Vec<u8>>,
}

impl PendingVectorOp {
    fn copy_operands(&mut self) {
        let operands = std::mem::replace(&mut self.vector_op.operands, SourceBuffer::EMPTY.into());
        let copy = self.copied_operands.insert(vec![0; operands.len()]);
        operands.copy_to(0, copy.as_mut_slice());
    }
}

impl Origin {
    /// Sends or queues the part of `vector_op` that has not been executed.
    pub(super) fn send_vector_op(
        &mut self,
        engine: &mut Engine,
        vector_op: VectorOp,
        mode: CompletionMode,
    ) -> StartResult {
        let (id, len) = (engine.start_internal(None), vector_op.target.len());
        let footprint = vector_op.get_footprint();
        let barrier = self.find_transfer_barrier(footprint).unwrap_or(NO_BARRIER);
        let may_complete_early = self.may_complete_early(mode) && !vector_op.element_op.fetches();
        // Like a small put, a small blocking operation must not wait for a lock that another rank
        // may hold.
        let may_copy = mode == CompletionMode::Blocking
            && !self.lock.is_held()
            && len <= engine.capabilities(self.target).eager_limit;
        let cost = VECTOR_OP_COST + if may_copy { len } else { 0 };
        self.track_operation(engine, id, OpKind::Frame(cost), len);
        self.record_access(footprint, Path::Frame, mode);
        let pending =
            PendingVectorOp { vector_op, id, ref_count: 1, error: None, copied_operands: None };
        let key = self.vector_ops.pending.insert(pending);
        self.ordering.enqueue(barrier, Queued::Vector(key));
        self.send_queued(engine);
        // This operation is the last item of the queue, so it is queued if any item is.
        let is_queued = self.ordering.has_queued();
        if may_complete_early && (may_copy || !is_queued) {
            if is_queued {
                self.vector_ops.pending[key].copy_operands();
            }
            engine.release(id, None);
            return StartResult::completed(self.make_result(len));
        }
        self.outstanding.record_user_buffer();
        StartResult::pending(id)
    }

    pub(crate) fn on_chunk_completed(
        &mut self,
        engine: &mut Engine,
        chunk: u32,
        result: Result<OpResult>,
    ) {
        let InFlightChunk { key, cost } = self.vector_ops.chunks.remove(chunk as usize);
        self.vector_ops.cost -= cost;
        self.release_vector_op_ref(engine, key, result.err());
        self.send_queued(engine);
        self.progress_unlock(engine);
    }

    fn release_vector_op_ref(&mut self, engine: &mut Engine, key: usize, error: Option<Error>) {
        let pending = &mut self.vector_ops.pending[key];
        pending.error = pending.error.take().or(error);
        pending.ref_count -= 1;
        if pending.ref_count == 0 {
            let PendingVectorOp { vector_op, id, error, .. } = self.vector_ops.pending.remove(key);
            self.mapping.iter().for_each(|mapping| mapping.complete_vector_op(&vector_op));
            engine.complete(id, error.map_or(Ok(vector_op.target.len() as u64), Err));
        }
    }

    /// Sends chunks of operation `key` while flow control allows. Returns whether none is left to
    /// send.
    pub(super) fn send_chunks(&mut self, engine: &mut Engine, key: usize) -> bool {
        let frame_len = engine.get_packed_frame_len(self.target);
        loop {
            let PendingVectorOp { vector_op, error, .. } = &self.vector_ops.pending[key];
            let liveness = engine.check_alive(self.target);
            if vector_op.completed_len == vector_op.target.len()
                || error.is_some()
                || liveness.is_err()
            {
                self.release_vector_op_ref(engine, key, liveness.err());
                return true;
            }
            if self.vector_ops.cost >= MAX_FRAMES_IN_FLIGHT * frame_len {
                return false;
            }
            self.send_chunk(engine, key, frame_len);
        }
    }

    fn send_chunk(&mut self, engine: &mut Engine, key: usize, frame_len: usize) {
        let PendingVectorOp { vector_op, ref_count, copied_operands, .. } =
            &mut self.vector_ops.pending[key];
        let VectorOp { element_op, operands, result, target, address, completed_len, .. } =
            vector_op;
        let (element_op, offset) = (*element_op, *completed_len);
        // An eighth of the frame is reserved for the runs, and whole elements fill the remainder.
        let max_run_count = (frame_len / 8 - size_of::<ChunkHeader>()) / size_of::<Run>();
        let capacity = frame_len / 8 * 7;
        let unit =
            if capacity < ELEMENT_SIZE_LCM { element_op.element_size() } else { ELEMENT_SIZE_LCM };
        let end = target.len().min(offset + capacity - capacity % unit);
        let iter_runs = || target.runs(offset..end).take(max_run_count);
        let (run_count, len) =
            iter_runs().fold((0, 0), |(run_count, len), run| (run_count + 1, len + run.bytes()));
        let id = if element_op.fetches() {
            engine.start_destination(
                self.target,
                memory::slice_destination(result, offset..offset + len),
            )
        } else {
            engine.start_internal(Some(self.target))
        };
        let chunk_header = ChunkHeader {
            element_op,
            run_count: run_count as u16,
            is_last: (offset + len == target.len()).into(),
            extent: target.memory().len() as u64,
        };
        let runs_len = run_count * size_of::<Run>();
        let pack = |payload: DestinationBuffer| {
            let (mut header_buffer, payload) = payload.split_at(size_of::<ChunkHeader>());
            let (mut run_buffer, mut data) = payload.split_at(runs_len);
            header_buffer.copy_from(&[chunk_header]);
            for (index, run) in iter_runs().enumerate() {
                run_buffer.reborrow().split_at(index * size_of::<Run>()).1.copy_from(&[run]);
            }
            match &*copied_operands {
                _ if !element_op.has_operands() => {}
                Some(copy) => data.copy_from(&copy[offset..offset + len]),
                None => operands.copy_to(offset, data),
            }
        };
        let header = Header::for_access(wire::CHUNK, id.to_bits(), self.context, *address, 0);
        let data_len = if element_op.has_operands() { len } else { 0 };
        let payload_len = size_of::<ChunkHeader>() + runs_len + data_len;
        engine.send_packed(self.target, &header, payload_len, &pack, SendHint::More);
        *completed_len += len;
        *ref_count += 1;
        let cost = len + CHUNK_COST;
        self.vector_ops.cost += cost;
        let chunk = self.vector_ops.chunks.insert(InFlightChunk { key, cost });
        engine.release_with_callback(id, CompletionToken::Chunk(self.key, chunk as u32).pack());
        engine.expect_reply(self.target);
    }
}
