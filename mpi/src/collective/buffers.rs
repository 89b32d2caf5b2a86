//! The buffer arguments of the collectives. The `try_` methods are for the fast paths: they return
//! `None` unless the datatype is a predefined scalar type and all arguments are valid.

use farside::{Segments, Span};

use super::form::Bytes;
use crate::abi::*;

pub(super) fn empty_buffer() -> Segments {
    Span::EMPTY.into()
}

/// The address, count and datatype of a buffer. The count may be per rank.
#[derive(Clone, Copy)]
pub(super) struct BufferArgs(pub(super) usize, pub(super) i64, pub(super) Datatype);

impl BufferArgs {
    #[inline(always)]
    pub(super) fn new(address: usize, count: impl Number, datatype: Datatype) -> Self {
        Self(address, count.to_i64(), datatype)
    }

    #[inline]
    pub(super) fn is_in_place(self) -> bool {
        self.0 == IN_PLACE
    }

    pub(super) fn locate_blocks(self, block_count: usize) -> Result<Segments> {
        self.2.locate(self.0, self.1.saturating_mul(block_count as i64))
    }

    pub(super) fn locate_block(self, index: usize) -> Result<Segments> {
        locate_elements(self.0, self.1.wrapping_mul(index as i64), self.1, self.2)
    }

    #[inline(always)]
    pub(super) fn try_locate_blocks(self, block_count: usize) -> Option<Bytes> {
        let span = self.2.try_locate(self.0, self.1.checked_mul(block_count as i64)?)?;
        // SAFETY: it is the application's buffer, and `try_locate` returns no null pointer.
        (!self.is_in_place()).then_some(unsafe { Bytes::new(span) })
    }
}

/// A buffer with a count and a displacement for each rank's block.
#[derive(Clone, Copy)]
pub(super) struct BlockArgs<N, D> {
    address: usize,
    counts: In<N>,
    displacements: In<D>,
    types: BlockTypes,
}

#[derive(Clone, Copy)]
enum BlockTypes {
    /// The displacements are in elements.
    Same(Datatype),
    /// The displacements are in bytes.
    PerBlock(In<Datatype>),
}

impl<N: Number, D: Number> BlockArgs<N, D> {
    #[inline(always)]
    pub(super) fn new(
        address: usize,
        counts: In<N>,
        displacements: In<D>,
        datatype: Datatype,
    ) -> Self {
        Self { address, counts, displacements, types: BlockTypes::Same(datatype) }
    }

    #[inline(always)]
    pub(super) fn with_types(
        address: usize,
        counts: In<N>,
        displacements: In<D>,
        types: In<Datatype>,
    ) -> Self {
        Self { address, counts, displacements, types: BlockTypes::PerBlock(types) }
    }

    /// Returns the function that locates a block.
    pub(super) fn to_locator(self) -> impl Fn(usize) -> Result<Segments> {
        move |index| {
            let displacement = read_element(self.displacements, index)?.to_i64();
            let count = read_element(self.counts, index)?.to_i64();
            match self.types {
                BlockTypes::Same(datatype) => {
                    locate_elements(self.address, displacement, count, datatype)
                }
                BlockTypes::PerBlock(types) => read_element(types, index)?
                    .locate(self.address.wrapping_add_signed(displacement as isize), count),
            }
        }
    }

    #[inline(always)]
    pub(super) fn try_locate_block(self, index: usize) -> Option<Span> {
        if let BOTTOM | IN_PLACE = self.address {
            return None;
        }
        let displacement = try_read_element(self.displacements, index)?.to_i64() as isize;
        let (datatype, offset) = match self.types {
            BlockTypes::Same(datatype) => {
                (datatype, displacement.wrapping_mul(datatype.get_scalar()?.1 as isize))
            }
            BlockTypes::PerBlock(types) => (try_read_element(types, index)?, displacement),
        };
        datatype.try_locate(
            self.address.wrapping_add_signed(offset),
            try_read_element(self.counts, index)?,
        )
    }
}

fn read_element<T: Copy>(array: In<T>, index: usize) -> Result<T> {
    array.cast_mut().element(index).read()
}

#[inline(always)]
pub(super) fn try_read_element<T: Copy>(array: In<T>, index: usize) -> Option<T> {
    array.cast_mut().element(index).try_read()
}

/// Locates `count` elements, starting at element `first`.
fn locate_elements(address: usize, first: i64, count: i64, datatype: Datatype) -> Result<Segments> {
    if count == 0 {
        Ok(empty_buffer())
    } else {
        datatype.locate(
            address.wrapping_add_signed((first as isize).wrapping_mul(datatype.get()?.extent)),
            count,
        )
    }
}
