//! An arena's mutable state: the blocks that are allocated or held, and the cache of free pages.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::free_list::{FreeList, Placement};
use super::holders::{HOLDER_SET_LEN, HolderSet, SegmentHeader};
use super::owned::OwnedSegments;
use super::ranges::{get_address_range, round_inward};
use super::{FreeNotifier, Segment};
use crate::Span;

/// The most bytes of free pages that stay resident. It is also the largest block that glibc's
/// `malloc` reuses without a system call.
pub(super) const MAX_CACHED_LEN: usize = 32 << 20;
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Heap {
    free_list: FreeList,
    /// By address: every allocated block of this arena, and the blocks of others that it holds.
    blocks: BTreeMap<usize, BlockState>,
    /// How many of this arena's blocks are exported. Without any, a scan is skipped.
    exported_count: usize,
    scan_schedule: Option<ScanSchedule>,
}

struct BlockState {
    /// Without the holder set that follows it.
    len: usize,
    /// The number of `Block` values. While it is nonzero, this arena counts as one holder.
    reference_count: u32,
    /// Whether the holder set is initialized.
    is_exported: bool,
    /// Whether a forked child shares it instead of getting a copy.
    is_shared: bool,
    /// Notified when it is freed.
    notifiers: Vec<Weak<FreeNotifier>>,
}

/// When to scan for abandoned slots. A dead importer's lock can outlast its connection, so scans
/// repeat with exponential backoff.
struct ScanSchedule {
    last_peer_exit: Instant,
    next_scan: Instant,
}

impl Heap {
    pub(super) fn add_memory(&mut self, span: Span) {
        self.free_list.add_memory(get_address_range(span));
    }

    /// Allocates `len` bytes, followed by space for a holder set, and counts one reference.
    pub(super) fn allocate(
        &mut self,
        len: usize,
        alignment: usize,
        is_shared: bool,
    ) -> Option<Placement> {
        let placement = self.free_list.allocate(len + HOLDER_SET_LEN, alignment)?;
        self.blocks.insert(placement.start, BlockState::new(len, false, is_shared));
        Some(placement)
    }

    pub(super) fn export(&mut self, segment: &Segment, block: Span) {
        if !segment.is_inherited()
            && let Some(state) = self.blocks.get_mut(&block.start().addr())
            && !std::mem::replace(&mut state.is_exported, true)
        {
            get_holder_set(segment, block).initialize(state.is_shared);
            self.exported_count += 1;
        }
    }

    /// Counts a reference to a block from a peer's descriptor. Returns `None` if it is not
    /// exported.
    pub(super) fn add_reference(&mut self, segment: &Segment, block: Span) -> Option<()> {
        let holders = HolderSet::from_block(segment, block)?;
        match self.blocks.entry(block.start().addr()) {
            Entry::Occupied(entry) => {
                let state = entry.into_mut();
                (state.is_exported && state.len == block.len()).then_some(())?;
                (state.reference_count > 0 || holders.try_insert(None)).then_some(())?;
                state.reference_count += 1;
            }
            Entry::Vacant(entry) => {
                (segment.is_imported() && holders.try_insert(segment.slot())).then_some(())?;
                entry.insert(BlockState::new(block.len(), true, holders.is_shared()));
            }
        }
        Some(())
    }

    /// Returns whether that was the last reference on any rank. If so, the caller must free the
    /// block. For an inherited block, only this process's references count.
    pub(super) fn remove_reference(&mut self, segment: &Segment, block: Span) -> bool {
        let Entry::Occupied(mut entry) = self.blocks.entry(block.start().addr()) else {
            unreachable!("a block stays in the table while it has a reference");
        };
        entry.get_mut().reference_count -= 1;
        let BlockState { reference_count: 0, is_exported, .. } = *entry.get() else { return false };
        if segment.is_imported() || segment.is_inherited() {
            entry.remove();
        }
        segment.is_inherited()
            || !is_exported
            || get_holder_set(segment, block).remove(segment.slot())
    }

    /// For a forked child, which must allocate from new segments: the free memory is the parent's.
    pub(super) fn discard_free_memory(&mut self) {
        self.free_list = FreeList::default();
    }

    /// Frees a block of this arena that nobody holds. If `is_purged`, its whole pages are not
    /// resident.
    pub(super) fn free(&mut self, segments: &OwnedSegments, block: Span, is_purged: bool) {
        let range = get_address_range(block);
        let Some(state) = self.blocks.remove(&range.start) else { return };
        self.exported_count -= usize::from(state.is_exported);
        // Before the address can be reused, so that no RDMA registration of purged pages is found
        // again.
        for notifier in state.notifiers.iter().filter_map(Weak::upgrade) {
            notifier.push(block.address());
        }
        let purged_pages = if is_purged { round_inward(&range) } else { 0..0 };
        self.free_list.free(&(range.start..range.end + HOLDER_SET_LEN), &purged_pages);
        if self.free_list.cached_len() > MAX_CACHED_LEN {
            // Flushing the whole cache takes few system calls, and needs no record of each page's
            // age.
            self.flush_cache(segments, &if block.len() < MAX_CACHED_LEN { range } else { 0..0 });
        }
    }

    /// Returns the free pages outside `retained` to the system.
    #[cold]
    pub(super) fn flush_cache(&mut self, segments: &OwnedSegments, retained: &Range<usize>) {
        for pages in self.free_list.evict_except(retained).iter() {
            // SAFETY: the pages are free, and the heap's lock keeps them so.
            unsafe { segments.purge(&pages) };
        }
    }

    /// Frees the blocks that importers have returned, and if a scan is due, those of dead
    /// importers.
    pub(super) fn collect_remote_frees(&mut self, segments: &OwnedSegments) {
        segments.iter().for_each(|segment| self.drain_remote_frees(segments, segment));
        if self.scan_schedule.as_mut().is_some_and(|schedule| schedule.advance(Instant::now())) {
            self.reclaim_abandoned_blocks(segments);
        }
    }

    fn drain_remote_frees(&mut self, segments: &OwnedSegments, segment: &Segment) {
        let mut offset = get_header(segment).take_remote_frees();
        while offset != 0
            && let start = segment.span().start().wrapping_add(offset)
            && let Some(&BlockState { len, reference_count: 0, .. }) =
                self.blocks.get(&start.addr())
            && let block = Span::new(start, len)
            && let Some(holders) = HolderSet::from_block(segment, block)
        {
            let (next_offset, is_purged) = holders.read_link();
            self.free(segments, block, is_purged);
            offset = next_offset;
        }
    }

    pub(super) fn record_peer_exit(&mut self) {
        let now = Instant::now();
        self.scan_schedule = Some(ScanSchedule { last_peer_exit: now, next_scan: now });
    }

    /// Removes the importers that have exited from all holder sets.
    #[cold]
    pub(super) fn reclaim_abandoned_blocks(&mut self, segments: &OwnedSegments) {
        if self.exported_count == 0 {
            return;
        }
        for segment in segments.iter() {
            let slots = get_header(segment).list_abandoned_slots(segment);
            if slots.is_empty() {
                continue;
            }
            // These importers can push no more, and what they have pushed must not be freed twice.
            self.drain_remote_frees(segments, segment);
            let is_abandoned = |&block: &Span| {
                slots.iter().any(|&slot| get_holder_set(segment, block).remove_abandoned(slot))
            };
            let exported = self.iterate_blocks(segment).filter(|(_, state)| state.is_exported);
            let abandoned: Vec<_> = exported.map(|(block, _)| block).filter(is_abandoned).collect();
            for block in abandoned {
                // Also detaches the pages from any RDMA registration that the kernel has yet to
                // destroy.
                // SAFETY: the block has no holder, and the heap's lock keeps it from being reused.
                unsafe { segment.purge(segment.get_whole_pages(block)) };
                self.free(segments, block, true);
            }
            slots.into_iter().for_each(|slot| get_header(segment).release_slot(slot));
        }
    }

    /// The block that contains all of `span`. `notifier` is notified when it is freed.
    pub(super) fn subscribe_to_free(
        &mut self,
        span: Span,
        notifier: &Arc<FreeNotifier>,
    ) -> Option<Span> {
        let (&start, state) = self.blocks.range_mut(..=span.start().addr()).next_back()?;
        let block = Span::new(span.start().with_addr(start), state.len);
        block.part(span.start().addr() - start, span.len())?;
        if state.notifiers.iter().all(|known| known.as_ptr() != Arc::as_ptr(notifier)) {
            state.notifiers.push(Arc::downgrade(notifier));
        }
        Some(block)
    }

    /// The blocks of `segment` that this process references, and whether a forked child shares
    /// each.
    pub(super) fn iterate_held_blocks(
        &self,
        segment: &Segment,
    ) -> impl Iterator<Item = (Span, bool)> {
        let held = self.iterate_blocks(segment).filter(|(_, state)| state.reference_count > 0);
        held.map(|(block, state)| (block, state.is_shared))
    }

    fn iterate_blocks(&self, segment: &Segment) -> impl Iterator<Item = (Span, &BlockState)> {
        let span = segment.span();
        let blocks = self.blocks.range(get_address_range(span));
        blocks.map(move |(&start, state)| {
            (Span::new(span.start().with_addr(start), state.len), state)
        })
    }
}

impl BlockState {
    fn new(len: usize, is_exported: bool, is_shared: bool) -> Self {
        Self { len, reference_count: 1, is_exported, is_shared, notifiers: Vec::new() }
    }
}

impl ScanSchedule {
    /// Returns whether a scan is due at `now`, and if so schedules the next.
    fn advance(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_scan;
        if is_due {
            self.next_scan = now + (now - self.last_peer_exit).min(MAX_SCAN_INTERVAL);
        }
        is_due
    }
}

pub(super) fn get_header(segment: &Segment) -> &SegmentHeader {
    SegmentHeader::from_segment(segment).expect("an arena's segments have a header")
}

pub(super) fn get_holder_set(segment: &Segment, block: Span) -> &HolderSet {
    HolderSet::from_block(segment, block).expect("a block in the table has a holder set")
}
