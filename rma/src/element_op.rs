//! The operation that a vector operation applies to each element: an accumulate, a put or a get.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use farside_core::Result;
use farside_core::{DestinationSegments, SourceSegments};
use farside_message::{Op, ScalarKind};

use crate::memory;

/// A common multiple of the cache line size and of every element size, in bytes.
pub(crate) const ELEMENT_SIZE_LCM: usize = 960;
const _: () = {
    let mut index = 0;
    while index < ScalarKind::ALL.len() {
        assert!(ELEMENT_SIZE_LCM.is_multiple_of(ScalarKind::ALL[index].width()));
        index += 1;
    }
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ElementOp {
    op: u8,
    kind: u8,
    fetches: u8,
    is_atomic: u8,
}

impl ElementOp {
    pub(crate) const PUT: Self =
        Self { is_atomic: 0, ..Self::new_atomic(Op::Replace, ScalarKind::U8, false) };
    pub(crate) const GET: Self =
        Self { is_atomic: 0, ..Self::new_atomic(Op::NoOp, ScalarKind::U8, true) };

    pub(crate) const fn new_atomic(op: Op, kind: ScalarKind, fetches: bool) -> Self {
        Self { op: op as u8, kind: kind as u8, fetches: fetches as u8, is_atomic: 1 }
    }

    pub(crate) fn is_valid(self) -> bool {
        usize::from(self.op) < Op::ALL.len() && usize::from(self.kind) < ScalarKind::ALL.len()
    }

    pub(crate) fn check_supported(self) -> Result<()> {
        Op::ALL[usize::from(self.op)].check(ScalarKind::ALL[usize::from(self.kind)])
    }

    #[inline]
    pub(crate) fn is_supported(self) -> bool {
        Op::ALL[usize::from(self.op)].works_on(ScalarKind::ALL[usize::from(self.kind)])
    }

    /// The number of target bytes, given the lengths of the origin's two buffers.
    #[inline]
    pub(crate) fn select_len(self, operands_len: usize, result_len: usize) -> usize {
        if self.fetches() { result_len } else { operands_len }
    }

    /// Whether the operation must run under the accumulate lock.
    pub(crate) fn is_atomic(self) -> bool {
        self.is_atomic != 0
    }

    /// Whether the operation is atomic and writes target memory.
    pub(crate) fn is_accumulate(self) -> bool {
        self.is_atomic() && self.has_operands()
    }

    /// Whether the operation returns the target's previous elements.
    pub(crate) fn fetches(self) -> bool {
        self.fetches != 0
    }

    pub(crate) fn has_operands(self) -> bool {
        self.op != Op::NoOp as u8
    }

    pub(crate) fn element_size(self) -> usize {
        ScalarKind::ALL[usize::from(self.kind)].width()
    }

    /// Combines the packed bytes in `range` of `operands` into those of `target`.
    #[inline(always)]
    pub(crate) fn apply(
        self,
        operands: &SourceSegments<'_>,
        target: &mut DestinationSegments<'_>,
        range: Range<usize>,
    ) {
        if self.has_operands() {
            let (op, kind) =
                (Op::ALL[usize::from(self.op)], ScalarKind::ALL[usize::from(self.kind)]);
            memory::combine_elements(op, kind, operands, target, range);
        }
    }
}
