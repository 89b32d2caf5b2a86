//! The engine: the protocol state of one rank. Nothing in it blocks or takes a lock.
//!
//! Each field of [`Engine`] is a struct with private state that does not know the engine. The files
//! with an `impl Engine`, here and in `protocol`, `failure` and `context_id`, route events among them.

pub(crate) mod async_progress;
mod completion;
pub(crate) mod completion_log;
pub(crate) mod connect;
pub(crate) mod connection;
pub(crate) mod counters;
pub(crate) mod deferred;
pub(crate) mod diagnostics;
pub(crate) mod dispatch;
pub(crate) mod handoff;
pub(crate) mod operation;
pub(crate) mod partial_frame;
pub(crate) mod peer;
pub(crate) mod peer_table;
pub(crate) mod peer_wakeup;
pub(crate) mod progress;
pub(crate) mod report;
pub(crate) mod result;
pub(crate) mod send_queue;
#[expect(unsafe_code, reason = "it declares the contract of an active message handler")]
pub(crate) mod service;
pub(crate) mod task;
pub(crate) mod transmit;
pub(crate) mod wakeup_timer;
pub(crate) mod wire;

use std::sync::Arc;

use farside_core::Rank;
use farside_transport::{RankContext, Rdma, Router, SharedMemory};

use self::async_progress::AsyncProgress;
pub use self::counters::Counters;
use self::deferred::DeferredWork;
pub use self::operation::OpGeneration;
use self::operation::OperationTable;
use self::peer_table::PeerTable;
pub use self::report::PendingReport;
pub use self::result::{OpId, OpResult, StartResult, StartState};
pub use self::wire::{
    FIRST_ACTIVE_MESSAGE_KIND, PiggybackMessage, ProtocolError, RndvDescriptor, decode_header,
};
use crate::context_id::table::ContextTable;
use crate::failure::membership::Membership;
use crate::matching::matcher::Matcher;
use crate::protocol::credit::FlowControl;
use crate::protocol::transfer_table::TransferTable;
use crate::trace::Tracer;

/// The state of one rank's messages and transfers.
pub struct Engine {
    pub(crate) rank_context: Arc<RankContext>,
    pub(crate) router: Router,
    pub(crate) peers: PeerTable,

    // The data path.
    pub(crate) operations: OperationTable,
    pub(crate) matching: Matcher,
    pub(crate) transfers: TransferTable,

    // The lifetimes of communicators, of peers and of this rank.
    pub(crate) contexts: ContextTable,
    pub(crate) membership: Membership,

    // The interfaces to the runtime and to tracing.
    pub(crate) deferred: DeferredWork,
    pub(crate) async_progress: AsyncProgress,
    pub(crate) tracer: Tracer,
}

impl Engine {
    pub(crate) fn new(
        rank_context: Arc<RankContext>,
        mut router: Router,
        async_progress: AsyncProgress,
        unexpected_limit: usize,
    ) -> Self {
        let flow_control = FlowControl::new(unexpected_limit, rank_context.size);
        Self {
            peers: PeerTable::new(rank_context.rank, rank_context.size, flow_control, |rank| {
                router.get_capabilities(rank)
            }),
            router,
            contexts: ContextTable::new(rank_context.rank, rank_context.size),
            membership: Membership::new(rank_context.rank, rank_context.size),
            deferred: DeferredWork::default(),
            async_progress,
            operations: OperationTable::default(),
            matching: Matcher::default(),
            transfers: TransferTable::default(),
            tracer: Tracer::default(),
            rank_context,
        }
    }

    /// This rank's identity, memory and fences.
    #[inline]
    pub fn rank_context(&self) -> &Arc<RankContext> {
        &self.rank_context
    }

    /// Returns the RDMA interface of the route to `peer`, if it has one.
    #[inline]
    pub fn rdma(&mut self, peer: Rank) -> Option<&mut dyn Rdma> {
        self.router.rdma(peer)
    }

    /// Returns the shared-memory interface of the route to `peer`, if it has one.
    #[inline]
    pub fn shared_memory(&mut self, peer: Rank) -> Option<&mut dyn SharedMemory> {
        self.router.shared_memory(peer)
    }

    /// Makes every operation take the general path, which has the same results. This is for tests.
    pub fn disable_fast_paths(&mut self) {
        self.peers.disable_fast_paths();
    }

    /// False after [`Engine::disable_fast_paths`], and once this rank has started to finalize.
    #[inline]
    pub fn are_fast_paths_enabled(&self) -> bool {
        self.peers.are_fast_paths_enabled()
    }

    /// Whether ranks outnumber CPUs, so that a peer that appears to be polling may be descheduled.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.async_progress.is_oversubscribed()
    }
}
