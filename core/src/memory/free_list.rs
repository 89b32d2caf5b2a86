//! Best-fit allocation of address ranges, which tracks the free pages that may be resident.
//!
//! All metadata is outside the managed memory, so allocating and freeing touch none of its pages.
//!
//! | Page | Contents | Committed under strict overcommit |
//! |---|---|---|
//! | Overlaps an allocated range | Arbitrary | Yes |
//! | Free and *cached* | Arbitrary | Yes |
//! | Free and not cached (*fresh*) | Zeros | No |

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::ranges::{RangeSet, enclose, intersect, round_inward, round_outward};

/// How many extents that fit only if suitably aligned are tried before one that always fits.
const MAX_ALIGNMENT_PROBES: usize = 4;

#[derive(Default)]
pub(super) struct FreeList {
    /// The free extents, merged where they are adjacent. Allocation takes from an extent's start.
    starts_by_end: BTreeMap<usize, usize>,
    /// The same extents as (length, end).
    by_len: BTreeSet<(usize, usize)>,
    cached_pages: RangeSet,
}

/// The result of [`FreeList::allocate`].
pub(super) struct Placement {
    pub(super) start: usize,
    /// Contains every allocated byte that may be nonzero.
    pub(super) dirty: Range<usize>,
    pub(super) has_fresh_pages: bool,
}

impl FreeList {
    /// Adds the zeroed memory of a new segment. It must not be adjacent to that of another segment.
    pub(super) fn add_memory(&mut self, range: Range<usize>) {
        self.insert_extent(range);
    }

    pub(super) fn allocate(&mut self, len: usize, alignment: usize) -> Option<Placement> {
        self.allocate_with_prefix(len, alignment, 0)
    }

    /// Allocates `len` bytes, of which the one at index `prefix_len` is aligned.
    pub(super) fn allocate_with_prefix(
        &mut self,
        len: usize,
        alignment: usize,
        prefix_len: usize,
    ) -> Option<Placement> {
        let candidates = |min_len| self.by_len.range((min_len, 0)..);
        let fit = |&(extent_len, end): &(usize, usize)| {
            let start =
                (end - extent_len + prefix_len).checked_next_multiple_of(alignment)? - prefix_len;
            (end.saturating_sub(start) >= len).then_some((end - extent_len..end, start))
        };
        let (extent, start) = candidates(len)
            .take(MAX_ALIGNMENT_PROBES)
            .find_map(fit)
            .or_else(|| candidates(len.checked_add(alignment)?).find_map(fit))?;
        Some(self.take_from_extent(extent, start..start + len))
    }

    /// Allocates exactly `range`, if a free extent begins with it.
    pub(super) fn allocate_range(&mut self, range: Range<usize>) -> Option<Placement> {
        let (&end, &start) = self.starts_by_end.range(range.end..).next()?;
        (start == range.start).then(|| self.take_from_extent(start..end, range))
    }

    fn take_from_extent(&mut self, extent: Range<usize>, range: Range<usize>) -> Placement {
        let start = range.start;
        self.set_extent_start(&extent, range.end);
        self.insert_extent(extent.start..start);

        let free_pages = intersect(&round_outward(&range), &round_inward(&extent));
        let previous_cached_len = self.cached_len();
        let cached = self.cached_pages.remove(&free_pages);
        let shared_with_neighbors = enclose(start..free_pages.start, free_pages.end..range.end);
        Placement {
            start,
            dirty: intersect(&enclose(cached, shared_with_neighbors), &range),
            has_fresh_pages: previous_cached_len - self.cached_len() < free_pages.len(),
        }
    }

    /// Frees `range`, whose pages become cached, except for `purged_pages` inside it.
    pub(super) fn free(&mut self, range: &Range<usize>, purged_pages: &Range<usize>) {
        let mut extent = range.clone();
        if let Some(start) = self.starts_by_end.remove(&range.start) {
            self.by_len.remove(&(range.start - start, range.start));
            extent.start = start;
        }
        match self.starts_by_end.range(range.end..).next() {
            Some((&end, &start)) if start == range.end => {
                self.set_extent_start(&(start..end), extent.start);
                extent.end = end;
            }
            _ => self.insert_extent(extent.clone()),
        }
        self.cached_pages.insert(intersect(&round_outward(range), &round_inward(&extent)));
        self.cached_pages.remove(purged_pages);
    }

    pub(super) fn cached_len(&self) -> usize {
        self.cached_pages.total_len()
    }

    /// Returns the cached pages outside `retained`, which the caller must purge.
    pub(super) fn evict_except(&mut self, retained: &Range<usize>) -> RangeSet {
        let mut evicted = std::mem::take(&mut self.cached_pages);
        let retained = round_outward(retained);
        evicted.iter().for_each(|pages| self.cached_pages.insert(intersect(&pages, &retained)));
        evicted.remove(&retained);
        evicted
    }

    fn insert_extent(&mut self, extent: Range<usize>) {
        if !extent.is_empty() {
            self.starts_by_end.insert(extent.end, extent.start);
            self.by_len.insert((extent.len(), extent.end));
        }
    }

    fn set_extent_start(&mut self, extent: &Range<usize>, start: usize) {
        self.by_len.remove(&(extent.len(), extent.end));
        if start == extent.end {
            self.starts_by_end.remove(&extent.end);
        }
        self.insert_extent(start..extent.end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Models memory in units of 1/16 page: whether each is allocated, nonzero and committed.
    #[test]
    fn placements_agree_with_a_model_of_memory() {
        const UNIT_COUNT: usize = 16 * 40;
        let unit = rustix::param::page_size() / 16;
        let to_units = |range: &Range<usize>| range.start / unit..range.end / unit;
        let (mut random, mut list) = (fastrand::Rng::with_seed(1), FreeList::default());
        let [mut is_allocated, mut is_nonzero, mut is_committed] = [[false; UNIT_COUNT]; 3];
        is_committed[..16].fill(true);
        list.add_memory(unit..UNIT_COUNT * unit);
        let mut allocated = Vec::new();
        for _ in 0..5000 {
            let max_units = [4, 80][random.usize(..2)];
            let (len, alignment) = (unit * random.usize(1..max_units), unit << random.usize(..6));
            if random.bool()
                && let Some(placement) = list.allocate(len, alignment)
            {
                let range = placement.start..placement.start + len;
                assert!(range.start.is_multiple_of(alignment));
                let pages = to_units(&round_outward(&range));
                assert_eq!(placement.has_fresh_pages, is_committed[pages.clone()].contains(&false));
                is_committed[pages].fill(true);
                for index in to_units(&range) {
                    assert!(!std::mem::replace(&mut is_allocated[index], true));
                    let is_dirty = placement.dirty.contains(&(index * unit));
                    assert!(!std::mem::replace(&mut is_nonzero[index], true) || is_dirty);
                }
                allocated.push(range);
            } else if !allocated.is_empty() {
                let range = allocated.swap_remove(random.usize(..allocated.len()));
                let purged = if random.bool() { round_inward(&range) } else { 0..0 };
                is_allocated[to_units(&range)].fill(false);
                list.free(&range, &purged);
                let evicted = (random.u8(..8) == 0).then(|| list.evict_except(&range));
                for pages in evicted.unwrap_or_default().iter().chain([purged]) {
                    assert!(!is_allocated[to_units(&pages)].contains(&true));
                    is_nonzero[to_units(&pages)].fill(false);
                    is_committed[to_units(&pages)].fill(false);
                }
            }
        }
        allocated.iter().for_each(|range| list.free(range, &(0..0)));
        assert_eq!(list.allocate((UNIT_COUNT - 1) * unit, unit).unwrap().start, unit);
    }
}
