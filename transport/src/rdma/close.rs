//! Closing a connection. After [`Event::Disconnected`], no device may access memory for that peer.
//!
//! With `Limits::close_cancels_work`, destroying the endpoint guarantees that. Otherwise each side
//! waits for its own RDMA reads and writes, sends `Drained` on the out-of-band socket, and waits
//! for the peer's. A peer that has exited or is unreachable sends none, so it is
//! [fenced](Device::fence). If the device cannot fence, this side waits for its reads and writes to
//! fail, and the engine revokes the peer's writable rkeys when it handles the event.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::connection::State;
use super::oob::{ChannelLoss, OobMessage};
use super::{Device, RdmaTransport};
use crate::connect::closed_during_setup_error;
use crate::{Error, ErrorKind, Event, Rank};

/// Packets in flight from a peer that has stopped sending arrive within `DRAIN_POLLS` polls and
/// `DRAIN_TIME`. They must be consumed: ofi_rxm crashes if it is closed with an unread packet.
const DRAIN_POLLS: u32 = 64;
const DRAIN_TIME: Duration = Duration::from_millis(10);
/// How long a killed peer's last packets may take to arrive before it is fenced.
const FENCE_DELAY: Duration = Duration::from_millis(500);

pub(super) struct Closing {
    reason: Error,
    remote_state: RemoteCloseState,
    /// When `remote_state` last changed. `poll_count` counts the polls since then that emptied the
    /// completion queue.
    remote_state_time: Instant,
    poll_count: u32,
    drained_sent: bool,
    drained_received: bool,
    /// Whether either side closed the connection explicitly. If not, the peer may just have
    /// finalized.
    is_deliberate: bool,
    /// The result of [`Device::fence`], once it has been called.
    is_fenced: Option<bool>,
}

/// What is known of the peer's side of a closing connection. It only advances.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum RemoteCloseState {
    Active,
    Drained,
    Exited,
    /// The peer's node does not respond, or the local device has failed.
    Unreachable,
}

impl<D: Device> RdmaTransport<D> {
    /// Closes the connection to `peer`, and sends it `reason`.
    pub(super) fn fail_connection(&mut self, peer: Rank, reason: impl Display) {
        if self.get_connection(peer).is_some_and(|connection| connection.closing.is_none()) {
            self.oob.send_message(peer, OobMessage::Failed(reason.to_string()));
            self.close_connection(peer, reason, RemoteCloseState::Active);
        }
    }

    pub(super) fn on_channel_lost(&mut self, peer: Rank, loss: ChannelLoss) {
        let remote_state = if loss.is_unreachable {
            RemoteCloseState::Unreachable
        } else {
            RemoteCloseState::Exited
        };
        self.close_connection(peer, loss.cause, remote_state);
    }

    /// Stops sending to `peer`. Received packets are still delivered, then [`Event::Disconnected`].
    pub(super) fn close_connection(
        &mut self,
        peer: Rank,
        reason: impl Display,
        remote_state: RemoteCloseState,
    ) {
        let Some(connection) = self.connections[peer.index()].as_deref_mut() else { return };
        let closing = connection.closing.get_or_insert_with(|| {
            connection.send_queue.drop_unposted(&mut self.resources);
            self.closing_peers.push(peer);
            self.oob.retain_socket(peer);
            let reason = Error::new(ErrorKind::PeerFailed(peer.index()), reason);
            Closing {
                reason,
                remote_state,
                remote_state_time: Instant::now(),
                poll_count: 0,
                drained_sent: false,
                drained_received: false,
                is_deliberate: remote_state == RemoteCloseState::Active,
                is_fenced: None,
            }
        });
        closing.drained_received |= remote_state == RemoteCloseState::Drained;
        if remote_state > closing.remote_state {
            (closing.remote_state, closing.remote_state_time, closing.poll_count) =
                (remote_state, Instant::now(), 0);
        }
    }

    /// Records a poll that emptied the completion queue.
    pub(super) fn count_draining_poll(&mut self) {
        for peer in &self.closing_peers {
            if let Some(closing) = self.connections[peer.index()]
                .as_mut()
                .and_then(|connection| connection.closing.as_mut())
            {
                closing.poll_count = closing.poll_count.saturating_add(1);
            }
        }
    }

    /// Whether a closing connection needs more polls, so that the caller must not sleep.
    pub(super) fn is_draining(&self) -> bool {
        let connections =
            self.closing_peers.iter().filter_map(|peer| self.connections[peer.index()].as_ref());
        connections
            .filter_map(|connection| connection.closing.as_ref())
            .any(|closing| closing.poll_count < DRAIN_POLLS)
    }

    /// Removes the connections that have finished closing. Every polled completion must have been
    /// handled.
    #[cold]
    pub(super) fn remove_drained_connections(&mut self) {
        for index in (0..self.closing_peers.len()).rev() {
            let peer = self.closing_peers[index];
            if !self.poll_drained(peer) {
                continue;
            }
            let connection =
                *self.connections[peer.index()].take().expect("the peer is in `closing_peers`");
            self.resources.remove_peer(peer);
            self.oob.remove_channel(peer);
            self.resources.credit_pool.remove_peer(peer, &connection.send_queue.credits);
            self.closed_counters.push((peer, connection.send_queue.counters));
            self.closing_peers.swap_remove(index);
            self.open_peers.remove(&peer);
            let closing = connection.closing.expect("the peer is in `closing_peers`");
            let has_failed = connection.state == State::ReadyToSend
                || closing.is_deliberate
                || closing.remote_state == RemoteCloseState::Unreachable;
            let reason = if has_failed { closing.reason } else { closed_during_setup_error(peer) };
            self.events.push_back(Event::Disconnected(peer, reason));
        }
    }

    fn poll_drained(&mut self, peer: Rank) -> bool {
        let connection =
            self.connections[peer.index()].as_deref_mut().expect("the peer is in `closing_peers`");
        let closing = connection.closing.as_mut().expect("the peer is in `closing_peers`");
        if self.resources.limits.close_cancels_work {
            return closing.poll_count > 0;
        }
        if connection.send_queue.pending_fragments == 0
            && !std::mem::replace(&mut closing.drained_sent, true)
        {
            self.oob.send_message(peer, OobMessage::Drained);
        }
        let has_waited = |delay| {
            closing.poll_count >= DRAIN_POLLS && closing.remote_state_time.elapsed() >= delay
        };
        if connection.send_queue.pending_fragments == 0 && closing.drained_received {
            return has_waited(DRAIN_TIME);
        }
        if closing.remote_state < RemoteCloseState::Exited || !has_waited(FENCE_DELAY) {
            return false;
        }
        let Some(is_fenced) = closing.is_fenced else {
            // The provider may still hold data that it has read from the connection.
            (closing.is_fenced, closing.poll_count) = (Some(self.resources.device.fence(peer)), 0);
            return false;
        };
        // A provider that emulates RDMA reads never fails one whose target has exited. After the
        // keepalive timeout a device has stopped retrying, and no response is left in the network.
        is_fenced
            || connection.send_queue.pending_fragments == 0
            || has_waited(self.keepalive_timeout)
    }
}
