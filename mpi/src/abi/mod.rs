//! The types and constants of the standard ABI, under their C names without `MPI_`.

#[macro_use]
mod calls;
mod callbacks;
mod constants;
mod exception;
mod handles;
mod pointers;
mod registry;

pub(crate) use callbacks::*;
#[cfg(test)]
pub(crate) use calls::Prototype;
pub(crate) use calls::{call_with_handler, run_slow_path};
pub(crate) use constants::*;
pub(crate) use exception::{Exception, run_callback};
pub(crate) use handles::*;
pub(crate) use pointers::*;

pub(crate) use crate::error::{Result, mpi_error};

pub(crate) type Int = std::ffi::c_int;
pub(crate) type Char = std::ffi::c_char;
pub(crate) type Void = std::ffi::c_void;
pub(crate) type Double = f64;
pub(crate) type Aint = isize;
pub(crate) type Count = i64;
pub(crate) type Offset = i64;
pub(crate) type Fint = Int;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Status {
    pub(crate) source: Int,
    pub(crate) tag: Int,
    pub(crate) error: Int,
    pub(crate) internal: [Int; 5],
}

/// An integer argument of any width.
pub(crate) trait Number: Copy + TryFrom<i64> {
    fn to_i64(self) -> i64;

    /// Fails with the error `class` if the value is negative.
    #[inline(always)]
    fn to_usize(self, class: Int) -> Result<usize> {
        usize::try_from(self.to_i64()).map_err(|_| negative_value_error(class, self.to_i64()))
    }

    /// Returns `MPI_UNDEFINED` if `value` does not fit.
    fn from_or_undefined(value: i64) -> Self {
        Self::try_from(value)
            .or(Self::try_from(UNDEFINED.into()))
            .ok()
            .expect("MPI_UNDEFINED fits every integer type")
    }

    fn from_checked(value: i64) -> Result<Self> {
        Self::try_from(value).map_err(|_| {
            mpi_error(
                ERR_VALUE_TOO_LARGE,
                format_args!(
                    "{value} does not fit the result type; use the large-count (_c) function"
                ),
            )
        })
    }
}

#[cold]
pub(crate) fn negative_value_error(class: Int, number: i64) -> crate::error::MpiError {
    mpi_error(class, format_args!("argument value {number} must not be negative"))
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Number for $number {
            #[inline]
            fn to_i64(self) -> i64 {
                self as i64
            }
        }
    )*};
}

numbers!(i32, isize, i64);
