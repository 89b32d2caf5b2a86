//! The synchronization primitives of the biased lock. The loom model substitutes its own module.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::{sleep, yield_now};

pub(crate) use farside_core::AsymmetricFence;

/// The light side of an asymmetric fence, when `membarrier` is known to be available.
#[inline]
pub(crate) fn compiler_fence() {
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}
