//! The life cycle of a rank, in one atomic word so that a signal handler can advance it.
//!
//! | From | To | By |
//! |---|---|---|
//! | `Running` | `Finalizing`, then `Finalized` | The first thread whose `finalize` has shut down the engine |
//! | `Running` | `Exiting` | The thread that calls `exit` |
//! | `Exiting` | `Finalized` | The supervisor thread |
//! | `Running` | `Aborting` | A caller of `abort`, or the supervisor thread at the timeout |
//! | `Running` | `AbortedByPeer` | The thread that receives an ABORT frame |

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

/// Each `u8` is an exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Running,
    Finalizing,
    Finalized,
    Exiting(u8),
    Aborting(u8),
    AbortedByPeer(u8),
}

impl Phase {
    fn encode(self) -> u16 {
        u16::from_be_bytes(match self {
            Self::Running => [0, 0],
            Self::Finalizing => [1, 0],
            Self::Finalized => [2, 0],
            Self::Exiting(status) => [3, status],
            Self::Aborting(status) => [4, status],
            Self::AbortedByPeer(status) => [5, status],
        })
    }

    fn decode(word: u16) -> Self {
        match word.to_be_bytes() {
            [0, _] => Self::Running,
            [1, _] => Self::Finalizing,
            [2, _] => Self::Finalized,
            [3, status] => Self::Exiting(status),
            [4, status] => Self::Aborting(status),
            [_, status] => Self::AbortedByPeer(status),
        }
    }

    pub(super) fn abort_status(self) -> Option<u8> {
        match self {
            Self::Aborting(status) | Self::AbortedByPeer(status) => Some(status),
            _ => None,
        }
    }
}

/// `Running` by default.
#[derive(Default)]
pub(super) struct AtomicPhase(AtomicU16);

impl AtomicPhase {
    pub(super) fn load(&self) -> Phase {
        Phase::decode(self.0.load(SeqCst))
    }

    /// Changes `Running` to `next`, and returns whether this call did so.
    pub(super) fn try_enter(&self, next: Phase) -> bool {
        self.0.compare_exchange(Phase::Running.encode(), next.encode(), SeqCst, SeqCst).is_ok()
    }

    pub(super) fn set_finalized(&self) {
        self.0.store(Phase::Finalized.encode(), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::Phase::*;
    use super::*;

    #[test]
    fn only_the_first_transition_takes_effect() {
        for first in [Finalizing, Exiting(0), Exiting(255), Aborting(42), AbortedByPeer(7)] {
            let phase = AtomicPhase::default();
            assert_eq!(phase.load(), Running);
            assert!(phase.try_enter(first));
            assert!(!phase.try_enter(Aborting(1)));
            assert_eq!(phase.load(), first);
        }
    }
}
