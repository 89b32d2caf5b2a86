use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;

use super::block::Block;
use super::{BufferDescriptor, Segment};

/// An owned slice of library memory: shared memory that ranks on the same node access with loads
/// and stores.
///
/// It can be split into owned pieces and joined again without allocating. The memory is freed when
/// the last piece is dropped, on any rank. A forked child gets a private copy.
///
/// # Examples
/// ```
/// # let world = farside_core::Arena::new(None);
/// let mut buffer = world.alloc::<u32>(4)?;
/// let mut tail = buffer.split_off(3);
/// tail[0] = 7;
/// assert!(buffer.join(tail).is_ok());
/// assert_eq!(*buffer, [0, 0, 0, 7]);
/// # Ok::<(), farside_core::Error>(())
/// ```
pub struct Buffer<T> {
    start: *mut T,
    len: usize,
    block: Arc<Block>,
}

// SAFETY: a buffer owns its elements, like a `Box<[T]>`: pieces never overlap.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: `&Buffer<T>` gives only `&[T]`.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    /// `block` holds `len` elements, from `offset` bytes on, that no other buffer has.
    pub(super) fn new(block: Block, offset: usize, len: usize) -> Self {
        Self { start: block.span.start().wrapping_add(offset).cast(), len, block: Arc::new(block) }
    }

    /// The descriptor by which a local peer takes ownership, and the segment that the peer must
    /// map.
    pub fn export(&self) -> (BufferDescriptor, &Arc<Segment>) {
        (self.block.export(self.start.addr() - self.block.span.start().addr()), &self.block.segment)
    }

    /// The buffer's bytes as a raw slice, without creating a reference to them.
    pub fn span(&self) -> crate::Span {
        crate::Span::new(self.start.cast(), self.len * size_of::<T>())
    }

    /// A second owner of the same elements.
    ///
    /// # Safety
    /// While both exist, neither may be dereferenced.
    pub unsafe fn alias(&self) -> Self {
        Self { block: Arc::clone(&self.block), ..*self }
    }

    /// Keeps the first `index` elements, and returns the others.
    ///
    /// # Panics
    /// If `index` exceeds the length.
    #[must_use = "the piece is dropped otherwise"]
    pub fn split_off(&mut self, index: usize) -> Self {
        assert!(index <= self.len, "cannot split a buffer of {} elements at {index}", self.len);
        let len = std::mem::replace(&mut self.len, index) - index;
        Self { start: self.start.wrapping_add(index), len, block: Arc::clone(&self.block) }
    }

    /// Returns the first `index` elements, and keeps the others.
    ///
    /// # Panics
    /// If `index` exceeds the length.
    #[must_use = "the piece is dropped otherwise"]
    pub fn split_to(&mut self, index: usize) -> Self {
        let tail = self.split_off(index);
        std::mem::replace(self, tail)
    }

    /// Appends or prepends `other`.
    ///
    /// # Errors
    /// Returns `other` unchanged unless it is directly before or after this buffer in one
    /// allocation.
    pub fn join(&mut self, other: Self) -> Result<(), Self> {
        if self.block.span.start() != other.block.span.start() {
            return Err(other);
        }
        if other.start.wrapping_add(other.len) == self.start {
            self.start = other.start;
        } else if self.start.wrapping_add(self.len) != other.start {
            return Err(other);
        }
        self.len += other.len;
        Ok(())
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `block` keeps the elements allocated, and any bytes are a valid `T: Pod`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the elements are allocated and valid, and no other piece contains them.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} elements at {:p})", self.len, self.start)
    }
}

#[cfg(test)]
mod tests {
    use crate::Arena;

    #[test]
    fn join_accepts_only_adjacent_pieces() {
        let arena = Arena::new(None);
        let mut middle = arena.alloc::<u32>(6).unwrap();
        middle.copy_from_slice(&[0, 1, 2, 3, 4, 5]);
        let mut head = middle.split_to(2);
        let last = middle.split_off(2);
        assert_eq!((&*head, &*middle, &*last), (&[0, 1][..], &[2, 3][..], &[4, 5][..]));

        let last = head.join(last).unwrap_err();
        assert!(middle.join(arena.alloc(0).unwrap()).is_err());
        middle.join(head).unwrap();
        middle.join(last).unwrap();
        assert_eq!(*middle, [0, 1, 2, 3, 4, 5]);
    }
}
