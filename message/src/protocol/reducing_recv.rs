//! A receive that reduces its message with a local operand, by a predefined operation.
//!
//! Bytes that the engine can read in place, in a ring or through a mapping, are reduced from there,
//! provided that they arrive in order. All others are written to the receive buffer by the usual
//! schemes, and are reduced when the receive completes. So it needs no protocol of its own.
//!
//! With *write-back*, a receive that maps its whole message also leaves the result in the sender's
//! buffer.

use farside_core::{DestinationBuffer, SourceBuffer, Span};

use crate::engine::Engine;
use crate::engine::operation::{OpState, RecvTarget};
use crate::engine::result::{OpId, StartResult};
use crate::matching::MatchSpec;
use crate::protocol::OnDrop;
use crate::protocol::transfer_table::DirectCopy;
use crate::reduce_op::{Op, ScalarKind};

/// Write-back copies the result in blocks of about this many bytes, which stay in the L1 cache.
const WRITE_BACK_BLOCK_LEN: usize = 8 << 10;

pub(crate) struct RecvReduction {
    builtin: (Op, ScalarKind),
    is_received_left: bool,
    result: Span,
    operands: OperandLocation,
    /// The length of the prefix of `result` that is final.
    reduced_len: usize,
    /// If write-back is permitted: a `bool`, which is set once that is done.
    write_back_flag: Option<Span>,
}

/// The buffer besides the result, which has the same length.
#[derive(Clone, Copy)]
pub(crate) enum OperandLocation {
    /// It holds the local operand, and the result is the receive buffer.
    Input(Span),
    /// It is the receive buffer, and the result holds the local operand.
    Scratch(Span),
}

impl RecvReduction {
    /// # Safety
    /// `result` and `operands` must be disjoint and have equal lengths. Until the receive completes,
    /// all spans must stay valid, and nothing else may write them or read `result` or the flag. With
    /// `write_back_flag`, the sender must permit writes to its buffer.
    pub(crate) unsafe fn new(
        builtin: (Op, ScalarKind),
        is_received_left: bool,
        (result, operands): (Span, OperandLocation),
        write_back_flag: Option<Span>,
    ) -> Self {
        Self { builtin, is_received_left, result, operands, reduced_len: 0, write_back_flag }
    }

    /// Reduces the whole message into `received`, and copies that to the result.
    fn reduce_with_write_back(&mut self, received: &mut [u8], flag: Span) {
        let (op, kind) = self.builtin;
        let (block_len, mut offset) = (WRITE_BACK_BLOCK_LEN.next_multiple_of(kind.width()), 0);
        let local = match self.operands {
            OperandLocation::Input(input) => input,
            OperandLocation::Scratch(_) => self.result,
        };
        for block in received.chunks_mut(block_len) {
            let [local, result] = [local, self.result]
                .map(|span| span.part(offset, block.len()).expect("the lengths are equal"));
            // SAFETY: the receive is pending, so both spans are valid. The borrow of `local` ends
            // before `result` is written.
            unsafe {
                op.reduce_in_place(kind, block, local.bytes(), !self.is_received_left);
                Span::of(block).copy_to(result.start());
            }
            offset += block.len();
        }
        self.reduced_len = offset;
        // SAFETY: `flag` is a `bool` that nothing else accesses while the receive is pending.
        unsafe { flag.start().cast::<bool>().write(true) };
    }

    /// Reduces `received`, the bytes at `offset` of the message, if they are whole elements that
    /// continue the final prefix. Otherwise the caller must copy them to the receive buffer.
    fn try_reduce(&mut self, offset: usize, received: &[u8]) -> bool {
        let ((op, kind), len) = (self.builtin, received.len());
        if offset != self.reduced_len || !len.is_multiple_of(kind.width()) {
            return false;
        }
        let slice = |span: Span| span.part(offset, len).expect("the range has been checked");
        // SAFETY: the receive is pending, and no scheme writes a range that the engine has read.
        let result = unsafe { std::slice::from_raw_parts_mut(slice(self.result).start(), len) };
        match self.operands {
            OperandLocation::Input(input) => {
                // SAFETY: `input` is unchanged while the receive is pending.
                let input = unsafe { slice(input).bytes() };
                let operands =
                    if self.is_received_left { [received, input] } else { [input, received] };
                op.reduce_bytes_into(kind, operands, result);
            }
            OperandLocation::Scratch(_) => {
                op.reduce_in_place(kind, result, received, self.is_received_left)
            }
        }
        self.reduced_len += len;
        true
    }

    /// Reduces the bytes that were written to the receive buffer. Call it only when the receive
    /// succeeds.
    pub(crate) fn finish(self) {
        let (operand, is_operand_left) = match self.operands {
            OperandLocation::Input(input) => (input, !self.is_received_left),
            OperandLocation::Scratch(scratch) => (scratch, self.is_received_left),
        };
        let [operand, result] = [operand, self.result].map(|span| span.split(self.reduced_len).1);
        // SAFETY: the transfer is complete, and the receive's owner has not yet been notified.
        let (operand, result) = unsafe {
            (operand.bytes(), std::slice::from_raw_parts_mut(result.start(), result.len()))
        };
        let (op, kind) = self.builtin;
        op.reduce_in_place(kind, result, operand, is_operand_left);
    }
}

impl Engine {
    /// Starts a receive that performs `reduction`. The engine is locked meanwhile, so the caller
    /// must bound its length. It is not traced.
    pub(crate) fn start_reducing_recv(
        &mut self,
        reduction: RecvReduction,
        spec: MatchSpec,
    ) -> StartResult {
        let buffer = match reduction.operands {
            OperandLocation::Input(_) => reduction.result,
            OperandLocation::Scratch(scratch) => scratch,
        };
        // SAFETY: by the contract of `RecvReduction::new`, `buffer` is the receive's until it completes.
        let target = RecvTarget::Buffer(unsafe { DestinationBuffer::new(buffer) }.into());
        let id = self.add_recv(OpState::PostedGeneralRecv(target), spec.peer, OnDrop::Discard);
        self.operations[id].cold_fields_mut().reduction = Some(Box::new(reduction));
        if let Some((envelope, message)) = self.take_unexpected(&spec.pattern) {
            self.deliver_message(id, envelope, message);
        } else if self.check_source_or_fail(id, spec) {
            self.matching.post_recv(spec.pattern, id);
        }
        StartResult::pending(id)
    }

    /// [`Engine::try_reduce_payload`] for `source`, a mapping of the start of `copy.range`.
    ///
    /// # Safety
    /// The peer must keep `source` valid during the call, and not write it if it is a message.
    pub(crate) unsafe fn try_reduce_mapped(&mut self, copy: &DirectCopy, source: Span) -> bool {
        let operation = &mut self.operations[copy.local_id];
        if operation.is_reducing_recv()
            && let Some(reduction) = &mut operation.cold_fields_mut().reduction
            && let Some(flag) = reduction.write_back_flag
            && (reduction.reduced_len, reduction.result.len()) == (0, source.len())
            && let Some(shared_memory) = self.router.shared_memory(copy.peer)
            && shared_memory.write_mapped(copy.peer, &mut || {
                // SAFETY: with a flag the sender permits writes, and does not access its buffer.
                let received =
                    unsafe { std::slice::from_raw_parts_mut(source.start(), source.len()) };
                reduction.reduce_with_write_back(received, flag)
            })
        {
            return true;
        }
        // SAFETY: `source` is valid, and is read only if it is a message.
        self.try_reduce_payload(copy.local_id, copy.range.start, unsafe {
            SourceBuffer::new(source)
        })
    }

    /// [`RecvReduction::try_reduce`], if operation `id` is a reducing receive.
    #[inline]
    pub(crate) fn try_reduce_payload(
        &mut self,
        id: OpId,
        offset: usize,
        data: SourceBuffer,
    ) -> bool {
        let operation = &mut self.operations[id];
        operation.is_reducing_recv()
            && (operation.cold_fields_mut().reduction.as_mut())
                .is_some_and(|reduction| reduction.try_reduce(offset, data.as_bytes()))
    }
}
