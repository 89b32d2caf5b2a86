//! The process's only `pthread_atfork` handlers. `posix_spawn` and `vfork` do not run them.

mod descriptors;

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub use descriptors::CloseOnFork;

use crate::memory::{shared_heap, snapshot};

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// The number of forks that lie between the first use of Farside and this process. Unlike `getpid`,
/// it is no system call.
#[inline]
pub fn get_fork_depth() -> u32 {
    FORK_DEPTH.load(Relaxed)
}

/// Registers the handlers, unless they are registered already.
pub(crate) fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers take no arguments and do not unwind.
        unsafe {
            libc::pthread_atfork(Some(prepare_fork), Some(resume_parent), Some(resume_child))
        };
    });
}

extern "C" fn prepare_fork() {
    snapshot::prepare_fork();
    // Last of what may write large allocations, and first in the child.
    shared_heap::fork::prepare_fork();
    descriptors::lock_for_fork();
}

extern "C" fn resume_parent() {
    descriptors::unlock_in_parent();
    shared_heap::fork::resume_parent();
    snapshot::resume_parent();
}

extern "C" fn resume_child() {
    FORK_DEPTH.fetch_add(1, Relaxed);
    shared_heap::fork::resume_child();
    descriptors::close_in_child();
    snapshot::resume_child();
}
