//! Which ranks of a group share a node. All of the group's ranks compute the same map.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The nodes are numbered in the order of their lowest ranks.
pub(crate) struct NodeMap {
    /// All ranks, sorted by node and then by rank.
    members: Box<[u32]>,
    /// The offset of each node in `members`, followed by the number of ranks.
    offsets: Box<[u32]>,
    /// For each rank: its node, and its index among that node's members.
    locations: Box<[(u32, u32)]>,
    min_node_size: usize,
    is_in_rank_order: bool,
}

impl NodeMap {
    /// `node_keys` yields one key per rank. Returns `None` if there is only one node, or if each
    /// node has only one rank: no algorithm needs a map then.
    pub(crate) fn new(node_keys: impl Iterator<Item = impl Hash + Eq>) -> Option<Self> {
        let (mut node_by_key, mut node_sizes) = (FxHashMap::default(), Vec::<u32>::new());
        let add_rank = |key| {
            let node = *node_by_key.entry(key).or_insert_with(|| {
                node_sizes.push(0);
                node_sizes.len() - 1
            });
            node_sizes[node] += 1;
            (node as u32, node_sizes[node] - 1)
        };
        let locations: Box<[_]> = node_keys.map(add_rank).collect();
        if node_sizes.len() == 1 || node_sizes.len() == locations.len() {
            return None;
        }
        let mut members: Box<[_]> = (0..locations.len() as u32).collect();
        members.sort_by_key(|&rank| locations[rank as usize]);
        let ends = node_sizes.iter().scan(0, |end, size| {
            *end += size;
            Some(*end)
        });
        Some(Self {
            offsets: [0].into_iter().chain(ends).collect(),
            min_node_size: *node_sizes.iter().min()? as usize,
            is_in_rank_order: members.is_sorted(),
            members,
            locations,
        })
    }

    pub(crate) fn node_count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The number of ranks on the node that has the fewest.
    pub(crate) fn min_node_size(&self) -> usize {
        self.min_node_size
    }

    /// Whether the ranks of each node are consecutive.
    pub(crate) fn is_in_rank_order(&self) -> bool {
        self.is_in_rank_order
    }

    /// Yields all ranks in *node order*: by node, and then by rank.
    pub(crate) fn iter_ranks(&self) -> impl Iterator<Item = usize> {
        self.members.iter().map(|&rank| rank as usize)
    }

    /// Returns the position in node order of the first rank of `node`. For `node_count`, that is the
    /// number of ranks.
    pub(crate) fn get_offset(&self, node: usize) -> usize {
        self.offsets[node] as usize
    }

    /// Returns the ranks on `node`, in ascending order.
    pub(crate) fn get_members(&self, node: usize) -> &[u32] {
        &self.members[self.get_offset(node)..self.get_offset(node + 1)]
    }

    /// Returns the node of `rank`, and its index among that node's members.
    pub(crate) fn locate_rank(&self, rank: usize) -> (usize, usize) {
        let (node, index) = self.locations[rank];
        (node as usize, index as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_numbered_by_their_lowest_rank() {
        let nodes = NodeMap::new("babca".chars()).unwrap();
        let members = [0, 1, 2].map(|node| nodes.get_members(node));
        assert_eq!(members, [&[0, 2][..], &[1, 4], &[3]]);
        assert_eq!((nodes.node_count(), nodes.min_node_size()), (3, 1));
        assert_eq!((nodes.locate_rank(4), nodes.is_in_rank_order()), ((1, 1), false));
        assert!(NodeMap::new("bbaaa".chars()).unwrap().is_in_rank_order());
    }

    #[test]
    fn one_node_or_one_rank_per_node_needs_no_map() {
        assert!(["a", "aaa", "abc"].iter().all(|keys| NodeMap::new(keys.chars()).is_none()));
    }
}
