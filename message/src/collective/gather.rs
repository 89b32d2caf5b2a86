//! Gather and scatter: direct messages, or a binomial tree for small blocks among many ranks.

use super::blocks::split_blocks;
use super::direct::copy_block;
use super::transfer::PendingTransfers;
use super::tree::Tree;
use super::{Blocks, Collective};
use crate::node_map::NodeMap;

/// From this block length on, forwarding a block costs more than the messages that it saves.
const MIN_DIRECT_BLOCK_LEN: usize = 4 << 10;

impl Collective {
    #[inline(always)]
    pub(crate) fn gather(
        &mut self,
        part: &[u8],
        all: &mut [u8],
        root: usize,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let mut replacement = self.check_root_buffer(all, part.len(), root);
            let all = replacement.as_deref_mut().unwrap_or(all);
            if !self.is_direct() && part.len() < MIN_DIRECT_BLOCK_LEN {
                return Box::pin(self.gather_by_tree(part, all, root)).await;
            }
            if self.group.rank() != root {
                return self.send(root, part).await;
            }
            let (mut pending, blocks) = (PendingTransfers::new(), Blocks::Equal(part.len()));
            let (local_block, other_blocks) = self.split_local_block(all, &blocks);
            copy_block(part, local_block);
            self.start_block_recvs(&mut pending, other_blocks, &blocks, false);
            self.wait_transfers(&mut pending).await;
        }
    }

    #[inline(always)]
    pub(crate) fn scatter(
        &mut self,
        all: &[u8],
        part: &mut [u8],
        root: usize,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let len = part.len();
            let replacement = self.check_root_buffer(all, len, root);
            let all = replacement.as_deref().unwrap_or(all);
            if !self.is_direct() && len < MIN_DIRECT_BLOCK_LEN {
                return Box::pin(self.scatter_by_tree(all, part, root)).await;
            }
            if self.group.rank() != root {
                return self.receive(root, part).await;
            }
            let mut pending = PendingTransfers::new();
            for to in self.iter_peers() {
                self.start_send(&mut pending, to, &all[to * len..][..len]);
            }
            copy_block(&all[root * len..][..len], part);
            self.wait_transfers(&mut pending).await;
        }
    }

    /// If this rank is `root` and `all` has the wrong length, it fails the collective, and returns
    /// a temporary buffer with which the root takes part.
    #[inline(always)]
    fn check_root_buffer(&mut self, all: &[u8], block_len: usize, root: usize) -> Option<Vec<u8>> {
        let (rank, size) = self.get_rank_and_size();
        if rank != root {
            return None;
        }
        self.set_error(Blocks::Equal(block_len).check_len(0..size, all).err()?);
        Some(vec![0; size * block_len])
    }

    async fn gather_by_tree(&mut self, part: &[u8], all: &mut [u8], root: usize) {
        let (tree, len) = (Tree::new(&self.group, root), part.len());
        match tree.parent {
            Some(parent) if tree.is_leaf() => self.send(parent, part).await,
            None if self.get_reordering_nodes().is_none() => {
                self.gather_subtree(&tree, part, all).await
            }
            parent => {
                let mut subtree = vec![0; tree.count_ranks() * len];
                self.gather_subtree(&tree, part, &mut subtree).await;
                if let Some(parent) = parent {
                    self.send(parent, &subtree).await;
                } else if let Some(nodes) = self.get_reordering_nodes() {
                    Blocks::Equal(len).copy_from_node_order(nodes, &subtree, all);
                }
            }
        }
    }

    async fn gather_subtree(&mut self, tree: &Tree, part: &[u8], subtree: &mut [u8]) {
        subtree[tree.get_local_range(part.len())].copy_from_slice(part);
        let mut pending = PendingTransfers::new();
        for (child, blocks) in split_blocks(subtree, tree.iter_child_ranges(part.len())) {
            self.start_recv(&mut pending, child, blocks);
        }
        self.wait_transfers(&mut pending).await;
    }

    async fn scatter_by_tree(&mut self, all: &[u8], part: &mut [u8], root: usize) {
        let (tree, len) = (Tree::new(&self.group, root), part.len());
        let temporary = match tree.parent {
            Some(parent) if tree.is_leaf() => return self.receive(parent, part).await,
            Some(parent) => {
                let mut subtree = vec![0; tree.count_ranks() * len];
                self.receive(parent, &mut subtree).await;
                Some(subtree)
            }
            None => self
                .get_reordering_nodes()
                .map(|nodes| Blocks::Equal(len).collect_in_node_order(nodes, all)),
        };
        let (subtree, mut pending) = (temporary.as_deref().unwrap_or(all), PendingTransfers::new());
        for (child, range) in tree.iter_child_ranges(len) {
            self.start_send(&mut pending, child, &subtree[range]);
        }
        part.copy_from_slice(&subtree[tree.get_local_range(len)]);
        self.wait_transfers(&mut pending).await;
    }

    /// Returns the nodes if the order of a [`Tree`]'s blocks is not rank order.
    fn get_reordering_nodes(&self) -> Option<&NodeMap> {
        self.group.nodes().map(|nodes| &**nodes).filter(|nodes| !nodes.is_in_rank_order())
    }
}
