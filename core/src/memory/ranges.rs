//! Arithmetic on ranges of addresses or offsets, and a set of such ranges.

use std::ops::Range;

use rustix::param::page_size;

use crate::Span;

pub(super) fn get_address_range(span: Span) -> Range<usize> {
    span.start().addr()..span.start().addr() + span.len()
}

/// The pages that overlap `range`.
pub(super) fn round_outward(range: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    range.start & !mask..(range.end + mask) & !mask
}

/// The pages that lie entirely inside `range`.
pub(super) fn round_inward(range: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    let start = (range.start + mask) & !mask;
    start..(range.end & !mask).max(start)
}

pub(super) fn intersect(first: &Range<usize>, second: &Range<usize>) -> Range<usize> {
    let start = first.start.max(second.start);
    start..first.end.min(second.end).max(start)
}

/// The smallest range that contains both. An empty range contributes nothing.
pub(super) fn enclose(first: Range<usize>, second: Range<usize>) -> Range<usize> {
    match (first.is_empty(), second.is_empty()) {
        (true, _) => second,
        (_, true) => first,
        _ => first.start.min(second.start)..first.end.max(second.end),
    }
}

/// A [`rangemap::RangeSet`] that accepts empty ranges and knows its total length.
#[derive(Default)]
pub(super) struct RangeSet {
    ranges: rangemap::RangeSet<usize>,
    total_len: usize,
}

impl RangeSet {
    pub(super) fn total_len(&self) -> usize {
        self.total_len
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.ranges.iter().cloned()
    }

    pub(super) fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.total_len += self.ranges.gaps(&range).map(|gap| gap.len()).sum::<usize>();
            self.ranges.insert(range);
        }
    }

    /// Returns the smallest range that contains everything that was removed.
    pub(super) fn remove(&mut self, range: &Range<usize>) -> Range<usize> {
        let mut removed = 0..0;
        if !range.is_empty() {
            for overlap in self.ranges.overlapping(range).map(|member| intersect(member, range)) {
                self.total_len -= overlap.len();
                removed = enclose(removed, overlap);
            }
            self.ranges.remove(range.clone());
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_set_agrees_with_a_bitmap() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut bitmap) = (RangeSet::default(), [false; 48]);
        for _ in 0..2000 {
            let start = random.usize(..bitmap.len());
            let range = start..random.usize(start..=bitmap.len().min(start + 12));
            let is_insertion = random.bool();
            if is_insertion {
                set.insert(range.clone());
            } else {
                let members = range.clone().filter(|&index| bitmap[index]);
                let expected = members.map(|index| index..index + 1).fold(0..0, enclose);
                assert_eq!(set.remove(&range), expected);
            }
            bitmap[range].fill(is_insertion);
            let expected: Vec<_> = (0..bitmap.len()).filter(|&index| bitmap[index]).collect();
            assert_eq!(set.iter().flatten().collect::<Vec<_>>(), expected);
            assert_eq!(set.total_len(), expected.len());
            assert!(set.iter().zip(set.iter().skip(1)).all(|(low, high)| low.end < high.start));
        }
    }
}
