//! Keeps a tree shallow when each layout is built from the previous one, so that a seek stays
//! logarithmic. A repeated child at least doubles the length, so only chains of single structs
//! need this.
//!
//! A deep child is replaced by its members. When that leaves too many, the shallowest neighbors are
//! grouped, like the carry of a counter. A constructor so adds a bounded number of members.

use super::Layout;
use super::node::{Kind, Member};
use super::strided::Strided;

/// Trees up to this depth keep the shape that their constructors gave them.
const MAX_UNBALANCED_DEPTH: usize = 4;
/// The most members that are copied from a child, and that a rebalanced node has.
const MAX_FANOUT: usize = 16;

/// Returns members that select the same bytes in the same order.
pub(super) fn balance_members(mut members: Vec<Member>) -> Vec<Member> {
    let index = (0..members.len()).max_by_key(|&index| get_depth(&members[index]));
    let Some(index) = index.filter(|&index| get_depth(&members[index]) >= MAX_UNBALANCED_DEPTH)
    else {
        return members;
    };
    if let Member { shape: Strided { offset, count: 1, .. }, element: Some(child) } =
        members[index].clone()
        && let Kind::Struct { members: grandchildren, .. } = &child.0.kind
        && grandchildren.len() <= MAX_FANOUT
    {
        let shift_member = |mut member: Member| {
            member.shape.offset += offset;
            member
        };
        members.splice(index..=index, grandchildren.iter().cloned().map(shift_member));
    }
    while members.len() > MAX_FANOUT {
        members = group_shallowest(&members);
    }
    members
}

/// Replaces each sequence of the shallowest adjacent members with one struct.
fn group_shallowest(members: &[Member]) -> Vec<Member> {
    let get_pair_depth = |left: &Member, right: &Member| get_depth(left).max(get_depth(right));
    let min_depth = members.array_windows().map(|[left, right]| get_pair_depth(left, right)).min();
    let groups = members.chunk_by(|left, right| Some(get_pair_depth(left, right)) == min_depth);
    let create_member = |group: &[Member]| match group {
        [member] => member.clone(),
        _ => Member::from_layout(Layout::from_members(group.to_vec())),
    };
    groups.map(create_member).collect()
}

fn get_depth(member: &Member) -> usize {
    member.element.as_ref().map_or(0, |layout| layout.0.summary.depth)
}
