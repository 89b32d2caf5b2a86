//! Operation ids and results. Each type fits two registers: nested enums would be moved through
//! memory, which costs as much as the rest of a small operation.

/// An index in the operation table. It is reused after the operation's result has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub(crate) u32);

impl OpId {
    /// The id as a frame header carries it.
    #[inline]
    pub fn to_bits(self) -> u32 {
        self.0
    }
}

/// The result of a successful operation.
#[derive(Clone, Copy, Debug)]
pub struct OpResult {
    rank_and_tag: u64,
    /// The number of bytes transferred, or a value that was fetched or agreed on.
    pub value: u64,
}

impl OpResult {
    /// The result of an operation that returns nothing.
    pub const NONE: Self = Self { rank_and_tag: 0, value: 0 };

    /// A result without a tag. `rank` is the peer's rank in the communicator.
    #[inline]
    pub fn new(rank: u32, value: u64) -> Self {
        Self { rank_and_tag: rank.into(), value }
    }

    #[inline]
    pub(crate) fn for_message(rank: u32, tag: u32, len: usize) -> Self {
        Self { rank_and_tag: u64::from(tag) << 32 | u64::from(rank), value: len as u64 }
    }

    #[inline]
    pub(crate) fn rank(self) -> u32 {
        self.rank_and_tag as u32
    }

    #[inline]
    pub(crate) fn tag(self) -> u32 {
        (self.rank_and_tag >> 32) as u32
    }
}

/// What starting an operation returns: a [`StartState`], packed into two words.
#[must_use]
pub struct StartResult(OpResult);

/// The unpacked form of a [`StartResult`].
#[derive(Clone, Copy, Debug)]
pub enum StartState {
    /// The operation succeeded immediately, and has no entry in the operation table.
    Completed(OpResult),
    /// The operation is in the table until its result is taken or it is released. It may already be
    /// complete there, as one that failed immediately is.
    Pending(OpId),
}

/// The rank field of a packed [`StartState::Pending`]. Ranks are below 2^24.
const PENDING_MARKER: u32 = u32::MAX;

impl StartResult {
    /// Packs [`StartState::Completed`].
    #[inline]
    pub fn completed(result: OpResult) -> Self {
        Self(result)
    }

    /// Packs [`StartState::Pending`].
    #[inline]
    pub fn pending(id: OpId) -> Self {
        Self(OpResult::new(PENDING_MARKER, id.0.into()))
    }

    /// Unpacks the result.
    #[inline]
    pub fn state(&self) -> StartState {
        match self.0.rank() {
            PENDING_MARKER => StartState::Pending(OpId(self.0.value as u32)),
            _ => StartState::Completed(self.0),
        }
    }

    /// The operation's id, unless it succeeded immediately.
    #[inline]
    pub fn pending_id(&self) -> Option<OpId> {
        match self.state() {
            StartState::Completed(_) => None,
            StartState::Pending(id) => Some(id),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_result_distinguishes_extreme_values_of_both_states() {
        assert_eq!(StartResult::pending(OpId(u32::MAX)).pending_id(), Some(OpId(u32::MAX)));
        let result = OpResult::for_message((1 << 24) - 1, u32::MAX, usize::MAX);
        let StartState::Completed(unpacked) = StartResult::completed(result).state() else {
            panic!("a completed result was unpacked as pending")
        };
        assert_eq!((unpacked.rank(), unpacked.tag()), ((1 << 24) - 1, u32::MAX));
    }
}
