//! Accumulates and get-accumulates of a short array that is contiguous at both ranks. They need none
//! of a [vector operation](super::vector)'s state, since they take one step or one frame.

use farside_core::{DestinationBuffer, SourceBuffer};
use farside_message::service::{Engine, StartResult};
use farside_transport::SendHint;

use super::Origin;
use super::ordering::Path;
use super::outstanding::OpKind;
use super::overlap::Footprint;
use super::select::CompletionMode;
use super::shm::MAX_LOCKED_LEN;
use crate::address::Address;
use crate::element_op::ElementOp;
use crate::wire::{self, ChunkHeader, Header};

/// An atomic [`ElementOp`] on `len` contiguous bytes. `operands` and `result`, if used, have that
/// length.
pub(crate) struct ArrayOp<'a> {
    pub(super) element_op: ElementOp,
    pub(super) operands: SourceBuffer<'a>,
    pub(super) result: DestinationBuffer<'static>,
    pub(super) address: Address,
    pub(super) len: usize,
}

impl<'a> ArrayOp<'a> {
    /// Returns whether the arguments are valid for such an operation.
    #[inline]
    pub(crate) fn accepts(element_op: ElementOp, operands_len: usize, result_len: usize) -> bool {
        let len = element_op.select_len(operands_len, result_len);
        element_op.is_atomic()
            && element_op.is_supported()
            && (1..=MAX_LOCKED_LEN).contains(&len)
            && (operands_len == len || !element_op.has_operands())
            && (len as u32).is_multiple_of(element_op.element_size() as u32)
    }

    /// [`accepts`](ArrayOp::accepts) must hold for the arguments.
    #[inline]
    pub(crate) fn new(
        element_op: ElementOp,
        operands: SourceBuffer<'a>,
        result: DestinationBuffer<'static>,
        address: Address,
    ) -> Self {
        let len = element_op.select_len(operands.len(), result.len());
        Self { element_op, operands, result, address, len }
    }

    #[inline]
    pub(crate) fn into_result_buffer(self) -> DestinationBuffer<'static> {
        self.result
    }
}

impl Origin {
    /// Sends `array_op` as one `CHUNK` frame without runs, and takes its result buffer. Returns
    /// `None` if it does not fit one.
    pub(super) fn try_send_array_op(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        array_op: &mut ArrayOp<'_>,
    ) -> Option<StartResult> {
        let ArrayOp { element_op, operands, address, len, .. } = *array_op;
        if size_of::<ChunkHeader>() + len > engine.get_packed_frame_len(self.target)
            || address.raw().checked_add(len as u64).is_none()
        {
            return None;
        }
        let id = if element_op.fetches() {
            let result = std::mem::replace(&mut array_op.result, DestinationBuffer::EMPTY);
            engine.start_destination(self.target, result)
        } else {
            engine.start_internal(Some(self.target))
        };
        let chunk_header = ChunkHeader { element_op, run_count: 0, is_last: 1, extent: len as u64 };
        let operands = if element_op.has_operands() { operands } else { SourceBuffer::EMPTY };
        let pack = |payload: DestinationBuffer| {
            let (mut header_buffer, mut data) = payload.split_at(size_of::<ChunkHeader>());
            header_buffer.copy_from(&[chunk_header]);
            data.copy_from(operands);
        };
        let header = Header::for_access(wire::CHUNK, id.to_bits(), self.context, address, 0);
        let payload_len = size_of::<ChunkHeader>() + operands.len();
        engine.send_packed(self.target, &header, payload_len, &pack, SendHint::More);
        let start_result = if !element_op.fetches() && self.may_complete_early(mode) {
            self.track_and_release(engine, id, OpKind::Frame(len));
            StartResult::completed(self.make_result(len))
        } else {
            self.track_user_operation(engine, id, OpKind::Frame(len), len);
            StartResult::pending(id)
        };
        let footprint = Footprint::new(address.raw(), len, element_op.has_operands());
        self.record_access(footprint, Path::Frame, mode);
        Some(start_result)
    }
}
