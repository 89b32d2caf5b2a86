//! The eager protocol: one `EAGER` frame carries the envelope and the data, and consumes credit.
//!
//! [`deliver_eager`] copies the data to a receive buffer. Three fast paths reach it, each through a
//! guard, and all other cases go through [`Engine::deliver_data`]:
//!
//! | Fast path | Case |
//! |---|---|
//! | [`Engine::try_recv_polled_frame`] | A blocking receive finds its message in the next frame |
//! | [`Engine::on_eager`] | The frame matches a posted receive |
//! | [`Engine::try_recv_unexpected_eager`] | A new receive matches an unexpected message |

use std::sync::Arc;

use farside_core::{DestinationBuffer, Error, ErrorKind, Rank, SourceBuffer, SourceSegments};
use farside_transport::{Frame, RankContext, SendHint};

use crate::Member;
use crate::engine::Engine;
use crate::engine::dispatch::FrameStatus;
use crate::engine::operation::{OpState, RecvTarget};
use crate::engine::peer::Peer;
use crate::engine::result::{OpId, OpResult, StartResult};
use crate::engine::send_queue::QueuedPayload;
use crate::engine::transmit::record_send_status;
use crate::engine::wire::{self, TagHeader};
use crate::matching::message::{MessageBody, UnexpectedMessage};
use crate::matching::sequence::Sequencing;
use crate::matching::{Envelope, Pattern};
use crate::protocol::recv::count_arrival;
use crate::protocol::select::{BufferKind, SendMode, SendRoute};

/// Copies a whole eager message to `destination`, which must have capacity for it.
#[inline(always)]
fn deliver_eager(envelope: Envelope, data: &[u8], mut destination: DestinationBuffer) -> OpResult {
    destination.copy_from(data);
    envelope.to_result(data.len())
}

/// Counts an eager message of `len` bytes to `peer`, and consumes its credit.
#[inline]
fn count_eager_send(peer: &mut Peer, len: usize, sequencing: Sequencing) {
    peer.credit.consume(len);
    peer.sequences.count_sent(sequencing);
    peer.counters.count_sent_message(len);
}

/// Counts an eager message of `len` bytes from `peer` that matched on arrival, and releases its
/// credit. Returns whether [`Engine::return_credit`] is due.
#[inline]
fn count_matched_eager(peer: &mut Peer, len: usize, sequencing: Sequencing) -> bool {
    count_arrival(peer, len, sequencing);
    peer.credit.release_message(len)
}

impl Engine {
    pub(crate) fn record_eager_send(&mut self, to: Rank, len: usize, sequencing: Sequencing) {
        count_eager_send(&mut self.peers[to.index()], len, sequencing);
    }

    /// Sends `data` as an `EAGER` frame, if the connection is open and that is the selected
    /// protocol.
    #[inline(always)]
    pub(crate) fn try_send_eager(
        &mut self,
        data: SourceBuffer<'static>,
        to: Member,
        envelope: Envelope,
        mode: SendMode,
    ) -> Option<StartResult> {
        self.send_eager_if(
            data,
            to,
            envelope,
            #[inline(always)]
            |route, rank_context| {
                route.is_eager(data.len(), mode, || {
                    BufferKind::classify(&rank_context.arena, Some(data))
                })
            },
        )
    }

    /// Sends `data` as an `EAGER` frame, if the connection is open and `guard` accepts the route.
    #[inline(always)]
    pub(crate) fn send_eager_if(
        &mut self,
        data: SourceBuffer<'static>,
        to: Member,
        envelope: Envelope,
        guard: impl FnOnce(SendRoute, &Arc<RankContext>) -> bool,
    ) -> Option<StartResult> {
        let (peer, is_self) = (&mut self.peers[to.peer.index()], to.peer == self.rank_context.rank);
        let route = SendRoute { capabilities: &peer.capabilities, credit: &peer.credit, is_self };
        if !peer.connection.is_open() || !guard(route, &self.rank_context) {
            return None;
        }
        let header = TagHeader::new(wire::EAGER, &envelope);
        let is_sent = !peer.send_queue.has_frames() && {
            let header = bytemuck::bytes_of(&header);
            let status = self.router.send(to.peer, header, data, SendHint::Flush);
            let (counters, async_progress) = (&mut peer.counters, &mut self.async_progress);
            record_send_status(status, data.len(), counters, async_progress, &self.rank_context)
        };
        // After the send, so that it adds nothing to the latency.
        count_eager_send(peer, data.len(), Sequencing::Counted);
        let result = OpResult::for_message(to.rank, envelope.tag(), data.len());
        if is_sent {
            return Some(StartResult::completed(result));
        }
        Some(self.enqueue_eager(data, to.peer, TagHeader::new(wire::EAGER, &envelope), result))
    }

    #[cold]
    fn enqueue_eager(
        &mut self,
        data: SourceBuffer<'static>,
        to: Rank,
        header: TagHeader,
        result: OpResult,
    ) -> StartResult {
        let id = self.start_operation(OpState::EagerQueued(data), Some(to), result);
        self.enqueue_frame(to, bytemuck::bytes_of(&header), QueuedPayload::Borrowed(id));
        StartResult::pending(id)
    }

    /// Sends noncontiguous `data` as an `EAGER` frame, into which it is packed.
    pub(crate) fn send_eager_packed(
        &mut self,
        data: &SourceSegments,
        to: Member,
        envelope: Envelope,
    ) -> StartResult {
        let (header, len) = (TagHeader::new(wire::EAGER, &envelope), data.len());
        self.record_eager_send(to.peer, len, Sequencing::Counted);
        self.send_segments(to.peer, &header, data, SendHint::Flush);
        StartResult::completed(OpResult::for_message(to.rank, envelope.tag(), len))
    }

    /// Matches a message to this rank immediately, so that no failure notification can overtake it.
    pub(crate) fn send_eager_to_self(
        &mut self,
        data: &SourceSegments,
        to: Member,
        envelope: Envelope,
    ) -> StartResult {
        let (len, mut packed) = (data.len(), Vec::new());
        if data.contiguous().is_none() {
            let Ok(buffer) = bytemuck::allocation::try_zeroed_vec::<u8>(len) else {
                let message = format_args!("cannot allocate {len} bytes to pack a send to self");
                return self.start_failed(Error::new(ErrorKind::OutOfMemory, message));
            };
            packed = buffer;
            data.copy_to(0, &mut packed[..]);
        }
        let payload = data.contiguous().map_or(&packed[..], SourceBuffer::as_bytes);
        self.record_eager_send(to.peer, len, Sequencing::Counted);
        self.on_local_eager(to.peer, envelope, payload, Sequencing::Counted);
        StartResult::completed(OpResult::for_message(to.rank, envelope.tag(), len))
    }

    /// [`Engine::on_eager`] for a message that has no frame of its own.
    pub(crate) fn on_local_eager(
        &mut self,
        peer: Rank,
        envelope: Envelope,
        data: &[u8],
        sequencing: Sequencing,
    ) {
        self.on_eager(envelope, &Frame::new(peer, &[], data), sequencing);
    }

    #[inline(always)]
    pub(crate) fn on_eager(
        &mut self,
        envelope: Envelope,
        frame: &Frame,
        sequencing: Sequencing,
    ) -> FrameStatus {
        let (rank, len) = (frame.peer(), frame.total_len());
        let Some(id) = self.matching.take_posted_recv(&envelope) else {
            return self.enqueue_unexpected_eager(envelope, *frame, sequencing);
        };
        if frame.remaining_len() == 0
            && let Some((operation, destination)) =
                self.operations.try_complete_posted_recv(id, frame.payload().len())
        {
            if operation.is_requeueable() {
                self.matching.record_eager_match(id, envelope, rank, len, destination.as_span());
            }
            let has_listeners = operation.has_listeners();
            *operation.result_mut() = deliver_eager(envelope, frame.payload(), destination);
            if has_listeners {
                self.notify_listeners(id);
            }
        } else {
            std::hint::cold_path();
            self.recv_eager_slow(id, envelope, *frame);
        }
        if count_matched_eager(&mut self.peers[rank.index()], len, sequencing) {
            self.return_credit(rank);
        }
        FrameStatus::Handled
    }

    /// Delivers a frame that is incomplete or too long, or whose receive is not a `PostedRecv`.
    #[inline(never)]
    fn recv_eager_slow(&mut self, id: OpId, envelope: Envelope, frame: Frame) {
        let operation = &mut self.operations[id];
        let target = operation.take_recv_target();
        let needs_transfer = frame.remaining_len() > 0
            || operation.is_requeueable()
            || operation.is_reducing_recv()
            || !self.peers.are_fast_paths_enabled();
        let message =
            self.matching.create_message(frame.peer(), MessageBody::InFlight(frame.total_len()));
        let len = match target {
            RecvTarget::Buffer(mut destination)
                if !needs_transfer && frame.total_len() <= destination.len() =>
            {
                destination.copy_from(0, frame.payload());
                *operation.result_mut() = envelope.to_result(frame.total_len());
                return self.complete_operation(id);
            }
            RecvTarget::Buffer(destination) => {
                self.bind_message(id, destination, envelope, &message)
            }
            RecvTarget::MatchedProbe { key } if !needs_transfer => {
                let body = self.matching.copy_eager_data(frame.payload());
                let message = UnexpectedMessage { body, ..message };
                return self.complete_matched_probe(id, key, envelope, message);
            }
            RecvTarget::MatchedProbe { key } => self.bind_matched_probe(id, key, envelope, message),
        };
        self.recv_payload(&frame, id, 0..len);
    }

    #[inline(never)]
    fn enqueue_unexpected_eager(
        &mut self,
        envelope: Envelope,
        frame: Frame,
        sequencing: Sequencing,
    ) -> FrameStatus {
        if frame.remaining_len() > 0 {
            return FrameStatus::NotHandled;
        }
        if self.get_reject_reason(envelope.context).is_some() {
            self.peers[frame.peer().index()].sequences.count_received(sequencing);
            self.release_credit(frame.peer(), frame.payload().len());
        } else {
            let (peer, data) = (&mut self.peers[frame.peer().index()], frame.payload());
            peer.counters.unexpected += 1;
            peer.counters.bytes_copied += data.len() as u64;
            let send_sequence = count_arrival(peer, data.len(), sequencing);
            self.matching.push_eager(envelope, frame.peer(), send_sequence, data);
            if self.matching.has_posted_probes() {
                self.complete_probes(envelope, data.len());
            }
        }
        FrameStatus::Handled
    }

    /// Receives `frame` if it is a whole eager message that `pattern` accepts and that fits
    /// `destination`. Both matching queues must be empty.
    #[inline(always)]
    pub(crate) fn try_recv_polled_frame(
        &mut self,
        frame: &Frame,
        destination: DestinationBuffer,
        pattern: Pattern,
    ) -> Option<OpResult> {
        let header = bytemuck::try_pod_read_unaligned::<TagHeader>(frame.header()).ok()?;
        let (rank, envelope, len) = (frame.peer(), header.envelope(), frame.payload().len());
        let peer = &mut self.peers[rank.index()];
        if header.kind() != wire::EAGER
            || !pattern.accepts(&envelope)
            || frame.remaining_len() > 0
            || len > destination.len()
            || peer.connection.has_protocol_error()
        {
            return None;
        }
        let result = deliver_eager(envelope, frame.payload(), destination);
        peer.counters.bytes_copied += len as u64;
        peer.counters.fast_path_received += 1;
        if count_matched_eager(peer, len, Sequencing::Counted) {
            self.return_credit(rank);
        }
        self.peers.set_last_active(rank);
        Some(result)
    }

    /// Receives `message` if it is an eager message that fits `destination`.
    #[inline(always)]
    pub(crate) fn try_recv_unexpected_eager(
        &self,
        envelope: Envelope,
        message: &UnexpectedMessage,
        destination: DestinationBuffer,
    ) -> Option<OpResult> {
        let data = message.body.get_eager_data()?;
        if data.len() > destination.len() || !self.peers.are_fast_paths_enabled() {
            return None;
        }
        Some(deliver_eager(envelope, data, destination))
    }
}
