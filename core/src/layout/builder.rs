//! Concatenates members into the simplest node that describes them.

use super::balance::balance_members;
use super::cursor::Cursor;
use super::node::{BlockList, Member};
use super::strided::Strided;
use super::{Layout, overflow_error};
use crate::Result;

/// A member with at most this many blocks is expanded into its parent's block list, which is
/// faster to walk than a child. The limit keeps the tree proportional to the constructor calls.
const MAX_EXPANDED_BLOCKS: usize = 8;

/// The layout so far is `members`, then `blocks`, then `last`. With one member it allocates only
/// the node.
#[derive(Default)]
pub(super) struct Builder {
    members: Vec<Member>,
    blocks: BlockList,
    last: Option<Member>,
    len: usize,
}

impl Builder {
    /// Appends `shape.count` copies of `element`, or contiguous blocks if it is `None`.
    pub(super) fn push(&mut self, shape: Strided, element: Option<&Layout>) -> Result<()> {
        if shape.len == 0 || shape.count == 0 {
            return Ok(());
        }
        let error = || overflow_error(shape.offset, shape.count, shape.len, shape.stride);
        let member = Member::new(shape, element).ok_or_else(error)?;
        self.len = self.len.checked_add(shape.packed_len()).ok_or_else(error)?;
        if !self.last.as_mut().is_some_and(|last| last.try_append(&member)) {
            self.flush_last();
            self.last = Some(member);
        }
        Ok(())
    }

    pub(super) fn build(mut self) -> Layout {
        if !self.members.is_empty() || self.blocks.block_count() > 0 {
            self.flush_last();
            self.flush_blocks();
            self.members = balance_members(self.members);
            if self.members.len() > 1 {
                return Layout::from_members(self.members);
            }
            self.last = self.members.pop();
        }
        self.last.map_or_else(|| Layout::from_members(Vec::new()), Layout::from_member)
    }

    fn flush_last(&mut self) {
        let Some(member) = self.last.take() else { return };
        if let Some((offset, len)) = member.as_block() {
            self.blocks.push(offset, len);
        } else if member.summarize().block_count <= MAX_EXPANDED_BLOCKS {
            Cursor::from_member(&member)
                .for_each_block(|offset, len| self.blocks.push(offset, len));
        } else {
            self.flush_blocks();
            self.members.push(member);
        }
    }

    fn flush_blocks(&mut self) {
        let blocks = std::mem::take(&mut self.blocks);
        self.members.push(match blocks.block_count() {
            0 => return,
            1 => Member { shape: blocks.get_block(0), element: None },
            _ => Member::from_layout(Layout::from_block_list(blocks)),
        });
    }
}
