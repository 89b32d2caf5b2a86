//! Generates the exported symbols and the C prototype of an MPI function from one declaration.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;
use crate::error::MpiError;
use crate::handler::ErrorOwner;

/// Declares MPI functions, and `PROTOTYPES` for the header.
///
/// - `fn Name(arguments) [owner] { .. }` exports `MPI_Name` and `PMPI_Name`. The body may use `?`;
///   an error is raised on the error handler of `owner`.
/// - `large fn` also exports `MPI_Name_c`, in which the types `N` (a count), `D` (a displacement or
///   unit, in elements) and `A` (a displacement in bytes) are wider.
/// - `extension fn` exports `MPIX_Name`.
/// - `plain fn Name(arguments) [Type] { .. }` returns the value of its body.
macro_rules! calls {
    ($($(#[$doc:meta])* $($form:ident)+ ($($argument:ident: $type:ty),* $(,)?) [$($owner:tt)*] $body:block)*) => {
        $(call! { $($form)+ ($($argument: $type),*) [$($owner)*] $body })*

        #[cfg(test)]
        pub(crate) const PROTOTYPES: &[$crate::abi::Prototype] = &[$($crate::abi::Prototype {
            words: &[$(stringify!($form)),+],
            arguments: &[$((stringify!($argument), stringify!($type))),*],
            owner: stringify!($($owner)*),
        }),*];
    };
}

macro_rules! call {
    (fn $name:ident $($rest:tt)*) => {
        call! { @checked "", $name "", (Int, Int, Aint) $($rest)* }
    };
    (extension fn $name:ident $($rest:tt)*) => {
        call! { @checked "X", $name "", (Int, Int, Aint) $($rest)* }
    };
    (large fn $name:ident $($rest:tt)*) => {
        call! { fn $name $($rest)* }
        call! { @checked "", $name "_c", (Count, Aint, Count) $($rest)* }
    };
    (plain fn $name:ident $arguments:tt [$result:ty] $body:block) => {
        const _: () = {
            call! { @export concat!("MPI_", stringify!($name)), $arguments -> $result $body }
        };
    };
    (@checked $x:literal, $name:ident $suffix:literal, ($n:ty, $d:ty, $a:ty) $arguments:tt [$($owner:expr)?] $body:block) => {
        #[allow(dead_code, reason = "few calls use all three types")]
        const _: () = {
            type N = $n;
            type D = $d;
            type A = $a;
            const NAME: &str = concat!("MPI", $x, "_", stringify!($name), $suffix);
            call! { @export concat!("MPI", $x, "_", stringify!($name), $suffix), $arguments -> Int {
                $crate::abi::call_with_handler(NAME, ($($owner)?), #[inline(always)] move || {
                    let () = $body;
                    Ok(())
                })
            } }
        };
    };
    (@export $name:expr, ($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        #[unsafe(export_name = $name)]
        // With one caller, each closure in the body is inlined.
        #[inline(never)]
        #[allow(unused_variables, unreachable_code, reason = "the standard has arguments that may be ignored")]
        extern "C-unwind" fn exported($($argument: $type),*) -> $result $body

        // The linker binds this call within the library, so it never reaches a profiler's wrapper.
        #[unsafe(export_name = concat!("P", $name))]
        extern "C-unwind" fn profiled($($argument: $type),*) -> $result {
            exported($($argument),*)
        }
    };
}

/// The tokens of one declaration in `calls!`.
#[cfg(test)]
pub(crate) struct Prototype {
    /// The keywords, followed by the name.
    pub(crate) words: &'static [&'static str],
    pub(crate) arguments: &'static [(&'static str, &'static str)],
    pub(crate) owner: &'static str,
}

/// Runs `body` for the MPI function `name`, and raises an error or a panic on `owner`.
#[inline(always)]
pub(crate) fn call_with_handler(
    name: &str,
    owner: impl ErrorOwner,
    body: impl FnOnce() -> Result<()>,
) -> Int {
    // Calling the wrapper itself would go through a function that need not be inlined.
    let body = AssertUnwindSafe(body);
    match catch_unwind(
        #[inline(always)]
        move || ({ body }.0)(),
    ) {
        Ok(Ok(())) => SUCCESS,
        Ok(Err(error)) => owner.raise(name, error),
        Err(payload) => owner.raise(name, convert_panic(payload)),
    }
}

#[cold]
fn convert_panic(payload: Box<dyn Any + Send>) -> MpiError {
    payload
        .downcast()
        .map_or_else(|_| mpi_error(ERR_INTERN, "the library has panicked"), |error| *error)
}

/// Runs `body` out of line, so that it adds no code or register spills to the fast path.
#[cold]
#[inline(never)]
pub(crate) fn run_slow_path(body: impl FnOnce() -> Result<()>) -> Result<()> {
    body()
}
