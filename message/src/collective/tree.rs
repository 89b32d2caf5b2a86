use std::ops::Range;

use smallvec::SmallVec;

use super::iter_distances;
use crate::group::Group;
use crate::node_map::NodeMap;

/// One rank's vertex in a tree whose subtrees are contiguous ranges of *positions*, for any root.
/// The positions number the ranks in node order, or in rank order if the group has no node map.
pub(super) struct Tree {
    pub(super) parent: Option<usize>,
    position: usize,
    /// This rank's subtree.
    positions: Range<usize>,
    /// Each child's rank and subtree.
    children: SmallVec<(usize, Range<usize>), 4>,
}

impl Tree {
    /// The children are sorted by position.
    pub(super) fn new(group: &Group, root: usize) -> Self {
        let mut tree = match group.nodes() {
            Some(nodes) => Self::create_node_aware(nodes, group.rank(), root),
            None => Self::create_binomial((group.rank(), group.size()), root),
        };
        tree.children.sort_unstable_by_key(|child| child.1.start);
        tree
    }

    /// Adjacent ranges merge in pairs. The leader of a range is `root` if the range contains it,
    /// and otherwise its lowest rank.
    fn create_binomial((rank, size): (usize, usize), root: usize) -> Self {
        let get_leader =
            |ranks: &Range<usize>| if ranks.contains(&root) { root } else { ranks.start };
        let (positions, children) = (rank..rank + 1, SmallVec::new());
        let mut tree = Self { parent: None, position: rank, positions, children };
        for width in iter_distances(size) {
            let start = rank & !(2 * width - 1);
            let (middle, end) = (size.min(start + width), size.min(start + 2 * width));
            if get_leader(&(start..end)) != rank {
                tree.parent = Some(get_leader(&(start..end)));
                break;
            }
            let sibling = if rank < middle { middle..end } else { start..middle };
            if !sibling.is_empty() {
                tree.children.push((get_leader(&sibling), sibling));
            }
            tree.positions = start..end;
        }
        tree
    }

    /// A binomial tree within each node, and one between the roots of those.
    fn create_node_aware(nodes: &NodeMap, rank: usize, root: usize) -> Self {
        let ((node, index), (root_node, root_index)) =
            (nodes.locate_rank(rank), nodes.locate_rank(root));
        let get_leader_index = |node| if node == root_node { root_index } else { 0 };
        let (members, offset) = (nodes.get_members(node), nodes.get_offset(node));
        let mut tree = Self::create_binomial((index, members.len()), get_leader_index(node))
            .map(|index| members[index], |index| offset + index);
        if tree.parent.is_none() {
            let upper = Self::create_binomial((node, nodes.node_count()), root_node).map(
                |node| nodes.get_members(node)[get_leader_index(node)],
                |node| nodes.get_offset(node),
            );
            (tree.parent, tree.positions) = (upper.parent, upper.positions);
            tree.children.extend(upper.children);
        }
        tree
    }

    /// Converts a tree of indices to one of ranks and positions.
    fn map(self, to_rank: impl Fn(usize) -> u32, to_position: impl Fn(usize) -> usize) -> Self {
        let convert = |range: Range<usize>| to_position(range.start)..to_position(range.end);
        let children = self.children.into_iter();
        Self {
            parent: self.parent.map(|parent| to_rank(parent) as usize),
            position: to_position(self.position),
            positions: convert(self.positions),
            children: children
                .map(|(child, range)| (to_rank(child) as usize, convert(range)))
                .collect(),
        }
    }

    pub(super) fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }

    /// Returns the number of ranks in this rank's subtree.
    pub(super) fn count_ranks(&self) -> usize {
        self.positions.len()
    }

    /// Returns the [byte range](Tree::get_byte_range) of this rank's own block.
    pub(super) fn get_local_range(&self, len: usize) -> Range<usize> {
        self.get_byte_range(&(self.position..self.position + 1), len)
    }

    /// Yields each child, and the [byte range](Tree::get_byte_range) of its subtree.
    pub(super) fn iter_child_ranges(
        &self,
        len: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.children.iter().map(move |(child, range)| (*child, self.get_byte_range(range, len)))
    }

    /// Returns the byte range of the `len`-byte blocks of `positions` in this subtree's buffer.
    fn get_byte_range(&self, positions: &Range<usize>, len: usize) -> Range<usize> {
        let start = self.positions.start;
        (positions.start - start) * len..(positions.end - start) * len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the height of the subtree of `rank`.
    fn check_subtree(rank: usize, create_tree: &dyn Fn(usize) -> Tree) -> u32 {
        let tree = create_tree(rank);
        let (mut covered, mut height) = (tree.position..tree.position + 1, 0);
        for (child, positions) in tree.children {
            let subtree = create_tree(child);
            assert_eq!((subtree.parent, &subtree.positions), (Some(rank), &positions));
            assert!(positions.end == covered.start || positions.start == covered.end);
            covered = covered.start.min(positions.start)..covered.end.max(positions.end);
            height = height.max(1 + check_subtree(child, create_tree));
        }
        assert_eq!(covered, tree.positions);
        height
    }

    #[test]
    fn every_tree_spans_its_ranks_in_order_at_logarithmic_height() {
        for (size, root) in (1..70).flat_map(|size| (0..size).map(move |root| (size, root))) {
            let create_tree = |rank| Tree::create_binomial((rank, size), root);
            assert_eq!((create_tree(root).parent, create_tree(root).positions), (None, 0..size));
            assert!(check_subtree(root, &create_tree) <= size.next_power_of_two().ilog2());
        }
    }

    #[test]
    fn node_aware_tree_is_in_node_order_and_has_one_edge_into_each_node() {
        for node_keys in ["aab", "aabaa", "abcabcabc", "aaaaaabbbbcccccccdddddeeee"] {
            let (nodes, size) = (NodeMap::new(node_keys.chars()).unwrap(), node_keys.len());
            for root in 0..size {
                let create_tree = |rank| Tree::create_node_aware(&nodes, rank, root);
                assert_eq!(create_tree(root).positions, 0..size);
                check_subtree(root, &create_tree);
                assert!(nodes.iter_ranks().map(|rank| create_tree(rank).position).eq(0..size));
                let get_node = |rank| nodes.locate_rank(rank).0;
                let has_remote_parent = |&rank: &usize| {
                    create_tree(rank)
                        .parent
                        .is_some_and(|parent| get_node(parent) != get_node(rank))
                };
                assert_eq!((0..size).filter(has_remote_parent).count(), nodes.node_count() - 1);
            }
        }
    }
}
