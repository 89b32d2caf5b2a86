//! The entry points for receiving a tagged message, and the steps that join a message to a receive.

use std::num::NonZeroU64;

use farside_core::{DestinationBuffer, DestinationSegments, Error, ErrorKind, Rank, Result};
use farside_transport::{Frame, SendHint};

use crate::engine::Engine;
use crate::engine::operation::{OpState, RecvTarget};
use crate::engine::peer::Peer;
use crate::engine::result::{OpId, StartResult};
use crate::engine::service::{ActiveMessageHandler, State};
use crate::engine::wire::{
    self, MAX_SMALL_MESSAGE_LEN, PiggybackMessage, RndvDescriptor, TagHeader,
};
use crate::matching::message::{MessageBody, RtsPayload, UnexpectedMessage};
use crate::matching::sequence::Sequencing;
use crate::matching::{Envelope, MatchSpec, Pattern};
use crate::protocol::reject::RejectReason;
use crate::protocol::requeue::ExtendedLifetime;
use crate::protocol::transfer::{Transfer, TransferBuffer};

/// What dropping a receive's request does with a message that it has matched.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnDrop {
    /// The message is received into the buffer, and no other receive gets it.
    Discard,
    /// The message is [requeued](super::requeue). Only [`OnDrop::requeue`] creates this variant.
    Requeue(ExtendedLifetime),
}

impl State {
    /// [`Engine::start_recv`] for a caller that waits immediately. If no other receive or message
    /// is queued, it first polls for one frame, which usually is its message.
    #[inline(always)]
    pub(crate) fn start_blocking_recv(
        &mut self,
        destination: impl Into<DestinationSegments<'static>>,
        spec: MatchSpec,
    ) -> StartResult {
        match destination.into().into_contiguous() {
            Ok(buffer) if self.engine.matching.has_unexpected() => {
                self.engine.recv_unexpected_or_post(buffer, spec.pattern, spec.peer)
            }
            Ok(buffer) if buffer.len() <= MAX_SMALL_MESSAGE_LEN => {
                self.poll_or_start_recv::<true>(buffer, spec.pattern, spec.peer)
            }
            Ok(buffer) => self.poll_or_start_recv::<false>(buffer, spec.pattern, spec.peer),
            Err(segments) => {
                self.engine.start_recv_slow(segments, spec.pattern, spec.peer, OnDrop::Discard)
            }
        }
    }

    /// [`State::start_blocking_recv`] that does not spin, for a task. If its small message has
    /// arrived, the task need not be suspended.
    #[inline(never)]
    pub(crate) fn start_task_recv(
        &mut self,
        destination: DestinationBuffer<'static>,
        pattern: Pattern,
        sender: Rank,
    ) -> StartResult {
        let spec = MatchSpec { pattern, peer: Some(sender) };
        let may_poll = destination.len() <= MAX_SMALL_MESSAGE_LEN && self.may_poll_directly(spec);
        let Self { engine, handler, frame_guard } = self;
        if may_poll
            && !engine.matching.has_unexpected()
            && !engine.matching.has_posted_recvs()
            && let Some(frame) =
                engine.router.poll_small_frame(sender, size_of::<TagHeader>(), frame_guard)
        {
            return engine.recv_polled_frame(&mut **handler, frame, destination, spec);
        }
        engine.start_recv(destination, spec, OnDrop::Discard)
    }

    /// Whether a blocking receive or probe may poll one frame before it is posted.
    #[inline(always)]
    pub(super) fn may_poll_directly(&self, spec: MatchSpec) -> bool {
        self.engine.can_recv_fast(spec) && self.has_no_pending_sends()
    }

    /// With `IS_SMALL` it first polls only the ring of the likely sender. It takes the fields of the
    /// `MatchSpec` separately, so that they are passed in registers.
    #[inline(never)]
    fn poll_or_start_recv<const IS_SMALL: bool>(
        &mut self,
        destination: DestinationBuffer<'static>,
        pattern: Pattern,
        peer: Option<Rank>,
    ) -> StartResult {
        let spec = MatchSpec { pattern, peer };
        if self.engine.matching.has_posted_recvs() || !self.may_poll_directly(spec) {
            return self.engine.start_recv(destination, spec, OnDrop::Discard);
        }
        self.engine.count_poll();
        // In a stream the frame has arrived, and preparing the spin would cost half of a poll.
        let (sender, mut has_spun) = (peer.unwrap_or(self.engine.peers.last_active()), false);
        loop {
            let Self { engine, handler, frame_guard } = self;
            let frame = match IS_SMALL {
                true => engine.router.poll_small_frame(sender, size_of::<TagHeader>(), frame_guard),
                false => engine.router.poll_frame(frame_guard),
            };
            if let Some(frame) = frame {
                return engine.recv_polled_frame(&mut **handler, frame, destination, spec);
            }
            if std::mem::replace(&mut has_spun, true) {
                return self.poll_once_or_start_recv(destination, pattern, peer);
            }
            self.spin_for_frame();
        }
    }

    #[inline(never)]
    fn poll_once_or_start_recv(
        &mut self,
        destination: DestinationBuffer<'static>,
        pattern: Pattern,
        peer: Option<Rank>,
    ) -> StartResult {
        let (Self { engine, handler, frame_guard }, spec) = (self, MatchSpec { pattern, peer });
        match engine.router.poll_frame(frame_guard) {
            Some(frame) => engine.recv_polled_frame(&mut **handler, frame, destination, spec),
            None => engine.start_recv(destination, spec, OnDrop::Discard),
        }
    }
}

impl Engine {
    /// Receives `frame` without a table entry if it is the message for `spec`. Otherwise it starts
    /// the receive, and then dispatches `frame`. Both matching queues must be empty.
    #[inline(always)]
    fn recv_polled_frame(
        &mut self,
        handler: &mut dyn ActiveMessageHandler,
        frame: Frame,
        mut destination: DestinationBuffer<'static>,
        MatchSpec { pattern, peer }: MatchSpec,
    ) -> StartResult {
        if let Some(result) = self.try_recv_polled_frame(&frame, destination.reborrow(), pattern) {
            self.async_progress.wake_progress_thread(&self.rank_context);
            return StartResult::completed(result);
        }
        std::hint::cold_path();
        let started = self.recv_unexpected_or_post(destination, pattern, peer);
        self.dispatch_polled_frame(handler, frame);
        started
    }

    /// Dispatches a frame that a blocking receive or probe has polled, as a progress step would.
    #[inline(never)]
    pub(super) fn dispatch_polled_frame(
        &mut self,
        handler: &mut dyn ActiveMessageHandler,
        frame: Frame,
    ) {
        self.async_progress.set_in_progress_call(true);
        // Otherwise two ranks that exchange large messages would each see the other as not polling.
        self.rank_context.set_polling(true);
        self.on_frame(handler, &frame);
        self.dispatch_completions(handler);
        self.rank_context.set_polling(false);
        self.async_progress.set_in_progress_call(false);
        self.async_progress.wake_progress_thread(&self.rank_context);
    }

    #[inline(always)]
    pub(crate) fn start_recv(
        &mut self,
        destination: impl Into<DestinationSegments<'static>>,
        spec: MatchSpec,
        on_drop: OnDrop,
    ) -> StartResult {
        let MatchSpec { pattern, peer } = spec;
        match destination.into().into_contiguous() {
            Ok(buffer) if !self.matching.has_unexpected() && self.can_recv_fast(spec) => {
                let id = self.add_recv(OpState::PostedRecv(buffer), peer, on_drop);
                self.matching.post_recv(pattern, id);
                StartResult::pending(id)
            }
            Ok(buffer) if on_drop == OnDrop::Discard => {
                std::hint::cold_path();
                self.recv_unexpected_or_post(buffer, pattern, peer)
            }
            Ok(buffer) => self.start_recv_slow(buffer.into(), pattern, peer, on_drop),
            Err(segments) => self.start_recv_slow(segments, pattern, peer, on_drop),
        }
    }

    /// Whether fast paths are enabled, and [`Engine::check_source`] would succeed without any work.
    #[inline]
    fn can_recv_fast(&self, spec: MatchSpec) -> bool {
        self.peers.are_fast_paths_enabled()
            && match spec.peer {
                Some(peer) => self.peers[peer.index()].connection.is_open(),
                None => self.contexts.is_any_source_checked(spec.pattern.context()),
            }
    }

    /// Fails if no message that `spec` accepts can arrive any more. Connects to its source.
    #[inline]
    pub(crate) fn check_source(&mut self, spec: MatchSpec) -> Result<()> {
        match spec.peer {
            Some(peer) => self.ensure_connected(peer),
            None => self.check_any_source(spec.pattern.context()),
        }
    }

    /// [`Engine::start_recv_slow`], but an unexpected eager message needs no table entry, and the
    /// oldest one is read in place.
    #[inline(never)]
    fn recv_unexpected_or_post(
        &mut self,
        mut destination: DestinationBuffer<'static>,
        pattern: Pattern,
        peer: Option<Rank>,
    ) -> StartResult {
        let oldest = self.matching.peek_oldest_unexpected();
        if let Some(&(envelope, ref message)) = oldest.filter(|oldest| pattern.accepts(&oldest.0))
            && let Some(result) =
                self.try_recv_unexpected_eager(envelope, message, destination.reborrow())
        {
            let sender = message.peer;
            self.matching.discard_oldest_eager();
            self.release_credit(sender, result.value as usize);
            return StartResult::completed(result);
        }
        self.search_unexpected_or_post(destination, pattern, peer)
    }

    #[inline(never)]
    fn search_unexpected_or_post(
        &mut self,
        destination: DestinationBuffer<'static>,
        pattern: Pattern,
        peer: Option<Rank>,
    ) -> StartResult {
        let Some((envelope, message)) = self.take_unexpected(&pattern) else {
            let target = RecvTarget::Buffer(destination.into());
            return self.post_recv(target, MatchSpec { pattern, peer }, OnDrop::Discard, None);
        };
        self.recv_contiguous_message(destination, envelope, message)
    }

    /// [`Engine::recv_message`] for a receive that is not requeueable. An eager message that fits
    /// needs no table entry.
    #[inline(always)]
    pub(super) fn recv_contiguous_message(
        &mut self,
        mut destination: DestinationBuffer<'static>,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) -> StartResult {
        let Some(result) =
            self.try_recv_unexpected_eager(envelope, &message, destination.reborrow())
        else {
            let target = RecvTarget::Buffer(destination.into());
            return self.recv_message(target, envelope, message, OnDrop::Discard, None);
        };
        self.matching.recycle_body(message.body);
        StartResult::completed(result)
    }

    /// The operation gets a table entry even if it completes immediately, so that a dropped request
    /// can find its message.
    #[inline(never)]
    fn start_recv_slow(
        &mut self,
        destination: DestinationSegments<'static>,
        pattern: Pattern,
        peer: Option<Rank>,
        on_drop: OnDrop,
    ) -> StartResult {
        self.match_or_post(
            RecvTarget::Buffer(destination),
            MatchSpec { pattern, peer },
            on_drop,
            None,
        )
    }

    /// Gives `target` the earliest unexpected message that `spec` accepts, or else posts it.
    /// `probe_request` is the request whose first step is this matched probe.
    #[inline]
    pub(crate) fn match_or_post(
        &mut self,
        target: RecvTarget,
        spec: MatchSpec,
        on_drop: OnDrop,
        probe_request: Option<OpId>,
    ) -> StartResult {
        match self.take_unexpected(&spec.pattern) {
            Some((envelope, message)) => {
                self.recv_message(target, envelope, message, on_drop, probe_request)
            }
            None => self.post_recv(target, spec, on_drop, probe_request),
        }
    }

    fn post_recv(
        &mut self,
        target: RecvTarget,
        spec: MatchSpec,
        on_drop: OnDrop,
        probe_request: Option<OpId>,
    ) -> StartResult {
        let state = match target {
            RecvTarget::Buffer(destination) if self.peers.are_fast_paths_enabled() => {
                destination.into_contiguous().map_or_else(
                    |segments| OpState::PostedGeneralRecv(RecvTarget::Buffer(segments)),
                    OpState::PostedRecv,
                )
            }
            target => OpState::PostedGeneralRecv(target),
        };
        let id = self.add_recv(state, spec.peer, on_drop);
        self.set_probe_request(id, probe_request);
        if self.check_source_or_fail(id, spec) {
            self.matching.post_recv(spec.pattern, id);
        }
        StartResult::pending(id)
    }

    /// Returns whether [`Engine::check_source`] succeeds. If not, it fails receive or probe `id`.
    #[inline]
    pub(crate) fn check_source_or_fail(&mut self, id: OpId, spec: MatchSpec) -> bool {
        let Err(error) = self.check_source(spec) else { return true };
        self.record_failure_report(id, spec.pattern.context(), &error);
        self.fail_operation(id, error);
        false
    }

    /// Starts a receive of `message`, which is in no queue.
    #[inline(never)]
    pub(crate) fn recv_message(
        &mut self,
        target: RecvTarget,
        envelope: Envelope,
        message: UnexpectedMessage,
        on_drop: OnDrop,
        probe_request: Option<OpId>,
    ) -> StartResult {
        let id = self.add_recv(OpState::Internal { is_peer_visible: false }, None, on_drop);
        self.set_probe_request(id, probe_request);
        self.deliver_to_target(id, target, envelope, message);
        StartResult::pending(id)
    }

    #[inline(always)]
    pub(crate) fn add_recv(
        &mut self,
        state: OpState,
        source: Option<Rank>,
        on_drop: OnDrop,
    ) -> OpId {
        let (id, operation) = self.operations.insert(state, source);
        if let OnDrop::Requeue(_) = on_drop {
            operation.set_requeueable();
            self.matching.clear_requeue_record(id);
        }
        id
    }

    #[inline]
    fn set_probe_request(&mut self, id: OpId, request: Option<OpId>) {
        if request.is_some() {
            self.operations[id].cold_fields_mut().probe_request = request;
        }
    }

    /// Removes the earliest unexpected message that `pattern` accepts, and releases its credit.
    #[inline(always)]
    pub(crate) fn take_unexpected(
        &mut self,
        pattern: &Pattern,
    ) -> Option<(Envelope, UnexpectedMessage)> {
        let (envelope, message) = self.matching.take_unexpected(pattern)?;
        self.release_message_resources(&message);
        Some((envelope, message))
    }

    /// [`Engine::take_unexpected`] for the message with `key`.
    pub(crate) fn remove_unexpected(&mut self, key: u32) -> UnexpectedMessage {
        let message = self.matching.remove_unexpected(key);
        self.release_message_resources(&message);
        message
    }

    /// Gives `message` to receive `id`. Neither is in a queue.
    pub(crate) fn deliver_message(
        &mut self,
        id: OpId,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        let target = self.operations[id].take_recv_target();
        self.deliver_to_target(id, target, envelope, message);
    }

    #[inline]
    fn deliver_to_target(
        &mut self,
        id: OpId,
        target: RecvTarget,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        if matches!(message.body, MessageBody::InFlight(_)) {
            // The data may already be at this rank, so the sender's exit must not fail the receive.
            self.operations[id].set_matched_state(OpState::ReservedRecv(target), None);
            return self.matching.reserve_message(id, envelope, message);
        }
        self.omit_requeued_from_trace(id, &message);
        match target {
            RecvTarget::Buffer(destination) => {
                self.deliver_data(id, destination, envelope, message)
            }
            RecvTarget::MatchedProbe { key } => {
                self.complete_matched_probe(id, key, envelope, message)
            }
        }
    }

    /// Copies the data of `message` to `destination`, or starts its rendezvous.
    pub(crate) fn deliver_data(
        &mut self,
        id: OpId,
        destination: DestinationSegments<'static>,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        let (peer, len) = (message.peer, self.bind_message(id, destination, envelope, &message));
        let data = match &message.body {
            MessageBody::Failed(error) => return self.fail_operation(id, error.clone()),
            MessageBody::Rts(descriptor, payload) => {
                let Some(RtsPayload::Data(data)) = payload.as_deref() else {
                    self.monitor_if_finalizing(peer);
                    return match self.check_alive(peer) {
                        Ok(()) => self.start_rendezvous(id, peer, *descriptor),
                        Err(error) => self.fail_operation(id, error),
                    };
                };
                self.send_control(peer, wire::FIN, descriptor.id, descriptor.len, SendHint::Flush);
                data
            }
            body => body.get_data().expect("the message is not in flight"),
        };
        self.recv_payload(&Frame::new(peer, &[], data), id, 0..len);
        self.matching.recycle_body(message.body);
    }

    /// Makes receive `id` a transfer of `message` into `destination`. Returns the transfer's
    /// length.
    #[inline]
    pub(crate) fn bind_message(
        &mut self,
        id: OpId,
        mut destination: DestinationSegments<'static>,
        envelope: Envelope,
        message: &UnexpectedMessage,
    ) -> usize {
        let message_len = message.body.len();
        if message_len > destination.len() {
            self.operations[id].set_error(truncation_error(
                envelope,
                message_len,
                destination.len(),
            ));
        }
        if self.operations[id].is_requeueable() {
            destination = self.prepare_requeue(id, destination, envelope, message);
        }
        let transfer = Transfer::for_message(TransferBuffer::Destination(destination), message_len);
        let (operation, len) = (&mut self.operations[id], transfer.len());
        operation.set_matched_state(OpState::Transfer(transfer), Some(message.peer));
        *operation.result_mut() = envelope.to_result(message_len);
        len
    }

    /// Handles `RTS` and `EAGER_SYNC`.
    pub(crate) fn on_rts(
        &mut self,
        peer: Rank,
        envelope: Envelope,
        descriptor: RndvDescriptor,
        payload: Option<Box<RtsPayload>>,
        sequencing: Sequencing,
    ) {
        let body = MessageBody::Rts(descriptor, payload);
        if let Some(id) = self.matching.take_posted_recv(&envelope) {
            let message = self.record_arrival(peer, body, sequencing);
            return self.deliver_message(id, envelope, message);
        }
        let reject_reason = match self.is_open() {
            true => self.get_reject_reason(envelope.context),
            false => Some(RejectReason::Finalizing),
        };
        if let Some(reason) = reject_reason {
            self.peers[peer.index()].sequences.count_received(sequencing);
            return self.send_reject(peer, descriptor.id, reason);
        }
        let key = self.enqueue_unexpected(peer, envelope, body, sequencing);
        self.schedule_buffering(key);
    }

    /// Handles `COLLECTIVE_ERROR`, which fails the receive that matches `envelope`.
    pub(crate) fn on_collective_error(&mut self, peer: Rank, envelope: Envelope, error: Error) {
        if let Some(id) = self.matching.take_posted_recv(&envelope) {
            self.fail_operation(id, error);
        } else if self.get_reject_reason(envelope.context).is_none() {
            let body = MessageBody::Failed(error);
            self.enqueue_unexpected(peer, envelope, body, Sequencing::NotCounted);
        }
    }

    /// Delivers a [piggybacked](Engine::piggyback_message) message from `peer` on `context`, or
    /// discards it if `context` is `None`.
    pub fn deliver_piggyback(
        &mut self,
        peer: Rank,
        message: PiggybackMessage,
        context: Option<u64>,
    ) {
        let PiggybackMessage { source, tag, is_rts, send_id } = message;
        match (context.map(|context| Envelope::new(context, source, tag)), is_rts != 0) {
            (Some(envelope), false) => {
                self.on_local_eager(peer, envelope, &[], Sequencing::NotCounted)
            }
            (Some(envelope), true) => {
                let mut descriptor = RndvDescriptor::without_rkey(send_id, 0);
                descriptor.is_bufferable = 1;
                self.on_rts(peer, envelope, descriptor, None, Sequencing::NotCounted);
            }
            (None, false) => self.release_credit(peer, 0),
            (None, true) => self.send_control(peer, wire::FIN, send_id, 0, SendHint::More),
        }
    }

    /// Counts a message that has just arrived from `rank`, and gives it its sequence numbers.
    #[inline]
    fn record_arrival(
        &mut self,
        rank: Rank,
        body: MessageBody,
        sequencing: Sequencing,
    ) -> UnexpectedMessage {
        let send_sequence = count_arrival(&mut self.peers[rank.index()], body.len(), sequencing);
        UnexpectedMessage { send_sequence, ..self.matching.create_message(rank, body) }
    }

    /// Adds a message that no posted receive accepts, and that is not eager, to the unexpected
    /// queue. Returns its key.
    fn enqueue_unexpected(
        &mut self,
        peer: Rank,
        envelope: Envelope,
        body: MessageBody,
        sequencing: Sequencing,
    ) -> u32 {
        self.counters(peer).unexpected += 1;
        self.complete_probes(envelope, body.len());
        let message = self.record_arrival(peer, body, sequencing);
        self.matching.push_unexpected(envelope, message)
    }
}

/// Counts a message of `len` bytes from `peer`. Returns its sequence number, if it has one.
#[inline(always)]
pub(super) fn count_arrival(
    peer: &mut Peer,
    len: usize,
    sequencing: Sequencing,
) -> Option<NonZeroU64> {
    peer.counters.count_received_message(len);
    peer.sequences.count_received(sequencing)
}

#[cold]
fn truncation_error(envelope: Envelope, message_len: usize, buffer_len: usize) -> Error {
    let (source, tag) = (envelope.source(), envelope.tag());
    let text = format!(
        "the message from rank {source} with tag {tag} has {message_len} bytes, \
         but the buffer holds only {buffer_len}"
    );
    Error::new(ErrorKind::Truncated { message: message_len, buffer: buffer_len }, text)
        .with_source_and_tag(source as usize, tag)
}
