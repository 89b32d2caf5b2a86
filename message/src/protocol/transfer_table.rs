//! The data movement that progress has to continue: direct copies, posted RDMA operations, and the
//! list of peers whose send queues are not empty. Also the measurements that select a scheme.

use std::collections::VecDeque;
use std::ops::Range;

use farside_core::{Rank, RemoteKey};
use farside_transport::WorkId;
use slab::Slab;

use crate::engine::result::OpId;
use crate::protocol::estimator_table::EstimatorTable;

/// The part of a rendezvous transfer that this rank reads from or writes to the peer's memory.
pub(crate) struct DirectCopy {
    pub(crate) peer: Rank,
    pub(crate) local_id: OpId,
    pub(crate) remote_id: u32,
    /// The bytes of the transfer that remain to be copied.
    pub(crate) range: Range<usize>,
    /// The peer's address of `range.start`.
    pub(crate) rkey: RemoteKey,
    /// Bytes that have been copied, but not yet reported in a `FIN` frame.
    pub(crate) copied_len: usize,
    /// Bytes of the source beyond the destination's capacity. `FIN` reports them too.
    pub(crate) truncated_len: usize,
    /// Whether the buffer at either end is noncontiguous.
    pub(crate) is_noncontiguous: bool,
}

impl DirectCopy {
    /// Records that the first `len` bytes of `range` have been copied.
    pub(crate) fn advance(&mut self, len: usize) {
        self.range.start += len;
        self.rkey = self.rkey.offset(len);
        self.copied_len += len;
    }

    /// The `value` of the `FIN` frame.
    pub(crate) fn get_fin_len(&self) -> usize {
        self.copied_len + self.truncated_len
    }
}

/// An RDMA read or write that the device has not completed.
pub(crate) enum PostedRdma {
    /// Part of a transfer that both ranks account for.
    Rendezvous(DirectCopy),
    /// All `len` bytes of transfer `id`, of which the peer's engine is not informed.
    OneSided { peer: Rank, id: OpId, len: usize },
}

impl PostedRdma {
    pub(crate) fn peer(&self) -> Rank {
        match self {
            Self::Rendezvous(copy) => copy.peer,
            Self::OneSided { peer, .. } => *peer,
        }
    }
}

#[derive(Default)]
pub(crate) struct TransferTable {
    backlogged_peers: Vec<Rank>,
    /// Copies that need more than one progress step.
    copies: VecDeque<DirectCopy>,
    /// Indexed by work id.
    posted_rdma: Slab<PostedRdma>,
    estimators: EstimatorTable,
    /// The transfer that this rank has described last. It may have completed.
    last_described_id: Option<OpId>,
}

impl TransferTable {
    /// Whether a send queue or a copy needs a progress step.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.backlogged_peers.is_empty() || !self.copies.is_empty()
    }

    pub(crate) fn estimators_mut(&mut self) -> &mut EstimatorTable {
        &mut self.estimators
    }

    pub(crate) fn last_described_id(&self) -> Option<OpId> {
        self.last_described_id
    }

    pub(crate) fn set_last_described_id(&mut self, id: OpId) {
        self.last_described_id = Some(id);
    }

    pub(crate) fn backlogged_peers(&self) -> &[Rank] {
        &self.backlogged_peers
    }

    pub(crate) fn add_backlogged_peer(&mut self, peer: Rank) {
        self.backlogged_peers.push(peer);
    }

    /// Replaces the peer at `index` by the last one.
    pub(crate) fn remove_backlogged_peer(&mut self, index: usize) {
        self.backlogged_peers.swap_remove(index);
    }

    /// Schedules `copy` for the next progress step.
    pub(crate) fn push_copy(&mut self, copy: DirectCopy) {
        self.copies.push_front(copy);
    }

    pub(crate) fn pop_copy(&mut self) -> Option<DirectCopy> {
        self.copies.pop_front()
    }

    /// Removes the copies of the operations that `is_abandoned` accepts.
    pub(crate) fn abandon_copies(&mut self, is_abandoned: impl Fn(OpId) -> bool) {
        self.copies.retain(|copy| !is_abandoned(copy.local_id));
    }

    /// The work id that the next [`TransferTable::add_posted_rdma`] assigns.
    pub(crate) fn get_next_work_id(&self) -> WorkId {
        WorkId(self.posted_rdma.vacant_key() as u64)
    }

    pub(crate) fn add_posted_rdma(&mut self, posted: PostedRdma) {
        self.posted_rdma.insert(posted);
    }

    pub(crate) fn remove_posted_rdma(&mut self, work_id: WorkId) -> Option<PostedRdma> {
        self.posted_rdma.try_remove(work_id.0 as usize)
    }

    /// Removes the copies, RDMA operations and estimators of `peer`, which has disconnected.
    pub(crate) fn remove_peer(&mut self, peer: Rank) {
        self.estimators.remove_peer(peer);
        self.copies.retain(|copy| copy.peer != peer);
        self.posted_rdma.retain(|_, posted| posted.peer() != peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_copy(peer: u32) -> DirectCopy {
        DirectCopy {
            peer: Rank(peer),
            local_id: OpId(peer),
            remote_id: 0,
            range: 64..164,
            rkey: RemoteKey { address: 1000, key: [1, 2] },
            copied_len: 0,
            truncated_len: 5,
            is_noncontiguous: false,
        }
    }

    #[test]
    fn fin_reports_copied_and_truncated_bytes() {
        let mut copy = create_copy(1);
        copy.advance(30);
        assert_eq!((copy.get_fin_len(), copy.rkey.address, copy.range), (35, 1030, 94..164));
    }

    #[test]
    fn remove_peer_keeps_the_work_of_other_peers() {
        let mut table = TransferTable::default();
        let work_ids = [1, 2].map(|peer| {
            let work_id = table.get_next_work_id();
            table.add_posted_rdma(PostedRdma::Rendezvous(create_copy(peer)));
            table.push_copy(create_copy(peer));
            work_id
        });
        table.remove_peer(Rank(2));
        let peers = work_ids.map(|id| table.remove_posted_rdma(id).map(|posted| posted.peer()));
        assert_eq!(peers, [Some(Rank(1)), None]);
        assert_eq!(table.pop_copy().map(|copy| copy.peer), Some(Rank(1)));
        assert!(!table.has_work());
    }
}
