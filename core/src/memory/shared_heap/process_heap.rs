//! The operations of the shared heap. Whatever takes time in proportion to a block runs outside
//! the lock.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::block::Block;
use super::block_table::BlockTable;
use super::collapser::defer_collapse;
use super::cpu_cache::CpuCaches;
use super::fork::ForkState;
use super::huge_pages::{CollapseTime, commit_huge_pages, select_huge_pages};
use super::lock::{HeapLock, preserve_errno};
use super::{interface, is_eligible};
use crate::Span;
use crate::memory::owned::OwnedSegments;
use crate::memory::ranges::{RangeSet, get_address_range, intersect, round_inward, round_outward};

/// A block of up to this length is expected to be written entirely. A longer one may be sparse: it
/// is committed only on first touch, moved without its holes, and purged when it is freed.
pub(super) const MAX_DENSE_LEN: usize = 128 << 20;

/// It allows for the header's page.
const MAX_CACHED_BLOCK_LEN: usize = MAX_DENSE_LEN + super::MIN_LEN;

/// The process's shared heap.
pub static HEAP: ProcessHeap = ProcessHeap {
    bounds: [AtomicUsize::new(0), AtomicUsize::new(0)],
    has_protected_pages: AtomicBool::new(false),
    segments: OwnedSegments::new(),
    fork_state: ForkState::new(),
    cpu_caches: CpuCaches::new(),
    table: HeapLock::new(None),
};

/// The type of [`HEAP`]. No method is a cancellation point, and allocating and freeing preserve
/// `errno`.
pub struct ProcessHeap {
    /// The end of the highest segment, and the complement of the start of the lowest. So both only
    /// increase, from zero.
    bounds: [AtomicUsize; 2],
    /// Whether the program has ever changed the protection of an allocation.
    has_protected_pages: AtomicBool,
    pub(super) segments: OwnedSegments,
    pub(super) fork_state: ForkState,
    cpu_caches: CpuCaches,
    pub(super) table: HeapLock<Option<BlockTable>>,
}

impl ProcessHeap {
    /// Registers the fork handlers. They should be the process's first, so that all others run
    /// before the snapshot is taken and after it is installed.
    pub fn install_fork_handlers(&self) {
        crate::fork::install_handlers();
    }

    /// Reads the system's settings and this thread's CPU affinity, as the first allocation does.
    pub fn initialize(&'static self) {
        if !self.fork_state.is_inherited() {
            preserve_errno(|| self.with_table(|_| ()));
        }
    }

    /// Returns `None` if this thread is using the table already.
    pub(super) fn with_table<R>(&'static self, f: impl FnOnce(&mut BlockTable) -> R) -> Option<R> {
        self.install_fork_handlers();
        self.table.with_locked(|table| {
            f(table.get_or_insert_with(|| {
                interface::publish_local_heap();
                BlockTable::new(&self.segments)
            }))
        })
    }

    /// Whether `pointer` points into a segment of this heap.
    #[inline]
    pub fn contains(&self, pointer: *const u8) -> bool {
        self.may_contain(pointer) && self.search_segments(pointer)
    }

    /// Whether `pointer` lies between this heap's lowest and highest address.
    #[inline]
    pub fn may_contain(&self, pointer: *const u8) -> bool {
        !pointer.addr() <= self.bounds[1].load(Relaxed)
            && pointer.addr() < self.bounds[0].load(Relaxed)
    }

    #[inline(never)]
    fn search_segments(&self, pointer: *const u8) -> bool {
        self.segments.locate_span(Span::new(pointer.cast_mut(), 1)).is_some()
    }

    /// Whether `pointer` points into this heap, and this process is not a forked child.
    pub fn is_shared(&self, pointer: *const u8) -> bool {
        self.contains(pointer) && !self.fork_state.is_inherited()
    }

    /// Returns `None` if the fallback allocator must serve `layout`.
    #[inline]
    pub fn allocate(&'static self, layout: Layout, is_zeroed: bool) -> Option<*mut u8> {
        is_eligible(layout).then(|| self.allocate_block(layout, layout.size(), is_zeroed))?
    }

    /// Allocates a block that can grow to `capacity` bytes without moving.
    #[inline(never)]
    fn allocate_block(
        &'static self,
        layout: Layout,
        capacity: usize,
        is_zeroed: bool,
    ) -> Option<*mut u8> {
        if !self.fork_state.permits_allocation() {
            return None;
        }
        let (len, layout) =
            (layout.size(), Layout::from_size_align(capacity, layout.align()).ok()?);
        preserve_errno(|| {
            let cached = self.cpu_caches.take(layout).map(|block| (block, 0..usize::MAX));
            let (block, dirty) = cached.or_else(|| self.allocate_from_table(layout, len))?;
            block.set_len(len);
            if is_zeroed {
                let dirty = intersect(&dirty, &get_address_range(Span::new(block.data(), len)));
                // SAFETY: the bytes are in the block, which has just been allocated.
                unsafe { self.segments.zero(&dirty) };
            }
            Some(block.data())
        })
    }

    #[inline(never)]
    fn allocate_from_table(
        &'static self,
        layout: Layout,
        len: usize,
    ) -> Option<(Block, Range<usize>)> {
        let on_new_segment = |memory| {
            let addresses = get_address_range(memory);
            self.bounds[0].fetch_max(addresses.end, Relaxed);
            self.bounds[1].fetch_max(!addresses.start, Relaxed);
        };
        // A fork that has listed the blocks must not miss one.
        let (block, dirty) = self.with_table(|table| {
            self.fork_state.permits_allocation().then(|| table.allocate(layout, on_new_segment))?
        })??;
        // Cached pages have been committed before.
        let pages = block.get_pages(len);
        let cached = Some(intersect(&dirty, &pages))
            .filter(|cached| !cached.is_empty())
            .unwrap_or(pages.end..pages.end);
        for fresh_pages in [pages.start..cached.start, cached.end..pages.end] {
            self.populate(len, &fresh_pages);
        }
        Some((block, dirty))
    }

    /// Provides huge pages for the fresh part `addresses` of a block of `block_len` bytes.
    fn populate(&'static self, block_len: usize, addresses: &Range<usize>) {
        let huge_pages = select_huge_pages(addresses);
        if huge_pages.is_empty() {
            return;
        }
        let len = huge_pages.len();
        match self.with_table(|table| table.huge_page_policy.select_collapse_time(block_len, len)) {
            Some(CollapseTime::Now) => commit_huge_pages(&self.segments, huge_pages, true),
            Some(CollapseTime::AfterTouch) => defer_collapse(huge_pages),
            Some(CollapseTime::Never) | None => {}
        }
    }

    /// Has the effect of `MADV_HUGEPAGE` on private memory, if `span` is shared by this heap.
    pub fn request_huge_pages(&'static self, span: Span) {
        if self.is_shared(span.start()) && self.segments.locate_span(span).is_some() {
            let huge_pages = select_huge_pages(&get_address_range(span));
            let accepts =
                |table: &mut BlockTable| table.huge_page_policy.accepts_request(span.len());
            if !huge_pages.is_empty() && self.with_table(accepts) == Some(true) {
                defer_collapse(huge_pages);
            }
        }
    }

    /// The number of bytes at `data` that the program may use.
    ///
    /// # Safety
    /// `data` must be allocated by this heap.
    pub unsafe fn get_usable_len(&self, data: *mut u8) -> usize {
        // SAFETY: `data` is that of an allocated block.
        unsafe { Block::from_data(data) }.len()
    }

    /// Frees `data`.
    ///
    /// # Safety
    /// `data` must be allocated by this heap, and must not be used again.
    #[inline(never)]
    pub unsafe fn free(&'static self, data: *mut u8) {
        // SAFETY: `data` is that of an allocated block.
        let block = unsafe { Block::from_data(data) };
        preserve_errno(|| {
            if self.fork_state.is_inherited() {
                let pages = block.get_pages(block.capacity());
                let (segment, offset) = self.segments.resolve_address(pages.start);
                // SAFETY: the pages are unused, and the parent's memory is unaffected.
                return unsafe { segment.unmap_pages(&(offset..offset + pages.len())) };
            }
            self.notify_block_subscribers(block);
            self.reset_protection(block, block.get_pages(0).start);
            self.cpu_caches.insert(block).into_iter().for_each(|block| self.free_to_table(block));
        });
    }

    /// Must precede an `mprotect` at `start`. It is async-signal-safe.
    pub fn record_protection(&self, start: *const u8) {
        if self.contains(start) {
            self.has_protected_pages.store(true, Relaxed);
        }
    }

    /// Makes the pages of `block` from the address `start` on writable, for their next owner.
    /// Programs free guard pages as they are, since glibc would unmap a large block.
    #[inline]
    fn reset_protection(&self, block: Block, start: usize) {
        if self.has_protected_pages.load(Relaxed) {
            let len = block.get_pages(block.capacity()).end - start;
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the pages are those of `block`, and are about to be freed.
            unsafe { libc::mprotect(block.data().with_addr(start).cast(), len, protection) };
        }
    }

    fn free_to_table(&'static self, block: Block) {
        self.truncate(block, block.get_pages(0).start);
    }

    /// Frees the pages of `block`, which are unused, from the address `end` on. They are leaked if
    /// the caller is a signal handler that has interrupted the heap.
    #[inline(never)]
    fn truncate(&'static self, block: Block, end: usize) {
        let pages = end..block.get_pages(block.capacity()).end;
        let is_purged = pages.len() > MAX_CACHED_BLOCK_LEN;
        if is_purged {
            // SAFETY: the pages are unused, and are not in the free list yet.
            unsafe { self.segments.purge(&pages) };
        }
        self.with_table(|table| table.truncate(block, end, is_purged));
    }

    fn notify_block_subscribers(&'static self, block: Block) {
        if block.has_subscribers() {
            self.notify_subscribers(&block.get_pages(block.capacity()));
        }
    }

    /// Must precede any change of the pages at `addresses`, which RDMA may have registered.
    #[cold]
    fn notify_subscribers(&'static self, addresses: &Range<usize>) {
        let subscribers = self.with_table(|table| table.take_subscribers(addresses));
        subscribers.into_iter().flatten().for_each(|(subscriber, data)| subscriber.notify(data));
    }

    /// Resizes `data` to `layout`, as `realloc` does. The result may come from `fallback`.
    ///
    /// # Safety
    /// `data` must be allocated by this heap with the alignment of `layout`, whose size must not be
    /// zero. Unless the result is null, `data` must not be used again.
    #[inline(never)]
    pub(super) unsafe fn reallocate(
        &'static self,
        data: *mut u8,
        layout: Layout,
        fallback: &impl GlobalAlloc,
    ) -> *mut u8 {
        // SAFETY: `data` is that of an allocated block.
        let (block, len) = (unsafe { Block::from_data(data) }, layout.size());
        let is_inherited = self.fork_state.is_inherited();
        if is_eligible(layout) && !is_inherited && preserve_errno(|| self.try_resize(block, len)) {
            return data;
        }
        let copy_len = len.min(block.len());
        let is_sparse = copy_len > MAX_CACHED_BLOCK_LEN && !is_inherited;
        // The spare capacity makes the copying of repeated growth linear in the final length.
        let capacity = len.max(block.len() + block.len() / 2);
        let destination =
            is_eligible(layout).then(|| self.allocate_block(layout, capacity, is_sparse));
        // SAFETY: the size of `layout` is not zero.
        let destination = destination.flatten().unwrap_or_else(|| unsafe {
            if is_sparse { fallback.alloc_zeroed(layout) } else { fallback.alloc(layout) }
        });
        if !destination.is_null() {
            // SAFETY: both blocks have `copy_len` bytes, and the caller gives up the old one.
            unsafe {
                if is_sparse {
                    preserve_errno(|| self.move_sparse_data(block, destination, copy_len));
                } else {
                    destination.copy_from_nonoverlapping(data, copy_len);
                }
                self.free(data);
            }
        }
        destination
    }

    fn try_resize(&'static self, block: Block, len: usize) -> bool {
        let (previous_len, end) = (block.len(), block.get_pages(len).end);
        if len <= previous_len {
            // Smaller reductions add up, since the length stays as it is.
            if len < previous_len - previous_len / 8 && end < block.get_pages(previous_len).end {
                self.notify_block_subscribers(block);
                self.reset_protection(block, end);
                self.truncate(block, end);
                block.set_len(len);
            }
            return true;
        }
        if len > block.capacity() {
            self.notify_block_subscribers(block);
            let extend = |table: &mut BlockTable| {
                self.fork_state.permits_allocation() && table.extend(block, end).is_some()
            };
            if self.with_table(extend) != Some(true) {
                return false;
            }
        }
        block.set_len(len);
        self.populate(len, &(block.get_pages(previous_len).end..end));
        true
    }

    /// Copies the touched pages, and purges them as it goes so that the data is never resident
    /// twice.
    ///
    /// # Safety
    /// `destination` must be `len` zero bytes, and the data of `block` must not be used again.
    unsafe fn move_sparse_data(&'static self, block: Block, destination: *mut u8, len: usize) {
        const STEP_LEN: usize = 16 << 20;
        self.notify_block_subscribers(block);
        let (segment, start) = self.segments.resolve_address(block.data().addr());
        let (offsets, mut pages) = (start..start + len, RangeSet::default());
        pages.insert(round_outward(&offsets));
        for range in segment.list_data_ranges(&pages) {
            for step_start in range.clone().step_by(STEP_LEN) {
                let step = intersect(&(step_start..range.end.min(step_start + STEP_LEN)), &offsets);
                // SAFETY: `step` is within the first `len` bytes of the data.
                unsafe {
                    let source = block.data().add(step.start - start);
                    destination
                        .add(step.start - start)
                        .copy_from_nonoverlapping(source, step.len());
                    segment.purge(round_inward(&step));
                }
            }
        }
    }

    /// Has the effect of `MADV_DONTNEED` on private memory, which on shared memory would keep the
    /// data. Returns false, and does nothing, unless `span` is page-aligned and shared by this heap.
    ///
    /// # Safety
    /// The pages must be allocated, and nothing may depend on their contents.
    pub unsafe fn discard(&'static self, span: Span) -> bool {
        if !self.is_shared(span.start()) || self.segments.locate_span(span).is_none() {
            return false;
        }
        let pages = round_outward(&get_address_range(span));
        if pages.start != span.start().addr() {
            return false;
        }
        preserve_errno(|| {
            self.notify_subscribers(&pages);
            // SAFETY: the caller owns the pages, and gives up their contents.
            unsafe {
                match self.with_table(|table| table.is_commit_strict()) {
                    Some(false) => self.segments.purge(&pages),
                    // Allocated pages must stay committed.
                    _ => span.start().write_bytes(0, pages.len()),
                }
            }
        });
        true
    }

    /// Returns all free pages to the system, and returns whether there were any.
    pub fn trim(&'static self) -> bool {
        if self.segments.iter().next().is_none() || self.fork_state.is_inherited() {
            return false;
        }
        preserve_errno(|| {
            self.cpu_caches.drain().for_each(|block| self.free_to_table(block));
            self.with_table(|table| table.flush_cache(&(0..0)) > 0) == Some(true)
        })
    }
}
