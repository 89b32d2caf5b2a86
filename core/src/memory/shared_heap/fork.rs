//! The shared heap across `fork`.
//!
//! | State | Allocations | Frees |
//! |---|---|---|
//! | No fork in progress | From the heap | To the heap |
//! | A thread is between the fork handlers | From the fallback allocator | To the heap |
//! | A forked child, which has a [snapshot](crate::memory::snapshot) | From the fallback allocator | Unmap the pages |
//!
//! So a child never uses the table or a cache, and no lock is held across the fork. One that was
//! could deadlock with glibc, which locks its streams after the handlers have run.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::HEAP;
use super::lock::{get_thread_address, without_cancellation};
use crate::Span;
use crate::memory::Segment;
use crate::memory::ranges::{get_address_range, intersect};
use crate::memory::snapshot::SegmentSnapshot;
use crate::thread::BlockedSignals;

thread_local! {
    /// Without a destructor, so that it is usable in exit handlers.
    static PENDING_FORK: Cell<Option<ManuallyDrop<PendingFork>>> = const { Cell::new(None) };
}

pub(super) struct ForkState {
    /// The forks in progress. In a child it never returns to zero.
    fork_count: AtomicU32,
    /// The process that first forked.
    parent_pid: AtomicU32,
    is_child: AtomicBool,
}

impl ForkState {
    pub(super) const fn new() -> Self {
        Self {
            fork_count: AtomicU32::new(0),
            parent_pid: AtomicU32::new(0),
            is_child: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(super) fn permits_allocation(&self) -> bool {
        self.fork_count.load(Relaxed) == 0
    }

    /// Whether this process is a forked child, even if its fork handler has yet to run.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.fork_count.load(std::sync::atomic::Ordering::Acquire) != 0
            && (self.is_child.load(Relaxed) || std::process::id() != self.parent_pid.load(Relaxed))
    }
}

struct PendingFork {
    snapshots: Vec<SegmentSnapshot>,
    /// The address ranges to which the program has applied `mprotect`.
    protections: Vec<(Range<usize>, i32)>,
    /// A handler's writes would be missing from the snapshot, or in the child reach the parent.
    _blocked_signals: BlockedSignals,
}

pub(crate) fn prepare_fork() {
    let state = &HEAP.fork_state;
    let is_inherited = state.is_inherited();
    if !is_inherited {
        state.parent_pid.store(std::process::id(), Relaxed);
    }
    state.fork_count.fetch_add(1, std::sync::atomic::Ordering::Release);
    if !is_inherited {
        PENDING_FORK.set(without_cancellation(PendingFork::capture).map(ManuallyDrop::new));
    }
}

pub(crate) fn resume_parent() {
    if let Some(fork) = PENDING_FORK.take().map(ManuallyDrop::into_inner) {
        fork.snapshots.iter().for_each(SegmentSnapshot::resume_parent);
    }
    HEAP.fork_state.fork_count.fetch_sub(1, Relaxed);
}

pub(crate) fn resume_child() {
    HEAP.fork_state.is_child.store(true, Relaxed);
    let Some(fork) = PENDING_FORK.take().map(ManuallyDrop::into_inner) else { return };
    fork.snapshots.into_iter().for_each(SegmentSnapshot::install);
    for (addresses, protection) in fork.protections {
        let start = std::ptr::without_provenance_mut(addresses.start);
        // SAFETY: it restores the protection that the pages have in the parent.
        unsafe { libc::mprotect(start, addresses.len(), protection) };
    }
}

impl PendingFork {
    fn capture() -> Option<Self> {
        let blocked_signals = BlockedSignals::new();
        // If a signal handler has interrupted the heap, all pages count as allocated.
        let blocks = match HEAP.table.with_locked(|table| Some(table.as_ref()?.list_pages())) {
            Some(blocks) => blocks?,
            None => HEAP.segments.iter().map(|segment| get_address_range(segment.span())).collect(),
        };
        // The child would run on this thread's own stack. Without the heap it faults instead.
        let own_addresses = [(&raw const blocks).addr(), get_thread_address()];
        if own_addresses.iter().any(|address| blocks.iter().any(|block| block.contains(address))) {
            return None;
        }
        let capture = |segment: &Arc<Segment>| {
            let (start, bounds) = (segment.span().start(), get_address_range(segment.span()));
            let blocks = blocks.iter().filter(|pages| bounds.contains(&pages.start));
            let to_private = |pages: &Range<usize>| {
                (Span::new(start.with_addr(pages.start), pages.len()), false)
            };
            SegmentSnapshot::capture(segment, blocks.map(to_private))
        };
        let snapshots = HEAP.segments.iter().map(capture).collect();
        Some(Self { snapshots, protections: list_protections(), _blocked_signals: blocked_signals })
    }
}

fn list_protections() -> Vec<(Range<usize>, i32)> {
    let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
    let mappings = String::from_utf8_lossy(&mappings);
    let is_in_heap = |addresses: &Range<usize>| {
        let mut segments = HEAP.segments.iter();
        segments
            .any(|segment| intersect(addresses, &get_address_range(segment.span())) == *addresses)
    };
    let is_changed = |(addresses, protection): &(Range<usize>, i32)| {
        *protection != libc::PROT_READ | libc::PROT_WRITE && is_in_heap(addresses)
    };
    mappings.lines().filter_map(parse_mapping).filter(is_changed).collect()
}

/// Parses the addresses and the protection in a line of `/proc/self/maps`.
fn parse_mapping(line: &str) -> Option<(Range<usize>, i32)> {
    let (addresses, permissions) = line.split_once(' ')?;
    let (start, end) = addresses.split_once('-')?;
    let parse = |address| usize::from_str_radix(address, 16).ok();
    let flags = permissions.bytes().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
    let protection = flags.filter(|&(letter, _)| letter != b'-').map(|(_, flag)| flag).sum();
    Some((parse(start)?..parse(end)?, protection))
}
