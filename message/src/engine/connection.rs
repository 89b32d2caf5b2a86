//! The state machine of the connection to one peer. No I/O.
//!
//! | State | New operations | Frames sent | Frames received | Next state |
//! |---|---|---|---|---|
//! | `Unconnected` | Connect first | None | None | `Connecting` on first use; `Connected` if the peer dials |
//! | `Connecting` | Start | Queued | None | `Connected`; `Unconnected` if finalization gives up on it |
//! | `Connected` | Start | Transmitted | Handled | `Finalizing` on a DISCONNECT frame |
//! | `Finalizing` | Fail | Transmitted | Handled | `Closed` |
//! | `ProtocolError` | Fail | Dropped | Dropped | `Closed` |
//! | `Closed` | Fail | Dropped | None | None, but its error can change from `PeerLeft` to `PeerFailed` |
//!
//! A malformed frame leads to `ProtocolError` from any state, and the transport's `Disconnected`
//! event to `Closed`.

use farside_core::{Error, ErrorKind, Rank, Result};

/// The two open states come first, so that testing for them is one comparison.
#[repr(u8)]
enum PeerState {
    Connected,
    /// `delay_count` is the number of `ConnectDelayed` events: one side lacks resources.
    Connecting {
        delay_count: u8,
    },
    Unconnected {
        delay_count: u8,
    },
    Finalizing(Exit),
    ProtocolError(Exit),
    Closed(Exit),
}

struct Exit {
    /// The error of operations with the peer.
    error: Error,
    setup: Setup,
}

/// How far the connection's setup has got.
#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Incomplete,
    Delayed,
    Complete,
}

/// The status of a peer for failure detection, according to this rank's own connection to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PeerStatus {
    Unconnected,
    Connecting,
    /// Still connecting, because one side lacks resources.
    Delayed,
    Alive,
    Finalized,
    /// The peer exited before the first connection, so it may have finalized or failed.
    Refused,
    Failed,
}

/// An entry in the log of the ranks that have finalized or failed.
#[derive(Clone, Debug)]
pub(crate) struct PeerExit {
    pub(crate) peer: Rank,
    pub(crate) error: Error,
    /// Whether it is the failure of a rank that an earlier entry lists as finalized.
    pub(crate) is_correction: bool,
}

impl PeerExit {
    pub(crate) fn is_failure(&self) -> bool {
        is_failure(&self.error)
    }
}

pub(crate) struct Connection {
    state: PeerState,
}

/// The connections to all ranks of the job.
pub(crate) trait Connections {
    fn get_connection(&self, rank: Rank) -> &Connection;
    fn get_connection_mut(&mut self, rank: Rank) -> &mut Connection;
}

impl Default for Connection {
    fn default() -> Self {
        Self { state: PeerState::Unconnected { delay_count: 0 } }
    }
}

impl Connection {
    /// Whether new operations can start.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, PeerState::Connected | PeerState::Connecting { .. })
    }

    #[inline]
    pub(crate) fn has_protocol_error(&self) -> bool {
        matches!(self.state, PeerState::ProtocolError(_))
    }

    pub(crate) fn is_unconnected(&self) -> bool {
        matches!(self.state, PeerState::Unconnected { .. })
    }

    /// Whether a frame that is sent now is transmitted or queued.
    pub(crate) fn accepts_frames(&self) -> bool {
        self.is_open() || matches!(self.state, PeerState::Finalizing(_))
    }

    /// Whether the setup has completed at any time.
    pub(crate) fn was_connected(&self) -> bool {
        self.get_setup() == Setup::Complete
    }

    fn get_setup(&self) -> Setup {
        use PeerState::*;
        match self.state {
            Connected => Setup::Complete,
            Connecting { delay_count: 0 } | Unconnected { delay_count: 0 } => Setup::Incomplete,
            Connecting { .. } | Unconnected { .. } => Setup::Delayed,
            Finalizing(ref exit) | ProtocolError(ref exit) | Closed(ref exit) => exit.setup,
        }
    }

    /// Returns the error of new operations, if the peer has exited.
    pub(crate) fn get_error(&self) -> Option<&Error> {
        use PeerState::*;
        match &self.state {
            Finalizing(exit) | ProtocolError(exit) | Closed(exit) => Some(&exit.error),
            Connected | Connecting { .. } | Unconnected { .. } => None,
        }
    }

    /// Returns the error, if the connection is closed. The peer can then access nothing of this rank.
    pub(crate) fn get_closed_error(&self) -> Option<&Error> {
        self.get_error().filter(|_| matches!(self.state, PeerState::Closed(_)))
    }

    /// Fails if no more frames will be handled, not even for transfers in progress.
    pub(crate) fn check_alive(&self) -> Result<()> {
        match &self.state {
            PeerState::ProtocolError(exit) | PeerState::Closed(exit) => Err(exit.error.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn get_status(&self) -> PeerStatus {
        match (&self.state, self.get_setup()) {
            (PeerState::Connected, _) => PeerStatus::Alive,
            (PeerState::Connecting { .. } | PeerState::Unconnected { .. }, Setup::Delayed) => {
                PeerStatus::Delayed
            }
            (PeerState::Unconnected { .. }, _) => PeerStatus::Unconnected,
            // After a protocol error, the peer's exit records may still be unread.
            (PeerState::Connecting { .. } | PeerState::ProtocolError(_), _) => {
                PeerStatus::Connecting
            }
            (PeerState::Finalizing(exit) | PeerState::Closed(exit), setup) => match setup {
                _ if is_failure(&exit.error) => PeerStatus::Failed,
                Setup::Complete | Setup::Delayed => PeerStatus::Finalized,
                Setup::Incomplete => PeerStatus::Refused,
            },
        }
    }

    /// Returns whether the state was `Unconnected`, in which case the caller must dial the peer.
    pub(crate) fn start_connect(&mut self) -> bool {
        let PeerState::Unconnected { delay_count } = self.state else { return false };
        self.state = PeerState::Connecting { delay_count };
        true
    }

    /// Stops waiting for a delayed connection.
    pub(crate) fn abandon_connect(&mut self) {
        if let PeerState::Connecting { delay_count } = self.state {
            self.state = PeerState::Unconnected { delay_count };
        }
    }

    /// Returns the number of delays so far, or `None` if the setup is no longer in progress.
    pub(crate) fn on_connect_delayed(&mut self) -> Option<u8> {
        let (PeerState::Connecting { delay_count } | PeerState::Unconnected { delay_count }) =
            &mut self.state
        else {
            return None;
        };
        *delay_count = delay_count.saturating_add(1);
        Some(*delay_count)
    }

    pub(crate) fn on_connected(&mut self) {
        use PeerState::*;
        match &mut self.state {
            Finalizing(exit) | ProtocolError(exit) | Closed(exit) => exit.setup = Setup::Complete,
            state => *state = Connected,
        }
    }

    /// Handles a DISCONNECT frame. Returns whether the connection was open.
    pub(crate) fn on_disconnect(&mut self, error: Error) -> bool {
        self.is_open() && self.enter_exit_state(PeerState::Finalizing, error)
    }

    /// Returns whether the connection was open.
    pub(crate) fn on_protocol_error(&mut self, error: Error) -> bool {
        self.enter_exit_state(PeerState::ProtocolError, error)
    }

    /// Enters `Closed`, or replaces the error of that state.
    pub(crate) fn close(&mut self, error: Error) {
        self.enter_exit_state(PeerState::Closed, error);
    }

    /// Returns whether the connection was open.
    fn enter_exit_state(&mut self, create_state: fn(Exit) -> PeerState, error: Error) -> bool {
        let was_open = self.is_open();
        self.state = create_state(Exit { error, setup: self.get_setup() });
        was_open
    }
}

pub(crate) fn is_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerFailed(_))
}

/// The error of an operation with a `peer` that has finalized.
pub(crate) fn peer_left_error(peer: Rank) -> Error {
    let message = format_args!("{peer} has finalized, and no longer sends or receives");
    Error::new(ErrorKind::PeerLeft(peer.index()), message)
}

/// The error of an operation after this rank has started to finalize.
pub(crate) fn closed_error() -> Error {
    Error::new(ErrorKind::Closed, "this rank's world has been finalized or dropped")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_failure() -> Error {
        Error::new(ErrorKind::PeerFailed(1), "killed")
    }

    fn create_connected() -> Connection {
        let mut connection = Connection::default();
        connection.on_connected();
        connection
    }

    #[test]
    fn first_use_connects_once() {
        let mut connection = Connection::default();
        assert_eq!(
            (connection.is_open(), connection.get_status()),
            (false, PeerStatus::Unconnected)
        );
        assert_eq!([connection.start_connect(), connection.start_connect()], [true, false]);
        assert_eq!((connection.is_open(), connection.get_status()), (true, PeerStatus::Connecting));
        connection.on_connected();
        assert_eq!((connection.is_open(), connection.get_status()), (true, PeerStatus::Alive));
        assert_eq!((connection.start_connect(), connection.on_connect_delayed()), (false, None));
    }

    #[test]
    fn finalizing_peer_rejects_operations_but_still_exchanges_frames() {
        let mut connection = create_connected();
        assert!(connection.on_disconnect(peer_left_error(Rank(1))));
        assert!(!connection.on_disconnect(create_failure()));
        assert_eq!(connection.get_error().map(Error::kind), Some(ErrorKind::PeerLeft(1)));
        assert!(!connection.is_open() && connection.accepts_frames());
        assert!(connection.check_alive().is_ok() && connection.get_closed_error().is_none());

        connection.close(peer_left_error(Rank(1)));
        assert!(!connection.accepts_frames() && connection.check_alive().is_err());
        assert!(!connection.start_connect());
        assert_eq!(connection.get_status(), PeerStatus::Finalized);
    }

    #[test]
    fn protocol_error_counts_as_failure_only_once_closed() {
        let mut connection = create_connected();
        assert!(connection.on_protocol_error(create_failure()));
        assert!(!connection.on_protocol_error(create_failure()));
        assert!(connection.has_protocol_error() && connection.check_alive().is_err());
        assert_eq!(connection.get_status(), PeerStatus::Connecting);
        connection.close(create_failure());
        assert_eq!(connection.get_status(), PeerStatus::Failed);
    }

    #[test]
    fn exit_before_setup_is_ambiguous_unless_setup_was_delayed() {
        for (is_delayed, expected) in [(false, PeerStatus::Refused), (true, PeerStatus::Finalized)]
        {
            let mut connection = Connection::default();
            connection.start_connect();
            if is_delayed {
                connection.on_connect_delayed();
            }
            connection.close(peer_left_error(Rank(1)));
            assert_eq!((connection.get_status(), connection.was_connected()), (expected, false));
        }
    }

    #[test]
    fn abandoned_connect_keeps_its_delay_count() {
        let mut connection = Connection::default();
        connection.start_connect();
        assert_eq!(connection.on_connect_delayed(), Some(1));
        connection.abandon_connect();
        assert!(connection.is_unconnected());
        assert_eq!(connection.get_status(), PeerStatus::Delayed);
        assert_eq!(connection.on_connect_delayed(), Some(2));
    }
}
