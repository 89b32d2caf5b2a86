//! The list of predefined operations.

/// A predefined operation. Integer arithmetic wraps, and only integers support the logical and
/// bitwise operations.
#[doc(alias = "MPI_Op")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Op {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The minimum. If one operand is NaN, the result is the other.
    Min,
    /// The maximum. If one operand is NaN, the result is the other.
    Max,
    /// One if neither is zero, else zero.
    LogicalAnd,
    /// One if either is not zero, else zero.
    LogicalOr,
    /// One if exactly one operand is zero, else zero.
    LogicalXor,
    /// `&`.
    BitAnd,
    /// `|`.
    BitOr,
    /// `^`.
    BitXor,
    /// The operand replaces the target: an atomic put. It is not a reduction.
    Replace,
    /// The target is unchanged: with a fetch, an atomic get. It is not a reduction.
    NoOp,
    /// For value-index pairs: the smaller value, and the smaller index if the values are equal.
    MinLoc,
    /// For value-index pairs: the greater value, and the smaller index if the values are equal.
    MaxLoc,
}

impl Op {
    /// All operations, each at the index that `as usize` returns.
    pub const ALL: [Self; 14] = {
        use Op::*;
        [
            Sum, Product, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor,
            Replace, NoOp, MinLoc, MaxLoc,
        ]
    };
}
