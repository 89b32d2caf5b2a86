//! The immutable tree behind a [`Layout`]. A node's offsets are relative to the offset at which
//! its parent positions it, so any number of parents can share it.

use std::sync::Arc;

use super::Layout;
use super::strided::Strided;

pub(super) struct Node {
    pub(super) summary: Summary,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    /// Also represents a contiguous layout, as one element with no child.
    Strided(Member),
    Indexed(BlockList),
    /// `ends[i]` is the packed length of `members[..=i]`. An empty layout has no members.
    Struct {
        members: Box<[Member]>,
        ends: Box<[usize]>,
    },
}

/// One element, repeated at a constant stride. It is never empty.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) shape: Strided,
    /// `None` is a contiguous block of `shape.len` bytes.
    pub(super) element: Option<Layout>,
}

/// Contiguous blocks at arbitrary offsets. None is empty.
#[derive(Default)]
pub(super) struct BlockList {
    offsets: Vec<usize>,
    /// `ends[i]` is the packed length of blocks `0..=i`.
    ends: Vec<usize>,
}

/// Properties of a subtree, computed once so that no query walks it.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub(super) len: usize,
    pub(super) extent: usize,
    pub(super) block_count: usize,
    /// The number of constant-stride sequences of blocks, counting each listed block as one.
    pub(super) run_count: usize,
    /// The greatest common divisor of the block lengths, or 0 if there are no blocks.
    pub(super) block_len_gcd: usize,
    /// The number of nodes on the longest path down from this one, including it.
    pub(super) depth: usize,
}

impl Summary {
    fn from_block(offset: usize, len: usize) -> Self {
        Self {
            len,
            extent: offset + len,
            block_count: 1,
            run_count: 1,
            block_len_gcd: len,
            depth: 1,
        }
    }

    fn concat(self, next: Self) -> Self {
        let (mut gcd, mut remainder) = (self.block_len_gcd, next.block_len_gcd);
        while remainder != 0 && remainder != gcd {
            (gcd, remainder) = (remainder, gcd % remainder);
        }
        Self {
            len: self.len + next.len,
            extent: self.extent.max(next.extent),
            block_count: self.block_count + next.block_count,
            run_count: self.run_count + next.run_count,
            block_len_gcd: gcd,
            depth: self.depth.max(next.depth),
        }
    }

    /// Returns the length of every block, if all have the same.
    #[inline]
    pub(super) fn get_uniform_block_len(&self) -> Option<usize> {
        (self.block_len_gcd * self.block_count == self.len).then_some(self.block_len_gcd)
    }
}

impl Member {
    /// Returns the simplest equivalent member, or `None` if an offset is negative, or an offset or
    /// the packed length overflows. `shape` must not be empty.
    pub(super) fn new(mut shape: Strided, mut element: Option<&Layout>) -> Option<Self> {
        shape.len.checked_mul(shape.count)?;
        shape.get_max_offset()?.checked_add(element.map_or(shape.len, Layout::extent))?;
        if let Some(Kind::Strided(child)) = element.map(|layout| &layout.0.kind) {
            let inner = child.shape;
            let continues_child = shape.count == 1
                || inner.stride as i128 * inner.count as i128 == shape.stride as i128;
            if inner.count == 1 || continues_child {
                shape = Strided {
                    offset: shape.offset + inner.offset,
                    len: inner.len,
                    count: shape.count * inner.count,
                    stride: if inner.count == 1 { shape.stride } else { inner.stride },
                };
                element = child.element.as_ref();
            }
        }
        if element.is_none() && usize::try_from(shape.stride) == Ok(shape.len) {
            shape = Strided::single(shape.offset, shape.packed_len());
        }
        Some(Self { shape, element: element.cloned() })
    }

    /// One copy of `layout`, which must be an indexed or struct node.
    pub(super) fn from_layout(layout: Layout) -> Self {
        Self { shape: Strided::single(0, layout.len()), element: Some(layout) }
    }

    /// Returns the offset and length of a member that is one contiguous block.
    #[inline]
    pub(super) fn as_block(&self) -> Option<(usize, usize)> {
        let Strided { offset, len, count, .. } = self.shape;
        (count == 1 && self.element.is_none()).then_some((offset, len))
    }

    /// Appends `next` if one member can describe both.
    pub(super) fn try_append(&mut self, next: &Self) -> bool {
        if let (Some((offset, len)), Some((next_offset, next_len))) =
            (self.as_block(), next.as_block())
            && offset + len == next_offset
        {
            self.shape.len += next_len;
            return true;
        }
        let identify_element = |member: &Self| {
            (member.shape.len, member.element.as_ref().map(|layout| Arc::as_ptr(&layout.0)))
        };
        next.shape.count == 1
            && identify_element(self) == identify_element(next)
            && self.shape.try_append(next.shape.offset)
    }

    pub(super) fn summarize(&self) -> Summary {
        let Self { shape, element } = self;
        let max_offset = shape.get_max_offset().expect("`Member::new` has checked the offsets");
        let inner =
            element.as_ref().map_or(Summary::from_block(0, shape.len), |child| child.0.summary);
        Summary {
            len: shape.packed_len(),
            extent: max_offset + inner.extent,
            block_count: shape.count * inner.block_count,
            run_count: if element.is_some() { shape.count * inner.run_count } else { 1 },
            block_len_gcd: inner.block_len_gcd,
            depth: inner.depth + usize::from(element.is_some()),
        }
    }
}

impl BlockList {
    /// Appends a block, or extends the last one if they are adjacent.
    pub(super) fn push(&mut self, offset: usize, len: usize) {
        let count = self.block_count();
        let last = count.checked_sub(1).map(|index| self.get_block(index));
        if last.is_some_and(|last| last.offset + last.len == offset) {
            self.ends[count - 1] += len;
        } else {
            self.ends.push(self.get_packed_start(count) + len);
            self.offsets.push(offset);
        }
    }

    #[inline]
    pub(super) fn block_count(&self) -> usize {
        self.offsets.len()
    }

    #[inline]
    pub(super) fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    #[inline]
    pub(super) fn ends(&self) -> &[usize] {
        &self.ends
    }

    #[inline]
    pub(super) fn get_packed_start(&self, index: usize) -> usize {
        get_packed_start(&self.ends, index)
    }

    #[inline]
    pub(super) fn get_block(&self, index: usize) -> Strided {
        Strided::single(self.offsets[index], self.ends[index] - self.get_packed_start(index))
    }
}

/// Returns the packed offset of entry `index`, given the packed end of each entry.
#[inline]
pub(super) fn get_packed_start(ends: &[usize], index: usize) -> usize {
    index.checked_sub(1).map_or(0, |previous| ends[previous])
}

impl Layout {
    /// Calls `callback` with the offset and length of each block.
    #[inline]
    pub(super) fn for_each_block(&self, mut callback: impl FnMut(usize, usize)) {
        match &self.0.kind {
            // The usual struct, for which a cursor would cost more than copying a few elements.
            Kind::Indexed(list) => (0..list.block_count())
                .map(|index| list.get_block(index))
                .for_each(|block| callback(block.offset, block.len)),
            _ => self.create_cursor(0..self.len()).for_each_block(callback),
        }
    }

    /// Returns the blocks of a layout that has one stride and no child.
    #[inline]
    pub(super) fn as_strided_blocks(&self) -> Option<Strided> {
        match self.0.kind {
            Kind::Strided(Member { shape, element: None }) => Some(shape),
            _ => None,
        }
    }

    pub(super) fn from_member(member: Member) -> Self {
        match member {
            Member { shape: Strided { offset: 0, count: 1, .. }, element: Some(layout) } => layout,
            _ => Self(Arc::new(Node { summary: member.summarize(), kind: Kind::Strided(member) })),
        }
    }

    /// The total packed length must fit a `usize`.
    pub(super) fn from_members(members: Vec<Member>) -> Self {
        let mut summary = Summary::default();
        let accumulate_end = |member: &Member| {
            summary = summary.concat(member.summarize());
            summary.len
        };
        let ends = members.iter().map(accumulate_end).collect();
        Self(Arc::new(Node { summary, kind: Kind::Struct { members: members.into(), ends } }))
    }

    pub(super) fn from_block_list(mut list: BlockList) -> Self {
        list.offsets.shrink_to_fit();
        list.ends.shrink_to_fit();
        let summary = (0..list.block_count())
            .map(|index| list.get_block(index))
            .map(|block| Summary::from_block(block.offset, block.len))
            .fold(Summary::default(), Summary::concat);
        Self(Arc::new(Node { summary, kind: Kind::Indexed(list) }))
    }
}

impl Node {
    /// Releases the children, and appends those that have no other owner to `orphans`.
    fn release_children(&mut self, orphans: &mut Vec<Self>) {
        let members = match &mut self.kind {
            Kind::Strided(member) => std::slice::from_mut(member),
            Kind::Indexed(_) => &mut [],
            Kind::Struct { members, .. } => members,
        };
        let children = members.iter_mut().filter_map(|member| member.element.take());
        orphans.extend(children.filter_map(|child| Arc::into_inner(child.0)));
    }
}

/// Iterative, so that no nesting depth overflows the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let mut orphans = Vec::new();
        self.release_children(&mut orphans);
        while let Some(mut orphan) = orphans.pop() {
            orphan.release_children(&mut orphans);
        }
    }
}
