//! Non-contiguous data: the [`Layout`] tree that describes it, and the cursor that walks it.
//!
//! Its bytes are numbered as if they were packed. A cursor can start at any of those numbers, so a
//! transfer can be split anywhere, and its fragments copied in any order.
//!
//! The cursor's steps and the copy loops are `inline(always)`, so that each caller gets a loop that
//! is specialized for its constant `Grouping` and direction.

mod balance;
mod builder;
mod cursor;
mod node;
#[expect(unsafe_code, reason = "it copies through raw pointers")]
mod pack;
#[expect(unsafe_code, reason = "it copies through raw pointers")]
mod run;
#[expect(unsafe_code, reason = "it copies through raw pointers")]
mod segments;
mod strided;
#[cfg(test)]
#[expect(unsafe_code, reason = "it tests unsafe functions")]
mod tests;

use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use builder::Builder;
use cursor::{Chunk, Cursor, Grouping};
use node::Node;
pub use run::{Pairs, Run};
pub use segments::Segments;
use strided::Strided;

use crate::{Error, Result};

/// Which bytes of a buffer an operation transfers, and in which order: the counterpart of an MPI
/// derived datatype's type map. Cloning it is cheap.
///
/// The two ends of an operation need not have the same layout, only the same number of bytes.
///
/// A layout shares the layouts that it is built from, so its memory and construction time are
/// proportional to the constructor's arguments and not to the data.
#[derive(Clone)]
pub struct Layout(Arc<Node>);

/// Copies of a layout at a constant stride, for [`Layout::from_parts`].
#[derive(Clone, Copy, Debug)]
pub struct LayoutPart<'a> {
    /// The layout of each copy.
    pub layout: &'a Layout,
    /// The offset in bytes of the first copy.
    pub offset: usize,
    /// The number of copies.
    pub count: usize,
    /// The distance in bytes from each copy to the next. It may be zero or negative.
    pub stride: isize,
}

impl Layout {
    /// `count` blocks of `block` elements, each `stride` elements after the start of the last. A
    /// column of a matrix is `strided::<f64>(rows, 1, columns)`.
    ///
    /// # Errors
    /// `InvalidInput` if an offset or the length overflows a `usize`.
    ///
    /// # Examples
    /// ```
    /// # use farside_core::Layout;
    /// // The first column of a row-major matrix with 4 rows and 10 columns.
    /// let column = Layout::strided::<f64>(4, 1, 10)?;
    /// assert_eq!((column.len(), column.extent()), (4 * 8, 31 * 8));
    /// # Ok::<(), farside_core::Error>(())
    /// ```
    #[doc(alias = "MPI_Type_vector")]
    pub fn strided<T>(count: usize, block: usize, stride: usize) -> Result<Self> {
        let (len, stride) = (count_bytes::<T>(block)?, count_bytes::<T>(stride)?);
        Self::from_runs([Run { offset: 0, len, count, stride }])
    }

    /// These ranges of elements, in this order.
    ///
    /// # Errors
    /// `InvalidInput` if a range ends before it begins, or an offset or the length overflows.
    ///
    /// # Examples
    /// ```
    /// # use farside_core::Layout;
    /// let layout = Layout::segments::<u32>([6..8, 0..1])?;
    /// assert_eq!((layout.len(), layout.segment_count()), (12, 2));
    /// # Ok::<(), farside_core::Error>(())
    /// ```
    #[doc(alias = "MPI_Type_indexed")]
    pub fn segments<T>(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let mut builder = Builder::default();
        for range in ranges {
            let Some(len) = range.end.checked_sub(range.start) else {
                return Err(Error::invalid_input(format_args!(
                    "the segment {range:?} ends before it begins"
                )));
            };
            let block = Strided::single(count_bytes::<T>(range.start)?, count_bytes::<T>(len)?);
            builder.push(block, None)?;
        }
        Ok(builder.build())
    }

    /// These runs of bytes, in this order.
    ///
    /// # Errors
    /// `InvalidInput` if an offset or the length overflows a `usize`.
    pub fn from_runs(runs: impl IntoIterator<Item = Run>) -> Result<Self> {
        let mut builder = Builder::default();
        for run in runs {
            builder.push(convert_run(run)?, None)?;
        }
        Ok(builder.build())
    }

    /// These parts, in this order. It describes structs of other layouts, and negative strides.
    ///
    /// # Errors
    /// `InvalidInput` if an offset is negative, or an offset or the length overflows a `usize`.
    ///
    /// # Examples
    /// ```
    /// # use farside_core::{Layout, LayoutPart, Run};
    /// // A header of 4 bytes, then an array of 1,000 doubles at offset 8 in reverse order.
    /// let (header, double) = (Layout::segments::<u32>([0..1])?, Layout::segments::<f64>([0..1])?);
    /// let layout = Layout::from_parts([
    ///     LayoutPart { layout: &header, offset: 0, count: 1, stride: 0 },
    ///     LayoutPart { layout: &double, offset: 8000, count: 1000, stride: -8 },
    /// ])?;
    /// assert_eq!((layout.len(), layout.extent()), (8004, 8008));
    /// assert!(layout.runs(4..20).eq([Run::single(8000, 8), Run::single(7992, 8)]));
    /// # Ok::<(), farside_core::Error>(())
    /// ```
    #[doc(alias = "MPI_Type_create_struct")]
    pub fn from_parts<'a>(parts: impl IntoIterator<Item = LayoutPart<'a>>) -> Result<Self> {
        let mut builder = Builder::default();
        for LayoutPart { layout, offset, count, stride } in parts {
            builder.push(Strided { offset, len: layout.len(), count, stride }, Some(layout))?;
        }
        Ok(builder.build())
    }

    /// This layout `count` times, each `stride` elements after the start of the last. So strides
    /// nest, as for the face of a three-dimensional array.
    ///
    /// # Errors
    /// `InvalidInput` if an offset or the length overflows a `usize`.
    ///
    /// # Examples
    /// ```
    /// # use farside_core::Layout;
    /// // The elements `[z][y][0]` of an array `[[[f64; 10]; 4]; 3]`.
    /// let face = Layout::strided::<f64>(4, 1, 10)?.repeat::<f64>(3, 40)?;
    /// assert_eq!(face.len(), 3 * 4 * 8);
    /// # Ok::<(), farside_core::Error>(())
    /// ```
    pub fn repeat<T>(&self, count: usize, stride: usize) -> Result<Self> {
        let run = Run { offset: 0, len: self.len(), count, stride: count_bytes::<T>(stride)? };
        let stride = convert_run(run)?.stride;
        Self::from_parts([LayoutPart { layout: self, offset: 0, count, stride }])
    }

    /// The packed bytes in `range`, at the same offsets. `range` is clamped to the length. Nested
    /// layouts that lie wholly inside it are shared, not expanded.
    pub fn slice(&self, range: Range<usize>) -> Self {
        if range.start == 0 && range.end >= self.len() {
            return self.clone();
        }
        let (mut cursor, mut builder) = (self.create_cursor(range), Builder::default());
        while let Some(chunk) = cursor.next_chunk(usize::MAX, Grouping::Subtrees) {
            match chunk {
                Chunk::Blocks(blocks) => builder.push(blocks, None),
                Chunk::Array(shape, element) => builder.push(shape, Some(element)),
                Chunk::Indexed { .. } => unreachable!("only `Grouping::Copy` yields block lists"),
            }
            .expect("a part of a valid layout does not overflow");
        }
        builder.build()
    }

    /// The packed length: the number of bytes that the layout selects.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.summary.len
    }

    /// Whether the packed length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The minimum length in bytes of a buffer for this layout.
    #[inline]
    pub fn extent(&self) -> usize {
        self.0.summary.extent
    }

    /// The number of contiguous segments. It is 1 exactly if the layout is contiguous; otherwise
    /// adjacent segments of different parts may be counted separately.
    #[inline]
    pub fn segment_count(&self) -> usize {
        self.0.summary.block_count
    }

    /// The offsets of the packed bytes in `range`, which is clamped to the length.
    ///
    /// Runs are computed on demand: a nested layout can have as many as it has segments, and each
    /// segment of a negative stride is a run of its own.
    pub fn runs(&self, range: Range<usize>) -> impl Iterator<Item = Run> + Clone + '_ {
        self.create_cursor(range).into_runs()
    }

    #[inline]
    fn create_cursor(&self, range: Range<usize>) -> Cursor<'_> {
        Cursor::new(Some(self), self.len(), range)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Layout({} of {} bytes)", self.len(), self.extent())
    }
}

fn count_bytes<T>(element_count: usize) -> Result<usize> {
    let size = size_of::<T>();
    element_count.checked_mul(size).ok_or_else(|| {
        Error::invalid_input(format_args!(
            "{element_count} layout elements of {size} bytes overflow a usize"
        ))
    })
}

fn convert_run(Run { offset, len, count, stride }: Run) -> Result<Strided> {
    match isize::try_from(stride) {
        Err(_) if count > 1 && len > 0 => Err(overflow_error(offset, count, len, stride)),
        stride => Ok(Strided { offset, len, count, stride: stride.unwrap_or(0) }),
    }
}

#[cold]
fn overflow_error(offset: usize, count: usize, len: usize, stride: impl Display) -> Error {
    Error::invalid_input(format_args!(
        "cannot add {count} elements of {len} bytes at offset {offset} with stride {stride} to a \
         layout: an offset would be negative, or an offset or the total length would overflow"
    ))
}
