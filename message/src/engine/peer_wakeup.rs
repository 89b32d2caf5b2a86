//! Waking the progress threads of peers that delay this rank, on any transport.
//!
//! When a peer's [`WakeupTimer`](super::wakeup_timer::WakeupTimer) expires, the transport wakes its
//! progress thread out of band, and a `WAKEUP` frame follows the requests in band. The peer's
//! `WAKEUP_ACK` reports which of its threads has read that frame, and so whether the wake-up was
//! needed.

use std::time::{Duration, Instant};

use farside_core::Rank;
use farside_transport::{PeerActivity, SendHint};

use crate::engine::Engine;
use crate::engine::wakeup_timer::{Awaited, TimerStatus, WakeupAck};
use crate::engine::wire::{self, ControlHeader};

/// Both are below the progress thread's sample interval. After a longer delay the thread would
/// always be in charge already, and no wake-up would shorten the delay again.
const MAX_DELAY: Duration = Duration::from_millis(1);
const MAX_OVERSUBSCRIBED_DELAY: Duration = Duration::from_millis(3);

/// The result of [`Engine::wake_unresponsive_peers`].
#[derive(Default)]
pub(crate) struct WakeupCheck {
    pub(crate) has_woken_peer: bool,
    /// The time until the next timer expires.
    pub(crate) timeout: Option<Duration>,
}

impl Engine {
    /// Records that the engine of `rank` will reply, whatever its application is doing.
    #[inline]
    pub fn expect_reply(&mut self, rank: Rank) {
        self.peers.record_request(rank, Awaited::Reply);
    }

    /// Records that the engine of `rank` will respond to an RTS, if its receive is posted.
    #[inline]
    pub(crate) fn expect_match(&mut self, rank: Rank) {
        self.peers.record_request(rank, Awaited::Match);
    }

    /// Wakes the progress thread of `peer` at once, if shared memory shows that neither it nor the
    /// application is polling.
    pub fn wake_if_idle(&mut self, peer: Rank) {
        if self.capabilities(peer).has_shared_memory
            && self.router.get_peer_activity(peer) == PeerActivity::Unknown
        {
            self.router.wake_peer(peer);
        }
    }

    /// Returns the activity of `peer`, which is on this node. A peer that is outside the library
    /// counts as not polling if it has recently needed a wake-up.
    #[inline]
    pub fn predict_peer_activity(&mut self, peer: Rank) -> PeerActivity {
        match self.router.get_peer_activity(peer) {
            PeerActivity::Unknown if self.peers[peer.index()].wakeup_timer.predict_computing() => {
                PeerActivity::NotPolling
            }
            activity => activity,
        }
    }

    /// Checks the timer of each peer with a backlog or an unanswered request. A thread that waits
    /// calls it every few microseconds.
    pub(crate) fn wake_unresponsive_peers(&mut self) -> WakeupCheck {
        for &rank in self.transfers.backlogged_peers() {
            self.peers.add_awaited_peer(rank);
        }
        let (mut check, mut now) = (WakeupCheck::default(), None);
        for index in (0..self.peers.awaited_peers().len()).rev() {
            let rank = self.peers.awaited_peers()[index];
            let peer = &mut self.peers[rank.index()];
            if rank == self.rank_context.rank || !peer.connection.accepts_frames() {
                peer.wakeup_timer.stop();
                self.peers.remove_awaited_peer(index);
                continue;
            }
            // The handshake wakes the peer's progress thread.
            if !peer.connection.was_connected() {
                continue;
            }
            let now = *now.get_or_insert_with(Instant::now);
            match peer.wakeup_timer.check(now, peer.send_queue.is_scheduled()) {
                TimerStatus::Idle => self.peers.remove_awaited_peer(index),
                TimerStatus::Timing(time_left) => {
                    check.timeout = Some(time_left.min(check.timeout.unwrap_or(Duration::MAX)));
                }
                TimerStatus::Expired(awaited) => {
                    check.has_woken_peer |= self.handle_timer_expiry(rank, awaited)
                }
                TimerStatus::Woken => {}
            }
        }
        check
    }

    /// Returns whether it has woken `rank`.
    #[cold]
    fn handle_timer_expiry(&mut self, rank: Rank, awaited: Awaited) -> bool {
        let activity = self.router.get_peer_activity(rank);
        let is_woken = activity == PeerActivity::Unknown && self.router.wake_peer(rank);
        let peer = &mut self.peers[rank.index()];
        if is_woken {
            peer.wakeup_timer.record_wakeup(awaited);
            peer.counters.wakeups_sent += 1;
            let header = ControlHeader { kind: wire::WAKEUP, id: 0, value: 0 };
            self.send_wakeup_frame(rank, header, SendHint::Flush);
        } else if activity == PeerActivity::NotPolling || awaited == Awaited::Match {
            peer.wakeup_timer.stop();
        } else {
            // A peer that is polling may still return to its application without having replied.
            peer.wakeup_timer.restart();
        }
        is_woken
    }

    pub(crate) fn on_wakeup(&mut self, peer: Rank) {
        let id = self.matching.has_unexpected().into();
        let value = self.async_progress.get_takeover_id().map_or(u64::MAX, u64::from);
        let header = ControlHeader { kind: wire::WAKEUP_ACK, id, value };
        self.send_wakeup_frame(peer, header, SendHint::More);
    }

    pub(crate) fn on_wakeup_ack(&mut self, peer: Rank, header: ControlHeader) {
        let takeover_id = header.value.try_into().ok();
        let ack = WakeupAck { takeover_id, has_unexpected_messages: header.id != 0 };
        let max_delay = if self.is_oversubscribed() { MAX_OVERSUBSCRIBED_DELAY } else { MAX_DELAY };
        // Where waking a thread is slow, samples are rarer, and an unneeded wake-up costs more.
        let max_delay = max_delay.max(self.async_progress.get_min_sample_interval() / 2);
        self.peers[peer.index()].wakeup_timer.record_ack(ack, max_delay);
    }

    /// `frames_sent` omits these frames, which depend on timing. None is sent once either rank is
    /// finalizing.
    fn send_wakeup_frame(&mut self, peer: Rank, header: ControlHeader, hint: SendHint) {
        if self.is_open() && self.peers[peer.index()].connection.is_open() {
            let frames_sent = self.counters(peer).frames_sent;
            self.send_header(peer, &header, hint);
            self.counters(peer).frames_sent = frames_sent;
        }
    }
}
