use std::mem::MaybeUninit;
use std::ops::Range;

use super::builder::Builder;
use super::cursor::{BlockReader, Cursor};
use super::node::Kind;
use super::pack::{copy_block, copy_packed};
use super::strided::Strided;
use super::{Layout, Pairs, Run};
use crate::{Error, Result, Span};

/// Below this mean number of bytes per run, matching the runs of two layouts costs more than
/// packing one into a bounce buffer and unpacking the other from it.
const MIN_DIRECT_RUN_LEN: usize = 128;
/// Fits the L1 cache and a small thread stack.
const BOUNCE_BUFFER_LEN: usize = 4096;

/// A raw buffer with a [`Layout`]: the bytes of a [`Span`] that the layout selects, or all of them.
/// Like a span, which converts to it, it has no lifetime.
#[doc(alias = "RawLayoutBuffer")]
#[derive(Clone, Debug)]
pub struct Segments {
    memory: Span,
    /// `None` if the bytes are contiguous.
    layout: Option<Layout>,
}

impl From<Span> for Segments {
    #[inline]
    fn from(memory: Span) -> Self {
        Self { memory, layout: None }
    }
}

impl Segments {
    /// The bytes of `memory` that `layout` selects.
    ///
    /// # Errors
    /// `InvalidInput` if the extent of `layout` exceeds the length of `memory`.
    #[inline]
    pub fn new(memory: Span, layout: &Layout) -> Result<Self> {
        let (extent, len) = (layout.extent(), memory.len());
        let Some(memory) = memory.part(0, extent) else {
            return Err(Error::invalid_input(format_args!(
                "the layout spans {extent} bytes, but the buffer has only {len}"
            )));
        };
        Ok(match &layout.0.kind {
            Kind::Strided(member) if let Some((offset, _)) = member.as_block() => {
                memory.split(offset).1.into()
            }
            _ => Self { memory, layout: (!layout.is_empty()).then(|| layout.clone()) },
        })
    }

    /// The bytes of all `parts`, in order. They must lie in one allocation.
    ///
    /// # Errors
    /// `InvalidInput` if the total length overflows a `usize`.
    pub fn concat<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Result<Self> {
        let parts = parts.filter(|part| !part.is_empty());
        let Some(start) = parts.clone().map(|part| part.memory.start()).min() else {
            return Ok(Span::EMPTY.into());
        };
        let mut builder = Builder::default();
        for part in parts {
            let offset = part.memory.start().addr() - start.addr();
            builder.push(Strided::single(offset, part.len()), part.layout.as_ref())?;
        }
        let layout = builder.build();
        Self::new(Span::new(start, layout.extent()), &layout)
    }

    /// The packed bytes in `range`, which is clamped to the length. See [`Layout::slice`].
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        match &self.layout {
            None => self.memory.split(range.end).0.split(range.start).1.into(),
            Some(layout) => Self::new(self.memory, &layout.slice(range))
                .expect("a slice has at most the extent of its layout"),
        }
    }

    /// The same layout over the memory that begins at `start`.
    #[inline]
    pub fn with_base(&self, start: *mut u8) -> Self {
        Self { memory: Span::new(start, self.memory.len()), layout: self.layout.clone() }
    }

    /// The span that contains all segments.
    #[inline]
    pub fn memory(&self) -> Span {
        self.memory
    }

    /// The bytes as one span, or `None` if they are not contiguous.
    #[inline]
    pub fn contiguous(&self) -> Option<Span> {
        self.layout.is_none().then_some(self.memory)
    }

    /// The packed length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.as_ref().map_or(self.memory.len(), Layout::len)
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The mean length of a segment.
    pub fn mean_segment_len(&self) -> usize {
        self.len() / self.layout.as_ref().map_or(1, Layout::segment_count)
    }

    /// Whether each segment holds a whole number of elements of `width` bytes.
    #[inline]
    pub fn has_whole_elements(&self, width: usize) -> bool {
        let len =
            self.layout.as_ref().map_or(self.memory.len(), |layout| layout.0.summary.block_len_gcd);
        // A division would be a large part of the cost of a small operation.
        if width.is_power_of_two() { len & (width - 1) == 0 } else { len.is_multiple_of(width) }
    }

    /// The offsets in `memory()` of the packed bytes in `range`. See [`Layout::runs`].
    #[inline]
    pub fn runs(&self, range: Range<usize>) -> impl Iterator<Item = Run> + Clone + '_ {
        self.create_cursor(range).into_runs()
    }

    #[inline]
    fn create_cursor(&self, range: Range<usize>) -> Cursor<'_> {
        Cursor::new(self.layout.as_ref(), self.len(), range)
    }

    /// Calls `callback` with the corresponding segments of `self` and `other` for the packed `range`.
    #[inline]
    pub fn zip(&self, other: &Self, range: Range<usize>, mut callback: impl FnMut(Pairs)) {
        let get_contiguous_range =
            |segments: &Self| segments.contiguous()?.part(range.start, range.len());
        if let (Some(source), Some(destination)) =
            (get_contiguous_range(self), get_contiguous_range(other))
        {
            return callback(Pairs::single(source, destination));
        }
        let mut left_reader = BlockReader::new(self.create_cursor(range.clone()));
        let mut right_reader = BlockReader::new(other.create_cursor(range));
        while let (Some(left), Some(right)) =
            (left_reader.peek_blocks(), right_reader.peek_blocks())
        {
            let len = left.len.min(right.len);
            let (left, right) = (left.split_blocks(len), right.split_blocks(len));
            let count = left.count.min(right.count);
            callback(Pairs {
                first: [self.get_first_span(left), other.get_first_span(right)],
                count,
                strides: [left.stride.cast_unsigned(), right.stride.cast_unsigned()],
            });
            left_reader.consume_blocks(len, count);
            right_reader.consume_blocks(len, count);
        }
    }

    #[inline]
    fn get_first_span(&self, blocks: Strided) -> Span {
        Span::new(self.memory.start().wrapping_add(blocks.offset), blocks.len)
    }

    /// Packs `packed.len()` bytes, starting at `packed_offset`, into `packed`.
    ///
    /// # Safety
    /// That range must be within `self.len()` and readable. `packed` must be writable and disjoint
    /// from it.
    #[doc(alias = "pack")]
    #[inline]
    pub unsafe fn gather(&self, packed_offset: usize, packed: Span) {
        // SAFETY: the caller guarantees a readable range of `self`, and a writable, disjoint
        // `packed`.
        unsafe { self.copy_packed_range::<true>(packed_offset, packed) }
    }

    /// Unpacks `packed` into the bytes that start at `packed_offset`.
    ///
    /// # Safety
    /// That range must be within `self.len()` and writable. `packed` must be readable and disjoint
    /// from it.
    #[doc(alias = "unpack")]
    #[inline]
    pub unsafe fn scatter(&self, packed_offset: usize, packed: Span) {
        // SAFETY: the caller guarantees a writable range of `self`, and a readable, disjoint
        // `packed`.
        unsafe { self.copy_packed_range::<false>(packed_offset, packed) }
    }

    /// # Safety
    /// As for `gather` if `GATHER`, and otherwise as for `scatter`.
    #[inline]
    unsafe fn copy_packed_range<const GATHER: bool>(&self, packed_offset: usize, packed: Span) {
        // SAFETY: the caller guarantees `packed`, and as many bytes of `self` at `packed_offset`.
        unsafe {
            match &self.layout {
                Some(layout) => self.copy_with_layout::<GATHER>(layout, packed_offset, packed),
                None => {
                    let start = self.memory.start().wrapping_add(packed_offset);
                    copy_block::<GATHER>(start, packed.len(), packed.start());
                }
            }
        }
    }

    /// # Safety
    /// As for `copy_packed_range`. `layout` must be that of `self`.
    #[inline(never)]
    unsafe fn copy_with_layout<const GATHER: bool>(
        &self,
        layout: &Layout,
        packed_offset: usize,
        packed: Span,
    ) {
        let mut cursor = layout.create_cursor(packed_offset..packed_offset + packed.len());
        // SAFETY: the caller guarantees `packed`, and the bytes of `self` that `cursor` selects.
        unsafe { copy_packed::<GATHER>(&mut cursor, self.memory.start(), packed) }
    }

    /// Copies the packed bytes in `range` to the same range of `other`.
    ///
    /// # Safety
    /// `range` must be within both lengths, readable in `self`, and writable in `other`. The two
    /// must not overlap.
    pub unsafe fn copy_to(&self, other: &Self, range: Range<usize>) {
        let get_contiguous_range =
            |segments: &Self| segments.contiguous()?.part(range.start, range.len());
        // SAFETY: each arm accesses only `range`, which the caller guarantees in both buffers.
        unsafe {
            match (get_contiguous_range(self), get_contiguous_range(other)) {
                (_, Some(packed)) => self.gather(range.start, packed),
                (Some(packed), _) => other.scatter(range.start, packed),
                _ if self.has_short_runs() || other.has_short_runs() => {
                    self.copy_buffered(other, range)
                }
                _ => self.zip(other, range, |pairs| pairs.copy()),
            }
        }
    }

    fn has_short_runs(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| {
            let run_count = layout.0.summary.run_count;
            run_count > 1 && layout.len() / MIN_DIRECT_RUN_LEN < run_count
        })
    }

    /// # Safety
    /// As for [`copy_to`](Segments::copy_to).
    #[inline(never)]
    unsafe fn copy_buffered(&self, other: &Self, range: Range<usize>) {
        let mut buffer = [MaybeUninit::<u8>::uninit(); BOUNCE_BUFFER_LEN];
        let mut source = self.create_cursor(range.clone());
        let mut destination = other.create_cursor(range.clone());
        for start in range.clone().step_by(BOUNCE_BUFFER_LEN) {
            let packed = Span::of_mut(&mut buffer).split(range.end - start).0;
            // SAFETY: the caller guarantees `range` at both ends. `packed` is local, and the first
            // copy initializes all of it.
            unsafe {
                copy_packed::<true>(&mut source, self.memory.start(), packed);
                copy_packed::<false>(&mut destination, other.memory.start(), packed);
            }
        }
    }
}
