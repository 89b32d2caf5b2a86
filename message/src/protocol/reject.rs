//! The reason in a `REJECT` frame.

use farside_core::{Error, ErrorKind};

use crate::protocol::collective_error::CollectiveError;

/// Why an RTS will never match.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RejectReason {
    Cancelled,
    /// The receiver is finalizing, or exiting successfully.
    Finalizing,
    /// The receiver has dropped the communicator.
    CommunicatorDropped,
    /// The receiver has panicked, or is exiting with a failure.
    Failing,
    CollectiveError(CollectiveError),
}

impl RejectReason {
    /// The `value` of the frame. A collective error is complemented, so that it is never below 4.
    pub(crate) fn encode(self) -> u64 {
        match self {
            Self::Cancelled => 0,
            Self::Finalizing => 1,
            Self::CommunicatorDropped => 2,
            Self::Failing => 3,
            Self::CollectiveError(error) => !bytemuck::cast::<_, u64>(error),
        }
    }

    pub(crate) fn decode(value: u64) -> Self {
        match value {
            0 => Self::Cancelled,
            1 => Self::Finalizing,
            2 => Self::CommunicatorDropped,
            3 => Self::Failing,
            _ => Self::CollectiveError(bytemuck::cast(!value)),
        }
    }
}

pub(crate) fn cancelled_error() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled before it matched")
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::RejectReason::{self, *};

    #[test]
    fn decode_inverts_encode() {
        let error = CollectiveError(Zeroable::zeroed());
        for reason in [Cancelled, Finalizing, CommunicatorDropped, Failing, error] {
            assert!(RejectReason::decode(reason.encode()) == reason, "{}", reason.encode());
        }
    }
}
