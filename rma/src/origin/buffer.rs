//! The origin's buffer of a contiguous put or get.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use farside_core::{DestinationBuffer, SourceBuffer, Span};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Put,
    Get,
}

pub(crate) enum OriginBuffer<'a> {
    /// The data of a put.
    Source(SourceBuffer<'a>),
    /// The buffer that a get fills.
    Destination(DestinationBuffer<'a>),
}

impl OriginBuffer<'_> {
    #[inline]
    pub(super) fn direction(&self) -> Direction {
        match self {
            Self::Source(_) => Direction::Put,
            Self::Destination(_) => Direction::Get,
        }
    }

    #[inline]
    pub(super) fn as_span(&self) -> Span {
        match self {
            Self::Source(source) => source.as_span(),
            Self::Destination(destination) => destination.as_span(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.as_span().len()
    }

    #[inline]
    pub(super) fn reborrow(&mut self) -> OriginBuffer<'_> {
        match self {
            Self::Source(source) => OriginBuffer::Source(*source),
            Self::Destination(destination) => OriginBuffer::Destination(destination.reborrow()),
        }
    }

    /// Returns the first `len` bytes, or all if there are fewer, and the remainder.
    #[inline]
    pub(super) fn split_at(self, len: usize) -> (Self, Self) {
        match self {
            Self::Source(source) => {
                let (head, tail) = source.split_at(len);
                (Self::Source(head), Self::Source(tail))
            }
            Self::Destination(destination) => {
                let (head, tail) = destination.split_at(len);
                (Self::Destination(head), Self::Destination(tail))
            }
        }
    }

    /// Executes the put or get on mapped `target` memory of the same length.
    #[inline(always)]
    pub(super) fn copy_mapped(self, mut target: DestinationBuffer<'_>) {
        match self {
            Self::Source(source) => target.copy_from(source),
            Self::Destination(mut destination) => destination.copy_from(target.as_source()),
        }
        // A get may read a flag that later loads of window memory depend on.
        fence(Acquire);
    }
}
