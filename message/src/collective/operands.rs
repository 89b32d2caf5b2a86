//! The operands of a reduction, and applying its operation. The algorithms combine only adjacent
//! ranges of ranks, so an operation need not commute.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::{Error, Result};

use super::Collective;
use super::schedule::{Step, StepKind};
use super::scratch::Scratch;
use super::state::PayloadMode;
use crate::reduce_op::Reduction;

/// A rank's input, and the buffer for its result.
pub(crate) struct Operands<'a, T> {
    /// `None` if the input is in `result` (`MPI_IN_PLACE`).
    pub(crate) input: Option<&'a [T]>,
    pub(crate) result: &'a mut [T],
}

/// The order of a rank's own operand and a received one.
#[derive(Clone, Copy)]
pub(super) struct OperandOrder {
    pub(super) is_local_left: bool,
    /// Whether a user's commutative operation may swap them, which saves a copy. It must not if
    /// another rank computes the same result: even the bits of a sum of NaNs depend on the order.
    pub(super) may_swap: bool,
}

impl From<Step> for OperandOrder {
    #[inline]
    fn from(step: Step) -> Self {
        Self { is_local_left: step.is_left, may_swap: step.kind != StepKind::Exchange }
    }
}

impl<'a, T: Pod> Operands<'a, T> {
    #[inline]
    pub(crate) fn in_place(data: &'a mut [T]) -> Self {
        Self { input: None, result: data }
    }

    /// `input` and `result` must be the bytes of slices of `T`.
    #[inline]
    pub(crate) fn from_bytes(input: &'a [u8], result: &'a mut [u8]) -> Self {
        Self { input: Some(cast_slice(input)), result: cast_slice_mut(result) }
    }

    #[inline]
    pub(crate) fn input(&self) -> &[T] {
        self.input.unwrap_or(self.result)
    }

    /// Fails if the input and the result differ in length.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match (self.input().len(), self.result.len()) {
            (input_len, result_len) if input_len == result_len => Ok(()),
            (input_len, result_len) => Err(Error::invalid_input(format_args!(
                "`data` has {input_len} elements, but `result` has {result_len}; they must be equal"
            ))),
        }
    }

    /// Returns this rank's operand, and the buffer for the next received one. That is `result` until
    /// it holds an operand, which saves a copy and often the scratch memory.
    #[inline]
    pub(super) fn select_buffers<'b>(&'b mut self, scratch: &'b mut [T]) -> (&'b [T], &'b mut [T]) {
        match self.input {
            Some(input) => (input, self.result),
            None => (self.result, &mut scratch[..self.result.len()]),
        }
    }

    /// Returns the length of the `scratch` that [`Operands::select_buffers`] needs for
    /// `receive_count` operands.
    #[inline]
    pub(super) fn get_scratch_len(&self, receive_count: usize) -> usize {
        if receive_count > usize::from(self.input.is_some()) { self.result.len() } else { 0 }
    }

    #[inline]
    pub(super) fn copy_input_to_result(&mut self) {
        if let Some(input) = self.input.take() {
            self.result.copy_from_slice(input);
        }
    }
}

impl Collective {
    /// Returns whether `operands.result` can take this rank's result. If its length is wrong, it
    /// fails the collective.
    #[inline]
    pub(super) fn check_result_len<T: Pod>(&mut self, operands: &Operands<T>) -> bool {
        operands.check().map_err(|error| self.set_error(error)).is_ok()
    }

    /// Allocates `len` elements, whose values are unspecified.
    #[inline]
    pub(super) fn allocate_scratch<T: Pod>(&self, len: usize) -> Scratch<T> {
        Scratch::new(len, &self.engine_ref.rank_context().arena, self.engine_ref.scratch_pool())
    }

    /// Reduces this rank's operand and the one that it has received into the buffer from
    /// [`Operands::select_buffers`]. Afterwards `operands` is in place. It does not unwind.
    #[inline(always)]
    pub(super) fn combine_received<T: Pod>(
        &mut self,
        op: &mut impl Reduction<T>,
        operands: &mut Operands<T>,
        scratch: &mut [T],
        order: OperandOrder,
    ) {
        let (input, result) = (operands.input.take(), &mut *operands.result);
        let is_operand_left = input.is_some() == order.is_local_left;
        let Some(builtin) = self.call_op(|| op.as_builtin()) else { return };
        match builtin {
            Some((op, kind)) => {
                let operand = cast_slice(input.unwrap_or_else(|| &scratch[..result.len()]));
                op.reduce_in_place(kind, cast_slice_mut(result), operand, is_operand_left)
            }
            None => {
                let order = (is_operand_left, order.may_swap);
                self.combine_by_user_op(op, Operands { input, result }, scratch, order)
            }
        }
    }

    /// Reduces `result` with the other operand, which is `input` or else in `scratch`.
    #[inline(never)]
    fn combine_by_user_op<T: Pod>(
        &mut self,
        op: &mut impl Reduction<T>,
        Operands { input, result }: Operands<T>,
        scratch: &mut [T],
        (is_operand_left, may_swap): (bool, bool),
    ) {
        if is_operand_left || may_swap && self.call_op(|| op.commutes()).unwrap_or(true) {
            let operand = input.unwrap_or_else(|| &scratch[..result.len()]);
            return self.apply_user_op(op, operand, result);
        }
        // A user's operation overwrites its right operand.
        let mut copy = input.map(<[T]>::to_vec);
        let right = copy.as_deref_mut().unwrap_or_else(|| &mut scratch[..result.len()]);
        self.apply_user_op(op, result, right);
        result.copy_from_slice(right);
    }

    /// Computes `inout = input op inout`. It does not unwind.
    #[inline(always)]
    pub(super) fn apply_op<T: Pod>(
        &mut self,
        op: &mut impl Reduction<T>,
        input: &[T],
        inout: &mut [T],
    ) {
        match self.call_op(|| op.as_builtin()) {
            Some(Some((op, kind))) => {
                op.reduce_bytes(kind, cast_slice(input), cast_slice_mut(inout))
            }
            Some(None) => self.apply_user_op(op, input, inout),
            None => {}
        }
    }

    #[inline(never)]
    fn apply_user_op<T: Pod>(&mut self, op: &mut impl Reduction<T>, input: &[T], inout: &mut [T]) {
        if !inout.is_empty() {
            self.call_op(|| op.reduce(input, inout));
        }
    }

    /// Runs `call`, which calls methods of a [`Reduction`], unless there is no data to reduce. A panic
    /// fails the collective: unwinding would release the buffers of pending transfers.
    #[inline(always)]
    pub(super) fn call_op<R>(&mut self, call: impl FnOnce() -> R) -> Option<R> {
        if self.payload_mode != PayloadMode::Data {
            return None;
        }
        catch_unwind(AssertUnwindSafe(call)).map_err(|panic| self.record_panic(panic)).ok()
    }

    #[cold]
    fn record_panic(&mut self, panic: Box<dyn Any + Send>) {
        self.panic = Some(panic);
        self.set_error(Error::invalid_input("the reduction has panicked"));
    }
}
