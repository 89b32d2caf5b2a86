//! The token that the engine returns to the service when an operation completes.

/// Identifies what to update when an engine operation completes.
pub(crate) enum CompletionToken {
    /// An origin's key, and the sequence number of one of its outstanding operations.
    Outstanding(usize, u32),
    /// The key of a target-side rendezvous or rkey revocation.
    Transfer(usize),
    /// An origin's key, and the key of one of its chunks.
    Chunk(usize, u32),
    /// The key of a wait group, of which the operation is a member.
    WaitGroup(usize),
}

impl CompletionToken {
    #[inline]
    pub(crate) fn pack(self) -> u64 {
        let (kind, key, sequence) = match self {
            Self::Outstanding(key, sequence) => (0, key, sequence),
            Self::Transfer(key) => (1, key, 0),
            Self::Chunk(key, sequence) => (2, key, sequence),
            Self::WaitGroup(key) => (3, key, 0),
        };
        kind << 62 | (key as u64) << 32 | u64::from(sequence)
    }

    #[inline]
    pub(crate) fn unpack(bits: u64) -> Self {
        let key = (bits << 2 >> 34) as usize;
        match bits >> 62 {
            0 => Self::Outstanding(key, bits as u32),
            1 => Self::Transfer(key),
            2 => Self::Chunk(key, bits as u32),
            _ => Self::WaitGroup(key),
        }
    }
}
