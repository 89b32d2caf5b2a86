//! MPI's numeric types that are not Rust primitives: `long double`, complex, and value-index pairs.

use std::ops::{Add, Mul, Sub};

use rustc_apfloat::Float;

use super::op::Op;

#[cfg(target_arch = "x86_64")]
type SoftLongDouble = rustc_apfloat::ieee::X87DoubleExtended;
#[cfg(not(target_arch = "x86_64"))]
type SoftLongDouble = rustc_apfloat::ieee::Quad;

/// Every bit pattern must be a valid value. Values are accessed unaligned.
pub(super) trait NonPrimitive: Copy {
    /// Returns `self op operand`, or `self` if the type does not support `op`.
    fn combine(self, op: Op, operand: Self) -> Self;
}

/// Arithmetic whose result for two NaNs depends only on the order of the arguments. With `+` and
/// `*` the compiler may swap them, and does so differently in a vector loop and in its scalar
/// fallback.
pub(super) trait OrderedArithmetic: Copy + Sub<Output = Self> {
    fn add_ordered(self, other: Self) -> Self;

    fn multiply_ordered(self, other: Self) -> Self;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct LongDouble(u128);

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Complex<T>(T, T);

/// A value and an index in C's struct layout, without the trailing padding.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Indexed<T, const GAP: usize = 0>(T, [u8; GAP], i32);

impl LongDouble {
    fn to_soft_float(self) -> SoftLongDouble {
        SoftLongDouble::from_bits(self.0 & u128::MAX >> (128 - SoftLongDouble::BITS))
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for LongDouble {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self(self.to_soft_float().$method(other.to_soft_float()).value.to_bits())
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul);

impl OrderedArithmetic for LongDouble {
    fn add_ordered(self, other: Self) -> Self {
        self + other
    }

    fn multiply_ordered(self, other: Self) -> Self {
        self * other
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.to_soft_float() == other.to_soft_float()
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.to_soft_float().partial_cmp(&other.to_soft_float())
    }
}

impl NonPrimitive for LongDouble {
    fn combine(self, op: Op, operand: Self) -> Self {
        match op {
            Op::Sum => self + operand,
            Op::Product => self * operand,
            Op::Min if operand < self || self.to_soft_float().is_nan() => operand,
            Op::Max if operand > self || self.to_soft_float().is_nan() => operand,
            _ => self,
        }
    }
}

impl<T: OrderedArithmetic> NonPrimitive for Complex<T> {
    fn combine(self, op: Op, Self(real, imaginary): Self) -> Self {
        match op {
            Op::Sum => Self(self.0.add_ordered(real), self.1.add_ordered(imaginary)),
            Op::Product => Self(
                self.0.multiply_ordered(real) - self.1.multiply_ordered(imaginary),
                self.0.multiply_ordered(imaginary).add_ordered(self.1.multiply_ordered(real)),
            ),
            _ => self,
        }
    }
}

impl<T: Copy + PartialOrd, const GAP: usize> NonPrimitive for Indexed<T, GAP> {
    fn combine(self, op: Op, operand: Self) -> Self {
        let (target_value, operand_value) = (self.0, operand.0);
        let is_better = match op {
            Op::MinLoc => operand_value < target_value,
            Op::MaxLoc => operand_value > target_value,
            _ => return self,
        };
        if is_better || operand_value == target_value && operand.2 < self.2 {
            operand
        } else {
            self
        }
    }
}
