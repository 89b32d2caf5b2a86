//! The words in which one local origin publishes its accesses. While that origin is alive, no other
//! rank writes them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

#[derive(Clone, Copy)]
pub(crate) struct Activity<'a> {
    /// The hazard pointer: the address that the origin is accessing, or zero.
    pub(crate) hazard: &'a AtomicU64,
    /// The number of accumulates that the origin has started through its mapping and not completed.
    /// The accumulate lock cannot show this, because a large accumulate releases it between
    /// fragments.
    accumulate_count: &'a AtomicU64,
}

impl<'a> Activity<'a> {
    pub(crate) const WORD_COUNT: usize = 2;

    #[inline]
    pub(crate) fn new(words: &'a [AtomicU64]) -> Self {
        let words = &words[..Self::WORD_COUNT];
        Self { hazard: &words[0], accumulate_count: &words[1] }
    }

    #[inline]
    pub(crate) fn start_accumulate(self) {
        self.accumulate_count.store(self.accumulate_count.load(Relaxed).wrapping_add(1), Relaxed);
        // The target reads the count only after this process has died, so program order is
        // sufficient.
        compiler_fence(SeqCst);
    }

    #[inline]
    pub(crate) fn complete_accumulate(self) {
        self.accumulate_count.store(self.accumulate_count.load(Relaxed).wrapping_sub(1), Release);
    }

    pub(crate) fn is_accumulating(self) -> bool {
        self.accumulate_count.load(Acquire) != 0
    }
}
