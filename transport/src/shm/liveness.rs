//! Shows local peers that a rank's process is alive, without a system call.
//!
//! One of the rank's threads holds a robust mutex in shared memory. If that thread exits, the
//! kernel clears its id in the futex word, before the process's pid can be reused.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};

/// All zeros is the state in which it is not held.
#[repr(C)]
pub(crate) struct LivenessLock {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    /// Lets only one thread ever initialize and lock `mutex`.
    is_used: AtomicBool,
}

// SAFETY: one thread uses `mutex`, and all others only load its futex word atomically.
unsafe impl Sync for LivenessLock {}

struct Unlock<'a>(&'a LivenessLock);

impl Drop for Unlock<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread has locked the mutex, which the borrow keeps in place.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex.get()) };
    }
}

impl LivenessLock {
    /// Runs `body`, and holds the lock meanwhile unless it has been held before or the system has
    /// no robust mutexes.
    pub(crate) fn hold_lock_during(&self, body: impl FnOnce()) {
        let _unlock = self.try_lock();
        body();
    }

    fn try_lock(&self) -> Option<Unlock<'_>> {
        // Only glibc's mutex is known to start with its futex word.
        if !cfg!(target_env = "gnu") || self.is_used.swap(true, Relaxed) {
            return None;
        }
        let mut attributes = MaybeUninit::uninit();
        let (attributes, mutex) = (attributes.as_mut_ptr(), self.mutex.get());
        // SAFETY: each object is initialized before it is used, and `is_used` gives `mutex` to this
        // thread alone. In glibc, attributes own no resource.
        let is_locked = unsafe {
            libc::pthread_mutexattr_init(attributes) == 0
                && libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED) == 0
                && libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST) == 0
                && libc::pthread_mutex_init(mutex, attributes) == 0
                && libc::pthread_mutex_lock(mutex) == 0
        };
        is_locked.then(|| Unlock(self))
    }

    /// If true, the owner's process was alive during all of the caller's earlier accesses to it.
    pub(super) fn is_held(&self) -> bool {
        fence(Acquire);
        // SAFETY: the mutex starts with an aligned 32-bit word, which is only updated atomically
        // once it is nonzero.
        let futex_word = unsafe { AtomicU32::from_ptr(self.mutex.get().cast()) };
        futex_word.load(Acquire) & libc::FUTEX_TID_MASK != 0
    }
}

#[cfg(test)]
impl LivenessLock {
    pub(super) fn new() -> Self {
        Self { mutex: libc::PTHREAD_MUTEX_INITIALIZER.into(), is_used: false.into() }
    }
}

#[cfg(all(test, target_env = "gnu", target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn lock_is_held_only_during_the_first_body() {
        let lock = LivenessLock::new();
        assert!(!lock.is_held());
        lock.hold_lock_during(|| assert!(lock.is_held()));
        assert!(!lock.is_held());
        lock.hold_lock_during(|| assert!(!lock.is_held()));
    }

    #[test]
    fn kernel_releases_the_lock_of_an_exited_thread() {
        static LOCK: std::sync::LazyLock<LivenessLock> =
            std::sync::LazyLock::new(LivenessLock::new);
        let holder = std::thread::spawn(|| {
            std::mem::forget(LOCK.try_lock());
            LOCK.is_held()
        });
        assert!(holder.join().unwrap());
        assert!(!LOCK.is_held());
    }
}
