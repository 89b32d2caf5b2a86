//! The storage of an open epoch.

use std::cell::UnsafeCell;

use farside::Epoch;

/// A cell without a lock, which would cost as much as a put. The standard requires threads to order
/// a call that opens or closes an epoch against the calls that use it.
pub(super) struct UnsyncCell<T>(UnsafeCell<Option<T>>);

// SAFETY: the application orders the calls that write the cell against all others that use it.
unsafe impl<T: Send + Sync> Sync for UnsyncCell<T> {}

impl<T> Default for UnsyncCell<T> {
    fn default() -> Self {
        Self(None.into())
    }
}

impl<T> UnsyncCell<T> {
    /// The reference is valid during the current MPI call.
    #[inline]
    pub(super) fn get(&self) -> Option<&T> {
        // SAFETY: no call that writes the cell overlaps the current one.
        unsafe { &*self.0.get() }.as_ref()
    }

    /// For an empty cell, as a lock's is if locking has succeeded. Checking that would cost a copy.
    #[inline(always)]
    pub(super) fn fill(&self, value: T) {
        // SAFETY: no other call that uses the cell overlaps the current one.
        unsafe { self.0.get().write(Some(value)) }
    }

    #[inline]
    pub(super) fn replace(&self, value: Option<T>) -> Option<T> {
        // SAFETY: no other call that uses the cell overlaps the current one.
        unsafe { self.0.get().replace(value) }
    }
}

impl UnsyncCell<Epoch> {
    #[inline(always)]
    pub(super) fn try_unlock_fast(&self) -> bool {
        // SAFETY: no other call that uses the cell overlaps the current one.
        Epoch::try_unlock_fast(unsafe { &mut *self.0.get() })
    }
}
