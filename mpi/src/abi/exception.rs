//! Carries a C++ exception from a callback to the caller of the MPI function.
//!
//! An exception must not unwind through the library: `catch_unwind` aborts on a foreign one, and a
//! collective has to finish its steps. So it is intercepted directly above the callback, which then
//! counts as failed, and is thrown again when the MPI function reports that failure.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;

use super::Result;
use crate::error::MpiError;

/// The unwinder's `_Unwind_Exception`.
type RawException = NonNull<c_void>;

// The Itanium C++ ABI's language-independent unwinder, which `std` links.
unsafe extern "C-unwind" {
    fn _Unwind_RaiseException(exception: RawException) -> c_int;
    fn _Unwind_DeleteException(exception: RawException);
}

/// An intercepted exception. Of its clones, only the first to be rethrown throws.
#[derive(Clone, Debug)]
pub(crate) struct Exception(Arc<ExceptionOwner>);

/// Null once the exception has been rethrown.
#[derive(Debug)]
struct ExceptionOwner(AtomicPtr<c_void>);

impl Exception {
    /// Throws the exception again. No `catch_unwind` may lie between this call and the application.
    pub(crate) fn rethrow(self) {
        let Some(exception) = NonNull::new(self.0.0.swap(ptr::null_mut(), AcqRel)) else { return };
        // SAFETY: the exception was intercepted before any handler ran, so it is unchanged since
        // it was thrown.
        unsafe { _Unwind_RaiseException(exception) };
        // As `std::terminate` does.
        let _ = io::stderr().write_all(b"farside: a callback threw an uncaught exception\n");
        std::process::abort();
    }
}

impl Drop for ExceptionOwner {
    fn drop(&mut self) {
        if let Some(exception) = NonNull::new(*self.0.get_mut()) {
            // SAFETY: `exception` was intercepted and never rethrown, so this is its only owner.
            unsafe { _Unwind_DeleteException(exception) };
        }
    }
}

/// Calls an application's `callback`. An exception becomes an error that carries it.
pub(crate) fn run_callback<R, F: FnOnce() -> R>(callback: F) -> Result<R> {
    extern "C-unwind" fn run_once<R, F: FnOnce() -> R>(
        state: &mut (Option<F>, Option<R>),
    ) -> Option<RawException> {
        state.1 = state.0.take().map(|callback| callback());
        None
    }
    let mut state = (Some(callback), None);
    let thrown = intercept::call(&mut state, run_once::<R, F>);
    state.1.ok_or_else(|| {
        let pointer = thrown.map_or(ptr::null_mut(), NonNull::as_ptr);
        MpiError::from_exception(Exception(Arc::new(ExceptionOwner(pointer.into()))))
    })
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod intercept {
    use super::{RawException, c_int, c_void};

    unsafe extern "C" {
        fn _Unwind_SetGR(context: *mut c_void, register: c_int, value: usize);
    }

    /// Returns what `function(state)` returns, or else the exception that it throws.
    // The frame is the same for every `T`, which is only passed on in the first argument register.
    #[unsafe(naked)]
    pub(super) extern "C" fn call<T>(
        state: &mut T,
        function: extern "C-unwind" fn(&mut T) -> Option<RawException>,
    ) -> Option<RawException> {
        // 0x1b encodes the personality routine's address as a 32-bit offset from the program
        // counter.
        cfg_select! {
            target_arch = "x86_64" => std::arch::naked_asm!(
                ".cfi_startproc",
                ".cfi_personality 0x1b, {}",
                "sub rsp, 8",
                ".cfi_def_cfa_offset 16",
                "call rsi",
                "add rsp, 8",
                ".cfi_def_cfa_offset 8",
                "ret",
                ".cfi_endproc",
                sym return_exception,
            ),
            _ => std::arch::naked_asm!(
                ".cfi_startproc",
                ".cfi_personality 0x1b, {}",
                "stp x29, x30, [sp, #-16]!",
                ".cfi_def_cfa_offset 16",
                ".cfi_offset x29, -16",
                ".cfi_offset x30, -8",
                "mov x29, sp",
                "blr x1",
                "ldp x29, x30, [sp], #16",
                ".cfi_def_cfa_offset 0",
                ".cfi_restore x29",
                ".cfi_restore x30",
                "ret",
                ".cfi_endproc",
                sym return_exception,
            ),
        }
    }

    /// The personality routine of [`call()`]: it resumes that frame at its return address, with the
    /// exception as the result.
    unsafe extern "C" fn return_exception(
        _version: c_int,
        actions: c_int,
        _class: u64,
        exception: RawException,
        context: *mut c_void,
    ) -> c_int {
        const UA_SEARCH_PHASE: c_int = 1;
        const UA_HANDLER_FRAME: c_int = 4;
        const URC_HANDLER_FOUND: c_int = 6;
        const URC_INSTALL_CONTEXT: c_int = 7;
        const URC_CONTINUE_UNWIND: c_int = 8;
        /// The DWARF number of `rax`, and of `x0`.
        const RESULT_REGISTER: c_int = 0;

        if actions & UA_SEARCH_PHASE != 0 {
            return URC_HANDLER_FOUND;
        }
        // Thread cancellation unwinds with no search phase, and must not be stopped.
        if actions & UA_HANDLER_FRAME == 0 {
            return URC_CONTINUE_UNWIND;
        }
        // SAFETY: the unwinder passed `context`, and restores this register on both architectures.
        unsafe { _Unwind_SetGR(context, RESULT_REGISTER, exception.as_ptr().expose_provenance()) };
        URC_INSTALL_CONTEXT
    }
}

/// On other architectures an exception from a callback aborts the process.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod intercept {
    use super::RawException;

    pub(super) fn call<T>(
        state: &mut T,
        function: extern "C-unwind" fn(&mut T) -> Option<RawException>,
    ) -> Option<RawException> {
        function(state)
    }
}
