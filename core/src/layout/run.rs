use bytemuck::{Pod, Zeroable};

use super::pack::copy_blocks;
use crate::Span;

/// Strided blocks: segments of equal length at a constant stride. All values are in bytes.
#[doc(alias = "StridedBlocks")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// The offset of the first segment.
    pub offset: usize,
    /// The length of each segment.
    pub len: usize,
    /// The number of segments.
    pub count: usize,
    /// The distance from the start of one segment to the start of the next.
    pub stride: usize,
}

impl Run {
    /// One segment.
    #[inline]
    pub fn single(offset: usize, len: usize) -> Self {
        Self { offset, len, count: 1, stride: len }
    }

    /// The total length of all segments.
    #[inline]
    pub fn bytes(self) -> usize {
        self.len * self.count
    }
}

/// A strided copy: segments of equal length in two buffers, each with its own stride.
#[doc(alias = "StridedCopy")]
#[derive(Clone, Copy)]
pub struct Pairs {
    /// The first segment in each buffer.
    pub first: [Span; 2],
    /// The number of segments in each buffer.
    pub count: usize,
    /// The stride in each buffer, in bytes. A layout's negative stride is in two's complement, so
    /// use wrapping arithmetic or [`spans`](Pairs::spans).
    pub strides: [usize; 2],
}

impl Pairs {
    /// One pair of spans of equal length.
    #[inline]
    pub fn single(source: Span, destination: Span) -> Self {
        Self { first: [source, destination], count: 1, strides: [0; 2] }
    }

    /// Iterates over the pairs of segments.
    #[inline]
    pub fn spans(self) -> impl Iterator<Item = [Span; 2]> {
        let Self { first: [source, destination], count, strides } = self;
        let get_span = |first: Span, index: usize, stride: usize| {
            Span::new(first.start().wrapping_add(index.wrapping_mul(stride)), first.len())
        };
        (0..count).map(move |index| {
            [get_span(source, index, strides[0]), get_span(destination, index, strides[1])]
        })
    }

    /// Copies the first segment of each pair to the second.
    ///
    /// # Safety
    /// The first must be readable, and the second writable and disjoint from it.
    #[inline]
    pub(super) unsafe fn copy(self) {
        // SAFETY: the caller guarantees each pair, and all spans have the length of the first.
        unsafe { copy_blocks(self.first[0].len(), self.spans().map(|pair| pair.map(Span::start))) }
    }
}
