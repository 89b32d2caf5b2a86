//! The state of the connection to one peer.
//!
//! | State | Entered when | Receives | Sends |
//! |---|---|---|---|
//! | `Init` | The out-of-band socket is authenticated, and `Hello` is sent | No | No |
//! | `ReadyToReceive` | The endpoint is connected to the address in the peer's `Hello` | Yes | No |
//! | `ReadyToSend` | The peer has sent `Ready` and the device has connected, or a packet arrives | Yes | Yes |
//! | Any, with `closing` set | An error, a `Failed` or `Drained` message, the peer's last packet, or the loss of the out-of-band channel | As before | No |
//!
//! `wireup` drives the first three, and `close` the last, after which the connection is removed.

use super::close::Closing;
use super::oob::OobChannels;
use super::rx::EarlyPacket;
use super::tx::SendQueue;
use super::wakeup::OobWaker;
use super::wireup::Setup;

/// The state for one peer.
pub(super) struct Connection {
    pub(super) state: State,
    pub(super) setup: Setup,
    pub(super) send_queue: SendQueue,
    pub(super) waker: Option<OobWaker>,
    /// Whether the peer is in `RdmaTransport::busy_peers`.
    pub(super) is_busy: bool,
    /// The value that the peer's packets must carry in their `Sender`.
    pub(super) connection_token: u32,
    pub(super) expected_sequence: u16,
    /// Packets that arrived before the one with `expected_sequence`.
    pub(super) reorder_buffer: Vec<EarlyPacket>,
    pub(super) received_first_packet: bool,
    /// Set once the connection has failed or finished. Received packets are still delivered.
    pub(super) closing: Option<Closing>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// The local `Hello` has been sent.
    Init,
    /// The endpoint is connected to the address in the peer's `Hello`, and accepts packets.
    ReadyToReceive,
    /// The peer accepts packets too, and the device has connected.
    ReadyToSend,
}

impl Connection {
    /// Called after each use of `send_queue`, with its earlier count of sends. Wakes the peer if
    /// necessary, and returns whether the connection needs further progress.
    #[inline]
    pub(super) fn finish_send_step(&mut self, oob: &OobChannels, previous_sends: u64) -> bool {
        let has_sent = self.send_queue.counters.sends != previous_sends;
        let Some(waker) = &mut self.waker else { return !self.send_queue.is_idle() };
        let needs_peer =
            self.send_queue.pending_fragments > 0 || !self.send_queue.requests.is_empty();
        if has_sent || needs_peer {
            waker.wake_if_due(oob, self.send_queue.peer, has_sent);
        }
        needs_peer || !self.send_queue.is_idle()
    }

    /// Called for a packet with frames, or the completion of an RDMA read or write.
    #[inline]
    pub(super) fn record_reply(&mut self) {
        self.send_queue.counters.round_trips +=
            u64::from(std::mem::take(&mut self.send_queue.awaits_reply));
    }

    /// Called for any packet, or the completion of an RDMA read or write.
    #[inline]
    pub(super) fn record_peer_activity(&mut self) {
        self.waker.iter_mut().for_each(|waker| waker.unanswered_count = 0);
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.state == State::ReadyToSend && self.closing.is_none()
    }
}
