use std::cell::UnsafeCell;
use std::sync::Mutex;

use crate::environment::try_get_library;
use crate::object::lock;

/// A mutex that is locked only under `MPI_THREAD_MULTIPLE`. Just after a send, a locked instruction
/// costs about as much as the message's latency.
#[derive(Default)]
pub(crate) struct OptionalMutex<T>(Mutex<()>, UnsafeCell<T>);

// SAFETY: `with_locked` locks the mutex, unless the thread level serializes all MPI calls.
unsafe impl<T: Send> Sync for OptionalMutex<T> {}

impl<T> OptionalMutex<T> {
    /// `f` must not lock this mutex again, or call the application.
    #[inline(always)]
    pub(crate) fn with_locked<R>(&self, f: impl FnOnce(&mut T) -> R) -> R {
        let _guard =
            try_get_library().is_none_or(|library| library.is_threaded).then(|| lock(&self.0));
        // SAFETY: the mutex or the thread level excludes other threads, and `f` does not re-enter.
        f(unsafe { &mut *self.1.get() })
    }
}
