//! The target side of one window on this rank.

mod atomics;
mod attach;
mod bypass;
mod handlers;
mod leases;
mod lock;
mod lock_queue;
mod mapping;
mod ref_counts;
#[expect(unsafe_code, reason = "converts checked addresses to buffers")]
mod regions;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use attach::DetachingRegion;
use farside_core::Rank;
use farside_message::service::Engine;
pub(crate) use handlers::{HandlerContext, TargetTransfer};
pub(crate) use ref_counts::{RegionId, RegionRefCounts};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::shared::{Activity, LockWords, OwnedAtomics, OwnerBit, RegionTableWriter};
use crate::wire::FrameHeader;

/// The target-side state of a window. It allocates nothing until the first attach or lock.
#[derive(Default)]
pub(crate) struct Target {
    context: u64,
    regions: regions::Regions,
    leases: leases::Leases,
    lock_words: Option<OwnedAtomics>,
    lock_queue: lock_queue::LockQueue,
    /// Created for the first local origin.
    region_table: Option<RegionTableWriter>,
    /// Indexed by lock slot. The slot of an origin that has exited is not reused.
    local_origins: Vec<LocalOrigin>,
    /// The frames of origins that wait for the epoch lock, the accumulate lock or a fence.
    deferred_frames: FxHashMap<Rank, VecDeque<DeferredFrame>>,
    /// The origins in `deferred_frames` that were granted the epoch lock, or must retry a frame.
    resumable_origins: Vec<Rank>,
    /// The origins in `deferred_frames` whose first frame is an `AWAIT_FENCE`.
    fence_waiters: Vec<Rank>,
    /// Whether a group fence has failed, so that the fence count stops before it.
    has_fence_failed: bool,
    /// Origins whose last `LOCK` failed for lack of memory. The accesses that follow it must fail
    /// too.
    denied_origins: Vec<Rank>,
    /// Origins whose last chunk was part of an accumulate that has more chunks.
    partial_accumulates: FxHashSet<Rank>,
    /// Origins that may have an epoch without holding the lock.
    nocheck_origins: FxHashSet<Rank>,
    /// Origins that have been sent a region's bounds since the last detach.
    bounds_recipients: FxHashSet<Rank>,
    is_closed: bool,
}

type DeferredFrame = (FrameHeader, Box<[u8]>);

struct LocalOrigin {
    rank: Rank,
    activity: OwnedAtomics,
}

impl LocalOrigin {
    fn activity(&self) -> Activity<'_> {
        Activity::new(&self.activity)
    }
}

impl Target {
    pub(crate) fn new(context: u64, is_closed: bool) -> Self {
        Self { context, is_closed, ..Self::default() }
    }

    fn lock_words(&self) -> Option<LockWords<'_>> {
        self.lock_words.as_deref().map(LockWords::new)
    }

    /// Publishes that the first `fence_count` group fences have succeeded on this rank. Returns
    /// whether [`progress_deferred_frames`](Target::progress_deferred_frames) must be called.
    pub(crate) fn publish_fence_state(&mut self, fence_count: u64, has_fence_failed: bool) -> bool {
        self.lock_words().inspect(|words| words.set_fence_count(fence_count));
        self.has_fence_failed = has_fence_failed;
        self.resumable_origins.append(&mut self.fence_waiters);
        !self.resumable_origins.is_empty()
    }

    fn find_lock_slot(&self, rank: Rank) -> Option<usize> {
        self.local_origins.iter().position(|local_origin| local_origin.rank == rank)
    }

    /// Releases the locks, queued requests and leases of `rank`, which has disconnected.
    pub(crate) fn remove_origin(&mut self, engine: &mut Engine, rank: Rank, has_failed: bool) {
        if has_failed {
            self.poison_if_held_by(rank);
            self.poison_if_accumulating(engine, rank);
        }
        if let Some(lock_slot) = self.find_lock_slot(rank) {
            self.local_origins[lock_slot].activity().hazard.store(0, Relaxed);
            self.lock_words().inspect(|locks| locks.force_release(OwnerBit::for_slot(lock_slot)));
        }
        self.remove_leases(engine, |origin| origin == rank);
        self.deferred_frames.remove(&rank);
        self.nocheck_origins.remove(&rank);
        self.lock_queue.remove_waiter(rank);
        self.release_lock(engine, rank);
    }
}
