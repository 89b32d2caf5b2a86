//! Zero-cost wrappers of [`Span`] and [`Segments`] whose type records that the memory is valid.
//!
//! | | Contiguous | With a layout |
//! |---|---|---|
//! | Readable | [`SourceBuffer`] | [`SourceSegments`] |
//! | Writable | [`DestinationBuffer`] | [`DestinationSegments`] |
//!
//! A buffer made from a slice has that slice's lifetime. An operation that outlasts the call that
//! starts it takes a buffer of lifetime `'static`, which the caller makes with the `unsafe`
//! constructor. There `'static` means "until the operation completes": whoever takes such a buffer
//! must drop it by then. Code that only forwards, slices or copies buffers needs no `unsafe`.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::{Segments, Span};

/// Contiguous memory that is readable for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct SourceBuffer<'a>(Span, PhantomData<&'a [u8]>);

/// Contiguous memory that is writable for `'a`.
#[derive(Debug)]
pub struct DestinationBuffer<'a>(Span, PhantomData<&'a mut [u8]>);

/// Memory that is readable for `'a`, and that may be noncontiguous.
#[derive(Clone, Debug)]
pub struct SourceSegments<'a>(Segments, PhantomData<&'a [u8]>);

/// Memory that is writable for `'a`, and that may be noncontiguous.
#[derive(Debug)]
pub struct DestinationSegments<'a>(Segments, PhantomData<&'a mut [u8]>);

impl<'a> SourceBuffer<'a> {
    /// A buffer of length zero.
    pub const EMPTY: Self = Self(Span::EMPTY, PhantomData);

    /// Wraps `span`.
    ///
    /// # Safety
    /// `span` must be readable, and must not be written, for as long as the result or a buffer or
    /// slice derived from it is used. If it is passed to an operation, that is until the operation
    /// completes. Its pointer must not be null, even if its length is zero.
    #[inline]
    pub const unsafe fn new(span: Span) -> Self {
        Self(span, PhantomData)
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.0.len()
    }

    /// Whether the length is zero.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The address and length.
    #[inline]
    pub const fn as_span(self) -> Span {
        self.0
    }

    /// The contents.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        // SAFETY: by the type's invariant, the span is readable and unchanged for `'a`.
        unsafe { self.0.bytes() }
    }

    /// Splits the buffer after `len` bytes, or at its end if it is shorter.
    #[inline]
    pub fn split_at(self, len: usize) -> (Self, Self) {
        let (head, tail) = self.0.split(len);
        (Self(head, PhantomData), Self(tail, PhantomData))
    }

    /// The `len` bytes at `offset`, or `None` if they are out of bounds.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        self.0.part(offset, len).map(|span| Self(span, PhantomData))
    }

    /// Appends the contents to `vector`.
    #[inline]
    pub fn append_to(self, vector: &mut Vec<u8>) {
        vector.reserve(self.len());
        // SAFETY: `reserve` has made capacity for `self.len()` more bytes, which the copy
        // initializes.
        unsafe {
            self.0.copy_to(vector.as_mut_ptr().add(vector.len()));
            vector.set_len(vector.len() + self.len());
        }
    }

    /// Copies the contents to a new vector.
    pub fn to_vec(self) -> Vec<u8> {
        self.as_bytes().to_vec()
    }
}

impl<'a> DestinationBuffer<'a> {
    /// A buffer of length zero.
    pub const EMPTY: Self = Self(Span::EMPTY, PhantomData);

    /// Wraps `span`.
    ///
    /// # Safety
    /// `span` must be writable with any bytes, and must not be otherwise accessed, for as long as
    /// the result or a buffer derived from it is used. If it is passed to an operation, that is
    /// until the operation completes. If it may be read through [`as_source`](Self::as_source), as
    /// by a callback, it must also be initialized and its pointer must not be null.
    #[inline]
    pub const unsafe fn new(span: Span) -> Self {
        Self(span, PhantomData)
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the length is zero.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The address and length.
    #[inline]
    pub const fn as_span(&self) -> Span {
        self.0
    }

    /// The same memory, for reading.
    #[inline]
    pub fn as_source(&self) -> SourceBuffer<'_> {
        SourceBuffer(self.0, PhantomData)
    }

    /// The same memory with a shorter lifetime, for a call that takes the buffer by value.
    #[inline]
    pub fn reborrow(&mut self) -> DestinationBuffer<'_> {
        DestinationBuffer(self.0, PhantomData)
    }

    /// Splits the buffer after `len` bytes, or at its end if it is shorter.
    #[inline]
    pub fn split_at(self, len: usize) -> (Self, Self) {
        let (head, tail) = self.0.split(len);
        (Self(head, PhantomData), Self(tail, PhantomData))
    }

    /// The `len` bytes at `offset`, or `None` if they are out of bounds.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        self.0.part(offset, len).map(|span| Self(span, PhantomData))
    }

    /// Copies `source` to the start of the buffer.
    ///
    /// # Panics
    /// If `source` is longer than the buffer.
    #[inline(always)]
    pub fn copy_from<'source>(&mut self, source: impl Into<SourceBuffer<'source>>) {
        let source = source.into();
        if source.len() > self.len() {
            panic_out_of_bounds(0, source.len(), self.len());
        }
        // SAFETY: `source` is readable, and `self` is writable for at least as many bytes. They are
        // disjoint, because nothing else may access a destination.
        unsafe { source.0.copy_to(self.0.start()) }
    }
}

macro_rules! define_segment_accessors {
    () => {
        /// The total length of the segments in bytes.
        #[inline]
        pub fn len(&self) -> usize {
            self.0.len()
        }

        /// Whether the length is zero.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The addresses and lengths.
        #[inline]
        pub fn as_segments(&self) -> &Segments {
            &self.0
        }
    };
}

impl<'a> SourceSegments<'a> {
    /// Wraps `segments`.
    ///
    /// # Safety
    /// Each segment must meet the requirements of [`SourceBuffer::new`].
    #[inline]
    pub const unsafe fn new(segments: Segments) -> Self {
        Self(segments, PhantomData)
    }

    define_segment_accessors!();

    /// The memory as one buffer, if it is contiguous.
    #[inline]
    pub fn contiguous(&self) -> Option<SourceBuffer<'a>> {
        self.0.contiguous().map(|span| SourceBuffer(span, PhantomData))
    }

    /// The packed bytes in `range`, which is clamped to the length.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self(self.0.slice(range), PhantomData)
    }

    /// Gathers: fills `packed` with the packed bytes from `offset` on.
    ///
    /// # Panics
    /// If `offset + packed.len()` exceeds the length.
    #[inline]
    pub fn copy_to<'packed>(&self, offset: usize, packed: impl Into<DestinationBuffer<'packed>>) {
        let packed = packed.into();
        check_bounds(offset, packed.len(), self.len());
        // SAFETY: the range is in bounds and readable. `packed` is writable, and disjoint from it.
        unsafe { self.0.gather(offset, packed.0) }
    }
}

impl<'a> DestinationSegments<'a> {
    /// Wraps `segments`.
    ///
    /// # Safety
    /// Each segment must meet the requirements of [`DestinationBuffer::new`].
    #[inline]
    pub const unsafe fn new(segments: Segments) -> Self {
        Self(segments, PhantomData)
    }

    define_segment_accessors!();

    /// The same memory, for reading.
    #[inline]
    pub fn as_source(&self) -> SourceSegments<'_> {
        SourceSegments(self.0.clone(), PhantomData)
    }

    /// Whether the memory is one contiguous range.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.0.contiguous().is_some()
    }

    /// The memory as one buffer.
    ///
    /// # Errors
    /// Returns `self` if it is noncontiguous.
    #[inline]
    pub fn into_contiguous(self) -> Result<DestinationBuffer<'a>, Self> {
        match self.0.contiguous() {
            Some(span) => Ok(DestinationBuffer(span, PhantomData)),
            None => Err(self),
        }
    }

    /// Scatters: overwrites the packed bytes from `offset` on with `packed`.
    ///
    /// # Panics
    /// If `offset + packed.len()` exceeds the length.
    #[inline]
    pub fn copy_from<'packed>(&mut self, offset: usize, packed: impl Into<SourceBuffer<'packed>>) {
        let packed = packed.into();
        check_bounds(offset, packed.len(), self.len());
        // SAFETY: the range is in bounds and writable. `packed` is readable, and disjoint from it.
        unsafe { self.0.scatter(offset, packed.0) }
    }
}

#[inline]
fn check_bounds(offset: usize, len: usize, buffer_len: usize) {
    if offset > buffer_len || len > buffer_len - offset {
        panic_out_of_bounds(offset, len, buffer_len);
    }
}

#[cold]
#[inline(never)]
fn panic_out_of_bounds(offset: usize, len: usize, buffer_len: usize) -> ! {
    panic!("a copy of {len} bytes at offset {offset} exceeds a buffer of {buffer_len} bytes")
}

impl<'a, T: Pod> From<&'a [T]> for SourceBuffer<'a> {
    #[inline]
    fn from(elements: &'a [T]) -> Self {
        Self(Span::of(elements), PhantomData)
    }
}

impl<'a, T: Pod, const N: usize> From<&'a [T; N]> for SourceBuffer<'a> {
    #[inline]
    fn from(elements: &'a [T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Pod> From<&'a Vec<T>> for SourceBuffer<'a> {
    #[inline]
    fn from(elements: &'a Vec<T>) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for DestinationBuffer<'a> {
    #[inline]
    fn from(elements: &'a mut [T]) -> Self {
        Self(Span::of_mut(elements), PhantomData)
    }
}

impl<'a> From<SourceBuffer<'a>> for SourceSegments<'a> {
    #[inline]
    fn from(buffer: SourceBuffer<'a>) -> Self {
        Self(buffer.0.into(), PhantomData)
    }
}

impl<'a> From<DestinationBuffer<'a>> for DestinationSegments<'a> {
    #[inline]
    fn from(buffer: DestinationBuffer<'a>) -> Self {
        Self(buffer.0.into(), PhantomData)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    #[test]
    fn copy_from_writes_only_the_selected_range() {
        let mut memory = [0u8; 6];
        let mut destination = DestinationBuffer::from(&mut memory[..]).slice(1, 4).unwrap();
        destination.copy_from(SourceBuffer::from(&[1u8, 2, 3, 4]).split_at(1).1);
        assert!(destination.slice(1, 4).is_none());
        assert_eq!(memory, [0, 2, 3, 4, 0, 0]);
    }

    #[test]
    fn append_to_keeps_the_existing_contents() {
        let mut vector = vec![9];
        SourceBuffer::from(&[1u8, 2]).append_to(&mut vector);
        assert_eq!(vector, [9, 1, 2]);
    }

    #[test]
    fn segments_scatter_and_gather_at_a_packed_offset() {
        let mut memory = [0u8; 8];
        let layout = Layout::strided::<u8>(3, 2, 3).unwrap();
        let segments = Segments::new(Span::of_mut(&mut memory), &layout).unwrap();
        // SAFETY: `memory` is not accessed until the last use of `destination`.
        let mut destination = unsafe { DestinationSegments::new(segments) };
        destination.copy_from(1, &[1u8, 2, 3, 4]);
        let mut packed = [9u8; 3];
        destination.as_source().copy_to(3, &mut packed[..]);
        assert!(destination.into_contiguous().is_err());
        assert_eq!((memory, packed), ([0, 1, 0, 2, 3, 0, 4, 0], [3, 4, 0]));
    }

    #[test]
    #[should_panic(expected = "a copy of 3 bytes at offset 0 exceeds a buffer of 2 bytes")]
    fn copy_from_a_longer_source_panics() {
        DestinationBuffer::from(&mut [0u8; 2][..]).copy_from(&[1u8, 2, 3]);
    }

    #[test]
    #[should_panic(expected = "exceeds a buffer of 2 bytes")]
    fn gather_at_an_overflowing_offset_panics() {
        let source = SourceSegments::from(SourceBuffer::from(&[1u8, 2]));
        source.copy_to(usize::MAX, &mut [0u8; 2][..]);
    }
}
