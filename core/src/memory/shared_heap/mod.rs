//! The shared heap: one allocator per process, which serves large ordinary allocations from
//! segments that local peers can map.
//!
//! [`SharedHeap`] is its interface for Rust. The preload library puts `malloc` on top of that and
//! of [`HEAP`]. Arenas reach either through [`interface`].

mod block;
mod block_table;
mod collapser;
mod cpu_cache;
pub(crate) mod fork;
mod huge_pages;
pub mod interface;
mod lock;
mod process_heap;

use std::alloc::{GlobalAlloc, Layout, System};

pub use process_heap::{HEAP, ProcessHeap};

/// A global allocator that makes large allocations *library memory*, which ranks on the same node
/// map. Messages from a `Vec`, and windows on one, then run as fast as with `world.alloc`.
///
/// It serves allocations of at least 16 KiB, and those that are aligned to at least 4 KiB. All
/// others go to the allocator `A`, as do any for which no shared memory is available. It needs no
/// world, and all worlds of a process share it. A forked child gets a private copy.
///
/// # Examples
/// ```
/// # use farside_core::SharedHeap;
/// #[global_allocator]
/// static ALLOCATOR: SharedHeap = SharedHeap::new();
///
/// fn main() {
///     let (large, small) = (vec![0u8; 1 << 20], vec![0u8; 100]);
///     assert!(SharedHeap::contains(large.as_ptr()) && !SharedHeap::contains(small.as_ptr()));
/// }
/// ```
#[derive(Debug, Default)]
pub struct SharedHeap<A = System> {
    fallback: A,
}

impl SharedHeap {
    /// A shared heap that leaves small allocations to the system allocator.
    pub const fn new() -> Self {
        Self::with_fallback(System)
    }

    /// Whether `pointer` points into memory that a `SharedHeap` has allocated.
    #[inline]
    pub fn contains<T: ?Sized>(pointer: *const T) -> bool {
        HEAP.contains(pointer.cast())
    }

    /// Returns the freed pages that the heap keeps for reuse to the system.
    #[doc(alias = "malloc_trim")]
    pub fn trim_cache() {
        HEAP.trim();
    }
}

impl<A> SharedHeap<A> {
    /// A shared heap that leaves small allocations to `fallback`.
    pub const fn with_fallback(fallback: A) -> Self {
        Self { fallback }
    }
}

// SAFETY: `HEAP` and `fallback` return disjoint blocks that fit their layouts, and a block's address
// tells which of them takes it back. Neither unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for SharedHeap<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's guarantee for `layout` is the one that `fallback` needs.
        HEAP.allocate(layout, false).unwrap_or_else(|| unsafe { self.fallback.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's guarantee for `layout` is the one that `fallback` needs.
        HEAP.allocate(layout, true).unwrap_or_else(|| unsafe { self.fallback.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: `data` is allocated with `layout`, by `HEAP` if that contains it.
        unsafe {
            if is_eligible(layout) && HEAP.contains(data) {
                HEAP.free(data);
            } else {
                self.fallback.dealloc(data, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, data: *mut u8, layout: Layout, new_len: usize) -> *mut u8 {
        // SAFETY: `data` is allocated with `layout`, by `HEAP` if that contains it, and `new_len`
        // is nonzero and forms a valid layout.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(new_len, layout.align());
            if HEAP.contains(data) {
                return HEAP.reallocate(data, new_layout, &self.fallback);
            }
            let Some(new_data) = HEAP.allocate(new_layout, false) else {
                return self.fallback.realloc(data, layout, new_len);
            };
            new_data.copy_from_nonoverlapping(data, layout.size().min(new_len));
            self.fallback.dealloc(data, layout);
            new_data
        }
    }
}

/// Below this length, rounding to whole pages would waste more than a quarter.
pub const MIN_LEN: usize = 16 << 10;

/// An allocation with this alignment has a page to itself in any allocator.
const MIN_ALIGNMENT: usize = 4 << 10;

/// Whether the shared heap serves `layout`. The current layout of each of its blocks is eligible.
#[inline]
pub fn is_eligible(layout: Layout) -> bool {
    layout.size() >= MIN_LEN || layout.align() >= MIN_ALIGNMENT
}
