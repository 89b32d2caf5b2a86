use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::bcast::select_broadcast_kind;
use super::blocks::split_blocks;
use super::direct::copy_block;
use super::schedule::Schedule;
use super::transfer::PendingTransfers;
use super::{Blocks, Collective, iter_distances, wrap_rank};
use crate::node_map::NodeMap;

impl Collective {
    /// Returns every rank's `value`. The result is meaningless if [`finish`](Collective::finish)
    /// then returns an error.
    pub async fn allgather_value<T: Pod>(&mut self, value: T) -> Vec<T> {
        let mut all = vec![value; self.group.size()];
        self.allgather(None, cast_slice_mut(&mut all), &Blocks::Equal(size_of::<T>())).await;
        all
    }

    /// If `part` is `None`, this rank's block is already in `all`.
    #[inline(always)]
    pub(crate) fn allgather(
        &mut self,
        part: Option<&[u8]>,
        all: &mut [u8],
        blocks: &Blocks,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let (local_block, other_blocks) = self.split_local_block(all, blocks);
            if !self.is_direct() {
                part.inspect(|part| copy_block(part, local_block));
                return Box::pin(self.allgather_indirectly(all, blocks)).await;
            }
            let (part, destination) = match part {
                Some(part) => (part, Some(local_block)),
                None => (&*local_block, None),
            };
            let mut pending = PendingTransfers::new();
            for to in self.iter_peers() {
                self.start_send(&mut pending, to, part);
            }
            if let Some(destination) = destination {
                copy_block(part, destination);
            }
            self.start_block_recvs(&mut pending, other_blocks, blocks, false);
            self.wait_transfers(&mut pending).await;
        }
    }

    /// Across nodes, the first rank of each runs the allgather, and then broadcasts the result.
    async fn allgather_indirectly(&mut self, all: &mut [u8], blocks: &Blocks) {
        let (rank, size) = self.get_rank_and_size();
        let Some(nodes) = self.group.nodes().cloned() else {
            return self.run_bruck_allgather((all, blocks), (rank, size), |rank| rank).await;
        };
        let (node, index) = nodes.locate_rank(rank);
        let members = nodes.get_members(node);
        if index > 0 {
            self.send(members[0] as usize, &all[blocks.get_block_range(rank)]).await;
        } else if nodes.is_in_rank_order() {
            self.allgather_between_nodes(&nodes, all, blocks).await;
        } else {
            let mut ordered = blocks.collect_in_node_order(&nodes, all);
            self.allgather_between_nodes(&nodes, &mut ordered, blocks).await;
            blocks.copy_from_node_order(&nodes, &ordered, all);
        }
        let (mut schedule, kind) =
            (Schedule::default(), select_broadcast_kind(all.len(), members.len()));
        schedule.add_member_steps(members, index, kind);
        self.run_broadcast(&schedule, kind, all).await;
    }

    /// Gathers the blocks of this rank's node, and exchanges them with the other nodes, so each
    /// block enters a node once. The blocks of `ordered` are in node order.
    async fn allgather_between_nodes(
        &mut self,
        nodes: &NodeMap,
        ordered: &mut [u8],
        blocks: &Blocks,
    ) {
        let node = nodes.locate_rank(self.group.rank()).0;
        let get_len = |rank: &u32| blocks.get_block_len(*rank as usize);
        let node_blocks = Blocks::from_lens(
            (0..nodes.node_count()).map(|node| nodes.get_members(node).iter().map(get_len).sum()),
        );
        let (members, mut pending) = (nodes.get_members(node), PendingTransfers::new());
        let member_blocks = Blocks::from_lens(members.iter().map(get_len));
        let node_block = &mut ordered[node_blocks.get_block_range(node)];
        let ranges = (1..members.len())
            .map(|index| (members[index] as usize, member_blocks.get_block_range(index)));
        for (from, block) in split_blocks(node_block, ranges) {
            self.start_recv(&mut pending, from, block);
        }
        self.wait_transfers(&mut pending).await;
        let get_leader = |node: usize| nodes.get_members(node)[0] as usize;
        self.run_bruck_allgather((ordered, &node_blocks), (node, nodes.node_count()), get_leader)
            .await;
    }

    /// Bruck's algorithm, in place, for participant `index` of `size`. In each round a participant
    /// has the `distance` blocks that start with its own, and receives as many more.
    async fn run_bruck_allgather(
        &mut self,
        (all, blocks): (&mut [u8], &Blocks),
        (index, size): (usize, usize),
        to_rank: impl Fn(usize) -> usize,
    ) {
        for distance in iter_distances(size) {
            let (source, count) =
                (wrap_rank(index + distance, size), distance.min(size - distance));
            let (to, from) = (to_rank(wrap_rank(index + size - distance, size)), to_rank(source));
            let ([send_head, send_tail], [recv_head, recv_tail]) =
                (split_at_wrap(index, count, size), split_at_wrap(source, count, size));
            let (has_send_tail, has_recv_tail) = (!send_tail.is_empty(), !recv_tail.is_empty());
            let ranges = [send_head, send_tail, recv_head, recv_tail]
                .map(|indices| blocks.get_byte_range(indices));
            let [send_head, send_tail, recv_head, recv_tail] =
                all.get_disjoint_mut(ranges).expect("the blocks are disjoint");
            let mut pending = PendingTransfers::new();
            self.start_send(&mut pending, to, send_head);
            if has_send_tail {
                self.start_send(&mut pending, to, send_tail);
            }
            self.start_recv(&mut pending, from, recv_head);
            if has_recv_tail {
                self.start_recv(&mut pending, from, recv_tail);
            }
            self.wait_transfers(&mut pending).await;
        }
    }
}

/// Returns the `count` indices from `first` on, modulo `size`, as two ranges. Each takes a message.
fn split_at_wrap(first: usize, count: usize, size: usize) -> [Range<usize>; 2] {
    [first..size.min(first + count), 0..(first + count).saturating_sub(size)]
}
