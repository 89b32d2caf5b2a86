//! Errors that are sent in place of a collective's message (MPICH: errflag).
use bytemuck::{Pod, Zeroable};
use farside_core::{Error, ErrorKind, Rank};
use farside_transport::MIN_PAYLOAD;

use crate::engine::wire::{ProtocolError, decode_header};

const ABORTED: u32 = 0;
const FINALIZED: u32 = 1;
const FAILED: u32 = 2;
const UNMATCHED: u32 = 3;

/// The rank that caused a collective to fail, and the kind of failure. Of two values, the greater
/// is more likely the root cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CollectiveError {
    severity: u32,
    rank: u32,
}

impl CollectiveError {
    /// Converts an `error` that occurred on `local_rank` to the form that is sent to other ranks.
    pub(crate) fn from_error(error: &Error, local_rank: Rank) -> Self {
        let (severity, rank) = match error.kind() {
            ErrorKind::PeerFailed(rank) => (FAILED, rank),
            ErrorKind::PeerLeft(rank) => (FINALIZED, rank),
            ErrorKind::PeerAborted(rank) => (ABORTED, rank),
            _ => (ABORTED, local_rank.index()),
        };
        Self { severity, rank: rank as u32 }
    }

    /// `rank` has no operation that matches its peer's, in a collective that both have started.
    pub(crate) fn unmatched(rank: Rank) -> Self {
        Self { severity: UNMATCHED, rank: rank.0 }
    }

    pub(crate) fn is_more_severe(self, other: Self) -> bool {
        self.severity > other.severity
    }

    pub(crate) fn to_error(self) -> Error {
        let rank = self.rank as usize;
        let (kind, description) = match self.severity {
            FAILED => (ErrorKind::PeerFailed(rank), "has failed"),
            FINALIZED => (ErrorKind::PeerLeft(rank), "finalized without calling it"),
            UNMATCHED => (
                ErrorKind::InvalidInput,
                "has no send or receive that matches this rank's; the two ranks must pass the same counts for each other",
            ),
            _ => (ErrorKind::PeerAborted(rank), "had an error in it"),
        };
        Error::new(
            kind,
            format_args!("the collective operation cannot complete: rank {rank} {description}"),
        )
    }
}

/// Encodes the frame payload for an `error` that occurred on `local_rank`. It includes the error's
/// text, since the launcher may terminate the job before that rank prints anything.
pub(crate) fn encode_error(error: &Error, local_rank: Rank) -> Vec<u8> {
    let collective_error = CollectiveError::from_error(error, local_rank);
    let text = match error.kind() {
        ErrorKind::PeerFailed(_) | ErrorKind::PeerLeft(_) => {
            collective_error.to_error().to_string()
        }
        ErrorKind::PeerAborted(_) => error.to_string(),
        _ => format!("{}: {error}", collective_error.to_error()),
    };
    let text = &text[..text.floor_char_boundary(MIN_PAYLOAD - size_of::<CollectiveError>())];
    [bytemuck::bytes_of(&collective_error), text.as_bytes()].concat()
}

pub(crate) fn decode_error(payload: &[u8]) -> Result<Error, ProtocolError> {
    let (collective_error, text) =
        payload.split_at(size_of::<CollectiveError>().min(payload.len()));
    let error = decode_header::<CollectiveError>(collective_error)?.to_error();
    Ok(if text.is_empty() {
        error
    } else {
        Error::new(error.kind(), String::from_utf8_lossy(text))
    })
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn forwarded_error_keeps_origin_and_cause() {
        let first_hop =
            decode_error(&encode_error(&Error::invalid_input("bad count"), Rank(3))).unwrap();
        let second_hop = decode_error(&encode_error(&first_hop, Rank(5))).unwrap();
        assert_eq!(second_hop.kind(), ErrorKind::PeerAborted(3));
        assert!(second_hop.to_string().ends_with("rank 3 had an error in it: bad count"));
        assert!(
            encode_error(&Error::invalid_input("é".repeat(MIN_PAYLOAD)), Rank(0)).len()
                <= MIN_PAYLOAD
        );
        assert!(decode_error(&[0; 3]).is_err());
    }
}
