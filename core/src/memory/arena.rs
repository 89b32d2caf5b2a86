use std::alloc::Layout;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use super::block::Block;
use super::free_list::Placement;
use super::heap::{Heap, MAX_CACHED_LEN, get_header, get_holder_set};
use super::holders::HOLDER_SET_LEN;
use super::imported::ImportedSegments;
use super::limits::CommitPolicy;
use super::owned::OwnedSegments;
use super::ranges::{get_address_range, intersect};
use super::shared_heap::interface;
use super::{Buffer, BufferDescriptor, FreeNotifier, Segment, snapshot};
use crate::{Error, ErrorKind, Rank, RemoteKey, Result, Span};

const CACHE_LINE: usize = 64;
/// Once importers have returned this many bytes of a segment that its owner has not collected, they
/// purge further blocks themselves: the owner may never allocate again.
const MAX_REMOTE_FREE_LEN: usize = MAX_CACHED_LEN / 2;

/// A rank's library memory: a growing list of shared segments, and an allocator over them.
///
/// Pages are committed on first touch. Up to 32 MiB of freed pages stay resident for reuse.
pub struct Arena {
    owned: OwnedSegments,
    /// Modified only under the lock of `heap`, which a fork holds.
    imported: ImportedSegments,
    heap: Mutex<Heap>,
    commit_policy: CommitPolicy,
    /// The preferred NUMA node of this rank's shared memory.
    pub numa_node: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum AllocationKind {
    Zeroed,
    Unzeroed,
    /// Zeroed, and on pages of its own, which a forked child shares.
    Shared,
}

impl Arena {
    /// An empty arena, whose segments prefer `numa_node`.
    pub fn new(numa_node: Option<u32>) -> Arc<Self> {
        Self::with_commit_policy(numa_node, CommitPolicy::query_system())
    }

    pub(super) fn with_commit_policy(
        numa_node: Option<u32>,
        commit_policy: CommitPolicy,
    ) -> Arc<Self> {
        let (owned, imported, heap) =
            (OwnedSegments::new(), ImportedSegments::default(), Mutex::default());
        let arena = Arc::new(Self { owned, imported, heap, commit_policy, numa_node });
        snapshot::register_arena(&arena);
        interface::connect_preloaded_heap();
        arena
    }

    /// Whether shared memory must be [committed](Segment::commit) before use, since a page fault
    /// could raise SIGBUS.
    pub fn needs_commit(&self) -> bool {
        self.commit_policy.is_strict()
    }

    /// `len` zeroed elements, aligned to a cache line.
    ///
    /// # Errors
    /// `OutOfMemory` if the size exceeds the node's memory or a resource limit. `System` if a new
    /// segment cannot be created for another reason, such as a lack of file descriptors.
    pub fn alloc<T: Pod>(self: &Arc<Self>, len: usize) -> Result<Buffer<T>> {
        self.allocate_buffer(len, AllocationKind::Zeroed)
    }

    /// [`alloc`](Arena::alloc) without zeroing: the elements may have the values of a freed buffer.
    pub fn alloc_unzeroed<T: Pod>(self: &Arc<Self>, len: usize) -> Result<Buffer<T>> {
        self.allocate_buffer(len, AllocationKind::Unzeroed)
    }

    /// [`alloc`](Arena::alloc) for a shared window, which a holder's forked child shares too.
    pub fn alloc_shared<T: Pod>(self: &Arc<Self>, len: usize) -> Result<Buffer<T>> {
        self.allocate_buffer(len, AllocationKind::Shared)
    }

    fn allocate_buffer<T: Pod>(
        self: &Arc<Self>,
        len: usize,
        kind: AllocationKind,
    ) -> Result<Buffer<T>> {
        let layout = Layout::array::<T>(len).ok().and_then(|layout| pad_layout(layout, kind));
        let layout = layout.ok_or_else(|| {
            let message = format_args!(
                "cannot allocate {len} elements of {} bytes: the size overflows",
                size_of::<T>()
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        Ok(Buffer::new(self.allocate_block(layout, kind)?, 0, len))
    }

    fn allocate_block(self: &Arc<Self>, layout: Layout, kind: AllocationKind) -> Result<Block> {
        self.commit_policy.check_len(layout.size())?;
        let mut heap = self.lock_heap();
        let Placement { start, dirty, has_fresh_pages } =
            self.find_placement(&mut heap, layout, kind == AllocationKind::Shared)?;
        let (segment, offset) = self.owned.resolve_address(start);
        let span = segment.span().part(offset, layout.size()).expect("the block is in the segment");
        // Under the lock, since a neighboring block may rely on a page that is committed here.
        if has_fresh_pages
            && self.needs_commit()
            && let Err(error) = segment.commit(offset, span.len() + HOLDER_SET_LEN)
        {
            heap.free(&self.owned, span, false);
            // Only committed pages may stay cached.
            heap.flush_cache(&self.owned, &(0..0));
            return Err(error);
        }
        drop(heap);
        if kind != AllocationKind::Unzeroed {
            // SAFETY: the bytes are in the block, which has just been allocated.
            unsafe { self.owned.zero(&intersect(&dirty, &get_address_range(span))) };
        }
        Ok(Block::new(self, Arc::clone(segment), span, false))
    }

    fn find_placement(
        &self,
        heap: &mut Heap,
        layout: Layout,
        is_shared: bool,
    ) -> Result<Placement> {
        let allocate = |heap: &mut Heap| heap.allocate(layout.size(), layout.align(), is_shared);
        heap.collect_remote_frees(&self.owned);
        if let Some(placement) = allocate(heap) {
            return Ok(placement);
        }
        // An importer may have exited without this rank being notified.
        heap.reclaim_abandoned_blocks(&self.owned);
        if let Some(placement) = allocate(heap) {
            return Ok(placement);
        }
        let min_capacity = layout.size() + HOLDER_SET_LEN + layout.align();
        heap.add_memory(self.owned.grow(min_capacity, self.numa_node)?);
        Ok(allocate(heap).expect("the new segment fits the block at any alignment"))
    }

    /// Ends one reference to `block`, and frees the block if no rank has another.
    pub(super) fn release_block(&self, segment: &Segment, block: Span) {
        let mut heap = self.lock_heap();
        if !heap.remove_reference(segment, block) {
            return;
        }
        if segment.is_inherited() {
            // SAFETY: this process has no reference left, and the parent's memory is unaffected.
            return unsafe { segment.unmap_pages(&segment.get_whole_pages(block)) };
        }
        if segment.is_imported() {
            drop(heap);
            let (header, pages) = (get_header(segment), segment.get_whole_pages(block));
            let is_purged =
                !pages.is_empty() && header.add_remote_free_len(pages.len()) > MAX_REMOTE_FREE_LEN;
            if is_purged {
                // SAFETY: the block has no holder, and its owner cannot reuse it before the push.
                unsafe { segment.purge(pages) };
            }
            let holders = get_holder_set(segment, block);
            return header.push_remote_free(segment.get_offset(block), holders, is_purged);
        }
        let is_purged = block.len() >= MAX_CACHED_LEN;
        if is_purged {
            // This takes time in proportion to the block, so other threads must not wait for it.
            drop(heap);
            // SAFETY: the block has no holder, and is not in the free list yet.
            unsafe { segment.purge(segment.get_whole_pages(block)) };
            heap = self.lock_heap();
        }
        heap.collect_remote_frees(&self.owned);
        heap.free(&self.owned, block, is_purged);
    }

    /// Takes ownership of the first `len` bytes of the buffer that `descriptor` identifies.
    /// `sender` is `None` for this rank. Returns `None` if the segment is not mapped, or if the
    /// bytes are not whole, aligned elements of `T`.
    ///
    /// # Safety
    /// The sender must hold the buffer during the call, or have exited while holding it, and must
    /// never access it again.
    pub unsafe fn import_buffer<T: Pod>(
        self: &Arc<Self>,
        sender: Option<Rank>,
        descriptor: &BufferDescriptor,
        len: usize,
    ) -> Option<Buffer<T>> {
        let segment = match sender {
            Some(sender) => self.find_segment_sent_by(sender, descriptor.segment_id),
            None => self.find_segment(descriptor.segment_id),
        }?;
        let block = segment.span().part(descriptor.block_offset, descriptor.block_len)?;
        let span = block.part(descriptor.offset, len)?;
        let count = len.checked_div(size_of::<T>()).filter(|count| count * size_of::<T>() == len);
        let count = count.filter(|_| span.start().cast::<T>().is_aligned())?;
        self.lock_heap().add_reference(&segment, block)?;
        Some(Buffer::new(Block::new(self, segment, block, true), descriptor.offset, count))
    }

    /// The owned or imported segment with this `id`.
    pub fn find_segment(&self, id: u64) -> Option<Arc<Segment>> {
        let owned = self.owned.iter().find(|segment| segment.id() == id);
        owned.cloned().or_else(|| self.imported.get(id))
    }

    /// Segment `id`, if `sender` has sent it. Only then do the blocks that `sender` holds in it
    /// stay allocated until [`release_peer`](Arena::release_peer), even if it dies.
    pub fn find_segment_sent_by(&self, sender: Rank, id: u64) -> Option<Arc<Segment>> {
        self.imported.get_sent_by(sender, id)
    }

    /// Maps a segment that `sender` has sent. If that fails, its buffers are copied instead.
    pub fn import_segment(&self, sender: Rank, id: u64, file: OwnedFd) {
        let _heap = self.lock_heap();
        self.imported.insert(sender, id, file, self.find_segment(id));
    }

    /// Records that `peer` is disconnected, and that this rank will not access its buffers again.
    pub fn release_peer(&self, peer: Rank) {
        let mut heap = self.lock_heap();
        self.imported.remove_sender(peer);
        heap.record_peer_exit();
    }

    /// Frees the blocks that other ranks have dropped or have died with, as each allocation does.
    pub fn collect_remote_frees(&self) {
        self.lock_heap().collect_remote_frees(&self.owned);
    }

    /// The index of the owned segment that contains all of `span`, and the offset in it. The
    /// segments of the process's shared heap count as owned.
    #[inline]
    pub fn locate_span(&self, span: Span) -> Option<(usize, usize)> {
        let borrow = || interface::has_heap().then(|| self.borrow_heap_segment(span))?;
        self.owned.locate_span(span).or_else(borrow)
    }

    #[inline(never)]
    fn borrow_heap_segment(&self, span: Span) -> Option<(usize, usize)> {
        self.owned.push(interface::find_segment(span)?)?;
        self.owned.locate_span(span)
    }

    /// Whether `span` is library memory, either allocated by this rank or imported.
    #[inline]
    pub fn contains(&self, span: Span) -> bool {
        self.locate_span(span).is_some() || self.imported.locate_span(span).is_some()
    }

    /// The shared-memory key by which local peers access `span`. The first word is the segment: its
    /// index plus 1 if it is owned, or its id if it is imported. The second is the segment's
    /// address in this process. Both are zero for memory outside the arena.
    #[inline]
    pub fn pack_remote_key(&self, span: Span) -> RemoteKey {
        let address = span.address();
        let encode_key = |(index, offset)| [index as u64 + 1, address - offset as u64];
        RemoteKey {
            address,
            key: self
                .locate_span(span)
                .map(encode_key)
                .or_else(|| self.imported.locate_span(span))
                .unwrap_or_default(),
        }
    }

    /// The owned allocation that contains all of `span`. `notifier` is notified when it is freed.
    pub fn subscribe_to_free(&self, span: Span, notifier: &Arc<FreeNotifier>) -> Option<Span> {
        if self.get_segment(self.locate_span(span)?.0).is_borrowed() {
            return interface::subscribe_to_free(span, notifier);
        }
        self.lock_heap().subscribe_to_free(span, notifier)
    }

    /// The owned segment at `index`, which comes from [`locate_span`](Arena::locate_span).
    pub fn get_segment(&self, index: usize) -> &Arc<Segment> {
        self.owned.get(index)
    }

    /// The segments that this process has created or imported.
    pub(super) fn list_segments(&self) -> Vec<Arc<Segment>> {
        self.owned.iter().cloned().chain(self.imported.list_imported()).collect()
    }

    pub(super) fn lock_heap(&self) -> MutexGuard<'_, Heap> {
        self.heap.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // Peers keep the segments mapped, and with them the cached pages.
        self.lock_heap().flush_cache(&self.owned, &(0..0));
    }
}

/// Pads to whole cache lines, to avoid false sharing, or to whole pages if at least a page long.
fn pad_layout(layout: Layout, kind: AllocationKind) -> Option<Layout> {
    let page_size = rustix::param::page_size();
    let has_own_pages = layout.size() >= page_size || kind == AllocationKind::Shared;
    let align = if has_own_pages { page_size } else { CACHE_LINE }.max(layout.align());
    Layout::from_size_align(layout.size().max(1).checked_next_multiple_of(align)?, align).ok()
}
