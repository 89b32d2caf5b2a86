//! The element types, and the operations that each supports.

use bytemuck::Pod;
use farside_core::{Error, Result};

use super::compound::{Complex, Indexed, LongDouble, NonPrimitive, OrderedArithmetic};
use super::op::Op;

/// The types that an [`Op`] works on: integers of 8 to 64 bits, `f32` and `f64`.
pub trait Scalar: Pod + Send + Sync + sealed::Sealed {
    /// The type, as a value.
    const KIND: ScalarKind;
}

/// The scalars that support compare-and-swap.
pub trait Integer: Scalar + Eq {}

mod sealed {
    pub trait Sealed: Sized {
        /// Returns `self op operand`, or `self` if the type does not support `op`.
        fn combine(self, op: super::Op, operand: Self) -> Self;
    }
}

/// A function that is generic over the type of a [`ScalarKind`].
pub(super) trait TypeVisitor {
    fn visit_scalar<T: Scalar>(self);

    fn visit_non_primitive<T: NonPrimitive>(self);
}

macro_rules! kinds {
    ($($kind:ident $scalar:ty),*; $($(#[$doc:meta])* $wide:ident $compound:ty),*) => {
        /// A numeric type as a run-time value: the [`Scalar`] types, followed by MPI's other ones.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum ScalarKind {
            $(#[doc = concat!("`", stringify!($scalar), "`.")] $kind,)*
            $($(#[$doc])* $wide,)*
        }

        impl ScalarKind {
            /// All kinds, each at the index that `as usize` returns.
            pub const ALL: [Self; 20] = [$(Self::$kind,)* $(Self::$wide,)*];

            /// The size in bytes.
            #[inline(always)]
            pub const fn width(self) -> usize {
                match self {
                    $(Self::$kind => size_of::<$scalar>(),)*
                    $(Self::$wide => size_of::<$compound>(),)*
                }
            }

            /// Calls `visitor` with the type that `self` stands for.
            #[inline(always)]
            pub(super) fn visit_type(self, visitor: impl TypeVisitor) {
                match self {
                    $(Self::$kind => visitor.visit_scalar::<$scalar>(),)*
                    $(Self::$wide => visitor.visit_non_primitive::<$compound>(),)*
                }
            }
        }
    };
}

kinds! {
    U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64;
    /// C's `long double`.
    LongDouble LongDouble,
    /// Two `f32`: the real part, and the imaginary one.
    ComplexF32 Complex<f32>,
    /// Two `f64`: the real part, and the imaginary one.
    ComplexF64 Complex<f64>,
    /// Two `long double`: the real part, and the imaginary one.
    ComplexLongDouble Complex<LongDouble>,
    /// An `i16`, two bytes of padding, and an `i32` index.
    IndexedI16 Indexed<i16, 2>,
    /// An `i32`, and an `i32` index.
    IndexedI32 Indexed<i32>,
    /// An `i64` and an `i32` index, in 12 bytes.
    IndexedI64 Indexed<i64>,
    /// An `f32`, and an `i32` index.
    IndexedF32 Indexed<f32>,
    /// An `f64` and an `i32` index, in 12 bytes.
    IndexedF64 Indexed<f64>,
    /// A `long double` and an `i32` index, in 20 bytes.
    IndexedLongDouble Indexed<LongDouble>
}

impl Op {
    /// Checks that `kind` supports this operation.
    ///
    /// # Errors
    /// [`InvalidInput`](farside_core::ErrorKind::InvalidInput) if it does not.
    #[inline(always)]
    pub fn check(self, kind: ScalarKind) -> Result<()> {
        if self.works_on(kind) {
            Ok(())
        } else {
            Err(Error::invalid_input(format_args!(
                "the operation {self:?} is not defined for the type {kind:?}"
            )))
        }
    }

    /// Whether `kind` supports this operation.
    #[inline(always)]
    pub fn works_on(self, kind: ScalarKind) -> bool {
        use ScalarKind::*;
        let is_sum_or_product = matches!(self, Self::Sum | Self::Product);
        match kind {
            _ if matches!(self, Self::Replace | Self::NoOp) => true,
            F32 | F64 | LongDouble => is_sum_or_product || matches!(self, Self::Min | Self::Max),
            ComplexF32 | ComplexF64 | ComplexLongDouble => is_sum_or_product,
            U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 => {
                !matches!(self, Self::MinLoc | Self::MaxLoc)
            }
            _ => matches!(self, Self::MinLoc | Self::MaxLoc),
        }
    }

    /// Whether swapping two operands of `kind` leaves the result unchanged. For a floating-point
    /// minimum or maximum it does not: the order decides between zeros of different sign, and
    /// between a NaN and a number in value-index pairs.
    #[inline]
    pub fn commutes_on(self, kind: ScalarKind) -> bool {
        match self {
            Self::Min | Self::Max => Self::BitAnd.works_on(kind),
            Self::MinLoc | Self::MaxLoc | Self::Replace | Self::NoOp => false,
            _ => true,
        }
    }
}

macro_rules! integers {
    ($($integer:ty: $kind:ident),*) => {$(
        impl Integer for $integer {}

        impl Scalar for $integer {
            const KIND: ScalarKind = ScalarKind::$kind;
        }

        impl sealed::Sealed for $integer {
            #[inline(always)]
            fn combine(self, op: Op, operand: Self) -> Self {
                match op {
                    Op::Sum => self.wrapping_add(operand),
                    Op::Product => self.wrapping_mul(operand),
                    Op::Min => self.min(operand),
                    Op::Max => self.max(operand),
                    Op::LogicalAnd => ((self != 0) & (operand != 0)).into(),
                    Op::LogicalOr => ((self != 0) | (operand != 0)).into(),
                    Op::LogicalXor => ((self != 0) ^ (operand != 0)).into(),
                    Op::BitAnd => self & operand,
                    Op::BitOr => self | operand,
                    Op::BitXor => self ^ operand,
                    Op::Replace => operand,
                    Op::NoOp | Op::MinLoc | Op::MaxLoc => self,
                }
            }
        }
    )*};
}

integers!(u8: U8, u16: U16, u32: U32, u64: U64, i8: I8, i16: I16, i32: I32, i64: I64);
#[cfg(target_pointer_width = "64")]
integers!(usize: U64, isize: I64);

macro_rules! floats {
    ($($float:ty: $kind:ident),*) => {$(
        // With at most one NaN among the operands, the instruction's operand order has no effect.
        impl OrderedArithmetic for $float {
            #[inline(always)]
            fn add_ordered(self, other: Self) -> Self {
                self + if self.is_nan() { 0.0 } else { other }
            }

            #[inline(always)]
            fn multiply_ordered(self, other: Self) -> Self {
                self * if self.is_nan() { 0.0 } else { other }
            }
        }

        impl Scalar for $float {
            const KIND: ScalarKind = ScalarKind::$kind;
        }

        impl sealed::Sealed for $float {
            #[inline(always)]
            fn combine(self, op: Op, operand: Self) -> Self {
                match op {
                    Op::Sum => self.add_ordered(operand),
                    Op::Product => self.multiply_ordered(operand),
                    Op::Min if operand < self || self.is_nan() => operand,
                    Op::Max if operand > self || self.is_nan() => operand,
                    Op::Replace => operand,
                    _ => self,
                }
            }
        }
    )*};
}

floats!(f32: F32, f64: F64);
