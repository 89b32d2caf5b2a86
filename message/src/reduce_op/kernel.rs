//! The loops that apply an operation to arrays of elements.

use std::mem::MaybeUninit;

use farside_core::prefetch::{prefetch_for_read, prefetch_for_write};
use farside_core::{Pairs, Span};

use super::compound::NonPrimitive;
use super::float_mode;
use super::op::Op;
use super::scalar::{Scalar, ScalarKind, TypeVisitor};

/// The vector loop of a [`Triple`] reduces this many bytes per iteration. No element is longer.
const BLOCK_LEN: usize = 64;
/// An operand is often in another CPU's cache, and hardware prefetchers stop at each page boundary.
const PREFETCH_DISTANCE: usize = 1 << 10;

/// The memory that a [`Kernel`] works on.
trait Arrays {
    /// Computes each result as `combine(right operand, left operand)`.
    ///
    /// # Safety
    /// The operands must be readable and the results writable, and any bytes must be a valid `T`.
    unsafe fn combine_all<T: Copy>(self, combine: impl Fn(T, T) -> T);
}

/// Two operands and a result, of equal lengths. The result may be one of the operands.
struct Triple {
    left: *const u8,
    right: *const u8,
    result: Span,
}

/// An operation, and arrays that meet the requirements of [`Arrays::combine_all`].
struct Kernel<A> {
    op: Op,
    arrays: A,
}

impl Op {
    /// Combines each element of the first span of each pair into the corresponding element of the
    /// second. Neither has to be aligned.
    ///
    /// # Safety
    /// The first spans must be readable and the second writable, and they must not overlap.
    pub unsafe fn apply(self, kind: ScalarKind, pairs: Pairs) {
        Kernel { op: self, arrays: pairs }.run_vectorized(kind);
    }

    /// Combines each `kind` in `input` into the corresponding one in `inout`. The result is
    /// independent of the thread's floating-point mode: it is rounded to nearest, and subnormal
    /// numbers are kept.
    ///
    /// # Panics
    /// If the two lengths differ.
    #[doc(alias = "MPI_Reduce_local")]
    #[inline]
    pub fn reduce_bytes(self, kind: ScalarKind, input: &[u8], inout: &mut [u8]) {
        self.reduce_in_place(kind, inout, input, true);
    }

    /// [`reduce_bytes`](Op::reduce_bytes) in which `inout` may be either operand.
    #[inline]
    pub(crate) fn reduce_in_place(
        self,
        kind: ScalarKind,
        inout: &mut [u8],
        operand: &[u8],
        is_operand_left: bool,
    ) {
        assert_eq!(operand.len(), inout.len());
        let result = Span::of_mut(inout);
        let (operand, own) = (operand.as_ptr(), result.start().cast_const());
        let (left, right) = if is_operand_left { (operand, own) } else { (own, operand) };
        self.reduce_triple(kind, Triple { left, right, result });
    }

    /// [`reduce_bytes`](Op::reduce_bytes) with a result that is separate from both operands.
    pub(crate) fn reduce_bytes_into(
        self,
        kind: ScalarKind,
        [left, right]: [&[u8]; 2],
        result: &mut [u8],
    ) {
        assert!(left.len() == result.len() && right.len() == result.len());
        let (left, right, result) = (left.as_ptr(), right.as_ptr(), Span::of_mut(result));
        self.reduce_triple(kind, Triple { left, right, result });
    }

    #[inline(always)]
    fn reduce_triple(self, kind: ScalarKind, arrays: Triple) {
        let compute = || Kernel { op: self, arrays }.run_vectorized(kind);
        match Self::BitAnd.works_on(kind) {
            true => compute(),
            false => float_mode::run_in_default_mode(compute),
        }
    }
}

impl<A: Arrays> Kernel<A> {
    #[inline]
    fn run_vectorized(self, kind: ScalarKind) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
            return unsafe { self.run_with_avx2(kind) };
        }
        self.run_baseline(kind);
    }

    #[inline(never)]
    fn run_baseline(self, kind: ScalarKind) {
        kind.visit_type(self);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn run_with_avx2(self, kind: ScalarKind) {
        kind.visit_type(self);
    }
}

impl<A: Arrays> TypeVisitor for Kernel<A> {
    /// Has a separate loop for each operation, so that the compiler vectorizes it.
    #[inline(always)]
    fn visit_scalar<T: Scalar>(self) {
        macro_rules! loops {
            ($($op:ident)*) => {
                match self.op {
                    // SAFETY: a kernel's arrays are valid, and `T` is `Pod`.
                    $(Op::$op => unsafe { self.arrays.combine_all(|target: T, operand| target.combine(Op::$op, operand)) },)*
                    Op::NoOp | Op::MinLoc | Op::MaxLoc => {}
                }
            };
        }
        loops!(Sum Product Min Max LogicalAnd LogicalOr LogicalXor BitAnd BitOr BitXor Replace);
    }

    #[inline(never)]
    fn visit_non_primitive<T: NonPrimitive>(self) {
        let Self { op, arrays } = self;
        // SAFETY: a kernel's arrays are valid, and any bytes are a valid `T`.
        unsafe {
            arrays.combine_all(|target: T, operand| {
                if op == Op::Replace { operand } else { target.combine(op, operand) }
            })
        }
    }
}

// No iterator adapters: plain loops inherit the target features of the function that inlines them.
impl Arrays for Pairs {
    #[inline(always)]
    unsafe fn combine_all<T: Copy>(self, combine: impl Fn(T, T) -> T) {
        let element_count = self.first[1].len() / size_of::<T>();
        // SAFETY: `from` is readable and `to` writable for `element_count` elements, and `index` is
        // less than that.
        let combine_element = |[from, to]: [Span; 2], index| unsafe {
            let (operand, target) =
                (from.start().cast::<T>().add(index), to.start().cast::<T>().add(index));
            target.write_unaligned(combine(target.read_unaligned(), operand.read_unaligned()));
        };
        for spans in self.spans() {
            if element_count == 1 {
                combine_element(spans, 0);
                continue;
            }
            for index in 0..element_count {
                combine_element(spans, index);
            }
        }
    }
}

impl Arrays for Triple {
    #[inline(always)]
    unsafe fn combine_all<T: Copy>(self, combine: impl Fn(T, T) -> T) {
        const { assert!(size_of::<T>() <= BLOCK_LEN) };
        let (left, right) = (self.left.cast::<T>(), self.right.cast::<T>());
        let result = self.result.start().cast::<T>();
        let (count, block_count) = (self.result.len() / size_of::<T>(), BLOCK_LEN / size_of::<T>());
        // SAFETY: the loops below pass only indices below `count`, at which the arrays are valid.
        let combine_at = |index: usize| unsafe {
            combine(right.add(index).read_unaligned(), left.add(index).read_unaligned())
        };
        let tail_start = count - count % block_count;
        let mut start = 0;
        while start < tail_start {
            // First, so that an operand which is also the result is loaded in exclusive state.
            prefetch_for_write(result.wrapping_add(start).wrapping_byte_add(PREFETCH_DISTANCE));
            for operand in [left, right] {
                prefetch_for_read(operand.wrapping_add(start).wrapping_byte_add(PREFETCH_DISTANCE));
            }
            // With all loads before the stores, the loop is vectorized even if the arrays alias.
            let mut block = MaybeUninit::<[u8; BLOCK_LEN]>::uninit();
            let block = block.as_mut_ptr().cast::<T>();
            // SAFETY: `block` holds `block_count` elements, and so does `result` from `start` on.
            unsafe {
                for index in 0..block_count {
                    block.add(index).write_unaligned(combine_at(start + index));
                }
                let (source, destination) = (block.cast::<u8>(), result.add(start).cast::<u8>());
                source.copy_to_nonoverlapping(destination, block_count * size_of::<T>());
            }
            start += block_count;
        }
        for index in tail_start..tail_start + count % block_count {
            // SAFETY: `index` is below `count`.
            unsafe { result.add(index).write_unaligned(combine_at(index)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_forms_give_the_same_bits() {
        let is_supported = |&(op, kind): &(Op, ScalarKind)| op.works_on(kind) && op != Op::NoOp;
        let pairs = Op::ALL.into_iter().flat_map(|op| ScalarKind::ALL.map(|kind| (op, kind)));
        for (op, kind) in pairs.filter(is_supported) {
            for len in [1, 2, 2 * BLOCK_LEN + 3].map(|count| count * kind.width()) {
                let [left, right] = [89, 251].map(|factor| {
                    (0..len).map(|index| (index * factor / 7 + factor) as u8).collect::<Vec<_>>()
                });
                let (mut expected, mut forward) = (right.clone(), right.clone());
                // SAFETY: the vectors are disjoint, and have equal lengths.
                unsafe {
                    op.apply(kind, Pairs::single(Span::of(&left), Span::of_mut(&mut expected)));
                }
                let (mut reversed, mut separate) = (left.clone(), vec![0; len]);
                op.reduce_bytes(kind, &left, &mut forward);
                op.reduce_in_place(kind, &mut reversed, &right, false);
                op.reduce_bytes_into(kind, [&left, &right], &mut separate);
                assert!([forward, reversed, separate] == [&expected[..]; 3], "{op:?}, {kind:?}");
            }
        }
    }
}
