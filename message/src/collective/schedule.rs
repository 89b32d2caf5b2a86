//! The peers of one rank in a reduction or a broadcast, in order. No I/O.
//!
//! A reduction runs the steps forward, and a broadcast runs them in reverse. Each step merges two
//! adjacent ranges of ranks, so an operation need not commute.
//!
//! | [`StepKind`] | Forward | In reverse |
//! |---|---|---|
//! | `Tree` | The child sends its data to the parent, and has no further step | The parent sends it |
//! | `Exchange` | Both ranks send their data, and compute the same result | Nothing |
//! | `Halve` | Each rank sends one half of its data, and continues with the other | Each sends its half |
//!
//! Across nodes, the ranks of each node first reduce to one rank for each part of the data. Only
//! those ranks communicate between nodes, so at most one copy enters a node in each step.

use std::ops::{Deref, Range};

use smallvec::SmallVec;

use crate::node_map::NodeMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StepKind {
    Tree,
    Exchange,
    Halve,
}

#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub(super) struct Step {
    peer: u32,
    pub(super) kind: StepKind,
    /// Whether this rank's data is the left operand.
    pub(super) is_left: bool,
    /// Whether this rank is nearer to the root than its peer. In a `Tree` step it is the parent.
    pub(super) is_root_side: bool,
}

impl Step {
    #[inline]
    pub(super) fn peer(self) -> usize {
        self.peer as usize
    }

    #[inline]
    pub(super) fn is_to_parent(self) -> bool {
        self.kind == StepKind::Tree && !self.is_root_side
    }

    #[inline]
    pub(super) fn is_to_child(self) -> bool {
        self.kind == StepKind::Tree && self.is_root_side
    }

    /// Splits `range` at a multiple of `unit`. Returns the part that this rank continues with, and
    /// the part that its peer does.
    fn split_range(self, range: Range<usize>, unit: usize) -> [Range<usize>; 2] {
        let middle = range.start + range.len() / unit / 2 * unit;
        match self.kind {
            StepKind::Halve if self.is_left => [range.start..middle, middle..range.end],
            StepKind::Halve => [middle..range.end, range.start..middle],
            StepKind::Exchange => [range.clone(), range],
            StepKind::Tree if self.is_root_side => [range, 0..0],
            StepKind::Tree => [0..0, range],
        }
    }
}

/// The ranks that take part in a schedule.
pub(super) enum Participants<'a> {
    Range(Range<usize>),
    Nodes(&'a NodeMap),
}

#[derive(Default)]
pub(super) struct Schedule(SmallVec<Step, 8>);

impl Schedule {
    /// Adds the steps of `rank`. They are of `kind` where the number of ranks allows it, and
    /// otherwise `Tree` steps. `root` has no parent.
    #[inline]
    pub(super) fn add_steps(
        &mut self,
        participants: Participants,
        (rank, root): (usize, usize),
        kind: StepKind,
    ) {
        match participants {
            Participants::Range(ranks) => {
                let (start, butterfly) =
                    (ranks.start, Butterfly { size: ranks.len(), root: root - ranks.start });
                let to_rank = move |index| (start + index) as u32;
                self.add_butterfly(butterfly, rank - start, (kind, usize::MAX), to_rank)
            }
            Participants::Nodes(nodes) => self.add_node_aware_steps(nodes, (rank, root), kind),
        }
    }

    /// [`Schedule::add_steps`] for the one at `index` of `members`, of which the first is the root.
    pub(super) fn add_member_steps(&mut self, members: &[u32], index: usize, kind: StepKind) {
        let butterfly = Butterfly { size: members.len(), root: 0 };
        self.add_butterfly(butterfly, index, (kind, usize::MAX), |index| members[index]);
    }

    /// Each node divides the data into the same number of parts, by `Halve` steps.
    #[inline(never)]
    fn add_node_aware_steps(
        &mut self,
        nodes: &NodeMap,
        (rank, root): (usize, usize),
        kind: StepKind,
    ) {
        let ((node, index), (root_node, root_index)) =
            (nodes.locate_rank(rank), nodes.locate_rank(root));
        let create_butterfly = |node| {
            let size = nodes.get_members(node).len();
            Butterfly { size, root: if node == root_node { root_index } else { size - 1 } }
        };
        let part_count =
            if kind == StepKind::Halve { 1 << nodes.min_node_size().ilog2() } else { 1 };
        let (local, members) = (create_butterfly(node), nodes.get_members(node));
        self.add_butterfly(local, index, (kind, part_count), |index| members[index]);
        if self.find_parent().is_some() {
            return;
        }
        let part_mask = part_count - 1;
        let part = local.to_position(index) & part_mask;
        let find_part_owner = |node| {
            let remote = create_butterfly(node);
            let position = remote.to_position(remote.root) & !part_mask | part;
            nodes.get_members(node)[remote.to_index(position)]
        };
        let between_nodes = Butterfly { size: nodes.node_count(), root: root_node };
        self.add_butterfly(between_nodes, node, (kind, usize::MAX), find_part_owner);
    }

    /// Adds the steps of member `index`. Those at a distance below `tree_distance` are of `kind`,
    /// and the others form a tree.
    #[inline(always)]
    fn add_butterfly(
        &mut self,
        butterfly: Butterfly,
        index: usize,
        (kind, tree_distance): (StepKind, usize),
        to_rank: impl Fn(usize) -> u32,
    ) {
        let (block_size, mut distance) = (butterfly.get_block_size(), 1);
        while distance < block_size {
            let peer = index ^ distance;
            let step = Step {
                peer: to_rank(peer),
                kind: if distance < tree_distance { kind } else { StepKind::Tree },
                is_left: index < peer,
                is_root_side: (index ^ butterfly.root) & distance == 0,
            };
            self.0.push(step);
            if step.is_to_parent() {
                return;
            }
            distance *= 2;
        }
        if block_size < butterfly.size {
            self.add_steps_between_blocks(butterfly, index, (kind, tree_distance), to_rank);
        }
    }

    #[inline(never)]
    fn add_steps_between_blocks(
        &mut self,
        butterfly: Butterfly,
        index: usize,
        (kind, tree_distance): (StepKind, usize),
        to_rank: impl Fn(usize) -> u32,
    ) {
        let mut add_step = |peer, kind, is_root_side| {
            let step = Step { peer: to_rank(peer), kind, is_left: index < peer, is_root_side };
            self.0.push(step);
            step.is_to_parent()
        };
        let (position, mut distance) = (butterfly.to_position(index), butterfly.get_block_size());
        let root_bits = position ^ butterfly.to_position(butterfly.root);
        let mut has_parent = index < 2 * butterfly.count_pairs() * distance
            && add_step(index ^ distance, StepKind::Tree, butterfly.to_index(position) == index);
        while !has_parent && 2 * distance <= butterfly.size {
            let kind = if distance < tree_distance { kind } else { StepKind::Tree };
            let peer = butterfly.to_index(position ^ distance);
            has_parent = add_step(peer, kind, root_bits & distance == 0);
            distance *= 2;
        }
    }

    #[inline]
    pub(super) fn find_parent(&self) -> Option<usize> {
        self.0.last().filter(|step| step.is_to_parent()).map(|step| step.peer())
    }

    /// The number of forward steps in which this rank receives.
    #[inline]
    pub(super) fn count_receives(&self) -> usize {
        self.0.len() - usize::from(self.find_parent().is_some())
    }

    /// Returns the parts of `0..len` that this rank and its peer continue with after step `index`.
    pub(super) fn get_parts(&self, index: usize, len: usize, unit: usize) -> [Range<usize>; 2] {
        self.0[..=index]
            .iter()
            .fold([0..len, 0..0], |[range, _], step| step.split_range(range, unit))
    }
}

impl Deref for Schedule {
    type Target = [Step];

    #[inline]
    fn deref(&self) -> &[Step] {
        &self.0
    }
}

/// A butterfly for any `size`: at level `n`, the *positions* of two peers differ in bit `n`.
///
/// The members form an odd number of blocks, whose size is a power of two. The levels within a block
/// come first. Then the first blocks form pairs, in which one block acts for both,
/// so that a power of two remains. After `Halve` steps, this extra step moves little data.
#[derive(Clone, Copy)]
struct Butterfly {
    size: usize,
    root: usize,
}

impl Butterfly {
    #[inline(always)]
    fn get_block_size(self) -> usize {
        self.size & self.size.wrapping_neg()
    }

    #[inline]
    fn count_pairs(self) -> usize {
        (self.size - (1 << self.size.ilog2())) >> self.size.trailing_zeros()
    }

    /// Both blocks of a pair have the same positions.
    #[inline]
    fn to_position(self, index: usize) -> usize {
        let block = index >> self.size.trailing_zeros();
        index - block.div_ceil(2).min(self.count_pairs()) * self.get_block_size()
    }

    /// Returns the member that acts at `position`. Of a pair, that is in the block with the root,
    /// or else in the second one.
    #[inline]
    fn to_index(self, position: usize) -> usize {
        let block_bits = self.size.trailing_zeros();
        let pair = position >> block_bits;
        let is_second = self.root >> block_bits != 2 * pair;
        position + (pair + usize::from(is_second)).min(self.count_pairs()) * self.get_block_size()
    }
}

#[cfg(test)]
mod tests {
    use super::StepKind::*;
    use super::*;

    const LEN: usize = 1 << 10;

    /// `node_keys` has one character per rank.
    fn create_schedules(node_keys: &str, root: usize, kind: StepKind) -> Vec<Schedule> {
        let (nodes, size) = (NodeMap::new(node_keys.chars()), node_keys.len());
        let create_schedule = |rank| {
            let participants =
                nodes.as_ref().map_or(Participants::Range(0..size), Participants::Nodes);
            let mut schedule = Schedule::default();
            schedule.add_steps(participants, (rank, root), kind);
            schedule
        };
        (0..size).map(create_schedule).collect()
    }

    /// Runs the steps forward. Returns each rank's operands, in the order of their reduction.
    fn simulate_reduction(schedules: &[Schedule]) -> Vec<Vec<usize>> {
        let mut operands: Vec<_> = (0..schedules.len()).map(|rank| vec![rank]).collect();
        let mut next_steps = vec![0; schedules.len()];
        let get_step = |next_steps: &[usize], rank: usize| schedules[rank].get(next_steps[rank]);
        while let Some((left, right)) = (0..schedules.len()).find_map(|rank| {
            let peer = get_step(&next_steps, rank).filter(|step| step.is_left)?.peer();
            (get_step(&next_steps, peer)?.peer() == rank).then_some((rank, peer))
        }) {
            let steps = [left, right].map(|rank| schedules[rank][next_steps[rank]]);
            assert!(steps[0].kind == steps[1].kind && !steps[1].is_left);
            assert_ne!(steps[0].is_root_side, steps[1].is_root_side);
            let get_parts = |rank: usize| schedules[rank].get_parts(next_steps[rank], LEN, 1);
            let [local, remote] = get_parts(left);
            assert_eq!([remote, local], get_parts(right));
            let merged = [&operands[left][..], &operands[right]].concat();
            for rank in [left, right] {
                operands[rank].clone_from(&merged);
                next_steps[rank] += 1;
            }
        }
        assert!(schedules.iter().map(|schedule| schedule.len()).eq(next_steps), "a deadlock");
        operands
    }

    #[test]
    fn every_rank_without_a_parent_reduces_all_ranks_in_node_order() {
        let one_node = (1..=24).map(|size| "a".repeat(size));
        let several_nodes = ["aab", "aabaa", "abcabcabc", "aaaaaabbbbcccccccdddddeeee", "aaabbb"];
        for node_keys in one_node.chain(several_nodes.map(String::from)) {
            let mut expected: Vec<_> = (0..node_keys.len()).collect();
            expected.sort_by_key(|&rank| node_keys.as_bytes()[rank]);
            for root in 0..node_keys.len() {
                for kind in [Tree, Exchange, Halve] {
                    let schedules = create_schedules(&node_keys, root, kind);
                    assert!(schedules[root].iter().all(|step| step.is_root_side));
                    for (schedule, operands) in schedules.iter().zip(simulate_reduction(&schedules))
                    {
                        assert!(schedule.find_parent().is_some() || operands == expected);
                    }
                }
            }
        }
    }

    #[test]
    fn depth_is_logarithmic() {
        for (size, kind) in (1..130usize).flat_map(|size| [(size, Tree), (size, Halve)]) {
            let schedules = create_schedules(&"a".repeat(size), size / 2, kind);
            let depth = schedules.iter().map(|schedule| schedule.len()).max();
            assert!(depth <= Some(size.next_power_of_two().ilog2() as usize));
        }
    }

    #[test]
    fn at_most_one_copy_enters_a_node_in_each_step_between_nodes() {
        let node_keys: String = "abcd".chars().flat_map(|key| [key; 96]).collect();
        for (kind, expected_len) in [(Exchange, 2 * LEN), (Halve, LEN / 2 + LEN / 4)] {
            let mut received_len = 0;
            for schedule in &create_schedules(&node_keys, 100, kind)[..96] {
                for index in (0..schedule.len()).filter(|&index| schedule[index].peer() >= 96) {
                    received_len += schedule.get_parts(index, LEN, 1)[0].len();
                }
            }
            assert_eq!(received_len, expected_len);
        }
    }
}
