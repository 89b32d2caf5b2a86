//! All windows of a rank, as the engine's active-message handler.

mod active_target;
mod backpressure;
#[expect(unsafe_code, reason = "downcasts the engine's handler, and releases a reference in place")]
mod engine_ref;
mod epoch_counts;
mod epoch_key;
mod epochs;
mod fence;
mod handler;
mod lifetime;
mod local_lock;
mod lock_waits;
mod origin_cache;
mod origins;
mod synchronization;

use std::thread::ThreadId;

pub(crate) use active_target::RankList;
pub(crate) use engine_ref::RmaEngineRef;
use epoch_counts::EpochCounts;
pub(crate) use epoch_key::{EpochKey, epoch_closed_error};
pub(crate) use epochs::{IfClosing, LockTargets};
use farside_core::Rank;
use farside_message::service::{Engine, Group, OpId};
use fence::FenceState;
pub(crate) use fence::{FencedEpoch, GroupFence, PairFence};
use origin_cache::OriginCache;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::address::Generation;
use crate::origin::{Origin, WaitGroups};
use crate::target::{
    DetachingRegion, HandlerContext, RegionId, RegionRefCounts, Target, TargetTransfer,
};

/// An application that makes only one-sided calls makes progress once in this many calls.
const CALLS_PER_PROGRESS: u32 = 256;
const _: () = assert!(CALLS_PER_PROGRESS.is_power_of_two());

/// The state of all windows of a rank. An engine needs it as its active-message handler to create
/// windows.
#[derive(Default)]
pub struct RmaService {
    windows: Slab<WindowState>,
    window_by_context: FxHashMap<u64, usize>,
    origins: Slab<Origin>,
    wait_groups: WaitGroups,
    transfers: Slab<TargetTransfer>,
    ref_counts: RegionRefCounts,
    /// Detaches that wait for their region's reference count to reach zero.
    awaiting_transfers: FxHashMap<RegionId, Vec<PendingDetach>>,
    /// Detaches of unreferenced regions, which poll the local origins' hazard pointers.
    awaiting_hazards: Vec<PendingDetach>,
    /// Windows with deferred frames or lock requests that must be retried without a further frame.
    retry_windows: Vec<WindowKey>,
    /// For each thread, the last epoch that a blocking call opened without waiting for its lock.
    deferred_locks: Vec<(ThreadId, EpochKey)>,
    origin_cache: OriginCache,
    last_epoch: u64,
    /// One counter for all windows, because a later window may attach the same memory.
    last_generation: Generation,
    call_count: u32,
    /// A call may take a fast path if its `call_count` has one of these bits set. So the calls that
    /// must make progress take the slow path, and with a mask of zero all do.
    fast_path_mask: u32,
    is_closed: bool,
}

struct PendingDetach {
    window: WindowKey,
    region: DetachingRegion,
    id: OpId,
}

struct WindowState {
    context: u64,
    /// `Some` from the window's creation on this rank until this rank frees it.
    group: Option<Group>,
    /// Allocated by the first attach or frame, so a rank that is only an origin has none.
    target: Option<Box<Target>>,
    /// The newest origin on each target.
    origins: FxHashMap<Rank, usize>,
    /// While the multi-target epoch is open: the origins that it has opened.
    epoch_origins: Vec<usize>,
    /// The origins of the multi-target epoch that a flush may have to wait for.
    unflushed: Vec<usize>,
    epoch_counts: EpochCounts,
    /// The number of the open multi-target epoch (`lock_all`, `fence` or `start`), or zero.
    multi_target_epoch: u64,
    /// The flags of that epoch's `LOCK` frames.
    multi_target_flags: u64,
    /// Whether active-target epochs are weakly synchronized.
    is_weak: bool,
    fences: FenceState,
    /// The sorted ranks that the multi-target epoch may access. `None` means all ranks.
    allowed_ranks: Option<RankList>,
    /// While the window is being freed: the operation that completes when its epochs have closed.
    drain_operation: Option<OpId>,
    /// If the barrier that frees the window has failed: the ranks that may still access it.
    remaining_peers: Option<Vec<Rank>>,
}

impl WindowState {
    /// The number of ranks, or zero once this rank has freed the window.
    #[inline]
    fn get_size(&self) -> usize {
        self.group.as_ref().map_or(0, Group::size)
    }

    #[inline]
    fn get_or_create_target(&mut self) -> &mut Target {
        self.target.get_or_insert_with(|| Box::new(Target::new(self.context, false)))
    }
}

/// Identifies a window, for handles that may outlive it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct WindowKey {
    index: usize,
    context: u64,
}

impl RmaService {
    /// Counts one call. Returns whether the engine is due to make progress.
    #[inline]
    fn count_call(&mut self) -> bool {
        self.call_count = self.call_count.wrapping_add(1);
        self.call_count.is_multiple_of(CALLS_PER_PROGRESS)
    }

    fn find_window(&mut self, key: WindowKey) -> Option<&mut WindowState> {
        self.windows.get_mut(key.index).filter(|window| window.context == key.context)
    }

    /// Borrows the target side of window `index`, and the state that its handlers need.
    #[inline]
    fn borrow_target<'a>(
        &'a mut self,
        engine: &'a mut Engine,
        index: usize,
    ) -> (&'a mut Target, HandlerContext<'a>) {
        let Self { windows, transfers, ref_counts, .. } = self;
        (windows[index].get_or_create_target(), HandlerContext { engine, transfers, ref_counts })
    }

    /// Whether this rank may still open epochs on the window.
    pub(crate) fn is_open(&mut self, key: WindowKey) -> bool {
        self.find_window(key).is_some_and(|window| window.group.is_some())
    }
}
