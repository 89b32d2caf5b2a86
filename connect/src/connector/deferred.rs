use std::time::Instant;

use rustc_hash::FxHashMap;

use super::ConnectionId;
use crate::{Backoff, OwnedSocket, Retry};

/// Authenticated connections that their transport lacked the resources to set up.
#[derive(Default)]
pub(super) struct DeferredConnections {
    /// Each with the time at which to return it to the transport.
    entries: Vec<(ConnectionId, OwnedSocket, Instant)>,
    /// They outlast the entries, so that the delay grows if a connection is deferred again.
    backoffs: FxHashMap<ConnectionId, Backoff>,
}

impl DeferredConnections {
    pub(super) fn record_failure(&mut self, id: ConnectionId, now: Instant) -> Retry {
        self.backoffs.entry(id).or_default().record_failure(now)
    }

    pub(super) fn remove_backoff(&mut self, id: ConnectionId) {
        self.backoffs.remove(&id);
    }

    pub(super) fn push(&mut self, id: ConnectionId, socket: OwnedSocket, retry_time: Instant) {
        self.entries.push((id, socket, retry_time));
    }

    pub(super) fn take_due(
        &mut self,
        now: Instant,
    ) -> impl Iterator<Item = (ConnectionId, OwnedSocket)> {
        self.entries.extract_if(.., move |entry| entry.2 <= now).map(|(id, socket, _)| (id, socket))
    }

    pub(super) fn find_next_retry_time(&self) -> Option<Instant> {
        self.entries.iter().map(|entry| entry.2).min()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use farside_core::Rank;
    use socket2::{Domain, Socket, Type};

    use super::*;

    #[test]
    fn connections_are_returned_once_and_not_before_their_retry_time() {
        let (mut deferred, start) = (DeferredConnections::default(), Instant::now());
        let [first_time, second_time] = [1, 2].map(|seconds| start + Duration::from_secs(seconds));
        for (rank, time) in [(2, second_time), (1, first_time)] {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
            deferred.push(Rank(rank).into(), OwnedSocket::new(socket), time);
        }
        for (now, expected_ranks, expected_time) in [
            (start, &[][..], Some(first_time)),
            (first_time, &[1], Some(second_time)),
            (second_time, &[2], None),
        ] {
            let ranks: Vec<_> = deferred.take_due(now).map(|(id, _)| id.peer.0).collect();
            assert_eq!((&*ranks, deferred.find_next_retry_time()), (expected_ranks, expected_time));
        }
    }
}
