//! Accepts, sets up and closes the connections to local peers.

use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::Shm;
use super::cma::Process;
use super::control::{ControlMessage, send_control_message};
use super::peer::{Peer, is_socket_closed, peer_exit_error};
use super::setup::SetupStatus;
use crate::connect::{
    ConnectionId, OwnedSocket, closed_during_setup_error, peer_delay_error, push_connected_event,
    report_connect_outcome,
};
use crate::{Error, ErrorKind, Event, Rank};

pub(super) const CONNECTOR_TOKEN: u64 = u64::MAX;
/// Added to a peer's rank, the epoll token of its pidfd. The rank alone is its socket's token.
const PIDFD_TOKEN_BASE: u64 = 1 << 32;

impl Shm {
    pub(super) fn progress_connections(&mut self) {
        for token in self.epoll.poll_ready() {
            if token != CONNECTOR_TOKEN {
                let rank = Rank(token as u32);
                self.progress_peer(rank);
                if token >= PIDFD_TOKEN_BASE {
                    let is_in_setup = self.get_peer(rank).is_some_and(|peer| peer.setup.is_some());
                    self.close_connection(
                        rank,
                        if is_in_setup {
                            closed_during_setup_error(rank)
                        } else {
                            peer_exit_error(rank)
                        },
                    );
                }
                continue;
            }
            for (connection_id, outcome) in self.connector.progress() {
                if let Some(socket) =
                    report_connect_outcome(&mut self.events, connection_id.peer, outcome)
                {
                    self.add_connection(connection_id, socket);
                }
            }
            for rank in std::mem::take(&mut self.setups_to_retry) {
                if let Some(peer) = self.peers[rank.index()]
                    .as_deref()
                    .filter(|peer| peer.disconnect_reason.is_none())
                {
                    self.epoll.modify(&peer.socket, rank.0.into(), EventFlags::IN);
                    self.advance_setup(rank);
                }
            }
        }
    }

    fn add_connection(&mut self, connection_id: ConnectionId, socket: OwnedSocket) {
        let rank = connection_id.peer;
        let process = match Process::from_peer_credentials(&socket) {
            Ok(process) => process,
            Err(error) => return self.events.push_back(Event::Disconnected(rank, error)),
        };
        if let Err(error) = self.epoll.add(&socket, rank.0.into(), EventFlags::IN) {
            let report = self.connector.defer(connection_id, socket, error);
            return self.events.extend(report.map(|error| Event::ConnectDelayed(rank, error)));
        }
        if let Some(pidfd) = &process.pidfd {
            // If this fails, the end of the socket's stream still reports the peer's exit.
            let _ = self.epoll.add(pidfd, PIDFD_TOKEN_BASE + u64::from(rank.0), EventFlags::IN);
        }
        self.peers[rank.index()] = Some(Box::new(Peer::new(process, socket)));
        self.advance_setup(rank);
    }

    fn advance_setup(&mut self, rank: Rank) {
        let Some(peer) = self.peers[rank.index()].as_deref_mut() else { return };
        let Some(setup) = &mut peer.setup else { return };
        match setup.advance(&self.context, (rank, &peer.socket), self.identity_page.get_identity())
        {
            Ok(SetupStatus::Pending) => {}
            Ok(SetupStatus::PeerDelayed(reason)) => {
                setup.is_delayed = true;
                self.events.push_back(Event::ConnectDelayed(rank, peer_delay_error(&reason)));
            }
            Ok(SetupStatus::Closed) => self.close_connection(rank, closed_during_setup_error(rank)),
            Ok(SetupStatus::Complete(channel, identity)) => {
                (peer.setup, peer.channel, peer.process.identity) =
                    (None, Some(*channel), Some(identity));
                self.queued_segments.retain(|&(destination, _), segment| {
                    (destination == rank).then(|| peer.export_segment(segment)).is_none()
                });
                push_connected_event(&mut self.events, rank);
                // The peer's ready bit may have been set and cleared before the channel existed.
                self.add_to_poll_set(rank);
            }
            Err(error) if error.kind() == ErrorKind::Protocol => self.close_connection(rank, error),
            Err(_) if is_socket_closed(&peer.socket) => {
                self.close_connection(rank, closed_during_setup_error(rank))
            }
            Err(error) => {
                let retry = setup.backoff.record_failure(Instant::now());
                if retry.is_report_due {
                    setup.is_delayed = true;
                    // If the socket is full, the peer is delayed too, and reports that itself.
                    let _ = send_control_message(
                        &peer.socket,
                        ControlMessage::Delayed(error.to_string()),
                        &[],
                    );
                    self.events.push_back(Event::ConnectDelayed(rank, error));
                }
                // A control message that stays queued would keep the socket readable.
                self.epoll.modify(&peer.socket, rank.0.into(), EventFlags::empty());
                self.setups_to_retry.insert(rank);
                self.connector.set_timer(retry.time);
            }
        }
    }

    pub(super) fn progress_peer(&mut self, rank: Rank) {
        if self.get_peer(rank).is_some_and(|peer| peer.disconnect_reason.is_none()) {
            self.advance_setup(rank);
        }
        if let Some(peer) = self.peers[rank.index()].as_deref_mut()
            && peer.disconnect_reason.is_none()
            && peer.setup.is_none()
            && let Err(reason) = peer.recv_control_messages(&self.context, rank)
        {
            self.close_connection(rank, reason);
        }
    }

    pub(super) fn close_connection(&mut self, rank: Rank, reason: Error) {
        let Some(peer) = self.peers[rank.index()].as_deref_mut() else { return };
        if peer.disconnect_reason.is_some() {
            return;
        }
        (peer.disconnect_reason, peer.setup) = (Some(reason), None);
        self.epoll.remove(&peer.socket);
        peer.process.pidfd.iter().for_each(|pidfd| self.epoll.remove(pidfd));
        peer.try_close();
        if !std::mem::replace(&mut peer.is_in_poll_set, true) {
            self.poll_set.push(rank);
        }
    }
}
