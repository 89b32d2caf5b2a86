//! Type maps: the displacements of a datatype's bytes. Every size, bound and extent fits an
//! `isize`.

use std::fmt::Display;

use farside::{Layout, LayoutPart, Run, Segments, Span};

use crate::abi::*;
use crate::error::MpiError;

#[derive(Clone)]
pub(crate) struct TypeMap {
    pub(crate) size: usize,
    pub(crate) lower: isize,
    pub(crate) extent: isize,
    /// The displacement of the first byte, where `layout` starts.
    pub(crate) true_lower: isize,
    pub(crate) layout: Layout,
    alignment: usize,
    /// Whether the bounds are explicit, and so override those of other parts of a containing type.
    is_resized: bool,
    is_contiguous: bool,
}

/// `count` copies of `element`. `displacement` and `stride` are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Series<'a> {
    pub(super) displacement: isize,
    pub(super) count: usize,
    pub(super) stride: isize,
    pub(super) element: &'a TypeMap,
}

#[cold]
pub(super) fn create_overflow_error(quantity: impl Display) -> MpiError {
    mpi_error(ERR_COUNT, format_args!("{quantity} overflows a signed 64-bit byte count"))
}

impl Series<'_> {
    /// Returns the minimum of `lower` and the maximum of `lower + extent` over all copies.
    fn compute_bounds(self, lower: isize, extent: isize) -> Result<(isize, isize)> {
        let Self { displacement, count, stride, .. } = self;
        // A count is below 2^63, so no term overflows an `i128`.
        let last = (count as i128 - 1) * stride as i128;
        let first = displacement as i128 + lower as i128;
        let bounds = [first + last.min(0), first + extent as i128 + last.max(0)];
        match bounds.map(isize::try_from) {
            [Ok(lower), Ok(upper)] => Ok((lower, upper)),
            _ => Err(create_overflow_error(format_args!(
                "a bound of {count} elements at displacement {displacement} with stride {stride}"
            ))),
        }
    }
}

/// Returns the lower bound and the extent that cover all `bounds`, or zeros if there are none.
fn merge_bounds(
    mut bounds: impl Iterator<Item = Result<(isize, isize)>>,
) -> Result<(isize, isize)> {
    let first = bounds.next().unwrap_or(Ok((0, 0)))?;
    let (lower, upper) = bounds.try_fold(first, |(lower, upper), next| {
        next.map(|next| (lower.min(next.0), upper.max(next.1)))
    })?;
    let extent = upper
        .checked_sub(lower)
        .ok_or_else(|| create_overflow_error(format_args!("the extent from {lower} to {upper}")))?;
    Ok((lower, extent))
}

impl TypeMap {
    /// For a predefined type. `fields` are offsets and lengths.
    pub(super) fn from_fields(fields: &[(usize, usize)], alignment: usize) -> Result<Self> {
        let runs = fields.iter().map(|&(offset, len)| Run::single(offset, len));
        Self::new(Layout::from_runs(runs)?, 0, alignment).pad_extent()
    }

    /// The bounds are those of the data.
    fn new(layout: Layout, true_lower: isize, alignment: usize) -> Self {
        Self {
            size: layout.len(),
            lower: true_lower,
            extent: layout.extent() as isize,
            true_lower,
            is_contiguous: layout.segment_count() <= 1,
            layout,
            alignment,
            is_resized: false,
        }
    }

    pub(super) fn from_series<'a>(all: impl Iterator<Item = Series<'a>> + Clone) -> Result<Self> {
        let all = all.filter(|series| {
            series.count > 0 && (series.element.size > 0 || series.element.is_resized)
        });
        let nonempty = all.clone().filter(|series| series.element.size > 0);
        nonempty.clone().try_fold(0, |size, series| series.element.add_size(size, series.count))?;
        let is_resized = all.clone().any(|series| series.element.is_resized);
        let bounding = all.clone().filter(|series| series.element.is_resized == is_resized);
        let (lower, extent) = merge_bounds(
            bounding
                .map(|series| series.compute_bounds(series.element.lower, series.element.extent)),
        )?;
        let (true_lower, _) = merge_bounds(nonempty.clone().map(|series| {
            let Self { true_lower, layout, .. } = series.element;
            series.compute_bounds(*true_lower, layout.extent() as isize)
        }))?;
        let layout = Layout::from_parts(nonempty.map(|series| LayoutPart {
            layout: &series.element.layout,
            offset: (series.displacement + series.element.true_lower).abs_diff(true_lower),
            count: series.count,
            stride: series.stride,
        }))?;
        let alignment = all.map(|series| series.element.alignment).max().unwrap_or(1);
        Ok(Self { lower, extent, is_resized, ..Self::new(layout, true_lower, alignment) })
    }

    /// Returns `total` plus the size of `count` elements.
    #[inline]
    pub(crate) fn add_size(&self, total: usize, count: usize) -> Result<usize> {
        let size = self.size;
        let sum = size.checked_mul(count).and_then(|bytes| bytes.checked_add(total));
        sum.filter(|&sum| sum <= isize::MAX as usize).ok_or_else(move || {
            create_overflow_error(format_args!(
                "a size that includes {count} elements of {size} bytes"
            ))
        })
    }

    /// Rounds the extent up to the alignment, as C pads a struct.
    pub(super) fn pad_extent(self) -> Result<Self> {
        if self.is_resized {
            return Ok(self);
        }
        let (lower, unpadded) = (self.lower, self.extent);
        let extent = isize::try_from((unpadded as usize).next_multiple_of(self.alignment));
        let extent = extent.map_err(|_| {
            create_overflow_error(format_args!("the extent {unpadded} with alignment padding"))
        })?;
        Ok(Self { is_resized: false, ..self.resize(lower, extent)? })
    }

    pub(super) fn resize(self, lower: isize, extent: isize) -> Result<Self> {
        match lower.checked_add(extent) {
            Some(_) => Ok(Self { lower, extent, is_resized: true, ..self }),
            None => Err(create_overflow_error(format_args!(
                "the upper bound for lower bound {lower} and extent {extent}"
            ))),
        }
    }

    /// Whether `count` consecutive elements are contiguous.
    #[inline]
    pub(crate) fn is_dense(&self, count: usize) -> bool {
        self.is_contiguous && (self.extent == self.size as isize || count == 1) || count == 0
    }

    /// Takes constant time, and allocates at most one node.
    pub(crate) fn repeat(&self, count: usize) -> Result<Self> {
        if count == 1 {
            return Ok(self.clone());
        }
        let series = Series { displacement: 0, count, stride: self.extent, element: self };
        Self::from_series(std::iter::once(series))
    }

    /// The bytes of `count` elements in a buffer at `address`.
    #[inline]
    pub(crate) fn locate(&self, address: usize, count: usize) -> Result<Segments> {
        if !self.is_dense(count) {
            return self.locate_noncontiguous(address, count);
        }
        self.locate_span(address, self.add_size(0, count)?).map(Segments::from)
    }

    #[inline(never)]
    fn locate_noncontiguous(&self, address: usize, count: usize) -> Result<Segments> {
        if count > 1
            && let Some(layout) = self.try_repeat_layout(count)
        {
            return Ok(Segments::new(self.locate_span(address, layout.extent())?, &layout)?);
        }
        let repeated = if count == 1 { self } else { &self.repeat(count)? };
        Ok(Segments::new(
            repeated.locate_span(address, repeated.layout.extent())?,
            &repeated.layout,
        )?)
    }

    /// The layout of [`TypeMap::repeat`], without its bounds. `None` unless the extent is positive,
    /// which keeps `true_lower`, and no size or bound can overflow.
    #[inline]
    fn try_repeat_layout(&self, count: usize) -> Option<Layout> {
        let (layout, stride) = (&self.layout, self.extent);
        let magnitudes = count
            | self.size
            | stride.cast_unsigned()
            | layout.extent()
            | self.lower.unsigned_abs()
            | self.true_lower.unsigned_abs();
        let part = LayoutPart { layout, offset: 0, count, stride };
        (magnitudes < 1 << 30).then(|| Layout::from_parts([part]).ok())?
    }

    /// Returns the `len` bytes from the true lower bound of a buffer at `address`.
    #[inline]
    fn locate_span(&self, address: usize, len: usize) -> Result<Span> {
        match address.wrapping_add_signed(self.true_lower) {
            _ if len == 0 => Ok(Span::EMPTY),
            BOTTOM | IN_PLACE => Err(mpi_error(
                ERR_BUFFER,
                "the buffer is null, or MPI_IN_PLACE where that is not allowed",
            )),
            start => Ok(Span::new(std::ptr::with_exposed_provenance_mut(start), len)),
        }
    }
}
