//! An allocation of the shared heap: whole pages, with a header directly before the data.
//!
//! No two blocks share a page, so `mprotect`, `madvise` and RDMA registration affect only one.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::param::page_size;

use crate::memory::ranges::round_outward;

const HEADER_LEN: usize = size_of::<Header>();

/// What `free` and `realloc` need without taking a lock.
#[repr(C, align(64))]
struct Header {
    /// From the data to the end of the last page.
    capacity: AtomicUsize,
    /// The bytes that the program may use.
    len: AtomicUsize,
    has_subscribers: AtomicBool,
}

/// A pointer to the data of a block that is allocated, or is in a CPU's cache.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Block(*mut u8);

// SAFETY: the header is accessed as atomics, and access to the data is `unsafe`.
unsafe impl Send for Block {}

impl Block {
    /// # Safety
    /// `data` must be that of a block, which stays allocated while the result is used.
    pub(super) unsafe fn from_data(data: *mut u8) -> Self {
        Self(data)
    }

    /// Writes the header of a block that ends at the address `end`.
    ///
    /// # Safety
    /// The caller must own the pages from the header to `end`, and `data` must be aligned to 64.
    pub(super) unsafe fn create(data: *mut u8, end: usize) -> Self {
        let block = Self(data);
        block.set_end(end);
        block.set_has_subscribers(false);
        block
    }

    fn header(&self) -> &Header {
        // SAFETY: the block's pages are mapped, and any bytes are valid for `capacity` and `len`.
        // `create` has initialized `has_subscribers`.
        unsafe { &*self.0.wrapping_sub(HEADER_LEN).cast() }
    }

    pub(super) fn data(self) -> *mut u8 {
        self.0
    }

    pub(super) fn capacity(self) -> usize {
        self.header().capacity.load(Relaxed)
    }

    pub(super) fn set_end(self, end: usize) {
        self.header().capacity.store(end - self.0.addr(), Relaxed);
    }

    pub(super) fn len(self) -> usize {
        self.header().len.load(Relaxed)
    }

    pub(super) fn set_len(self, len: usize) {
        self.header().len.store(len, Relaxed);
    }

    pub(super) fn has_subscribers(self) -> bool {
        self.header().has_subscribers.load(Relaxed)
    }

    pub(super) fn set_has_subscribers(self, has_subscribers: bool) {
        self.header().has_subscribers.store(has_subscribers, Relaxed);
    }

    /// The addresses of the pages that hold the header and `len` bytes of data.
    pub(super) fn get_pages(self, len: usize) -> Range<usize> {
        round_outward(&(self.0.addr() - HEADER_LEN..self.0.addr() + len))
    }
}

/// The length of a block for `layout`, and the offset of its data, which is at most one page.
///
/// `color` selects among the offsets that need no further page. Arrays at equal offsets would
/// compete for the same cache sets.
pub(super) fn compute_geometry(layout: Layout, color: usize) -> (usize, usize) {
    let step = layout.align().clamp(HEADER_LEN, page_size());
    let min_len = step + layout.size().max(1);
    let block_len = min_len.next_multiple_of(page_size());
    let offset_count = (block_len - min_len) / step + 1;
    (block_len, step * (1 + color % offset_count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_color_keeps_the_data_aligned_and_inside_the_block() {
        for (len, alignment) in [(0, 4096), (16384, 1), (16385, 128), (20416, 8), (9, 1 << 21)] {
            let layout = Layout::from_size_align(len, alignment).unwrap();
            for (block_len, offset) in (0..100).map(|color| compute_geometry(layout, color)) {
                assert!((HEADER_LEN..=page_size()).contains(&offset));
                assert!(offset.is_multiple_of(alignment.min(page_size())));
                assert!(offset + len.max(1) <= block_len && block_len <= len + 2 * page_size());
            }
        }
    }
}
