//! Read-modify-write operations on one scalar. Callers hold the window's accumulate lock.

use bytemuck::{Pod, Zeroable};
use farside_core::{DestinationBuffer, SourceBuffer};
use farside_message::{Integer, Op, Scalar, ScalarKind};

use crate::memory;

/// The value of `AtomicOp::operation` for a compare-and-swap. Other values index [`Op::ALL`].
const COMPARE_AND_SWAP: u32 = u32::MAX;

/// The payload of an `ATOMIC` frame. Each `u64` holds a scalar in its first bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AtomicOp {
    operation: u32,
    kind: u32,
    operand: u64,
    expected: u64,
}

/// The buffer that receives the previous value of an atomic operation. It is consumed when the
/// operation completes, so it cannot be written later.
pub(crate) struct ResultBuffer(DestinationBuffer<'static>);

impl ResultBuffer {
    /// Discards the value.
    pub(crate) const NONE: Self = Self(DestinationBuffer::EMPTY);

    /// `destination` has the size of the operation's scalar.
    #[inline]
    pub(crate) fn new(destination: DestinationBuffer<'static>) -> Self {
        Self(destination)
    }

    pub(crate) fn is_none(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub(crate) fn write(mut self, bits: u64) {
        let len = self.0.len();
        self.0.copy_from(SourceBuffer::from(&bits.to_ne_bytes()[..len]));
    }
}

#[inline]
fn to_bits<T: Scalar>(value: T) -> u64 {
    let mut bits = 0;
    bytemuck::bytes_of_mut(&mut bits)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    bits
}

#[inline]
pub(crate) fn from_bits<T: Scalar>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&bits)[..size_of::<T>()])
}

impl AtomicOp {
    #[inline]
    pub(crate) fn new<T: Scalar>(op: Op, operand: T) -> Self {
        Self { operation: op as u32, kind: T::KIND as u32, operand: to_bits(operand), expected: 0 }
    }

    #[inline]
    pub(crate) fn compare_and_swap<T: Integer>(expected: T, new: T) -> Self {
        Self {
            operation: COMPARE_AND_SWAP,
            expected: to_bits(expected),
            ..Self::new(Op::Replace, new)
        }
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.kind <= ScalarKind::F64 as u32
            && (self.operation == COMPARE_AND_SWAP || (self.operation as usize) < Op::ALL.len())
    }

    #[inline]
    pub(crate) fn element_size(&self) -> usize {
        ScalarKind::ALL[self.kind as usize].width()
    }

    /// Applies the operation to the scalar in `target`, and returns the previous value.
    #[inline(always)]
    pub(crate) fn apply(&self, target: DestinationBuffer<'_>) -> u64 {
        match ScalarKind::ALL[self.kind as usize] {
            ScalarKind::U8 => self.apply_typed::<u8>(target),
            ScalarKind::U16 => self.apply_typed::<u16>(target),
            ScalarKind::U32 => self.apply_typed::<u32>(target),
            ScalarKind::U64 => self.apply_typed::<u64>(target),
            ScalarKind::I8 => self.apply_typed::<i8>(target),
            ScalarKind::I16 => self.apply_typed::<i16>(target),
            ScalarKind::I32 => self.apply_typed::<i32>(target),
            ScalarKind::I64 => self.apply_typed::<i64>(target),
            ScalarKind::F32 => self.apply_typed::<f32>(target),
            ScalarKind::F64 => self.apply_typed::<f64>(target),
            _ => unreachable!("`kind` comes from a `Scalar`, or `is_valid` has checked it"),
        }
    }

    #[inline(always)]
    fn apply_typed<T: Scalar>(&self, target: DestinationBuffer<'_>) -> u64 {
        let previous = memory::load_scalar::<T>(target.as_source());
        let op = match Op::ALL.get(self.operation as usize) {
            None if to_bits(previous) == self.expected => Op::Replace,
            None | Some(Op::NoOp) => return to_bits(previous),
            Some(&op) => op,
        };
        memory::store_scalar(target, previous.combine(op, from_bits(self.operand)));
        to_bits(previous)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compare_and_swap_writes_an_unaligned_scalar_only_on_a_match() {
        for (expected, result) in [(0x0202u16, [1, 9, 9, 3]), (5, [1, 2, 2, 3])] {
            let mut bytes = [1u8, 2, 2, 3];
            let atomic_op = AtomicOp::compare_and_swap(expected, 0x0909);
            let previous = atomic_op.apply(DestinationBuffer::from(&mut bytes[1..3]));
            assert_eq!((from_bits::<u16>(previous), bytes), (0x0202, result));
        }
    }
}
