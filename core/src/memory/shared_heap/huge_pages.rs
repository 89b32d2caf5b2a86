//! Huge pages for the shared heap.
//!
//! A fault on a `memfd` is slower than one on anonymous memory, and with the default
//! `shmem_enabled` it never gets a huge page. `MADV_COLLAPSE` ignores that setting. So the heap
//! commits whole huge pages when it allocates, which takes less time than the faults that it saves.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::param::page_size;

use super::process_heap::MAX_DENSE_LEN;
use crate::CpuSet;
use crate::memory::available::read_available_len;
use crate::memory::mapping::HUGE_PAGE_LEN;
use crate::memory::owned::OwnedSegments;

/// The `libc` crate has it only for glibc.
const MADV_COLLAPSE: i32 = 25;
/// The bytes that are committed between two checks of the available memory.
const CHECK_INTERVAL_LEN: usize = 16 << 20;
/// After this many failures in a row, the kernel is assumed to lack the call, or free huge pages.
const MAX_FAILURE_COUNT: u32 = 8;

static FAILURE_COUNT: AtomicU32 = AtomicU32::new(0);

/// The system's policy for transparent huge pages in private memory.
#[derive(Clone, Copy, PartialEq)]
enum SystemMode {
    Never,
    OnRequest,
    Always,
}

/// When a block gets huge pages.
pub(super) enum CollapseTime {
    Now,
    /// By the [collapser](super::collapser).
    AfterTouch,
    Never,
}

/// Decides when blocks get huge pages. The program may never use pages that are committed before
/// they are touched, so all ranks of a node stop that once a quarter of its memory has been taken.
pub(super) struct HugePagePolicy {
    mode: SystemMode,
    /// `None` if pages are committed only on first touch.
    min_available_len: Option<usize>,
    unchecked_len: usize,
}

impl HugePagePolicy {
    pub(super) fn query_system() -> Self {
        let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        let mode = match setting.ok().filter(|_| page_size() == 4096) {
            Some(setting) if setting.contains("[always]") => SystemMode::Always,
            Some(setting) if setting.contains("[madvise]") => SystemMode::OnRequest,
            _ => SystemMode::Never,
        };
        let is_eager = mode != SystemMode::Never && is_bound_to_one_numa_node();
        let available_len = is_eager.then(read_available_len).flatten();
        Self { mode, min_available_len: available_len.map(|len| len - len / 4), unchecked_len: 0 }
    }

    /// For `len` fresh bytes of a block of `block_len` bytes.
    pub(super) fn select_collapse_time(&mut self, block_len: usize, len: usize) -> CollapseTime {
        let mode = self.mode;
        match mode {
            _ if !is_collapse_available() => CollapseTime::Never,
            _ if block_len <= MAX_DENSE_LEN && self.reserve(len) => CollapseTime::Now,
            SystemMode::Always => CollapseTime::AfterTouch,
            SystemMode::OnRequest | SystemMode::Never => CollapseTime::Never,
        }
    }

    /// Whether `MADV_HUGEPAGE` for `len` bytes asks for more than their allocation has done.
    pub(super) fn accepts_request(&self, len: usize) -> bool {
        self.mode == SystemMode::OnRequest
            && is_collapse_available()
            && (len > MAX_DENSE_LEN || self.min_available_len.is_none() || self.unchecked_len == 0)
    }

    /// Returns whether `len` more bytes may be committed.
    fn reserve(&mut self, len: usize) -> bool {
        let Some(min_available_len) = self.min_available_len else { return false };
        if len >= self.unchecked_len {
            self.unchecked_len = len + CHECK_INTERVAL_LEN;
            if read_available_len().is_none_or(|len| len < min_available_len + self.unchecked_len) {
                self.unchecked_len = 0;
                return false;
            }
        }
        self.unchecked_len -= len;
        true
    }
}

pub(super) fn is_collapse_available() -> bool {
    FAILURE_COUNT.load(Relaxed) < MAX_FAILURE_COUNT
}

/// Otherwise each page must be placed on the node of the thread that touches it first.
fn is_bound_to_one_numa_node() -> bool {
    let Ok(nodes) = std::fs::read_to_string("/sys/devices/system/node/online") else { return true };
    let cpus = CpuSet::read_affinity().unwrap_or_default();
    let last_node = nodes.trim().rsplit([',', '-']).next().and_then(|node| node.parse().ok());
    (0..=last_node.unwrap_or(0u32)).any(|node| {
        let directory = format!("/sys/devices/system/node/node{node}");
        last_node == Some(0)
            || cpus.iter().all(|cpu| Path::new(&format!("{directory}/cpu{cpu}")).exists())
    })
}

/// The huge pages that `addresses` is responsible for: those whose second base page begins in it.
/// Blocks are allocated in ascending order, and a segment's first page is in no block.
pub(super) fn select_huge_pages(addresses: &Range<usize>) -> Range<usize> {
    let round_up =
        |address: usize| address.saturating_sub(page_size()).next_multiple_of(HUGE_PAGE_LEN);
    round_up(addresses.start)..round_up(addresses.end)
}

/// Backs `huge_pages` with huge pages where it can. Their contents do not change. The kernel skips
/// those with no resident page, so if `is_fresh`, one is committed first.
pub(super) fn commit_huge_pages(
    segments: &OwnedSegments,
    huge_pages: Range<usize>,
    is_fresh: bool,
) {
    for address in huge_pages.step_by(HUGE_PAGE_LEN) {
        let (segment, offset) = segments.resolve_address(address + page_size());
        let (mapping, start) = (segment.mapping(), offset.saturating_sub(page_size()));
        // SAFETY: neither advice discards data.
        let result = unsafe {
            if is_fresh {
                let _ = mapping.advise(&(offset..offset + page_size()), libc::MADV_POPULATE_WRITE);
            }
            mapping.advise(&(start..start + HUGE_PAGE_LEN), MADV_COLLAPSE)
        };
        match result {
            Ok(()) => FAILURE_COUNT.store(0, Relaxed),
            // The pages have been freed meanwhile, or RDMA has pinned them.
            Err(error) if !is_fresh && error.raw_os_error() != Some(libc::ENOMEM) => {}
            Err(_) if FAILURE_COUNT.fetch_add(1, Relaxed) < MAX_FAILURE_COUNT => {}
            Err(_) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_ranges_select_each_huge_page_once() {
        let bounds = [page_size(), 70_000, HUGE_PAGE_LEN, HUGE_PAGE_LEN + page_size() + 1, 7 << 20];
        let selected = bounds.windows(2).map(|pair| select_huge_pages(&(pair[0]..pair[1])));
        let indices = selected.map(|pages| pages.start / HUGE_PAGE_LEN..pages.end / HUGE_PAGE_LEN);
        assert_eq!(indices.collect::<Vec<_>>(), [0..1, 1..1, 1..2, 2..4]);
    }
}
