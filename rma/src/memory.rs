//! The loads and stores of RMA operations, and the subdivision of their buffers. The buffer types
//! guarantee that the memory is valid, and each function checks the lengths.

use std::ops::Range;

use bytemuck::Pod;
use farside_core::{
    DestinationBuffer, DestinationSegments, Segments, SourceBuffer, SourceSegments, Span,
};
use farside_message::{Op, ScalarKind};

/// Reads a `T` from the start of `source`, which need not be aligned.
#[inline]
pub(crate) fn load_scalar<T: Pod>(source: SourceBuffer<'_>) -> T {
    assert!(size_of::<T>() <= source.len());
    // SAFETY: `source` is readable for the size of `T`, and any bytes are a valid `T`.
    unsafe { source.as_span().start().cast::<T>().read_unaligned() }
}

/// Writes `value` to the start of `destination`, which need not be aligned.
#[inline]
pub(crate) fn store_scalar<T: Pod>(destination: DestinationBuffer<'_>, value: T) {
    assert!(size_of::<T>() <= destination.len());
    // SAFETY: `destination` is writable for the size of `T`.
    unsafe { destination.as_span().start().cast::<T>().write_unaligned(value) }
}

/// Copies the packed bytes in `range` of `target` to the same range of `result`.
#[inline]
pub(crate) fn fetch_elements(
    target: &DestinationSegments<'_>,
    result: &mut DestinationSegments<'_>,
    range: Range<usize>,
) {
    assert!(range.start <= range.end && range.end <= target.len().min(result.len()));
    // SAFETY: both contain `range`, and two destinations do not overlap.
    unsafe { target.as_segments().copy_to(result.as_segments(), range) }
}

/// Combines the packed bytes in `range` of `operands` into the same range of `target`.
#[inline(always)]
pub(crate) fn combine_elements(
    op: Op,
    kind: ScalarKind,
    operands: &SourceSegments<'_>,
    target: &mut DestinationSegments<'_>,
    range: Range<usize>,
) {
    assert!(range.start <= range.end && range.end <= operands.len().min(target.len()));
    let (operands, target) = (operands.as_segments(), target.as_segments());
    // SAFETY: both contain `range`, `operands` is readable, `target` is writable, and a destination
    // overlaps no source.
    unsafe {
        match op {
            Op::Replace => operands.copy_to(target, range),
            _ => operands.zip(target, range, |pairs| op.apply(kind, pairs)),
        }
    }
}

#[inline]
pub(crate) fn into_source(buffer: DestinationBuffer<'_>) -> SourceBuffer<'_> {
    // SAFETY: a destination is also readable, and the result has its lifetime.
    unsafe { SourceBuffer::new(buffer.as_span()) }
}

/// Selects the bytes of `memory` that have the same offsets as `segments` have in their own memory.
#[inline]
pub(crate) fn select_segments<'a>(
    memory: DestinationBuffer<'a>,
    segments: &Segments,
) -> DestinationSegments<'a> {
    assert!(segments.memory().len() <= memory.len());
    // SAFETY: the segments are inside `memory`, whose lifetime the result has.
    unsafe { DestinationSegments::new(segments.with_base(memory.as_span().start())) }
}

/// Returns the packed bytes in `range` of `segments`, for one chunk of an operation to fill.
pub(crate) fn slice_destination(
    segments: &mut DestinationSegments<'static>,
    range: Range<usize>,
) -> DestinationSegments<'static> {
    assert!(range.start <= range.end && range.end <= segments.len());
    // SAFETY: the slice is inside `segments`, which is valid until its operation completes. An
    // operation completes after its chunks.
    unsafe { DestinationSegments::new(segments.as_segments().slice(range)) }
}

/// Splits `source` where it or `target` is discontiguous, and calls `f` with each pair of pieces.
pub(crate) fn split_source<'a>(
    source: SourceSegments<'a>,
    target: &Segments,
    mut f: impl FnMut(SourceBuffer<'a>, Span),
) {
    for_each_pair(source.as_segments(), target, |local, remote| {
        // SAFETY: `local` is a piece of `source`, and has its lifetime.
        f(unsafe { SourceBuffer::new(local) }, remote)
    });
}

/// [`split_source`] for a destination.
pub(crate) fn split_destination<'a>(
    destination: DestinationSegments<'a>,
    target: &Segments,
    mut f: impl FnMut(DestinationBuffer<'a>, Span),
) {
    for_each_pair(destination.as_segments(), target, |local, remote| {
        // SAFETY: `local` is a piece of `destination`, and has its lifetime. Each piece occurs
        // once.
        f(unsafe { DestinationBuffer::new(local) }, remote)
    });
}

fn for_each_pair(local: &Segments, target: &Segments, mut f: impl FnMut(Span, Span)) {
    assert_eq!(local.len(), target.len());
    local.zip(target, 0..local.len(), |pairs| {
        pairs.spans().for_each(|[local, remote]| f(local, remote))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_fetched_and_combined_only_within_the_range() {
        let (mut target, mut result) = ([1u32, 2, 3], [0u32; 3]);
        let mut target_segments = DestinationBuffer::from(&mut target[..]).into();
        fetch_elements(
            &target_segments,
            &mut DestinationBuffer::from(&mut result[..]).into(),
            4..8,
        );
        let operands = SourceBuffer::from(&[10u32, 20, 30]).into();
        combine_elements(Op::Sum, ScalarKind::U32, &operands, &mut target_segments, 4..8);
        drop(target_segments);
        assert_eq!((target, result), ([1, 22, 3], [0, 2, 0]));
    }

    #[test]
    #[should_panic(expected = "assertion failed")]
    fn scalar_larger_than_its_destination_panics() {
        store_scalar(DestinationBuffer::from(&mut [0u8; 4][..]), 1u64);
    }
}
