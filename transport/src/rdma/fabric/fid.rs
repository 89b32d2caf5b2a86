//! Ownership of libfabric's objects.

use std::fmt::Display;
use std::ptr::{self, NonNull};

use super::library::Library;
use super::sys::*;
use crate::Result;

/// Calls an entry of an object's ops table, as libfabric's inline functions do.
macro_rules! call {
    ($table:expr, $entry:ident($($argument:expr),* $(,)?)) => {
        (*$table).$entry.expect(concat!("providers have `", stringify!($entry), "`"))($($argument),*)
    };
}
pub(super) use call;

/// An object that is closed on drop. It must be dropped before its parents.
pub(super) struct Fid<T>(NonNull<T>);

// SAFETY: `FI_THREAD_DOMAIN` requires only that calls do not overlap.
unsafe impl<T> Send for Fid<T> {}

impl<T> Fid<T> {
    /// # Safety
    /// If `open` succeeds, it must have set the pointer to an object whose first field is a `fid`.
    pub(super) unsafe fn open(
        library: &Library,
        action: impl Display,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        library.check(open(&mut object), action)?;
        Ok(Self(NonNull::new(object).expect("the call succeeded")))
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub(super) fn as_fid(&self) -> *mut fid {
        self.as_ptr().cast()
    }

    pub(super) fn bind<U>(&self, other: &Fid<U>, flags: u32) -> c_int {
        // SAFETY: a `Fid` is open until it is dropped.
        unsafe { call!((*self.as_fid()).ops, bind(self.as_fid(), other.as_fid(), flags.into())) }
    }

    /// # Safety
    /// `argument` must be valid for `command`, as fi_control(3) describes.
    pub(super) unsafe fn control<A>(&self, command: c_uint, argument: *mut A) -> c_int {
        // SAFETY: the object is open, and the caller passes the argument type of `command`.
        unsafe {
            call!((*self.as_fid()).ops, control(self.as_fid(), command as c_int, argument.cast()))
        }
    }

    pub(super) fn enable(&self) -> c_int {
        // SAFETY: `FI_ENABLE` has no argument.
        unsafe { self.control(FI_ENABLE, ptr::null_mut::<c_void>()) }
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        unsafe { call!((*self.as_fid()).ops, close(self.as_fid())) };
    }
}
