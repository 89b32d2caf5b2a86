//! The shared heap's lock, and the thread state that an allocator must not disturb.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous_state: *mut c_int) -> c_int;
}

/// A mutex that its holder fails to take again, instead of deadlocking. So an allocation that the
/// heap makes for itself goes to the fallback allocator.
pub(super) struct HeapLock<T> {
    value: Mutex<T>,
    /// A thread-local flag would not do: the first access to one may call `malloc`.
    holder: AtomicUsize,
}

impl<T> HeapLock<T> {
    pub(super) const fn new(value: T) -> Self {
        Self { value: Mutex::new(value), holder: AtomicUsize::new(0) }
    }

    /// Returns `None` if this thread holds the lock already.
    pub(super) fn with_locked<R>(&self, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        let thread = get_thread_address();
        if self.holder.load(Relaxed) == thread {
            return None;
        }
        without_cancellation(|| {
            let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
            self.holder.store(thread, Relaxed);
            let result = f(&mut value);
            self.holder.store(0, Relaxed);
            Some(result)
        })
    }
}

/// The address of this thread's control block.
pub(super) fn get_thread_address() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// `open`, `read` and `close` are cancellation points, but `malloc` and `fork` must not be.
pub(super) fn without_cancellation<R>(f: impl FnOnce() -> R) -> R {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: `state` is writable.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = f();
    // SAFETY: `state` is writable.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// Runs `f`, and restores `errno`.
pub(super) fn preserve_errno<R>(f: impl FnOnce() -> R) -> R {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe {
        let errno = libc::__errno_location();
        let (previous, result) = (*errno, f());
        *errno = previous;
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_holder_cannot_lock_again() {
        let lock = HeapLock::new(7);
        assert_eq!(lock.with_locked(|_| lock.with_locked(|value| *value)), Some(None));
        assert_eq!(lock.with_locked(|value| *value), Some(7));
    }
}
