use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::{Arena, Buffer};

use crate::runtime::ScratchPool;

type Words = [u64; 8];

/// From this many bytes on, a buffer is library memory. That needs no zeroing, its pages and their
/// registration are reused, and local peers access it through a mapping.
pub(super) const MIN_LIBRARY_LEN: usize = 64 << 10;
/// A buffer of that length is aligned to a page.
const MAX_LIBRARY_ALIGN: usize = 4096;

/// A temporary buffer. Up to 64 bytes are stored inline, so small reductions do not allocate.
pub(super) enum Scratch<T> {
    Empty,
    /// The storage, and the number of bytes in use.
    Inline(Words, usize),
    Heap(Vec<T>),
    Library(Box<LibraryScratch>),
}

/// The first `len` bytes of a buffer, which returns to `pool` when this is dropped.
pub(super) struct LibraryScratch {
    buffer: Option<Buffer<u8>>,
    len: usize,
    pool: Arc<ScratchPool>,
}

impl<T: Pod> Scratch<T> {
    /// Allocates `len` elements, whose values are unspecified.
    #[inline(always)]
    pub(super) fn new(len: usize, arena: &Arc<Arena>, pool: &Arc<ScratchPool>) -> Self {
        let bytes = len.saturating_mul(size_of::<T>());
        if len == 0 {
            Self::Empty
        } else if (1..=size_of::<Words>()).contains(&bytes)
            && align_of::<T>() <= align_of::<Words>()
        {
            Self::Inline(Words::default(), bytes)
        } else if bytes >= MIN_LIBRARY_LEN
            && align_of::<T>() <= MAX_LIBRARY_ALIGN
            && let Some(scratch) = LibraryScratch::allocate(bytes, arena, pool)
        {
            Self::Library(scratch)
        } else {
            Self::Heap(bytemuck::zeroed_vec(len))
        }
    }
}

impl LibraryScratch {
    #[inline(never)]
    fn allocate(len: usize, arena: &Arc<Arena>, pool: &Arc<ScratchPool>) -> Option<Box<Self>> {
        let buffer = Some(pool.take_buffer(len, arena)?);
        Some(Box::new(Self { buffer, len, pool: Arc::clone(pool) }))
    }
}

impl Drop for LibraryScratch {
    #[inline(never)]
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.pool.return_buffer(buffer);
        }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Empty => &[],
            Self::Inline(words, bytes) => cast_slice(&cast_slice::<_, u8>(words)[..*bytes]),
            Self::Heap(elements) => elements,
            Self::Library(scratch) => {
                cast_slice(&scratch.buffer.as_deref().unwrap_or_default()[..scratch.len])
            }
        }
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Empty => &mut [],
            Self::Inline(words, bytes) => {
                cast_slice_mut(&mut cast_slice_mut::<_, u8>(words)[..*bytes])
            }
            Self::Heap(elements) => elements,
            Self::Library(scratch) => cast_slice_mut(
                &mut scratch.buffer.as_deref_mut().unwrap_or_default()[..scratch.len],
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_element_type_fits_and_a_large_one_is_not_stored_inline() {
        let (arena, pool) = (Arena::new(None), Arc::default());
        assert_eq!(Scratch::<[u8; 3]>::new(2, &arena, &pool).len(), 2);
        assert_eq!(Scratch::<u128>::new(1, &arena, &pool).len(), 1);
        assert_eq!(Scratch::<u64>::new(9, &arena, &pool).len(), 9);
        assert_eq!(Scratch::<()>::new(3, &arena, &pool).len(), 3);
        assert!(matches!(Scratch::<u8>::new(MIN_LIBRARY_LEN, &arena, &pool), Scratch::Library(_)));
        assert_eq!(size_of::<Scratch<[u8; 1 << 16]>>(), size_of::<Scratch<u8>>());
    }
}
