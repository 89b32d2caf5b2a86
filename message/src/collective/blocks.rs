use std::ops::Range;

use farside_core::{Error, Result};
use smallvec::SmallVec;

use crate::CollectiveSignature;
use crate::node_map::NodeMap;

/// The division of a buffer into one block per rank, in rank order.
pub(crate) enum Blocks {
    /// Every block has this many bytes.
    Equal(usize),
    /// The byte offset of each block, followed by the total length.
    Offsets(SmallVec<usize, 5>),
}

impl Blocks {
    #[inline(always)]
    pub(crate) fn from_counts<T>(counts: &[usize], rank_count: usize) -> Result<Self> {
        if counts.len() != rank_count {
            return Err(Error::invalid_input(format_args!(
                "`counts` has {} entries, but the communicator has {rank_count} ranks",
                counts.len()
            )));
        }
        Ok(Self::from_lens(counts.iter().map(|count| count.saturating_mul(size_of::<T>()))))
    }

    /// `lens` yields each block's length in bytes.
    #[inline(always)]
    pub(super) fn from_lens(lens: impl ExactSizeIterator<Item = usize>) -> Self {
        let (mut offsets, mut end) = (SmallVec::with_capacity(lens.len() + 1), 0usize);
        offsets.push(0);
        for len in lens {
            end = end.saturating_add(len);
            offsets.push(end);
        }
        Self::Offsets(offsets)
    }

    /// Adds the block lengths to `signature`.
    #[inline]
    pub(crate) fn add_to_signature(&self, signature: CollectiveSignature) -> CollectiveSignature {
        match self {
            Self::Equal(len) => signature.with_length(*len),
            Self::Offsets(offsets) => signature.with_offsets(offsets),
        }
    }

    /// Returns the byte range of the blocks of `ranks`.
    #[inline]
    pub(crate) fn get_byte_range(&self, ranks: Range<usize>) -> Range<usize> {
        match self {
            Self::Equal(len) => len.saturating_mul(ranks.start)..len.saturating_mul(ranks.end),
            Self::Offsets(offsets) => offsets[ranks.start]..offsets[ranks.end],
        }
    }

    /// Returns the byte range of the block of `rank`. The buffer's length must have been checked.
    #[inline]
    pub(crate) fn get_block_range(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Equal(len) => len * rank..len * rank + len,
            Self::Offsets(offsets) => offsets[rank]..offsets[rank + 1],
        }
    }

    #[inline]
    pub(super) fn get_block_len(&self, rank: usize) -> usize {
        let range = self.get_block_range(rank);
        range.end - range.start
    }

    /// Copies the blocks of `ordered`, which are in node order, into `buffer` in rank order.
    pub(super) fn copy_from_node_order(
        &self,
        nodes: &NodeMap,
        mut ordered: &[u8],
        buffer: &mut [u8],
    ) {
        for range in nodes.iter_ranks().map(|rank| self.get_block_range(rank)) {
            let block;
            (block, ordered) = ordered.split_at(range.len());
            buffer[range].copy_from_slice(block);
        }
    }

    /// Returns the blocks of `buffer` in node order.
    pub(super) fn collect_in_node_order(&self, nodes: &NodeMap, buffer: &[u8]) -> Vec<u8> {
        let blocks = nodes.iter_ranks().map(|rank| &buffer[self.get_block_range(rank)]);
        blocks.collect::<Vec<_>>().concat()
    }

    /// Fails unless `buffer` is as long as the blocks of `ranks`.
    #[inline]
    pub(crate) fn check_len(&self, ranks: Range<usize>, buffer: &[u8]) -> Result<()> {
        let (len, expected_len) = (buffer.len(), self.get_byte_range(ranks.clone()).len());
        if len == expected_len {
            Ok(())
        } else {
            Err(create_length_error(len, expected_len, ranks))
        }
    }
}

#[cold]
fn create_length_error(len: usize, expected_len: usize, ranks: Range<usize>) -> Error {
    Error::invalid_input(format_args!(
        "a buffer has {len} bytes, but the blocks of ranks {ranks:?} need {expected_len} bytes"
    ))
}

/// Splits `buffer` at `ranges`, which must be ascending and disjoint. Yields each rank and its
/// block.
pub(super) fn split_blocks(
    mut buffer: &mut [u8],
    ranges: impl IntoIterator<Item = (usize, Range<usize>)>,
) -> impl Iterator<Item = (usize, &mut [u8])> {
    let mut offset = 0;
    ranges.into_iter().map(move |(rank, range)| {
        let (head, tail) = std::mem::take(&mut buffer).split_at_mut(range.end - offset);
        let block = &mut head[range.start - offset..];
        (buffer, offset) = (tail, range.end);
        (rank, block)
    })
}
