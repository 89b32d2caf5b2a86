//! The regions that are attached to a window, and the checked conversion of an origin's address to
//! a buffer.

use std::collections::BTreeMap;
use std::ops::Range;

use farside_core::{
    DestinationBuffer, DestinationSegments, Error, ErrorKind, Result, Run, Segments, Span,
};

use super::ref_counts::{RegionId, RegionRefCounts, RegionRefs};
use crate::address::{AddressFault, Generation};

#[derive(Clone, Copy)]
pub(super) struct AttachedRegion {
    pub(super) id: RegionId,
    pub(super) span: Span,
    pub(super) generation: Generation,
}

impl AttachedRegion {
    pub(super) fn address_range(&self) -> Range<u64> {
        self.span.address()..self.span.address() + self.span.len() as u64
    }

    /// The `len` bytes at `address`, if they are inside the region and `generation` may access it.
    #[inline]
    fn select(&self, address: u64, len: usize, generation: Generation) -> Option<Span> {
        let offset = address.checked_sub(self.span.address())?;
        self.span.part(offset as usize, len).filter(|_| generation.matches(self.generation))
    }
}

/// Disjoint regions. The memory of each is valid until it has been removed and its reference count
/// is zero.
#[derive(Default)]
pub(super) struct Regions {
    by_start: BTreeMap<u64, AttachedRegion>,
    /// The region that `resolve` has found last, which saves the next call a search.
    last_resolved: Option<AttachedRegion>,
}

impl Regions {
    pub(super) fn len(&self) -> usize {
        self.by_start.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &AttachedRegion> {
        self.by_start.values()
    }

    /// Adds `memory`, which is not empty and stays valid until its detach has completed.
    pub(super) fn insert(
        &mut self,
        id: RegionId,
        memory: DestinationBuffer<'static>,
        generation: Generation,
    ) -> Result<AttachedRegion> {
        let region = AttachedRegion { id, span: memory.as_span(), generation };
        if let Some(other) = self.iter_overlapping(region.span).next() {
            let message = format_args!(
                "cannot attach the {} bytes at {:#x}: they overlap the {} bytes at {:#x}, which are already attached to this window",
                region.span.len(),
                region.span.address(),
                other.span.len(),
                other.span.address()
            );
            return Err(Error::new(ErrorKind::Overlap, message));
        }
        self.by_start.insert(region.span.address(), region);
        Ok(region)
    }

    pub(super) fn remove(&mut self, start: u64) -> Option<AttachedRegion> {
        self.last_resolved = None;
        self.by_start.remove(&start)
    }

    fn iter_overlapping(&self, span: Span) -> impl Iterator<Item = &AttachedRegion> {
        let regions = self.by_start.range(..span.address() + span.len() as u64).rev();
        regions
            .map(|(_, region)| region)
            .take_while(move |region| region.address_range().end > span.address())
    }

    /// Returns the region that contains all `len` bytes at `address`.
    #[inline]
    pub(super) fn find_region(
        &self,
        address: u64,
        len: usize,
        generation: Generation,
    ) -> Option<&AttachedRegion> {
        let (_, region) = self.by_start.range(..=address).next_back()?;
        region.select(address, len, generation).map(|_| region)
    }

    /// Returns the `len` bytes at `address` if they are attached.
    #[inline]
    fn find_span(&self, address: u64, len: usize, generation: Generation) -> Option<Span> {
        let (&start, region) = self.by_start.range(..=address).next_back()?;
        if !generation.matches(region.generation) {
            return None;
        }
        let offset = (address - start) as usize;
        region.span.part(offset, len).or_else(|| {
            self.merge_adjacent_regions(start, address.checked_add(len as u64)?)?.part(offset, len)
        })
    }

    /// The span of the adjacent raw regions from `start` up to the one that contains `end`. MPI
    /// lets an access continue into an adjacent region. Owned buffers are adjacent only by
    /// coincidence, so for them it would be an overrun.
    #[cold]
    fn merge_adjacent_regions(&self, start: u64, end: u64) -> Option<Span> {
        let merged_end =
            self.by_start.range(start..end).try_fold(start, |merged_end, (_, region)| {
                let range = region.address_range();
                (range.start == merged_end && region.generation == Generation::RAW)
                    .then_some(range.end)
            })?;
        Some(Span::new(
            std::ptr::with_exposed_provenance_mut(start as usize),
            (merged_end - start) as usize,
        ))
    }

    /// The reason for which an address of `generation` was not found.
    #[cold]
    fn classify_fault(&self, generation: Generation) -> AddressFault {
        match generation {
            Generation::RAW => AddressFault::NotAttached,
            _ if self.iter().any(|region| region.generation == generation) => {
                AddressFault::OutOfBounds
            }
            _ => AddressFault::Detached,
        }
    }

    /// Returns the `len` bytes at `address`, for an access that completes within its handler.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        address: u64,
        len: usize,
        generation: Generation,
    ) -> Result<DestinationBuffer<'_>, AddressFault> {
        let last_resolved = self.last_resolved.as_ref();
        let span = match last_resolved.and_then(|last| last.select(address, len, generation)) {
            Some(span) => span,
            None => self.resolve_slow(address, len, generation)?,
        };
        // SAFETY: `span` is attached, and the borrow of `self` prevents its removal.
        Ok(unsafe { DestinationBuffer::new(span) })
    }

    #[inline(never)]
    fn resolve_slow(
        &mut self,
        address: u64,
        len: usize,
        generation: Generation,
    ) -> Result<Span, AddressFault> {
        self.last_resolved = self.find_region(address, len, generation).copied();
        self.last_resolved
            .and_then(|region| region.select(address, len, generation))
            .or_else(|| self.find_span(address, len, generation))
            .ok_or_else(|| self.classify_fault(generation))
    }

    /// Returns the `len` bytes at `address` for a rendezvous, with references that the caller
    /// releases when that has completed.
    pub(super) fn acquire(
        &self,
        address: u64,
        len: usize,
        generation: Generation,
        ref_counts: &mut RegionRefCounts,
    ) -> Result<(DestinationBuffer<'static>, RegionRefs), AddressFault> {
        let span = self
            .find_span(address, len, generation)
            .ok_or_else(|| self.classify_fault(generation))?;
        let region_refs =
            self.iter_overlapping(span).map(|region| ref_counts.acquire(region.id)).collect();
        // SAFETY: `span` is attached, and `region_refs` delays the detach of every region that it
        // overlaps.
        Ok((unsafe { DestinationBuffer::new(span) }, region_refs))
    }

    /// Returns `segments` as a buffer if they are attached, or else the bytes that are not. With a
    /// raw `generation` only the segments must be attached. Otherwise all of `extent`, which
    /// contains them, must be in one region.
    pub(super) fn resolve_segments(
        &mut self,
        extent: Span,
        segments: Segments,
        generation: Generation,
    ) -> Result<DestinationSegments<'_>, (Span, AddressFault)> {
        let offset = segments.memory().address().wrapping_sub(extent.address());
        assert!(extent.part(offset as usize, segments.memory().len()).is_some());
        if self.find_span(extent.address(), extent.len(), generation).is_none() {
            if generation != Generation::RAW {
                return Err((extent, self.classify_fault(generation)));
            }
            self.find_unattached_segment(&segments)
                .map_or(Ok(()), |segment| Err((segment, AddressFault::NotAttached)))?;
        }
        // SAFETY: every segment is attached, and the borrow of `self` prevents its removal.
        Ok(unsafe { DestinationSegments::new(segments) })
    }

    /// The first segment of `segments` that a raw address cannot access.
    #[cold]
    fn find_unattached_segment(&self, segments: &Segments) -> Option<Span> {
        let memory = segments.memory();
        let get_span = |offset, len| Span::new(memory.start().wrapping_add(offset), len);
        let is_unattached =
            |span: &Span| self.find_span(span.address(), span.len(), Generation::RAW).is_none();
        segments.runs(0..segments.len()).find_map(|Run { offset, len, count, stride }| {
            // One lookup is enough for a run that is inside one region.
            if !is_unattached(&get_span(offset, (count - 1) * stride + len)) {
                return None;
            }
            (0..count).map(|index| get_span(offset + index * stride, len)).find(is_unattached)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Attaches three adjacent regions of 8 bytes. Returns them, and the first one's address.
    fn attach_adjacent(
        generations: [Generation; 3],
        ref_counts: &mut RegionRefCounts,
    ) -> (Regions, u64) {
        let mut regions = Regions::default();
        let memory = vec![0u8; 24].leak();
        let start = Span::of_mut(memory).address();
        for (bytes, generation) in memory.chunks_mut(8).zip(generations) {
            regions.insert(ref_counts.allocate_id(), bytes.into(), generation).unwrap();
        }
        (regions, start)
    }

    #[test]
    fn access_spans_only_adjacent_raw_regions() {
        let generations = [Generation::RAW, Generation::RAW, Generation(5)];
        let (mut regions, start) = attach_adjacent(generations, &mut RegionRefCounts::default());
        for (offset, len, generation, expected) in [
            (4, 12, Generation::RAW, None),
            (4, 13, Generation::RAW, Some(AddressFault::NotAttached)),
            (16, 8, Generation::RAW, None),
            (16, 8, Generation(5), None),
            (16, 9, Generation(5), Some(AddressFault::OutOfBounds)),
            (16, 8, Generation(4), Some(AddressFault::Detached)),
            (0, usize::MAX, Generation::RAW, Some(AddressFault::NotAttached)),
        ] {
            let fault = regions.resolve(start + offset, len, generation).err();
            assert_eq!(fault, expected, "{len} bytes at {offset}, {generation:?}");
        }
    }

    #[test]
    fn removed_region_is_not_resolved_from_the_cache() {
        let (mut regions, start) =
            attach_adjacent([Generation::RAW; 3], &mut RegionRefCounts::default());
        assert!(regions.resolve(start, 8, Generation::RAW).is_ok());
        regions.remove(start);
        assert!(regions.resolve(start, 8, Generation::RAW).is_err());
    }

    #[test]
    fn rendezvous_references_each_region_that_it_overlaps() {
        let mut ref_counts = RegionRefCounts::default();
        let (regions, start) = attach_adjacent([Generation::RAW; 3], &mut ref_counts);
        let (_, region_refs) =
            regions.acquire(start + 7, 9, Generation::RAW, &mut ref_counts).unwrap();
        let is_referenced = regions.iter().map(|region| ref_counts.is_referenced(region.id));
        assert!(is_referenced.eq([true, true, false]));
        assert_eq!(region_refs.len(), 2);
    }
}
