use std::fmt;

use bytemuck::{Pod, Zeroable};

/// A process's rank in the world communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank as an index into per-peer tables.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// The ranks `0..size`.
    pub fn iter_all(size: usize) -> impl Iterator<Item = Rank> {
        (0..size as u32).map(Rank)
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {}", self.0)
    }
}
