//! The one traversal of a layout's tree.
//!
//! A cursor seeks with one division or binary search per level of a [balanced](super::balance)
//! tree. From there it yields [`Chunk`]s in packed order, and can stop and resume at any byte. Its
//! stack is explicit, so no nesting depth overflows the call stack.

use std::ops::Range;

use smallvec::SmallVec;

use super::node::{BlockList, Kind, Member, get_packed_start};
use super::strided::Strided;
use super::{Layout, Run};

/// The most blocks that an element of a [`Chunk::Array`] has under [`Grouping::Copy`], unless
/// they have one stride.
pub(super) const MAX_FIELDS: usize = 16;

/// Stack frames that need no allocation.
const INLINE_DEPTH: usize = 8;

/// Which kinds of [`Chunk`] the caller accepts besides `Blocks`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Grouping {
    None,
    /// Those that have an inner loop: `Indexed`, and an `Array` of small or strided elements.
    Copy,
    /// An `Array` of any whole elements.
    Subtrees,
}

/// Consecutive packed bytes. Offsets are relative to the root.
pub(super) enum Chunk<'a> {
    Blocks(Strided),
    Array(Strided, &'a Layout),
    /// Whole blocks of a list that is positioned at `base`.
    Indexed {
        base: usize,
        list: &'a BlockList,
        indices: Range<usize>,
        block_len: Option<usize>,
    },
}

impl Chunk<'_> {
    #[inline]
    pub(super) fn packed_len(&self) -> usize {
        match self {
            Self::Blocks(shape) | Self::Array(shape, _) => shape.packed_len(),
            Self::Indexed { list, indices, .. } => {
                list.get_packed_start(indices.end) - list.get_packed_start(indices.start)
            }
        }
    }
}

/// The part of a node or member that has not been visited.
#[derive(Clone, Copy)]
enum Frame<'a> {
    Strided(Strided, Option<&'a Layout>),
    Indexed { base: usize, list: &'a BlockList, index: usize, block_len: Option<usize> },
    Struct { base: usize, members: &'a [Member] },
}

impl<'a> Frame<'a> {
    /// Omits the entries that lie wholly before `skip`, and makes that relative to the next.
    #[inline(always)]
    fn from_node(layout: &'a Layout, base: usize, skip: &mut usize) -> Self {
        match &layout.0.kind {
            Kind::Strided(member) => Self::from_member(member, base, skip),
            Kind::Indexed(list) => {
                let block_len = layout.0.summary.get_uniform_block_len();
                Self::Indexed { base, list, index: skip_entries(list.ends(), skip), block_len }
            }
            Kind::Struct { members, ends } => {
                Self::Struct { base, members: &members[skip_entries(ends, skip)..] }
            }
        }
    }

    /// Omits the elements that lie wholly before `skip`, and makes that relative to the next.
    #[inline(always)]
    fn from_member(member: &'a Member, base: usize, skip: &mut usize) -> Self {
        let mut shape = Strided { offset: base + member.shape.offset, ..member.shape };
        if *skip >= shape.len {
            *skip -= shape.take_head(*skip / shape.len).packed_len();
        }
        Self::Strided(shape, member.element.as_ref())
    }
}

#[derive(Clone)]
pub(super) struct Cursor<'a> {
    /// Separate from `parents`, so that a layout with one stride never touches the stack.
    top: Frame<'a>,
    parents: SmallVec<Frame<'a>, INLINE_DEPTH>,
    /// The position, in packed bytes, inside the first element of the top frame.
    skip: usize,
    /// Packed bytes up to the end of the range.
    remaining: usize,
}

impl<'a> Cursor<'a> {
    /// Covers the packed bytes in `range` of `layout`, or of contiguous memory if it is `None`.
    /// `range` is clamped to `len`, the packed length of either.
    #[inline(always)]
    pub(super) fn new(layout: Option<&'a Layout>, len: usize, range: Range<usize>) -> Self {
        let remaining = range.end.min(len).saturating_sub(range.start);
        let mut skip = range.start;
        let top = match layout {
            Some(layout) if remaining > 0 => Frame::from_node(layout, 0, &mut skip),
            _ => Frame::Strided(Strided::single(0, len), None),
        };
        Self { top, parents: SmallVec::new(), skip, remaining }
    }

    pub(super) fn from_member(member: &'a Member) -> Self {
        let top = Frame::Strided(member.shape, member.element.as_ref());
        Self { top, parents: SmallVec::new(), skip: 0, remaining: member.shape.packed_len() }
    }

    /// Returns the next chunk of at most `limit` packed bytes, or `None` at the end of the range or
    /// if `limit` is 0.
    #[inline(always)]
    pub(super) fn next_chunk(&mut self, limit: usize, grouping: Grouping) -> Option<Chunk<'a>> {
        let limit = limit.min(self.remaining);
        if limit == 0 {
            return None;
        }
        loop {
            if let Some(chunk) = self.advance_frame(limit, grouping) {
                self.remaining -= chunk.packed_len();
                return Some(chunk);
            }
        }
    }

    /// Returns the next contiguous blocks of one length and stride.
    pub(super) fn next_blocks(&mut self) -> Option<Strided> {
        match self.next_chunk(usize::MAX, Grouping::None)? {
            Chunk::Blocks(blocks) => Some(blocks),
            _ => unreachable!("`Grouping::None` yields only `Chunk::Blocks`"),
        }
    }

    /// Calls `callback` with the offset and length of each remaining block.
    pub(super) fn for_each_block(&mut self, mut callback: impl FnMut(usize, usize)) {
        while let Some(blocks) = self.next_blocks() {
            (0..blocks.count).for_each(|index| callback(blocks.offset_of(index), blocks.len));
        }
    }

    #[inline]
    pub(super) fn into_runs(mut self) -> impl Iterator<Item = Run> + Clone {
        let mut blocks = Strided::EMPTY;
        std::iter::from_fn(move || {
            if blocks.count == 0 {
                blocks = self.next_blocks()?;
            }
            Some(blocks.take_run())
        })
    }

    /// Takes a chunk from the top frame, or else pushes or pops one frame and returns `None`.
    #[inline(always)]
    fn advance_frame(&mut self, limit: usize, grouping: Grouping) -> Option<Chunk<'a>> {
        let skip = &mut self.skip;
        match &mut self.top {
            Frame::Strided(shape @ Strided { count: 1.., .. }, None) => {
                if *skip == 0 && shape.len <= limit {
                    return Some(Chunk::Blocks(shape.take_head(shape.count_within(limit))));
                }
                let part = take_partial_block(*shape, skip, limit);
                shape.take_head(usize::from(*skip == 0));
                return Some(Chunk::Blocks(part));
            }
            &mut Frame::Strided(ref mut shape @ Strided { count: 1.., .. }, Some(element)) => {
                let is_grouped = match grouping {
                    Grouping::None => false,
                    Grouping::Copy => {
                        shape.count > 1
                            && (element.segment_count() <= MAX_FIELDS
                                || element.as_strided_blocks().is_some())
                    }
                    Grouping::Subtrees => true,
                };
                if is_grouped && *skip == 0 && shape.len <= limit {
                    return Some(Chunk::Array(shape.take_head(shape.count_within(limit)), element));
                }
                let base = shape.take_head(1).offset;
                let child = Frame::from_node(element, base, skip);
                self.push_frame(child);
            }
            &mut Frame::Indexed { base, list, ref mut index, block_len }
                if *index < list.block_count() =>
            {
                let (first, mut blocks) = (*index, list.get_block(*index));
                blocks.offset += base;
                if *skip > 0 || blocks.len > limit {
                    let part = take_partial_block(blocks, skip, limit);
                    *index += usize::from(*skip == 0);
                    return Some(Chunk::Blocks(part));
                }
                if grouping == Grouping::Copy {
                    *index = find_entry(list.ends(), list.get_packed_start(first) + limit);
                    return Some(Chunk::Indexed { base, list, indices: first..*index, block_len });
                }
                for next in (first + 1..list.block_count()).map(|index| list.get_block(index)) {
                    let fits = next.len == blocks.len && blocks.packed_len() + next.len <= limit;
                    if !(fits && blocks.try_append(base + next.offset)) {
                        break;
                    }
                }
                *index += blocks.count;
                return Some(Chunk::Blocks(blocks));
            }
            &mut Frame::Struct { base, members: ref mut members @ &[_, ..] } => {
                let member = &members[0];
                *members = &members[1..];
                let child = Frame::from_member(member, base, skip);
                self.push_frame(child);
            }
            _ => self.top = self.parents.pop().expect("a frame remains while bytes do"),
        }
        None
    }

    #[inline]
    fn push_frame(&mut self, child: Frame<'a>) {
        self.parents.push(std::mem::replace(&mut self.top, child));
    }
}

/// Returns the index of the entry that contains `skip`, and makes `skip` relative to that entry.
#[inline]
fn skip_entries(ends: &[usize], skip: &mut usize) -> usize {
    let index = if *skip == 0 { 0 } else { find_entry(ends, *skip) };
    *skip -= get_packed_start(ends, index);
    index
}

/// Returns the index of the entry that contains `packed_offset`, or the entry count if none does.
#[inline]
fn find_entry(ends: &[usize], packed_offset: usize) -> usize {
    match ends.last() {
        Some(&len) if packed_offset < len => ends.partition_point(|&end| end <= packed_offset),
        _ => ends.len(),
    }
}

/// Returns up to `limit` bytes at `skip` in the first of `blocks`. Advances `skip`, or resets it
/// to 0 at the end of that block.
#[inline]
fn take_partial_block(blocks: Strided, skip: &mut usize, limit: usize) -> Strided {
    let part = Strided::single(blocks.offset + *skip, limit.min(blocks.len - *skip));
    *skip = if *skip + part.len == blocks.len { 0 } else { *skip + part.len };
    part
}

/// Reads a cursor's blocks in amounts that another cursor dictates.
pub(super) struct BlockReader<'a> {
    cursor: Cursor<'a>,
    blocks: Strided,
    /// Bytes of the first of `blocks` that have been consumed.
    skip: usize,
}

impl<'a> BlockReader<'a> {
    #[inline]
    pub(super) fn new(cursor: Cursor<'a>) -> Self {
        Self { cursor, blocks: Strided::EMPTY, skip: 0 }
    }

    #[inline]
    pub(super) fn peek_blocks(&mut self) -> Option<Strided> {
        if self.blocks.count == 0 {
            self.blocks = self.cursor.next_blocks()?;
        }
        Some(match self.skip {
            0 => self.blocks,
            skip => Strided::single(self.blocks.offset + skip, self.blocks.len - skip),
        })
    }

    /// Consumes `count` blocks of the last `peek_blocks()?.split_blocks(len)`.
    #[inline]
    pub(super) fn consume_blocks(&mut self, len: usize, count: usize) {
        if len == self.blocks.len {
            self.blocks.take_head(count);
        } else {
            take_partial_block(self.blocks, &mut self.skip, len * count);
            self.blocks.take_head(usize::from(self.skip == 0));
        }
    }
}
