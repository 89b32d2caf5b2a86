//! The shared heap's state under its lock: the allocated blocks, and the free pages.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;

use rustix::param::page_size;

use super::block::{Block, compute_geometry};
use super::collapser::PendingHugePages;
use super::huge_pages::{HugePagePolicy, select_huge_pages};
use super::interface::Subscriber;
use crate::Span;
use crate::memory::free_list::{FreeList, Placement};
use crate::memory::heap::MAX_CACHED_LEN as INITIAL_CACHE_LIMIT;
use crate::memory::holders::HEADER_LEN as SEGMENT_HEADER_LEN;
use crate::memory::limits::CommitPolicy;
use crate::memory::mapping::HUGE_PAGE_LEN;
use crate::memory::owned::OwnedSegments;
use crate::memory::ranges::{get_address_range, round_inward};

const MAX_CACHE_LIMIT: usize = 256 << 20;

/// In cache lines. It keeps consecutive blocks far apart within a page, since a load stalls on an
/// earlier store to the same page offset.
const COLOR_STEP: usize = 23;

pub(super) struct BlockTable {
    segments: &'static OwnedSegments,
    free_list: FreeList,
    /// By the address of the data.
    blocks: BTreeMap<usize, BlockEntry>,
    cache_limit: CacheLimit,
    commit_policy: CommitPolicy,
    pub(super) huge_page_policy: HugePagePolicy,
    pub(super) pending_huge_pages: PendingHugePages,
    color: usize,
}

struct BlockEntry {
    block: Block,
    pages: Range<usize>,
    subscribers: Vec<Subscriber>,
}

/// The most bytes of free pages that stay resident. It grows by the bytes that were purged and then
/// needed again, so a loop over the same allocations soon makes no system call.
struct CacheLimit {
    limit: usize,
    purged_len: usize,
}

impl CacheLimit {
    fn record_fresh_pages(&mut self, len: usize) {
        let refaulted_len = len.min(self.purged_len);
        self.purged_len -= refaulted_len;
        self.limit = MAX_CACHE_LIMIT.min(self.limit + refaulted_len);
    }
}

impl BlockTable {
    pub(super) fn new(segments: &'static OwnedSegments) -> Self {
        let commit_policy = CommitPolicy::query_system();
        Self {
            segments,
            free_list: FreeList::default(),
            blocks: BTreeMap::new(),
            cache_limit: CacheLimit { limit: INITIAL_CACHE_LIMIT, purged_len: 0 },
            huge_page_policy: HugePagePolicy::query_system(),
            pending_huge_pages: PendingHugePages::default(),
            commit_policy,
            color: 0,
        }
    }

    pub(super) fn is_commit_strict(&self) -> bool {
        self.commit_policy.is_strict()
    }

    /// Returns a block, and a range that contains all of its nonzero bytes. `on_new_segment` is
    /// called if the heap grows.
    pub(super) fn allocate(
        &mut self,
        layout: Layout,
        on_new_segment: impl FnOnce(Span),
    ) -> Option<(Block, Range<usize>)> {
        self.commit_policy.check_len(layout.size().max(layout.align())).ok()?;
        self.color = self.color.wrapping_add(COLOR_STEP);
        let (len, offset) = compute_geometry(layout, self.color);
        let alignment = layout.align().max(page_size());
        let allocate = |list: &mut FreeList| list.allocate_with_prefix(len, alignment, page_size());
        let placement = allocate(&mut self.free_list).or_else(|| {
            let min_len = (len + alignment + page_size()).next_multiple_of(HUGE_PAGE_LEN);
            let memory = self.segments.grow(min_len - SEGMENT_HEADER_LEN, None).ok()?;
            on_new_segment(memory);
            self.free_list.add_memory(round_inward(&get_address_range(memory)));
            allocate(&mut self.free_list)
        })?;
        let pages = placement.start..placement.start + len;
        self.commit_pages(&pages, &placement)?;
        let segment_start = self.segments.resolve_address(pages.start).0.span().start();
        // SAFETY: the pages have just been allocated, and `offset` is a multiple of 64.
        let block =
            unsafe { Block::create(segment_start.with_addr(pages.start + offset), pages.end) };
        self.blocks
            .insert(block.data().addr(), BlockEntry { block, pages, subscribers: Vec::new() });
        Some((block, placement.dirty))
    }

    /// Accounts for `pages`, which were taken from the free list. They return to it on failure.
    fn commit_pages(&mut self, pages: &Range<usize>, placement: &Placement) -> Option<()> {
        if pages.len() <= super::process_heap::MAX_DENSE_LEN {
            self.cache_limit.record_fresh_pages(pages.len() - placement.dirty.len());
        }
        let (segment, offset) = self.segments.resolve_address(pages.start);
        if placement.has_fresh_pages
            && self.is_commit_strict()
            && segment.commit(offset, pages.len()).is_err()
        {
            self.free_list.free(pages, &(0..0));
            // Only committed pages may stay cached.
            self.flush_cache(&(0..0));
            return None;
        }
        Some(())
    }

    /// Extends `block` to the address `end`, if those pages are free.
    pub(super) fn extend(&mut self, block: Block, end: usize) -> Option<()> {
        let pages = self.get_entry(block).pages.end..end;
        self.commit_policy.check_len(end - block.data().addr()).ok()?;
        let placement = self.free_list.allocate_range(pages.clone())?;
        self.commit_pages(&pages, &placement)?;
        self.get_entry(block).pages.end = end;
        block.set_end(end);
        Some(())
    }

    /// Frees the pages of `block` from the address `end` on, which may be all of them. If
    /// `is_purged`, they are not resident.
    pub(super) fn truncate(&mut self, block: Block, end: usize, is_purged: bool) {
        let entry = self.get_entry(block);
        let pages = end..std::mem::replace(&mut entry.pages.end, end);
        if entry.pages.is_empty() {
            self.blocks.remove(&block.data().addr());
        } else {
            block.set_end(end);
        }
        if is_purged {
            self.pending_huge_pages.remove(&select_huge_pages(&pages));
        }
        self.free_list.free(&pages, &if is_purged { pages.clone() } else { 0..0 });
        if self.free_list.cached_len() > self.cache_limit.limit {
            let retained = if pages.len() < self.cache_limit.limit { pages } else { 0..0 };
            self.cache_limit.purged_len += self.flush_cache(&retained);
        }
    }

    /// Returns the free pages outside `retained` to the system, and returns their length.
    #[cold]
    pub(super) fn flush_cache(&mut self, retained: &Range<usize>) -> usize {
        let evicted = self.free_list.evict_except(retained);
        for pages in evicted.iter() {
            self.pending_huge_pages.remove(&select_huge_pages(&pages));
            // SAFETY: the pages are free, and the heap's lock keeps them so.
            unsafe { self.segments.purge(&pages) };
        }
        evicted.total_len()
    }

    fn get_entry(&mut self, block: Block) -> &mut BlockEntry {
        self.blocks.get_mut(&block.data().addr()).unwrap_or_else(|| abort_invalid_free())
    }

    /// Subscribes to the block that contains all of `span`, and returns its data.
    pub(super) fn subscribe_to_free(&mut self, span: Span, subscriber: Subscriber) -> Option<Span> {
        let (&start, entry) = self.blocks.range_mut(..=span.start().addr()).next_back()?;
        let data = Span::new(entry.block.data(), entry.pages.end - start);
        data.part(span.start().addr() - start, span.len())?;
        if !entry.subscribers.contains(&subscriber) {
            entry.subscribers.push(subscriber);
            entry.block.set_has_subscribers(true);
        }
        Some(data)
    }

    /// Ends the subscriptions to the blocks that overlap `addresses`. Returns each subscriber with
    /// the address of its block's data.
    pub(super) fn take_subscribers(
        &mut self,
        addresses: &Range<usize>,
    ) -> Vec<(Subscriber, usize)> {
        let mut subscribers = Vec::new();
        let entries = self.blocks.range_mut(..addresses.end).rev();
        for (&start, entry) in entries.take_while(|(_, entry)| entry.pages.end > addresses.start) {
            if !entry.subscribers.is_empty() {
                entry.block.set_has_subscribers(false);
                subscribers.extend(entry.subscribers.drain(..).map(|member| (member, start)));
            }
        }
        subscribers
    }

    /// The pages of each block, in ascending order.
    pub(super) fn list_pages(&self) -> Vec<Range<usize>> {
        self.blocks.values().map(|entry| entry.pages.clone()).collect()
    }
}

#[cold]
pub(super) fn abort_invalid_free() -> ! {
    eprintln!("farside: a pointer into the shared heap was freed twice, or was never allocated");
    std::process::abort()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn create_table() -> BlockTable {
        static SEGMENTS: [OwnedSegments; 2] = [const { OwnedSegments::new() }; 2];
        static NEXT_INDEX: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        BlockTable::new(&SEGMENTS[NEXT_INDEX.fetch_add(1, std::sync::atomic::Ordering::Relaxed)])
    }

    fn allocate(table: &mut BlockTable, len: usize) -> (Block, Range<usize>) {
        table.allocate(Layout::array::<u8>(len).unwrap(), drop).unwrap()
    }

    fn free(table: &mut BlockTable, block: Block) {
        table.truncate(block, block.get_pages(0).start, false);
    }

    #[test]
    fn the_cache_grows_to_hold_pages_that_are_needed_again() {
        let mut table = create_table();
        let dirty_lens = [(); 3].map(|()| {
            let (block, dirty) = allocate(&mut table, 48 * MIB);
            free(&mut table, block);
            dirty.len() / MIB
        });
        assert_eq!(dirty_lens, [0, 0, 48]);
    }

    #[test]
    fn a_block_extends_only_into_free_pages() {
        let mut table = create_table();
        let [(first, _), (second, _)] = [(); 2].map(|()| allocate(&mut table, MIB));
        let end = first.get_pages(3 * MIB).end;
        assert!(table.extend(first, end).is_none());
        free(&mut table, second);
        assert!(table.extend(first, end).is_some() && first.capacity() >= 3 * MIB);
        table.truncate(first, first.get_pages(MIB).end, false);
        assert_eq!(table.list_pages(), [first.get_pages(MIB)]);
    }
}
