//! The poll set: the peers whose rings are polled for frames.

use super::Shm;
use super::channel::Channel;
use super::peer::Peer;
use super::ring::{CorruptRing, ReadyCheck};
use super::wakeup::READY_BIT_COUNT;
use crate::{Error, ErrorKind, Event, Frame, Rank};

/// Up to this many, polling idle rings costs less than the heavy fence that removes them.
const MAX_UNSCANNED_PEERS: usize = 4;
/// The number of polls between two scans for idle peers.
const IDLE_SCAN_INTERVAL: u32 = 1 << 14;
/// The iterations of `spin_for_frame`: first without a pause, long enough for a near core to reply,
/// then with one. A distant core needs the pauses, or it loses the cache line before it can write.
const SPIN_COUNTS: [usize; 2] = [150, 24];
/// An idle writer checks for a frame after each step, and prefetches for as long as a spin takes.
const PREFETCH_STEP_LEN: usize = 512;
const PREFETCH_STEP_COUNT: usize = 16;

impl Shm {
    /// The fast path of `poll`. Any other event is queued in `events`, and blocks frames until
    /// taken.
    #[inline(always)]
    pub(crate) fn poll_frame(&mut self) -> Option<Frame<'_>> {
        if self.has_events() {
            return None;
        }
        let ready_bits = self.context.wakeup_flags.take_ready_bits();
        if ready_bits != 0 {
            self.add_ready_peers(ready_bits);
        }
        if self.poll_set.len() > MAX_UNSCANNED_PEERS {
            self.poll_count = self.poll_count.wrapping_add(1);
            if self.poll_count.is_multiple_of(IDLE_SCAN_INTERVAL) {
                self.remove_idle_peers(false, |peer| !peer.is_active);
            }
        }
        for _ in 0..self.poll_set.len() {
            let rank = match self.poll_set[..] {
                [only] => only,
                _ => {
                    self.poll_index = if self.poll_index + 1 < self.poll_set.len() {
                        self.poll_index + 1
                    } else {
                        0
                    };
                    self.poll_set[self.poll_index]
                }
            };
            let peer = self.get_peer(rank)?;
            if let Some(channel @ Channel { payload_destination: None, .. }) = &mut peer.channel {
                match channel.poll_frame(&peer.socket) {
                    Ok(Some(view)) => {
                        peer.is_active = true;
                        let (written, remaining) = view.payload.split(view.written_len);
                        // SAFETY: only a later poll releases the frame to its writer, or unmaps the
                        // ring.
                        let frame = unsafe { Frame::from_spans(rank, view.header, written) };
                        return Some(frame.with_remaining_len(remaining.len()));
                    }
                    Ok(None) if peer.disconnect_reason.is_none() => continue,
                    _ => {}
                }
            }
            if self.queue_event(rank) {
                break;
            }
        }
        None
    }

    /// [`Shm::poll_frame`] for only the ring of `rank`, and for only a frame that fits one slot and
    /// has a header of `header_len` bytes.
    #[inline(always)]
    pub(crate) fn poll_small_frame(&mut self, rank: Rank, header_len: usize) -> Option<Frame<'_>> {
        if self.has_events() {
            return None;
        }
        let peer = self.get_peer(rank)?;
        let (header, payload) = peer.channel.as_mut()?.poll_small_frame(header_len)?;
        peer.is_active = true;
        // SAFETY: only a later poll releases the frame to its writer, or unmaps the ring.
        Some(unsafe { Frame::from_spans(rank, header, payload) })
    }

    /// Spins for under a microsecond, until a frame may have arrived. A full poll takes about as
    /// long as the frame's transfer, so a loop of polls would detect it late.
    #[inline(always)]
    pub(crate) fn spin_for_frame(&mut self) {
        if self.prefetch_peer.is_some() {
            return self.prefetch_until_frame();
        }
        // Latency matters most with one or two peers.
        let (&[first] | &[first, _]) = &self.poll_set[..] else { return };
        let (Some(first), Some(last)) = (
            self.get_ready_check(first),
            self.get_ready_check(self.poll_set[self.poll_set.len() - 1]),
        ) else {
            return;
        };
        let wakeup_flags = &*self.context.wakeup_flags;
        for iteration in 0..SPIN_COUNTS[0] + SPIN_COUNTS[1] {
            if first.has_frame() || last.has_frame() || wakeup_flags.has_ready_bits() {
                return;
            }
            if iteration >= SPIN_COUNTS[0] {
                std::hint::spin_loop();
            }
        }
    }

    /// Uses a wait to acquire the cache lines of the next large send, which then needs no cache miss.
    #[inline(never)]
    fn prefetch_until_frame(&mut self) {
        let Some(rank) = self.prefetch_peer.take() else { return };
        let Some(Peer { channel: Some(channel), .. }) = self.get_peer(rank) else { return };
        for _ in 0..PREFETCH_STEP_COUNT {
            if channel.rings.reader.get_ready_check().has_frame() {
                break;
            }
            if !channel.rings.writer.continue_prefetch(PREFETCH_STEP_LEN) {
                return;
            }
        }
        self.prefetch_peer = Some(rank);
    }

    #[inline(always)]
    fn get_ready_check(&self, rank: Rank) -> Option<ReadyCheck<'_>> {
        match self.peers[rank.index()].as_deref()? {
            Peer { channel: Some(channel), disconnect_reason: None, .. } => {
                Some(channel.rings.reader.get_ready_check())
            }
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// While the transport is armed, the peer is not told, so that it keeps setting its ready bit.
    pub(super) fn add_to_poll_set(&mut self, rank: Rank) {
        let Some(peer) = self.peers[rank.index()].as_deref_mut() else { return };
        let Some(channel) = &peer.channel else { return };
        if !self.is_armed && !std::mem::replace(&mut peer.is_polled, true) {
            channel.rings.incoming().set_polled(true);
        }
        if !std::mem::replace(&mut peer.is_in_poll_set, true) {
            self.poll_set.push(rank);
        }
    }

    /// Clears `is_polled` of the peers for which `is_idle` holds, and removes those that had it
    /// clear already and have no event. Returns whether a heavy fence was issued.
    pub(super) fn remove_idle_peers(
        &mut self,
        mut needs_fence: bool,
        is_idle: impl Fn(&Peer) -> bool,
    ) -> bool {
        self.poll_set.retain(|rank| {
            let peer = self.peers[rank.index()]
                .as_deref_mut()
                .expect("the poll set has only existing peers");
            peer.is_in_poll_set = peer.is_polled || peer.has_event();
            if let Some(channel) = &peer.channel
                && peer.is_polled
                && is_idle(peer)
            {
                channel.rings.incoming().set_polled(false);
                (peer.is_polled, needs_fence) = (false, true);
            }
            peer.is_active = false;
            peer.is_in_poll_set
        });
        if needs_fence {
            self.context.fences.heavy();
        }
        needs_fence
    }

    #[cold]
    fn add_ready_peers(&mut self, bits: u64) {
        for bit in (0..READY_BIT_COUNT).filter(|bit| bits & 1 << bit != 0) {
            (bit..self.peers.len())
                .step_by(READY_BIT_COUNT)
                .for_each(|rank| self.add_to_poll_set(Rank(rank as u32)));
        }
    }

    /// For a peer with no new frame: continues its partial payload, or reports its disconnection.
    /// Returns whether an event is queued.
    #[inline(never)]
    fn queue_event(&mut self, rank: Rank) -> bool {
        let Some(peer) = self.get_peer(rank) else { return false };
        let is_closed = peer.disconnect_reason.is_some();
        let payload_status = peer.channel.as_mut().map_or(Ok(false), Channel::continue_payload);
        let event = match payload_status {
            Ok(true) => Some(Event::PayloadReceived(rank)),
            Ok(false) if !is_closed => None,
            Ok(false) => self.report_disconnect(rank),
            Err(CorruptRing) => {
                self.close_connection(
                    rank,
                    Error::new(
                        ErrorKind::Protocol,
                        "the peer's ring has a slot header with invalid lengths",
                    ),
                );
                self.report_disconnect(rank)
            }
        };
        self.events.extend(event);
        self.has_events()
    }

    /// Returns `None` while the peer can write to this rank's memory. It stays in the poll set.
    fn report_disconnect(&mut self, rank: Rank) -> Option<Event<'static>> {
        if !self.get_peer(rank)?.try_close() {
            return None;
        }
        self.poll_set.retain(|&polled| polled != rank);
        let peer = self.get_peer(rank)?;
        peer.channel = None;
        Some(Event::Disconnected(rank, peer.disconnect_reason.clone()?))
    }
}
