//! Remembers which requests of an array were pending, so that `MPI_Testany` and its relatives check
//! only those whose handle has changed or whose operation has completed since.
//!
//! | Entry | Meaning | Becomes `UNKNOWN` when |
//! |---|---|---|
//! | `UNKNOWN` | The request must be checked | |
//! | `MPI_REQUEST_NULL` | The handle was null | The array has another handle |
//! | Any other handle | Its request was pending | The same; its operation completes; any pending request is freed |
//!
//! A cache is correct for any array. The array's address only selects the cache that fits best.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farside::raw::CompletionReader;

use crate::abi::*;

/// Neither a user-space address nor an immediate handle.
const UNKNOWN: usize = super::IMMEDIATE_BIT - 1;
const NO_INDEX: u32 = u32::MAX;
/// The number of arrays that a thread can poll in turn without evicting their caches.
const CACHE_COUNT: usize = 4;
/// Handles are compared this many at a time, first by `memcmp` and then by vector instructions.
const CHUNK_LENS: [usize; 2] = [128, 8];

/// Counts the pending requests that were freed. Their handles are reused without a completion.
static FREED_COUNT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Most recently used first.
    static CACHES: RefCell<[Box<ScanCache>; CACHE_COUNT]> = RefCell::default();
}

pub(super) fn record_freed_request() {
    FREED_COUNT.fetch_add(1, Relaxed);
}

/// Runs `f` with this thread's cache for the array at `address`.
#[inline]
pub(super) fn with_cache<R>(address: usize, mut f: impl FnMut(&mut ScanCache) -> R) -> R {
    let result = CACHES.try_with(|caches| {
        let mut caches = caches.try_borrow_mut().ok()?;
        if caches[0].address != address {
            let index = caches.iter().position(|cache| cache.address == address);
            caches[..=index.unwrap_or(CACHE_COUNT - 1)].rotate_right(1);
            caches[0].address = address;
        }
        Some(f(&mut caches[0]))
    });
    // An exit handler, or a callback within `f`, has no access to the caches.
    result.ok().flatten().unwrap_or_else(|| f(&mut ScanCache::default()))
}

#[derive(Default)]
pub(super) struct ScanCache {
    address: usize,
    entries: Vec<usize>,
    pending_count: usize,
    /// By operation id: the index of the entry that waits for it. It may be stale.
    indices: Vec<u32>,
    freed_count: u64,
    reader: CompletionReader,
}

impl ScanCache {
    pub(super) fn reader(&self) -> &CompletionReader {
        &self.reader
    }

    /// Exact once [`ScanCache::find_changed`] has reached the end of the array.
    pub(super) fn has_pending(&self) -> bool {
        self.pending_count > 0
    }

    /// Prepares a scan of `len` handles. Returns false if no operation has completed since the last
    /// call.
    pub(super) fn apply_completions(&mut self, world: &farside::Communicator, len: usize) -> bool {
        self.resize(len);
        let freed_count = FREED_COUNT.load(Relaxed);
        let is_valid = std::mem::replace(&mut self.freed_count, freed_count) == freed_count;
        let Self { entries, pending_count, indices, reader, .. } = self;
        let Some(ids) = reader.read_ids(world).filter(|_| is_valid) else {
            self.invalidate_all();
            return true;
        };
        for &id in ids {
            if let Some(index) = indices.get_mut(id as usize) {
                invalidate_entry(entries, pending_count, std::mem::replace(index, NO_INDEX));
            }
        }
        !ids.is_empty()
    }

    pub(super) fn invalidate_all(&mut self) {
        self.entries.fill(UNKNOWN);
        self.pending_count = 0;
    }

    fn resize(&mut self, len: usize) {
        for index in len..self.entries.len() {
            self.invalidate(index as u32);
        }
        self.entries.resize(len, UNKNOWN);
    }

    /// Returns the first index from `start` on whose request must be checked.
    #[inline]
    pub(super) fn find_changed(&mut self, handles: &[usize], start: usize) -> Option<usize> {
        let index = start + find_mismatch(&handles[start..], &self.entries[start..])?;
        self.invalidate(index as u32);
        Some(index)
    }

    /// `index` must come from [`ScanCache::find_changed`].
    #[inline]
    pub(super) fn set_null(&mut self, index: usize) {
        self.entries[index] = REQUEST_NULL.0;
    }

    /// Records that `handle` waits for operation `id`. `index` must come from
    /// [`ScanCache::find_changed`].
    #[inline]
    pub(super) fn set_pending(&mut self, index: usize, handle: usize, id: u32) {
        if self.indices.len() <= id as usize {
            self.indices.resize(id as usize + 1, NO_INDEX);
        }
        // The application may have moved the handle, and the completion invalidates only one entry.
        let previous_index = std::mem::replace(&mut self.indices[id as usize], index as u32);
        self.invalidate(previous_index);
        self.entries[index] = handle;
        self.pending_count += 1;
    }

    #[inline]
    fn invalidate(&mut self, index: u32) {
        invalidate_entry(&mut self.entries, &mut self.pending_count, index);
    }
}

#[inline]
fn invalidate_entry(entries: &mut [usize], pending_count: &mut usize, index: u32) {
    if let Some(entry) = entries.get_mut(index as usize) {
        *pending_count -= usize::from(*entry != UNKNOWN && *entry != REQUEST_NULL.0);
        *entry = UNKNOWN;
    }
}

/// Returns the first index at which two slices of equal length differ.
#[inline]
fn find_mismatch(left: &[usize], right: &[usize]) -> Option<usize> {
    if left.first()? != &right[0] {
        return Some(0);
    }
    let mut start = 0;
    for chunk_len in CHUNK_LENS {
        let chunks =
            left[start..].chunks_exact(chunk_len).zip(right[start..].chunks_exact(chunk_len));
        start += chunk_len * chunks.take_while(|(left, right)| left == right).count();
    }
    (start..left.len()).find(|&index| left[index] != right[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mismatch_is_found_at_every_index() {
        let left: Vec<usize> = (0..301).collect();
        assert_eq!(find_mismatch(&left, &left), None);
        for index in 0..left.len() {
            let mut right = left.clone();
            right[index..].iter_mut().step_by(5).for_each(|value| *value = UNKNOWN);
            assert_eq!(find_mismatch(&left, &right), Some(index));
        }
    }

    #[test]
    fn moved_handle_is_checked_again_at_its_previous_index() {
        let (mut cache, handle) = (ScanCache::default(), 4096);
        cache.resize(2);
        cache.set_pending(1, handle, 7);
        cache.set_pending(0, handle, 7);
        assert_eq!(cache.find_changed(&[handle, handle], 0), Some(1));
        assert!(cache.has_pending());
        cache.resize(0);
        assert!(!cache.has_pending());
    }
}
