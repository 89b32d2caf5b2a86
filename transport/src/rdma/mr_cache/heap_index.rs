//! The cached registrations of heap buffers, and the buffers that are candidates for one.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::monitor::Watch;
use crate::Span;
use crate::rdma::RegionAccess;

const MAX_BUFFER_COUNT: usize = 4096;
const MAX_CANDIDATE_COUNT: usize = 8192;
/// The uses of a buffer that are ignored after it could not be cached.
const DEFERRED_USE_COUNT: u32 = 32;

/// The access and the start address of a cached buffer.
pub(super) type BufferKey = (RegionAccess, u64);

/// Buffers may overlap, but none contains another with the same access. So they are also sorted by
/// their ends, and only the last that starts at or before an address needs to be examined.
pub(super) struct HeapIndex {
    buffers: BTreeMap<BufferKey, CachedBuffer>,
    total_len: usize,
    max_len: usize,
    use_count: u64,
}

pub(super) struct CachedBuffer {
    pub(super) span: Span,
    pub(super) region_id: usize,
    /// `None` with on-demand paging, which cannot go stale.
    pub(super) watch: Option<Watch>,
    /// The index's `use_count` at the last use.
    last_use: u64,
    /// The bytes of this buffer that overlapping buffers have registered again.
    duplicated_len: usize,
}

/// How much each uncached buffer has been used, by start address.
#[derive(Default)]
pub(super) struct Candidates(FxHashMap<u64, Candidate>);

#[derive(Default)]
struct Candidate {
    transferred_len: usize,
    deferred_use_count: u32,
}

impl HeapIndex {
    /// An index for buffers of at most `max_len` bytes in total.
    pub(super) fn new(max_len: usize) -> Self {
        Self { buffers: BTreeMap::new(), total_len: 0, max_len, use_count: 0 }
    }

    pub(super) fn max_len(&self) -> usize {
        self.max_len
    }

    pub(super) fn has_capacity(&self, len: usize) -> bool {
        self.buffers.len() < MAX_BUFFER_COUNT && len <= self.max_len - self.total_len
    }

    /// Finds the buffer that contains `span`, and records a use of it.
    pub(super) fn find(
        &mut self,
        access: RegionAccess,
        span: Span,
    ) -> Option<(BufferKey, &CachedBuffer)> {
        let mut preceding = self.buffers.range_mut((access, 0)..=(access, span.address()));
        let (key, buffer) = preceding.next_back().filter(|entry| contains(entry.1.span, span))?;
        self.use_count += 1;
        buffer.last_use = self.use_count;
        Some((*key, buffer))
    }

    /// Returns the span to register for `span`, and removes the buffers that it replaces.
    ///
    /// It absorbs an overlapping buffer once half of that has been registered again. So a sliding
    /// range converges to one registration, at a cost that is linear in the bytes transferred.
    pub(super) fn merge(&mut self, access: RegionAccess, span: Span) -> (Span, Vec<CachedBuffer>) {
        let (mut start, mut end) = (span.address(), get_end(span));
        let preceding = self.buffers.range_mut((access, 0)..(access, end)).rev();
        for (_, buffer) in preceding.take_while(|entry| get_end(entry.1.span) > span.address()) {
            let (other_start, other_end) = (buffer.span.address(), get_end(buffer.span));
            buffer.duplicated_len +=
                (other_end.min(get_end(span)) - other_start.max(span.address())) as usize;
            if 2 * buffer.duplicated_len >= buffer.span.len() || contains(buffer.span, span) {
                (start, end) = (start.min(other_start), end.max(other_end));
            }
        }
        let merged = Span::new(span.start().with_addr(start as usize), (end - start) as usize);
        let following = self.buffers.range((access, start)..(access, end));
        let contained = following.filter(|entry| contains(merged, entry.1.span));
        let keys: Vec<_> = contained.map(|entry| *entry.0).collect();
        (merged, keys.into_iter().map(|key| self.remove(key)).collect())
    }

    /// Adds a `span` that `merge` has returned, and for which the index has capacity.
    pub(super) fn insert(
        &mut self,
        access: RegionAccess,
        span: Span,
        region_id: usize,
        watch: Option<Watch>,
    ) {
        self.use_count += 1;
        self.total_len += span.len();
        let last_use = self.use_count;
        let buffer = CachedBuffer { span, region_id, watch, last_use, duplicated_len: 0 };
        let replaced = self.buffers.insert((access, span.address()), buffer);
        assert!(replaced.is_none(), "`merge` removes a buffer with the same start");
    }

    pub(super) fn remove(&mut self, key: BufferKey) -> CachedBuffer {
        let buffer = self.buffers.remove(&key).expect("the key is from this index");
        self.total_len -= buffer.span.len();
        buffer
    }

    /// The least recently used buffer whose region id satisfies `predicate`.
    pub(super) fn find_oldest(&self, predicate: impl Fn(usize) -> bool) -> Option<BufferKey> {
        let buffers = self.buffers.iter().filter(|entry| predicate(entry.1.region_id));
        buffers.min_by_key(|entry| entry.1.last_use).map(|entry| *entry.0)
    }

    pub(super) fn list_keys(&self, predicate: impl Fn(&CachedBuffer) -> bool) -> Vec<BufferKey> {
        self.buffers.iter().filter(|entry| predicate(entry.1)).map(|entry| *entry.0).collect()
    }
}

impl CachedBuffer {
    pub(super) fn is_invalidated(&self) -> bool {
        self.watch.as_ref().is_some_and(Watch::is_invalidated)
    }
}

impl Candidates {
    /// Records a transfer of `span`. Returns the total for its address, or `None` while deferred.
    pub(super) fn record_use(&mut self, span: Span) -> Option<usize> {
        if self.0.len() >= MAX_CANDIDATE_COUNT {
            self.0.clear();
        }
        let candidate = self.0.entry(span.address()).or_default();
        if candidate.deferred_use_count > 0 {
            candidate.deferred_use_count -= 1;
            return None;
        }
        candidate.transferred_len += span.len();
        Some(candidate.transferred_len)
    }

    pub(super) fn remove(&mut self, span: Span) {
        self.0.remove(&span.address());
    }

    /// Ignores the next uses of `span`, so that failed attempts to cache it cost little.
    pub(super) fn defer_caching(&mut self, span: Span) {
        let candidate = Candidate { transferred_len: 0, deferred_use_count: DEFERRED_USE_COUNT };
        self.0.insert(span.address(), candidate);
    }
}

fn get_end(span: Span) -> u64 {
    span.address() + span.len() as u64
}

fn contains(outer: Span, inner: Span) -> bool {
    outer.address() <= inner.address() && get_end(inner) <= get_end(outer)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ACCESS: RegionAccess = RegionAccess::RemoteRead;

    /// Uses `len` bytes at `address`. Returns the number of bytes that are registered for that.
    fn use_buffer(index: &mut HeapIndex, address: usize, len: usize) -> usize {
        let span = Span::new(std::ptr::without_provenance_mut(address), len);
        if index.find(ACCESS, span).is_some() {
            return 0;
        }
        let (merged, _) = index.merge(ACCESS, span);
        index.insert(ACCESS, merged, address, None);
        assert!(index.find(ACCESS, span).is_some());
        merged.len()
    }

    #[test]
    fn adjacent_buffers_are_registered_once_each() {
        let mut index = HeapIndex::new(usize::MAX);
        let mut use_all =
            || (0..100).map(|row| use_buffer(&mut index, row * 1000, 1000)).sum::<usize>();
        assert_eq!([use_all(), use_all()], [100_000, 0]);
    }

    #[test]
    fn random_ranges_of_an_array_converge_at_linear_cost() {
        let (mut index, mut random) = (HeapIndex::new(usize::MAX), fastrand::Rng::with_seed(1));
        let mut use_range = || use_buffer(&mut index, random.usize(..100_000), 1000);
        let registered_len: usize = (0..2000).map(|_| use_range()).sum();
        assert!(registered_len < 2000 * 1000, "{registered_len}");
        let miss_count = (0..1000).filter(|_| use_range() > 0).count();
        assert!(miss_count < 100 && index.total_len < 200_000, "{miss_count} {}", index.total_len);
    }

    #[test]
    fn growing_buffer_replaces_its_prefix() {
        let mut index = HeapIndex::new(usize::MAX);
        assert_eq!([10, 20, 15, 40].map(|len| use_buffer(&mut index, 64, len)), [10, 20, 0, 40]);
        assert_eq!((index.buffers.len(), index.total_len), (1, 40));
    }

    #[test]
    fn oldest_buffer_is_the_least_recently_used_that_matches() {
        let mut index = HeapIndex::new(35);
        for address in [100, 200, 300, 100] {
            use_buffer(&mut index, address, 10);
        }
        assert!(index.has_capacity(5) && !index.has_capacity(6));
        assert_eq!(index.find_oldest(|_| true), Some((ACCESS, 200)));
        assert_eq!(index.find_oldest(|id| id != 200), Some((ACCESS, 300)));
    }
}
