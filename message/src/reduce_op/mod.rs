//! MPI's predefined operations (`MPI_Op`), for reductions and for atomic updates.

mod compound;
#[expect(unsafe_code, reason = "it sets the rounding mode")]
mod float_mode;
#[expect(unsafe_code, reason = "it combines elements through raw pointers")]
mod kernel;
mod op;
mod scalar;

use bytemuck::{cast_slice, cast_slice_mut};
use farside_core::{Error, Result};
pub use op::Op;
pub use scalar::{Integer, Scalar, ScalarKind};

/// An associative operation on elements: an [`Op`], or a closure with the arguments of
/// [`reduce`](Reduction::reduce). It need not commute.
///
/// # Examples
/// ```
/// farside::local(3, |world| {
///     let mut digits = [world.rank() as u32 + 1];
///     let keep_first = |input: &[u32], inout: &mut [u32]| inout.copy_from_slice(input);
///     world.allreduce(&mut digits, keep_first)?;
///     assert_eq!(digits, [1]);
///     Ok(())
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
#[doc(alias = "MPI_Op_create", alias = "MPI_User_function")]
pub trait Reduction<T> {
    /// Sets `inout[i]` to `input[i] op inout[i]`, where `input` comes from lower ranks. The slices
    /// have equal lengths, and may be any part of the data.
    fn reduce(&mut self, input: &[T], inout: &mut [T]);

    /// The number of elements per item, for records whose size is known only at run time. The data
    /// is split only at multiples of it.
    #[doc(alias = "elements_per_item")]
    fn unit(&self) -> usize {
        1
    }

    /// Whether `input` and `inout` may be swapped, which saves a copy in large reductions.
    fn commutes(&self) -> bool {
        false
    }

    /// The predefined operation and element type that this reduction applies. Ranks that disagree
    /// on them get an error. Any two reductions that return `None` count as equal. Collectives apply
    /// a predefined operation themselves, without calling [`reduce`](Reduction::reduce).
    fn as_builtin(&self) -> Option<(Op, ScalarKind)> {
        None
    }

    /// Whether it must not run on the progress thread, for example because it uses thread-local
    /// variables. A non-blocking collective then advances only while a thread of the program waits
    /// or tests, for any operation.
    fn needs_program_thread(&self) -> bool {
        false
    }

    /// Called before a collective starts.
    ///
    /// # Errors
    /// The error that the collective returns if this reduction cannot be used.
    #[inline]
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

impl<T: Scalar> Reduction<T> for Op {
    fn reduce(&mut self, input: &[T], inout: &mut [T]) {
        self.reduce_bytes(T::KIND, cast_slice(input), cast_slice_mut(inout));
    }

    #[inline]
    fn as_builtin(&self) -> Option<(Op, ScalarKind)> {
        Some((*self, T::KIND))
    }

    fn commutes(&self) -> bool {
        self.commutes_on(T::KIND)
    }

    #[inline]
    fn check(&self) -> Result<()> {
        match self {
            Self::Replace | Self::NoOp => {
                Err(Error::invalid_input(format_args!("{self:?} is not a reduction")))
            }
            _ => Op::check(*self, T::KIND),
        }
    }
}

impl<T, F: FnMut(&[T], &mut [T])> Reduction<T> for F {
    fn reduce(&mut self, input: &[T], inout: &mut [T]) {
        self(input, inout);
    }
}
