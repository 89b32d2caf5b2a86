//! Sending frames: directly to the transport if it accepts them, and otherwise through the peer's
//! [`SendQueue`](super::send_queue::SendQueue).

use bytemuck::Pod;
use farside_core::{Rank, SourceBuffer, SourceSegments};
use farside_transport::{MIN_PAYLOAD, PackFn, RankContext, SendHint, SendStatus};

use crate::engine::Engine;
use crate::engine::async_progress::AsyncProgress;
use crate::engine::counters::Counters;
use crate::engine::operation::OpState;
use crate::engine::send_queue::{PayloadMode, PipelinedSend, QueuedFrame, QueuedPayload};
use crate::engine::wire::{self, ControlHeader};

/// Bounds the frames that one progress step sends to one peer.
const FRAMES_PER_STEP: usize = 256;

/// A frame of [`Engine::send_packed`] is read only when it is complete. At this length, packing and
/// unpacking still overlap.
const PACKED_FRAME_LEN: usize = 16 << 10;

/// Counts a frame with `payload_len` bytes, unless `status` is `WouldBlock`. Returns whether the
/// transport accepted it.
#[inline]
pub(crate) fn record_send_status(
    status: SendStatus,
    payload_len: usize,
    counters: &mut Counters,
    async_progress: &mut AsyncProgress,
    rank_context: &RankContext,
) -> bool {
    match status {
        SendStatus::Sent => {}
        SendStatus::Buffered => async_progress.record_buffered_frame(rank_context),
        SendStatus::WouldBlock => return false,
    }
    counters.frames_sent += 1;
    counters.bytes_copied += payload_len as u64;
    true
}

impl Engine {
    /// Sends a frame to `peer`, after [`Engine::ensure_connected`], in order with all other frames.
    /// A frame to a disconnected peer is dropped.
    ///
    /// # Panics
    /// If `payload` is longer than the route's `max_payload`.
    #[inline(always)]
    pub fn send_frame<'a, H: Pod>(
        &mut self,
        peer: Rank,
        header: &H,
        payload: impl Into<SourceBuffer<'a>>,
        hint: SendHint,
    ) {
        let (header, payload) = (bytemuck::bytes_of(header), payload.into());
        self.check_payload_len(peer, payload.len());
        let is_sent = !self.peers[peer.index()].send_queue.has_frames() && {
            let status = self.router.send(peer, header, payload, hint);
            self.record_send(peer, status, payload.len())
        };
        if !is_sent {
            self.enqueue_copy(peer, header, payload.as_bytes());
        }
    }

    /// [`Engine::send_frame`] without a payload.
    #[inline]
    pub fn send_header<H: Pod>(&mut self, peer: Rank, header: &H, hint: SendHint) {
        self.send_frame(peer, header, SourceBuffer::EMPTY, hint);
    }

    pub(crate) fn send_control(
        &mut self,
        peer: Rank,
        kind: u32,
        id: u32,
        value: u64,
        hint: SendHint,
    ) {
        self.send_header(peer, &ControlHeader { kind, id, value }, hint);
    }

    /// [`Engine::send_frame`] with a payload of `len` bytes, which `pack` writes in place.
    pub fn send_packed<H: Pod>(
        &mut self,
        peer: Rank,
        header: &H,
        len: usize,
        pack: PackFn,
        hint: SendHint,
    ) {
        let header = bytemuck::bytes_of(header);
        self.check_payload_len(peer, len);
        let is_sent = !self.peers[peer.index()].send_queue.has_frames() && {
            let status = self.router.send_packed(peer, header, len, pack, hint);
            self.record_send(peer, status, len)
        };
        if !is_sent {
            self.enqueue_packed(peer, header, len, pack);
        }
    }

    /// [`Engine::send_packed`] for all of `data`. A local peer may unpack while this rank packs.
    pub(crate) fn send_segments<H: Pod>(
        &mut self,
        peer: Rank,
        header: &H,
        data: &SourceSegments,
        hint: SendHint,
    ) {
        let (header, len) = (bytemuck::bytes_of(header), data.len());
        self.check_payload_len(peer, len);
        let is_sent = !self.peers[peer.index()].send_queue.has_frames() && {
            let status = self.router.send_segments(peer, header, data, 0..len, hint);
            self.record_send(peer, status, len)
        };
        if !is_sent {
            self.enqueue_packed(peer, header, len, &|payload| data.copy_to(0, payload));
        }
    }

    /// The best payload length for a series of [`Engine::send_packed`] calls.
    pub fn get_packed_frame_len(&self, peer: Rank) -> usize {
        let capabilities = self.capabilities(peer);
        if capabilities.has_shared_memory {
            PACKED_FRAME_LEN.min(capabilities.max_payload)
        } else {
            capabilities.eager_limit.clamp(MIN_PAYLOAD, 4 * PACKED_FRAME_LEN)
        }
    }

    #[inline]
    fn check_payload_len(&self, peer: Rank, len: usize) {
        assert!(
            len <= MIN_PAYLOAD || len <= self.capabilities(peer).max_payload,
            "a frame's payload exceeds the route's max_payload"
        );
    }

    #[inline]
    pub(crate) fn record_send(
        &mut self,
        peer: Rank,
        status: SendStatus,
        payload_len: usize,
    ) -> bool {
        let counters = &mut self.peers[peer.index()].counters;
        record_send_status(
            status,
            payload_len,
            counters,
            &mut self.async_progress,
            &self.rank_context,
        )
    }

    #[cold]
    fn enqueue_copy(&mut self, peer: Rank, header: &[u8], payload: &[u8]) {
        self.enqueue_frame(peer, header, QueuedPayload::Copied(payload.into()));
    }

    #[cold]
    fn enqueue_packed(&mut self, peer: Rank, header: &[u8], len: usize, pack: PackFn) {
        let mut payload = vec![0u8; len];
        pack(payload.as_mut_slice().into());
        self.enqueue_frame(peer, header, QueuedPayload::Copied(payload.into()));
    }

    pub(crate) fn enqueue_frame(&mut self, peer: Rank, header: &[u8], payload: QueuedPayload) {
        if self.check_alive(peer).is_ok() {
            self.peers[peer.index()].send_queue.push_frame(QueuedFrame::new(header, payload));
            self.schedule_send_queue(peer);
        }
    }

    /// The bytes of `send.range` must be counted as in flight.
    pub(crate) fn enqueue_pipelined_send(&mut self, peer: Rank, send: PipelinedSend) {
        self.peers[peer.index()].send_queue.push_pipelined_send(send);
        self.schedule_send_queue(peer);
    }

    fn schedule_send_queue(&mut self, peer: Rank) {
        if self.peers[peer.index()].send_queue.try_schedule() {
            self.transfers.add_backlogged_peer(peer);
        }
        self.async_progress.wake_progress_thread(&self.rank_context);
    }

    /// Whether any frame waits in a send queue.
    #[inline]
    pub fn has_queued_frames(&self) -> bool {
        !self.transfers.backlogged_peers().is_empty()
    }

    /// Retries the send queues of all backlogged peers. Returns whether any frame was accepted.
    pub(crate) fn progress_send_queues(&mut self) -> bool {
        let mut has_progressed = false;
        for index in (0..self.transfers.backlogged_peers().len()).rev() {
            let rank = self.transfers.backlogged_peers()[index];
            if self.send_queued_frames(rank) | self.progress_pipelined_sends(rank) {
                has_progressed = true;
                self.peers.set_last_active(rank);
                self.peers[rank.index()].wakeup_timer.record_backlog_progress();
            }
            if self.peers[rank.index()].send_queue.try_unschedule() {
                self.transfers.remove_backlogged_peer(index);
            }
        }
        has_progressed
    }

    fn send_queued_frames(&mut self, rank: Rank) -> bool {
        (0..FRAMES_PER_STEP).take_while(|_| self.send_queued_frame(rank)).count() > 0
    }

    fn send_queued_frame(&mut self, rank: Rank) -> bool {
        let Some(frame) = self.peers[rank.index()].send_queue.peek_frame() else { return false };
        let (payload, send_id) = match *frame.payload() {
            QueuedPayload::Copied(ref bytes) => (SourceBuffer::from(&**bytes), None),
            QueuedPayload::Borrowed(id) => match self.operations[id].state() {
                OpState::EagerQueued(data) => (*data, Some(id)),
                _ => unreachable!("an eager send is pending while its frame is queued"),
            },
        };
        let is_wakeup = matches!(frame.get_kind(), wire::WAKEUP | wire::WAKEUP_ACK);
        let status = self.router.send(rank, frame.header(), payload, SendHint::More);
        if !self.record_send(rank, status, payload.len()) {
            return false;
        }
        let peer = &mut self.peers[rank.index()];
        peer.counters.frames_sent -= u64::from(is_wakeup);
        peer.send_queue.pop_frame();
        if let Some(id) = send_id {
            self.complete_operation(id);
        }
        true
    }

    /// Sends about `max_payload` bytes per step, so that a transfer in the opposite direction also
    /// progresses. Small transfers share a step, and therefore a packet or a system call.
    fn progress_pipelined_sends(&mut self, rank: Rank) -> bool {
        let mut budget = self.capabilities(rank).max_payload;
        for sent_count in 0..FRAMES_PER_STEP {
            let Some(pending_len) = self.send_next_fragment(rank) else { return sent_count > 0 };
            if pending_len >= budget {
                break;
            }
            budget -= pending_len;
        }
        true
    }

    /// Sends one `DATA` frame of the oldest pipelined send. Returns the length that this send had
    /// left before, or `None` if nothing was sent.
    fn send_next_fragment(&mut self, rank: Rank) -> Option<usize> {
        let queue = &self.peers[rank.index()].send_queue;
        let send = queue.peek_pipelined_send().filter(|_| !queue.has_frames())?.clone();
        let max_referenced_len = match send.mode {
            PayloadMode::ByReference => self.router.get_max_referenced_payload(rank),
            _ => None,
        };
        let (offset, is_packed) = (send.range.start, send.mode == PayloadMode::Packed);
        let len = send.range.len().min(match is_packed {
            true => self.get_packed_frame_len(rank),
            false => max_referenced_len.unwrap_or(self.capabilities(rank).max_payload),
        });
        let header = ControlHeader { kind: wire::DATA, id: send.remote_id, value: offset as u64 };
        let header = bytemuck::bytes_of(&header);
        let source = self.operations.get_transfer(send.local_id).get_source();
        let (status, copied_len) = match source.contiguous() {
            Some(data) if !is_packed => {
                let payload = data.slice(offset, len).expect("the range has been checked");
                match max_referenced_len
                    .and_then(|_| self.router.send_by_reference(rank, header, payload))
                {
                    Some(status) => (status, 0),
                    None => (self.router.send(rank, header, payload, SendHint::More), len),
                }
            }
            _ => {
                let range = offset..offset + len;
                (self.router.send_segments(rank, header, source, range, SendHint::More), len)
            }
        };
        if !self.record_send(rank, status, copied_len) {
            return None;
        }
        self.peers[rank.index()].send_queue.advance_pipelined_send(len);
        self.complete_in_flight_bytes(send.local_id, len);
        if send.mode == PayloadMode::ByReference && len == send.range.len() {
            self.offer_withheld_bytes(rank, &send);
        }
        Some(send.range.len())
    }
}
