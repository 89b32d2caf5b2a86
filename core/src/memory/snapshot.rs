//! Library memory across `fork`.
//!
//! A shared mapping has no copy-on-write. So before the fork, the parent copies the resident pages
//! of the private blocks that it holds to anonymous memory, which the child moves to their
//! addresses. `posix_spawn` and `vfork` run no fork handlers, and so copy nothing.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};
use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{pread, retry_on_intr};

use super::available::read_available_len;
use super::heap::Heap;
use super::ranges::{RangeSet, enclose, round_outward};
use super::{Arena, Segment};
use crate::Span;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// The bytes that are copied between two checks of the available memory.
const COPY_STEP_LEN: usize = 64 << 20;

static ARENAS: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());

thread_local! {
    /// Without a destructor, so that it is usable in exit handlers.
    static PENDING_FORK: Cell<Option<ManuallyDrop<PendingFork>>> = const { Cell::new(None) };
}

/// The locks and snapshots that the forking thread holds between the handlers.
struct PendingFork {
    arenas: Vec<ArenaSnapshot>,
    _registry: MutexGuard<'static, Vec<Weak<Arena>>>,
}

struct ArenaSnapshot {
    segments: Vec<SegmentSnapshot>,
    /// Borrows from `arena`, so it is declared, and dropped, before that.
    heap: MutexGuard<'static, Heap>,
    arena: Arc<Arena>,
}

/// All ranges are offsets in `segment`.
pub(super) struct SegmentSnapshot {
    segment: Arc<Segment>,
    /// Encloses the pages of all private blocks.
    private_pages: Range<usize>,
    /// The contents of `private_pages`, unless memory for them is lacking.
    copy: Option<MmapMut>,
    shared_pages: RangeSet,
}

pub(super) fn register_arena(arena: &Arc<Arena>) {
    crate::fork::install_handlers();
    let mut registry = ARENAS.lock().unwrap_or_else(PoisonError::into_inner);
    registry.retain(|arena| arena.strong_count() > 0);
    registry.push(Arc::downgrade(arena));
}

pub(crate) fn prepare_fork() {
    let registry = ARENAS.lock().unwrap_or_else(PoisonError::into_inner);
    let arenas = registry.iter().filter_map(Weak::upgrade).map(ArenaSnapshot::capture).collect();
    PENDING_FORK.set(Some(ManuallyDrop::new(PendingFork { arenas, _registry: registry })));
}

pub(crate) fn resume_parent() {
    let Some(fork) = PENDING_FORK.take().map(ManuallyDrop::into_inner) else { return };
    fork.arenas.iter().flat_map(|arena| &arena.segments).for_each(SegmentSnapshot::resume_parent);
}

pub(crate) fn resume_child() {
    let Some(fork) = PENDING_FORK.take().map(ManuallyDrop::into_inner) else { return };
    fork.arenas.into_iter().for_each(ArenaSnapshot::install);
}

impl ArenaSnapshot {
    fn capture(arena: Arc<Arena>) -> Self {
        // SAFETY: the guard is stored with `arena`, and is dropped before it.
        let heap = unsafe { &*Arc::as_ptr(&arena) }.lock_heap();
        let capture =
            |segment| SegmentSnapshot::capture(segment, heap.iterate_held_blocks(segment));
        Self { segments: arena.list_segments().iter().map(capture).collect(), heap, arena }
    }

    fn install(mut self) {
        self.segments.into_iter().for_each(SegmentSnapshot::install);
        self.heap.discard_free_memory();
        // Its destructor would unmap ranges that the child has not inherited, and may have reused.
        std::mem::forget(self.arena);
    }
}

impl SegmentSnapshot {
    /// `blocks` are those that the child needs, and whether it shares each.
    pub(super) fn capture(
        segment: &Arc<Segment>,
        blocks: impl Iterator<Item = (Span, bool)>,
    ) -> Self {
        let (mut private, mut shared_pages) = (RangeSet::default(), RangeSet::default());
        for (block, is_shared) in blocks {
            let offset = segment.get_offset(block);
            let pages = round_outward(&(offset..offset + block.len()));
            if is_shared { &mut shared_pages } else { &mut private }.insert(pages);
        }
        let private_pages = private.iter().fold(0..0, enclose);
        let copy = copy_ranges(segment, &segment.list_data_ranges(&private), &private_pages);
        // Otherwise another library's child handler could map something into the vacant range.
        let _ = segment.mapping().set_inheritable(true);
        Self { segment: Arc::clone(segment), private_pages, copy, shared_pages }
    }

    pub(super) fn resume_parent(&self) {
        let _ = self.segment.mapping().set_inheritable(false);
    }

    /// Replaces the child's mapping of the segment.
    pub(super) fn install(self) {
        let span = self.segment.span();
        // With -1, the calls that need the file fail.
        let file = self.segment.get_verified_file().map_or(-1, |file| file.as_raw_fd());
        self.segment.mark_inherited();
        self.map_fixed(&(0..span.len()), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
        let is_moved = self.copy.as_ref().is_some_and(|copy| {
            let destination = span.start().wrapping_add(self.private_pages.start);
            let (source, len) = (copy.as_ptr().cast_mut().cast(), copy.len());
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the destination is in the segment's range, and `copy` is forgotten on
            // success.
            unsafe { libc::mremap(source, len, len, flags, destination) != libc::MAP_FAILED }
        });
        if !is_moved && !self.private_pages.is_empty() {
            // The child's writes stay private, but pages that it has not written show the parent's.
            self.map_fixed(&self.private_pages, READ_WRITE, MAP_PRIVATE, file);
        }
        for pages in self.shared_pages.iter() {
            self.map_fixed(&pages, READ_WRITE, MAP_SHARED, file);
        }
        // The descriptor would keep the parent's pages and its slot lock after the parent has
        // exited.
        if let Ok(placeholder) = eventfd(0, EventfdFlags::CLOEXEC) {
            // SAFETY: `file` stays open and owned by the segment, which is inherited and so unused.
            unsafe { libc::dup3(placeholder.as_raw_fd(), file, libc::O_CLOEXEC) };
        }
        if is_moved {
            std::mem::forget(self.copy);
        }
    }

    /// If this fails, the child faults on `pages`. A fork handler cannot report an error.
    fn map_fixed(&self, pages: &Range<usize>, protection: i32, flags: i32, file: RawFd) {
        let start = self.segment.span().start().wrapping_add(pages.start).cast();
        let flags = flags | libc::MAP_FIXED | MAP_NORESERVE;
        // SAFETY: the range is the segment's, and the child's only thread does not access it
        // meanwhile.
        unsafe { libc::mmap(start, pages.len(), protection, flags, file, pages.start as _) };
    }
}

/// An anonymous mapping for `bounds`, in which only `ranges` are populated.
fn copy_ranges(
    segment: &Segment,
    ranges: &[Range<usize>],
    bounds: &Range<usize>,
) -> Option<MmapMut> {
    if bounds.is_empty() {
        return None;
    }
    let (mut remaining_len, mut unchecked_len) = (ranges.iter().map(Range::len).sum::<usize>(), 0);
    let mut copy = MmapOptions::new().len(bounds.len()).no_reserve_swap().map_anon().ok()?;
    // Transparent huge pages would multiply the size of a sparse copy.
    let _ = copy.advise(Advice::NoHugePage);
    // The program may have protected pages of the original mapping.
    let duplicate = match segment.get_verified_file() {
        Some(_) => None,
        None => Some(segment.mapping().duplicate().ok()?),
    };
    let read = |destination: &mut [u8], offset: usize| match &duplicate {
        // Unlike loads, `pread` does not race with other threads' stores, and commits no page.
        None => retry_on_intr(|| pread(segment.file(), &mut *destination, offset as u64)).ok(),
        Some(mapping) => {
            let source = mapping.span().split(offset).1.split(destination.len()).0;
            // SAFETY: `source` is mapped, and no longer than `destination`. Nothing depends on the
            // values of bytes that another thread is writing.
            unsafe { source.copy_to(destination.as_mut_ptr()) };
            Some(source.len())
        }
    };
    for range in ranges {
        let mut offset = range.start;
        while offset < range.end {
            if unchecked_len == 0 {
                // Ranks tend to fork together, so each keeps checking while the others copy too.
                unchecked_len = remaining_len.min(COPY_STEP_LEN);
                if read_available_len()
                    .is_some_and(|available| remaining_len + unchecked_len > available)
                {
                    return None;
                }
            }
            let destination =
                &mut copy[offset - bounds.start..][..unchecked_len.min(range.end - offset)];
            match read(destination, offset)? {
                // The file ends within its last page.
                0 => break,
                len => {
                    (offset, remaining_len, unchecked_len) =
                        (offset + len, remaining_len - len, unchecked_len - len)
                }
            }
        }
    }
    Some(copy)
}
