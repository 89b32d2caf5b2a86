//! Arrays of atomic words in library memory.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use farside_core::{Arena, Buffer, Rank, RemoteKey, Result, Span};
use farside_transport::SharedMemory;

/// An array of atomic words in the library memory of this rank or of a peer.
/// A sized `T` lets the fast paths omit bounds checks.
pub(crate) struct SharedAtomics<T: ?Sized = [AtomicU64]>(NonNull<T>);

// SAFETY: the type gives only shared references to atomics, which any thread may use.
unsafe impl<T: ?Sized + Sync> Send for SharedAtomics<T> {}

impl SharedAtomics {
    /// Maps the `word_count` words that `peer` has exported as `remote_key`.
    ///
    /// # Safety
    /// The result must not be dereferenced after the transport is closed, or after `peer` has freed
    /// the words.
    pub(crate) unsafe fn map(
        shared_memory: &mut dyn SharedMemory,
        peer: Rank,
        remote_key: RemoteKey,
        word_count: usize,
    ) -> Option<Self> {
        let start = shared_memory
            .map_memory(peer, remote_key, word_count.checked_mul(8)?)?
            .cast::<AtomicU64>();
        start.is_aligned().then(|| Self(NonNull::slice_from_raw_parts(start, word_count)))
    }

    /// The `N` words from `index` on. Panics if they are out of bounds.
    pub(crate) fn select_array<const N: usize>(
        &self,
        index: usize,
    ) -> SharedAtomics<[AtomicU64; N]> {
        SharedAtomics(NonNull::from(&self[index..][..N]).cast())
    }
}

impl<T: ?Sized> Deref for SharedAtomics<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: an `OwnedAtomics` owns the allocation, or the contract of `map` keeps it mapped.
        unsafe { self.0.as_ref() }
    }
}

/// A zero-initialized array of atomic words that this rank has allocated in library memory.
pub(crate) struct OwnedAtomics {
    words: SharedAtomics,
    _memory: Buffer<u64>,
}

impl OwnedAtomics {
    pub(crate) fn new(arena: &Arc<Arena>, word_count: usize) -> Result<Self> {
        let mut memory = arena.alloc::<u64>(word_count)?;
        let start = NonNull::from(&mut *memory).cast();
        Ok(Self {
            words: SharedAtomics(NonNull::slice_from_raw_parts(start, word_count)),
            _memory: memory,
        })
    }

    pub(crate) fn span(&self) -> Span {
        Span::new(self.words.0.as_ptr().cast(), 8 * self.len())
    }
}

impl Deref for OwnedAtomics {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        &self.words
    }
}
