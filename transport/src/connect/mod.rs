//! The transports' side of `farside-connect`: TCP addresses, and connection events.

#[expect(unsafe_code, reason = "reads TCP_INFO")]
mod keepalive;
mod tcp_connector;
mod wakeup_socket;

use std::collections::VecDeque;

pub(crate) use farside_connect::{
    AddressTable, Backoff, ConnectOutcome, ConnectionId, Connector, Epoll, OwnedSocket,
    is_unreachable,
};
pub use farside_connect::{HostTable, Interfaces, NetworkSettings, Ports, Secret};
pub(crate) use farside_core::generate_random_bytes;
pub(crate) use keepalive::has_unanswered_probe;
pub(crate) use tcp_connector::TcpConnector;
pub(crate) use wakeup_socket::WakeupSocket;

use crate::{Error, ErrorKind, Event, Rank};

/// Queues [`Event::Connected`], and removes the queued [`Event::ConnectDelayed`]s of `peer`. The
/// transport accepts frames from now on, so those events would fail operations whose frames have
/// been sent.
pub(crate) fn push_connected_event(events: &mut VecDeque<Event>, peer: Rank) {
    events.retain(|event| !matches!(event, Event::ConnectDelayed(rank, _) if *rank == peer));
    events.push_back(Event::Connected(peer));
}

/// Returns the socket of `Connected`. For the other outcomes, queues the corresponding event.
pub(crate) fn report_connect_outcome(
    events: &mut VecDeque<Event>,
    peer: Rank,
    outcome: ConnectOutcome,
) -> Option<OwnedSocket> {
    events.push_back(match outcome {
        ConnectOutcome::Connected(socket) => return Some(socket),
        ConnectOutcome::Delayed(error) => Event::ConnectDelayed(peer, error),
        ConnectOutcome::Failed(error) => Event::Disconnected(peer, error),
    });
    None
}

/// For [`Event::ConnectDelayed`], from the text of the peer's own error.
pub(crate) fn peer_delay_error(reason: &str) -> Error {
    Error::new(ErrorKind::System, format_args!("the peer reports: {reason}"))
}

/// Like a refused connection, this does not show whether `peer` has finalized or failed.
pub(crate) fn closed_during_setup_error(peer: Rank) -> Error {
    Error::new(ErrorKind::PeerLeft(peer.index()), "the peer closed the connection during set-up")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connecting_removes_the_queued_delay_events_of_that_peer_only() {
        let mut events = VecDeque::from(
            [1, 2, 1].map(|rank| Event::ConnectDelayed(Rank(rank), peer_delay_error("EMFILE"))),
        );
        push_connected_event(&mut events, Rank(1));
        assert!(matches!(
            events.make_contiguous(),
            [Event::ConnectDelayed(Rank(2), _), Event::Connected(Rank(1))]
        ));
    }
}
