//! The table of peers, indexed by rank, and the credit pool that their accounts share. An unused
//! peer outside the dense range costs one byte.

use std::ops::{Index, IndexMut};

use farside_core::Rank;
use farside_transport::RouteCapabilities;
use rustc_hash::FxHashMap;

use crate::engine::connection::{Connection, Connections};
use crate::engine::peer::Peer;
use crate::engine::result::OpId;
use crate::engine::wakeup_timer::Awaited;
use crate::protocol::credit::FlowControl;

/// This many ranks around the local one, which are the most likely to be on its node, are found
/// without a second load. That load would add 5% to the time of a small message.
const DENSE_COUNT: usize = 256;

pub(crate) struct PeerTable {
    /// The entries of the ranks from `first_dense` on.
    dense: Box<[Peer]>,
    first_dense: usize,
    /// The peer of the latest frame, send or RDMA completion. Wait time is attributed to it.
    last_active: Rank,
    /// The entries of other ranks, each created on its first mutable access.
    sparse: FxHashMap<usize, Peer>,
    /// What a rank without an entry reads as: one entry for each distinct set of capabilities.
    defaults: Vec<Peer>,
    /// For each rank, its index in `defaults`.
    default_indices: Box<[u8]>,
    /// The peers whose `WakeupTimer` may be running.
    awaited_peers: Vec<Rank>,
    flow_control: FlowControl,
    /// Also cleared by finalization, so that a fast path's guard needs no separate test for that.
    are_fast_paths_enabled: bool,
}

impl PeerTable {
    pub(crate) fn new(
        local_rank: Rank,
        job_size: usize,
        flow_control: FlowControl,
        mut get_capabilities: impl FnMut(Rank) -> RouteCapabilities,
    ) -> Self {
        let credit = flow_control.create_account();
        let mut defaults = Vec::<Peer>::new();
        let find_default = |rank| {
            let capabilities = get_capabilities(rank);
            let index = defaults.iter().position(|entry| entry.capabilities == capabilities);
            index.unwrap_or_else(|| {
                defaults.push(Peer::new(capabilities, credit));
                defaults.len() - 1
            }) as u8
        };
        let default_indices = Rank::iter_all(job_size).map(find_default).collect();
        let last_start = job_size.saturating_sub(DENSE_COUNT);
        let first_dense = local_rank.index().saturating_sub(DENSE_COUNT / 2).min(last_start);
        let dense_ranks = Rank::iter_all(job_size).skip(first_dense).take(DENSE_COUNT);
        let mut peers = Self {
            dense: dense_ranks.map(|rank| Peer::new(get_capabilities(rank), credit)).collect(),
            first_dense,
            last_active: local_rank,
            sparse: FxHashMap::default(),
            defaults,
            default_indices,
            awaited_peers: Vec::new(),
            flow_control,
            are_fast_paths_enabled: true,
        };
        peers[local_rank.index()].connection.on_connected();
        peers
    }

    #[inline]
    pub(crate) fn get_dense(&self, index: usize) -> Option<&Peer> {
        self.dense.get(index.wrapping_sub(self.first_dense))
    }

    pub(crate) fn len(&self) -> usize {
        self.default_indices.len()
    }

    #[inline]
    pub(crate) fn are_fast_paths_enabled(&self) -> bool {
        self.are_fast_paths_enabled
    }

    pub(crate) fn disable_fast_paths(&mut self) {
        self.are_fast_paths_enabled = false;
    }

    pub(crate) fn last_active(&self) -> Rank {
        self.last_active
    }

    #[inline]
    pub(crate) fn set_last_active(&mut self, rank: Rank) {
        self.last_active = rank;
    }

    /// Returns the ranks that this rank has dialed or accepted a connection from.
    pub(crate) fn list_active_ranks(&self) -> Vec<Rank> {
        let is_active = |rank: &Rank| !self[rank.index()].connection.is_unconnected();
        Rank::iter_all(self.len()).filter(is_active).collect()
    }

    #[inline]
    pub(crate) fn record_request(&mut self, rank: Rank, awaited: Awaited) {
        let timer = &mut self[rank.index()].wakeup_timer;
        timer.record_request(awaited);
        if !timer.replace_listed(true) {
            self.awaited_peers.push(rank);
        }
    }

    pub(crate) fn awaited_peers(&self) -> &[Rank] {
        &self.awaited_peers
    }

    pub(crate) fn add_awaited_peer(&mut self, rank: Rank) {
        if !self[rank.index()].wakeup_timer.replace_listed(true) {
            self.awaited_peers.push(rank);
        }
    }

    /// Replaces the peer at `index` by the last one.
    pub(crate) fn remove_awaited_peer(&mut self, index: usize) {
        let rank = self.awaited_peers.swap_remove(index);
        self[rank.index()].wakeup_timer.replace_listed(false);
    }

    pub(crate) fn flow_control(&self) -> &FlowControl {
        &self.flow_control
    }

    pub(crate) fn flow_control_mut(&mut self) -> &mut FlowControl {
        &mut self.flow_control
    }

    /// [`FlowControl::collect_released`] for the account of `rank`.
    pub(crate) fn collect_released_credit(&mut self, rank: Rank) -> usize {
        let mut credit = self[rank.index()].credit;
        let amount = self.flow_control.collect_released(rank, &mut credit);
        self[rank.index()].credit = credit;
        amount
    }

    /// Charges a zero-copy or `EAGER_SYNC` send to the account of `rank` and to the total.
    pub(crate) fn add_unreceived_cost(&mut self, rank: Rank, cost: usize) {
        self[rank.index()].credit.add_unreceived_cost(cost);
        self.flow_control.owned_send_limit().add_cost(cost);
    }

    /// Reverses `add_unreceived_cost`. Returns the waiting sends that are now within the limit.
    pub(crate) fn remove_unreceived_cost(&mut self, rank: Rank, cost: usize) -> Vec<OpId> {
        self[rank.index()].credit.remove_unreceived_cost(cost);
        let mut limit = std::mem::take(self.flow_control.owned_send_limit());
        let allowed = limit.remove_cost(cost, |rank| self[rank.index()].credit.unreceived_cost());
        *self.flow_control.owned_send_limit() = limit;
        allowed
    }

    #[cold]
    #[inline(never)]
    fn get_sparse(&self, index: usize) -> &Peer {
        let get_default = || &self.defaults[usize::from(self.default_indices[index])];
        self.sparse.get(&index).unwrap_or_else(get_default)
    }

    #[cold]
    #[inline(never)]
    fn get_sparse_mut(&mut self, index: usize) -> &mut Peer {
        let default = &self.defaults[usize::from(self.default_indices[index])];
        self.sparse.entry(index).or_insert_with(|| Peer::new(default.capabilities, default.credit))
    }
}

impl Index<usize> for PeerTable {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, index: usize) -> &Peer {
        self.get_dense(index).unwrap_or_else(|| self.get_sparse(index))
    }
}

impl IndexMut<usize> for PeerTable {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        let dense_index = index.wrapping_sub(self.first_dense);
        if dense_index < self.dense.len() {
            &mut self.dense[dense_index]
        } else {
            self.get_sparse_mut(index)
        }
    }
}

impl Connections for PeerTable {
    fn get_connection(&self, rank: Rank) -> &Connection {
        &self[rank.index()].connection
    }

    fn get_connection_mut(&mut self, rank: Rank) -> &mut Connection {
        &mut self[rank.index()].connection
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table of `local_rank` of 1,000 ranks. The `eager_limit` of a rank is its parity.
    fn create_table(local_rank: u32) -> PeerTable {
        let flow_control = FlowControl::new(1 << 20, 1000);
        PeerTable::new(Rank(local_rank), 1000, flow_control, |rank| RouteCapabilities {
            name: "test",
            max_payload: 1024,
            eager_limit: rank.index() % 2,
            has_shared_memory: false,
            rdma: None,
        })
    }

    #[test]
    fn dense_range_surrounds_local_rank_within_the_job() {
        for (local_rank, expected) in [(0, 0..256), (500, 372..628), (999, 744..1000)] {
            let table = create_table(local_rank);
            assert!((0..1000).filter(|&index| table.get_dense(index).is_some()).eq(expected));
            assert_eq!(table.list_active_ranks(), [Rank(local_rank)]);
        }
    }

    #[test]
    fn sparse_entry_is_created_by_first_mutable_access() {
        let mut table = create_table(0);
        assert!((0..1000).all(|index| table[index].capabilities.eager_limit == index % 2));
        assert!(table.sparse.is_empty());
        table[901].connection.start_connect();
        assert_eq!((table.sparse.len(), table[901].capabilities.eager_limit), (1, 1));
        assert_eq!(table.list_active_ranks(), [Rank(0), Rank(901)]);
    }

    #[test]
    fn awaited_peer_is_listed_once_until_it_is_removed() {
        let mut table = create_table(0);
        [1, 2, 900, 1]
            .into_iter()
            .for_each(|rank| table.record_request(Rank(rank), Awaited::Reply));
        table.remove_awaited_peer(0);
        [2, 1].into_iter().for_each(|rank| table.add_awaited_peer(Rank(rank)));
        assert_eq!(table.awaited_peers(), [900, 2, 1].map(Rank));
    }
}
