//! The origin side: this rank's epochs on one target of one window.
//!
//! | Module | Job |
//! |---|---|
//! | [`lock`] | The lock's state machine |
//! | [`select`] | Chooses the protocol of each access: [`shm`], [`rdma`], [`batch`], [`am`], [`array`](mod@array) or [`vector`] |
//! | [`fast_paths`], [`measured`] | Bypass that choice, or make it by measured cost |
//! | [`ordering`], [`overlap`] | Keep conflicting accesses in order across protocols |
//! | [`outstanding`], [`completion`], [`wait_groups`] | Track operations, and complete flushes and unlocks |
//! | [`backpressure`] | Limits the memory of outstanding operations |

mod am;
mod array;
mod backpressure;
mod batch;
mod buffer;
mod completion;
mod fast_paths;
mod lock;
mod measured;
mod ordering;
mod outstanding;
mod overlap;
#[expect(unsafe_code, reason = "posts RDMA operations with a leased rkey")]
mod rdma;
mod select;
#[expect(unsafe_code, reason = "accesses a target's memory under a hazard pointer")]
mod shm;
mod vector;
mod wait_groups;

pub(crate) use array::ArrayOp;
pub(crate) use backpressure::{Drain, DrainStatus};
pub(crate) use buffer::OriginBuffer;
pub(crate) use completion::SyncKind;
use farside_core::{Error, Rank};
use farside_message::service::{Engine, Member, OpResult};
use lock::EpochLock;
use outstanding::OutstandingOps;
pub(crate) use select::{CompletionMode, TransferStep};
use shm::MappedTarget;
pub(crate) use vector::VectorOp;
pub(crate) use wait_groups::WaitGroups;

use crate::wire::SharedStateKeys;

/// This rank's state for one target of one window.
pub(crate) struct Origin {
    /// The key of this origin in the [`RmaService`](crate::RmaService).
    pub(crate) key: usize,
    /// The key of its window there.
    pub(crate) window: usize,
    context: u64,
    /// The target's world rank.
    pub(crate) target: Rank,
    /// The target's rank in the window.
    pub(crate) rank: u32,
    /// This process's rank in the window.
    origin_rank: u32,
    /// The number of the open epoch that uses this origin, or zero.
    pub(crate) epoch: u64,
    lock: EpochLock,
    /// The target's shared state, once a target on this node has sent `MAP_INFO`.
    mapping: Option<MappedTarget>,
    leases: rdma::Leases,
    vector_ops: vector::VectorOps,
    batches: batch::Batches,
    outstanding: OutstandingOps,
    sync_waiters: completion::SyncWaiters,
    ordering: ordering::Ordering,
    backpressure: backpressure::Backpressure,
    /// An origin on the same target whose epoch has ended but is still closing. Until it is idle,
    /// this origin queues all its frames, including the lock request.
    pub(crate) predecessor: Option<usize>,
    pub(crate) successor: Option<usize>,
    /// The first error that neither a request nor a pending flush reports.
    pub(crate) error: Option<Error>,
    /// Whether this origin is in its window's `unflushed` list.
    pub(crate) is_in_unflushed_list: bool,
}

impl Origin {
    pub(crate) fn new(
        key: usize,
        window: usize,
        context: u64,
        target: Member,
        origin_rank: u32,
    ) -> Self {
        Self {
            key,
            window,
            context,
            target: target.peer,
            rank: target.rank,
            origin_rank,
            epoch: 0,
            lock: Default::default(),
            mapping: None,
            leases: Default::default(),
            vector_ops: Default::default(),
            batches: Default::default(),
            outstanding: Default::default(),
            sync_waiters: Default::default(),
            ordering: Default::default(),
            backpressure: Default::default(),
            predecessor: None,
            successor: None,
            error: None,
            is_in_unflushed_list: false,
        }
    }

    /// Creates the origin, to be stored under `key`, of an epoch that opens while this one is
    /// closing.
    pub(crate) fn create_successor(&mut self, key: usize) -> Self {
        self.successor = Some(key);
        let target = Member { peer: self.target, rank: self.rank };
        let successor = Self::new(key, self.window, self.context, target, self.origin_rank);
        Self { predecessor: Some(self.key), ..successor }
    }

    /// Takes over what `predecessor`, which is idle, knows about the target, and sends what was
    /// queued.
    pub(crate) fn replace_predecessor(&mut self, engine: &mut Engine, predecessor: Self) {
        (self.predecessor, self.mapping, self.leases, self.batches) =
            (None, predecessor.mapping, predecessor.leases, predecessor.batches);
        self.send_queued(engine);
        self.progress_unlock(engine);
    }

    /// If mapping fails, the previous mapping stays. Its region table is empty, so accesses use
    /// frames.
    pub(crate) fn on_map_info(&mut self, engine: &mut Engine, keys: &SharedStateKeys) {
        if let Some(mapping) = MappedTarget::map(engine, self.target, keys) {
            self.mapping = Some(mapping);
        }
    }

    /// The result of an operation on this target that has transferred `len` bytes.
    #[inline]
    fn make_result(&self, len: usize) -> OpResult {
        self.make_value_result(len as u64)
    }

    #[inline]
    fn make_value_result(&self, value: u64) -> OpResult {
        // The mask changes no rank, but lets the compiler see that the result is not pending.
        OpResult::new(self.rank & (u32::MAX >> 1), value)
    }
}
