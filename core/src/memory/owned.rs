use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::Segment;
use super::holders::HEADER_LEN;
use crate::{Error, ErrorKind, Result, Span};

/// Segments double, so this many cover any address space.
pub const MAX_SEGMENTS: usize = 64;

const FIRST_SEGMENT_LEN: usize = 16 << 20;

/// The segments that an arena has created, or has borrowed from the shared heap. The list is
/// append-only, so lookups take no lock.
pub(super) struct OwnedSegments([OnceLock<(Span, Arc<Segment>)>; MAX_SEGMENTS]);

impl OwnedSegments {
    pub(super) const fn new() -> Self {
        Self([const { OnceLock::new() }; MAX_SEGMENTS])
    }

    #[inline]
    fn iter_entries(&self) -> impl Iterator<Item = &(Span, Arc<Segment>)> {
        self.0.iter().map_while(OnceLock::get)
    }

    /// All but those that are borrowed, or were inherited from a parent process.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Segment>> {
        let segments = self.iter_entries().map(|(_, segment)| segment);
        segments.filter(|segment| !segment.is_inherited() && !segment.is_borrowed())
    }

    /// Appends `segment`, unless the list is full.
    pub(super) fn push(&self, segment: &Arc<Segment>) -> Option<()> {
        self.0.iter().find_map(|entry| {
            let (_, stored) = entry.get_or_init(|| (segment.span(), Arc::clone(segment)));
            Arc::ptr_eq(stored, segment).then_some(())
        })
    }

    pub(super) fn get(&self, index: usize) -> &Arc<Segment> {
        &self.0[index].get().expect("the index came from `locate_span`").1
    }

    /// The index of the segment that contains all of `span`, and the offset in it.
    #[inline]
    pub(super) fn locate_span(&self, span: Span) -> Option<(usize, usize)> {
        self.iter_entries().enumerate().find_map(|(index, (segment, _))| {
            let offset = span.start().addr().wrapping_sub(segment.start().addr());
            segment.part(offset, span.len()).map(|_| (index, offset))
        })
    }

    /// The segment that contains `address`, which the free list manages, and the offset in it.
    pub(super) fn resolve_address(&self, address: usize) -> (&Arc<Segment>, usize) {
        let byte = Span::new(std::ptr::without_provenance_mut(address), 1);
        let (index, offset) = self.locate_span(byte).expect("the free list manages only segments");
        (self.get(index), offset)
    }

    /// [`Segment::purge`] for the addresses `pages`.
    ///
    /// # Safety
    /// No thread of any process may be using them.
    pub(super) unsafe fn purge(&self, pages: &Range<usize>) {
        let (segment, offset) = self.resolve_address(pages.start);
        // SAFETY: the pages are unused.
        unsafe { segment.purge(offset..offset + pages.len()) };
    }

    /// [`Segment::zero`] for `addresses`, which may be empty.
    ///
    /// # Safety
    /// The caller must have exclusive access to those bytes.
    pub(super) unsafe fn zero(&self, addresses: &Range<usize>) {
        if !addresses.is_empty() {
            let (segment, offset) = self.resolve_address(addresses.start);
            // SAFETY: the caller has exclusive access.
            unsafe { segment.zero(offset..offset + addresses.len()) };
        }
    }

    /// Appends a segment with at least `min_capacity` bytes after its header, and returns those
    /// bytes. The caller must hold the heap's lock.
    pub(super) fn grow(&self, min_capacity: usize, numa_node: Option<u32>) -> Result<Span> {
        let create_full_error = || {
            let message = format_args!(
                "cannot allocate {min_capacity} bytes: all {MAX_SEGMENTS} segments of library memory are full; raise `ulimit -f` or `ulimit -v`"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        };
        if self.iter_entries().count() == MAX_SEGMENTS {
            return Err(create_full_error());
        }
        // One large allocation must not inflate the segments for the small ones that follow it.
        let total_len: usize = self.iter().map(|segment| segment.span().len()).sum();
        let max_len = FIRST_SEGMENT_LEN.saturating_mul(1 << self.iter().count());
        let mut len = total_len.clamp(FIRST_SEGMENT_LEN, max_len).min(Segment::query_max_len());
        let min_len = min_capacity + HEADER_LEN;
        let segment = loop {
            match Segment::create(len.max(min_len)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && len > min_len => len /= 4,
                result => break Arc::new(result?),
            }
        };
        segment.prefer_numa_node(numa_node);
        segment.commit(0, HEADER_LEN)?;
        self.push(&segment).ok_or_else(create_full_error)?;
        Ok(segment.span().split(HEADER_LEN).1)
    }
}
