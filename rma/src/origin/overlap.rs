//! Finds the pending accesses that a new access must be ordered after: those that overlap it,
//! unless both only read.
//!
//! An access is identified by its *end sequence*: the origin's next sequence number after its
//! issue. It is complete once the oldest pending sequence number has reached that.

use std::collections::VecDeque;
use std::ops::Range;

use rangemap::RangeMap;

use super::buffer::Direction;
use crate::address::Address;

/// The range of target addresses that contains all bytes of an access.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    start: u64,
    end: u64,
    pub(super) is_write: bool,
}

impl Footprint {
    #[inline]
    pub(super) fn new(start: u64, len: usize, is_write: bool) -> Self {
        Self { start, end: start.saturating_add(len as u64), is_write }
    }

    #[inline]
    pub(super) fn of_transfer(direction: Direction, address: Address, len: usize) -> Self {
        Self::new(address.raw(), len, direction == Direction::Put)
    }
}

#[derive(Default)]
pub(super) struct PendingAccesses {
    reads: RangeLog,
    writes: RangeLog,
}

impl PendingAccesses {
    #[inline]
    pub(super) fn record(&mut self, footprint: Footprint, end_sequence: u64, oldest_pending: u64) {
        let log = if footprint.is_write { &mut self.writes } else { &mut self.reads };
        log.remove_completed(oldest_pending);
        log.push(footprint.start..footprint.end, end_sequence);
    }

    /// The end sequence of the last pending access that conflicts with `footprint`.
    #[inline]
    pub(super) fn find_conflict(
        &mut self,
        footprint: Footprint,
        oldest_pending: u64,
    ) -> Option<u64> {
        let Footprint { start, end, is_write } = footprint;
        let read =
            if is_write { self.reads.find_overlap(start..end, oldest_pending) } else { None };
        self.writes.find_overlap(start..end, oldest_pending).max(read)
    }
}

/// Address ranges in order of issue. Ranges are indexed only when a query falls within their
/// bounds, so ascending and descending access patterns cost a comparison and a push.
#[derive(Default)]
struct RangeLog {
    entries: VecDeque<(Range<u64>, u64)>,
    /// Contains every range in `entries`.
    bounds: Range<u64>,
    /// The last end sequence for each address, apart from the last `unindexed_count` entries.
    index: RangeMap<u64, u64>,
    unindexed_count: usize,
}

impl RangeLog {
    #[inline]
    fn push(&mut self, range: Range<u64>, end_sequence: u64) {
        if self.entries.is_empty() {
            self.bounds = range.clone();
        }
        self.bounds = self.bounds.start.min(range.start)..self.bounds.end.max(range.end);
        self.entries.push_back((range, end_sequence));
        self.unindexed_count += 1;
    }

    #[inline]
    fn remove_completed(&mut self, oldest_pending: u64) {
        while self.entries.pop_front_if(|entry| entry.1 <= oldest_pending).is_some() {}
        self.unindexed_count = self.unindexed_count.min(self.entries.len());
        // An entry adds at most two ranges to the index, so at least half of it is stale.
        if self.index.len() > 4 * self.entries.len() {
            self.index.clear();
            self.unindexed_count = self.entries.len();
        }
    }

    #[inline]
    fn find_overlap(&mut self, range: Range<u64>, oldest_pending: u64) -> Option<u64> {
        let has_pending = self.entries.back().is_some_and(|last| last.1 > oldest_pending);
        if !has_pending || range.end <= self.bounds.start || self.bounds.end <= range.start {
            return None;
        }
        self.search_index(range, oldest_pending)
    }

    #[inline(never)]
    fn search_index(&mut self, range: Range<u64>, oldest_pending: u64) -> Option<u64> {
        self.remove_completed(oldest_pending);
        let first_unindexed = self.entries.len() - std::mem::take(&mut self.unindexed_count);
        self.index.extend(self.entries.range(first_unindexed..).cloned());
        let last = self.index.overlapping(range).map(|(_, &end_sequence)| end_sequence).max();
        last.filter(|&end_sequence| end_sequence > oldest_pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_match_a_linear_search() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut accesses, mut pending) =
            (PendingAccesses::default(), Vec::<(Footprint, u64)>::new());
        let (mut oldest_pending, mut conflict_count) = (0, 0);
        for end_sequence in 1..20_000 {
            let footprint = Footprint::new(random.u64(..2000), random.usize(1..40), random.bool());
            let conflicts = pending.iter().filter(|(earlier, _)| {
                (earlier.is_write || footprint.is_write)
                    && earlier.start < footprint.end
                    && footprint.start < earlier.end
            });
            let expected = conflicts.map(|entry| entry.1).max();
            if random.u8(..4) > 0 {
                assert_eq!(accesses.find_conflict(footprint, oldest_pending), expected);
                conflict_count += usize::from(expected.is_some());
            }
            accesses.record(footprint, end_sequence, oldest_pending);
            pending.push((footprint, end_sequence));
            if random.u8(..20) == 0 {
                oldest_pending = random.u64(oldest_pending..=end_sequence);
                pending.retain(|entry| entry.1 > oldest_pending);
            }
        }
        assert!(conflict_count > 1000);
        assert!(accesses.reads.index.len() + accesses.writes.index.len() < 1000);
    }
}
