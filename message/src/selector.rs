//! The source and tag that a receive or probe selects.

/// The source that a receive matches. A `usize` rank converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This rank only.
    Rank(usize),
    /// Any rank.
    #[doc(alias = "MPI_ANY_SOURCE")]
    Any,
}

impl From<usize> for Source {
    #[inline]
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// The tag that a receive matches. A `u32` tag converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// This tag only.
    Exactly(u32),
    /// Any tag.
    #[doc(alias = "MPI_ANY_TAG")]
    Any,
}

impl From<u32> for Tag {
    #[inline]
    fn from(tag: u32) -> Self {
        Self::Exactly(tag)
    }
}
